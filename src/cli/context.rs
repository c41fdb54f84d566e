//! `sluice context` issues, lists, renews and revokes contexts.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use clap::{Subcommand, ValueEnum};
use rcgen::{CertificateParams, KeyPair};
use sluice_api::admin::{ContextRequest, ContextView};
use sluice_api::ca::{Renewal, RenewalRequest};
use sluice_api::grant::Role;
use sluice_api::name::{ClusterPattern, ContextName, PoolName};
use sluice_client::context::Context;
use sluice_client::{new_key, trust};
use sluice_node::output::{or_dash, table};
use sluice_node::{Exit, Global};
use tempfile::NamedTempFile;

#[derive(Subcommand)]
pub enum Command {
    /// Make a key, have it certified, and write both into a new file
    #[command(
        alias = "issue",
        after_help = "Example:\n  sluice context create night-shift --role admin --ttl 30d"
    )]
    Create {
        /// What the audit trail will call its holder
        name: ContextName,
        /// What it may do
        #[arg(long, value_enum)]
        role: RoleFlag,
        /// Only these clusters, in whose names * stands for any characters [default: the whole fleet]
        #[arg(long, value_delimiter = ',', value_name = "A,B")]
        clusters: Option<Vec<ClusterPattern>>,
        /// Only these pools, besides any clusters
        #[arg(long, value_delimiter = ',', value_name = "A,B")]
        pools: Option<Vec<PoolName>>,
        /// How long it works
        #[arg(long, default_value = "1year", value_parser = humantime::parse_duration)]
        ttl: Duration,
        /// Where to write it [default: NAME.toml]
        #[arg(short, long)]
        file: Option<PathBuf>,
    },
    /// List the contexts that have not been revoked
    #[command(after_help = "Example:\n  sluice context list")]
    List,
    /// Show the context in use, and what its roles cover
    #[command(after_help = "Example:\n  sluice context show")]
    Show,
    /// Move the context in use to the current CA, and rewrite its file
    #[command(after_help = "Example:\n  sluice context renew --context noc.toml")]
    Renew,
    /// Refuse a context from its next request on, with the contexts, tokens and approvals that it issued
    #[command(after_help = "Example:\n  sluice context revoke night-shift")]
    Revoke { name: String },
}

#[derive(Clone, Copy, ValueEnum)]
pub enum RoleFlag {
    /// See, and ask for dry runs
    #[value(aliases = ["read-only", "read_only"])]
    Viewer,
    /// Also start, pause, resume, retry, skip and abort
    Operator,
    /// See, and approve rollouts that others have started
    Approver,
    /// Everything
    Admin,
}

impl Command {
    pub async fn run(self, global: &Global) -> Result<Exit> {
        let output = global.output;
        match self {
            Self::List => output.print(&global.client()?.contexts().await?, |all| list(all)),
            Self::Show => {
                output.print(&global.client()?.own_context().await?, |own| list(std::slice::from_ref(own)))
            }
            Self::Renew => {
                let view = renew(global).await?;
                output.print(&view, |view| {
                    format!("context {} has a certificate from the current CA", view.name)
                })
            }
            Self::Revoke { name } => output.print(&global.client()?.revoke_context(&name).await?, |it| {
                let names = [name.clone()].into_iter().chain(it.also_revoked.clone());
                names.map(|name| format!("context {name} is revoked")).collect::<Vec<_>>().join("\n")
            }),
            Self::Create { name, role, clusters, pools, ttl, file } => {
                let path = file.unwrap_or_else(|| format!("{name}.toml").into());
                let role = match role {
                    RoleFlag::Viewer => Role::Viewer,
                    RoleFlag::Operator => Role::Operator,
                    RoleFlag::Approver => Role::Approver,
                    RoleFlag::Admin => Role::Admin,
                };
                let request = |csr| ContextRequest { name, role, clusters, pools, ttl, csr };
                let view = create(global.context()?, request, &path).await?;
                output.print(&view, |view| format!("context {} is in {}", view.name, path.display()))
            }
        }
        .map(|()| Exit::Done)
    }
}

pub fn signing_request(key: &KeyPair) -> Result<String> {
    Ok(CertificateParams::default().serialize_request(key)?.pem()?)
}

/// The key and the expiry stay. A context that trusts only the organisation's own PKI goes on doing so.
pub async fn renewed(own: Context) -> Result<Context> {
    let csr = signing_request(&KeyPair::from_pem(&own.key)?)?;
    let Renewal { certificate, trust: update } = own.client()?.renew_context(&RenewalRequest { csr }).await?;
    let trusts_old_ca = trust::keys(&own.ca)?.iter().any(|key| update.retire.contains(key));
    let ca =
        if trusts_old_ca { trust::edited(&own.ca, &update.add, &update.retire)? } else { own.ca.clone() };
    Ok(Context { certificate, ca, ..own })
}

async fn renew(global: &Global) -> Result<ContextView> {
    let own = global.context()?;
    let path = global.context.clone().or_else(Context::usual_path).context("there is no context to renew")?;
    // The file is written once first, so that no context counts as renewed whose file could not be.
    let path = path.canonicalize()?;
    own.save(&path)?;
    let context = renewed(own).await?;
    context.save(&path)?;
    context.client()?.own_context().await
}

/// The file is opened first, so that no context is issued that could not be kept.
async fn create(
    own: Context,
    request: impl FnOnce(String) -> ContextRequest,
    path: &Path,
) -> Result<ContextView> {
    let failed = || format!("cannot write {}", path.display());
    ensure!(!path.try_exists().with_context(failed)?, "{} exists\n  Choose another --file.", path.display());
    let mut file =
        NamedTempFile::new_in(std::path::absolute(path)?.with_file_name("")).with_context(failed)?;
    let key = new_key()?;
    let issued = own.client()?.create_context(&request(signing_request(&key)?)).await?;
    let context = Context { certificate: issued.certificate, key: key.serialize_pem(), ..own };
    file.write_all(toml::to_string(&context)?.as_bytes()).with_context(failed)?;
    file.persist_noclobber(path).with_context(failed)?;
    Ok(issued.context)
}

fn list(contexts: &[ContextView]) -> String {
    let row = |it: &ContextView| {
        vec![
            it.name.clone(),
            if it.grants.is_empty() {
                it.role.in_words()
            } else {
                Vec::from_iter(it.grants.iter().map(ToString::to_string)).join("; ")
            },
            or_dash(it.issued_by.as_ref()),
            or_dash(it.expires_at.map(|at| format!("{at:.0}"))),
        ]
    };
    table(["name", "role", "issued by", "expires"], contexts.iter().map(row))
}
