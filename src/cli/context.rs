//! `sluice context` issues, lists and revokes contexts.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use clap::{Subcommand, ValueEnum};
use rcgen::CertificateParams;
use sluice_api::admin::{ContextRequest, ContextView};
use sluice_api::name::ContextName;
use sluice_api::trust::Role;
use sluice_client::context::Context;
use sluice_client::new_key;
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
    /// Refuse a context from its next request on, with the contexts, tokens and approvals that it issued
    #[command(after_help = "Example:\n  sluice context revoke night-shift")]
    Revoke { name: ContextName },
}

#[derive(Clone, Copy, ValueEnum)]
pub enum RoleFlag {
    /// See everything, and ask for dry runs
    #[value(alias = "read_only")]
    ReadOnly,
    /// Everything
    Admin,
}

impl Command {
    pub async fn run(self, global: &Global) -> Result<Exit> {
        let output = global.output;
        match self {
            Self::List => output.print(&global.client()?.contexts().await?, |all| list(all)),
            Self::Revoke { name } => output.print(&global.client()?.revoke_context(&name).await?, |it| {
                let names = [name.to_string()].into_iter().chain(it.also_revoked.clone());
                names.map(|name| format!("context {name} is revoked")).collect::<Vec<_>>().join("\n")
            }),
            Self::Create { name, role, ttl, file } => {
                let path = file.unwrap_or_else(|| format!("{name}.toml").into());
                let role = if matches!(role, RoleFlag::Admin) { Role::Admin } else { Role::ReadOnly };
                let view = create(global.context()?, name, role, ttl, &path).await?;
                output.print(&view, |view| format!("context {} is in {}", view.name, path.display()))
            }
        }
        .map(|()| Exit::Done)
    }
}

/// The file is opened first, so that no context is issued that could not be kept.
async fn create(
    own: Context,
    name: ContextName,
    role: Role,
    ttl: Duration,
    path: &Path,
) -> Result<ContextView> {
    let failed = || format!("cannot write {}", path.display());
    ensure!(!path.try_exists().with_context(failed)?, "{} exists\n  Choose another --file.", path.display());
    let mut file =
        NamedTempFile::new_in(std::path::absolute(path)?.with_file_name("")).with_context(failed)?;
    let key = new_key()?;
    let csr = CertificateParams::default().serialize_request(&key)?.pem()?;
    let issued = own.client()?.create_context(&ContextRequest { name, role, ttl, csr }).await?;
    let context = Context { certificate: issued.certificate, key: key.serialize_pem(), ..own };
    file.write_all(toml::to_string(&context)?.as_bytes()).with_context(failed)?;
    file.persist_noclobber(path).with_context(failed)?;
    Ok(issued.context)
}

fn list(contexts: &[ContextView]) -> String {
    let row = |it: &ContextView| {
        vec![
            it.name.clone(),
            it.role.to_string().replace('_', "-"),
            or_dash(it.issued_by.as_ref()),
            or_dash(it.expires_at.map(|at| format!("{at:.0}"))),
        ]
    };
    table(["name", "role", "issued by", "expires"], contexts.iter().map(row))
}
