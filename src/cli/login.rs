//! `sluice login` trades the user's login on the hub cluster for a short-lived context.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context as _, Result, ensure};
use clap::Args;
use serde::Serialize;
use sluice_api::admin::{ContextView, LoginRequest};
use sluice_api::grant::USER_PREFIX;
use sluice_client::context::{Context, VERSION};
use sluice_client::{Client, Endpoint, new_key};
use sluice_host::{certificate, program};
use sluice_node::output::or_dash;
use sluice_node::{Exit, Global};
use sluice_os::document;
use sluice_os::proxy::ProxySettings;

use crate::context::signing_request;
use crate::install::input;

#[derive(Args)]
pub struct Login {
    /// The coordinator's address; may be repeated [default: that of the last login]
    #[arg(long, value_name = "URL", value_parser = input::coordinator, requires = "ca_file")]
    coordinator: Vec<Endpoint>,
    /// The CA that vouches for the coordinator, which the token is sent to
    #[arg(long, value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// Read the token from standard input, instead of asking `oc whoami --show-token`
    #[arg(long)]
    token_stdin: bool,
}

#[derive(Serialize)]
struct LoggedIn {
    #[serde(flatten)]
    context: ContextView,
    #[serde(skip_serializing_if = "Option::is_none")]
    dashboard: Option<String>,
}

impl Login {
    pub async fn run(self, global: &Global) -> Result<Exit> {
        let path = global
            .context
            .clone()
            .or_else(Context::usual_path)
            .context("there is no home folder\n  Give --context.")?;
        let last = last_login(&path)?;
        let first_time = "there is no earlier login\n  Give --coordinator and --ca-file.";
        let ca = match &self.ca_file {
            Some(file) => input::ca_certificates(&document::read_text(file)?)
                .with_context(|| format!("cannot use {} as the CA", file.display()))?,
            None => last.as_ref().context(first_time)?.ca.clone(),
        };
        let coordinators = if self.coordinator.is_empty() {
            last.context(first_time)?.coordinators
        } else {
            self.coordinator
        };

        let key = new_key()?;
        let request = LoginRequest { token: token(self.token_stdin)?, csr: signing_request(&key)? };
        let issued = Client::new(coordinators.clone(), &ca, None, &ProxySettings::of_process())?
            .log_in(&request)
            .await?;
        let path = std::path::absolute(path)?;
        DirBuilder::new().recursive(true).mode(0o700).create(path.with_file_name(""))?;
        let context = Context {
            version: VERSION,
            coordinators,
            ca,
            certificate: issued.certificate,
            key: key.serialize_pem(),
        };
        // Renewing takes the login off any CA that has been replaced since the last one.
        let context = crate::context::renewed(context).await?;
        context.save(&path)?;
        // The login has worked, whether or not the coordinator serves a dashboard.
        let dashboard = context.client()?.dashboard_link().await.ok().map(|link| link.url);
        global.output.print(&LoggedIn { context: issued.context, dashboard }, describe).map(|()| Exit::Done)
    }
}

/// A key context may be the only copy of an admin's key, so it is never overwritten.
fn last_login(path: &Path) -> Result<Option<Context>> {
    let Some(context) = path.try_exists()?.then(|| Context::load(path)).transpose()? else { return Ok(None) };
    ensure!(
        certificate::read(&context.certificate)?.common_name.starts_with(&format!("context:{USER_PREFIX}")),
        "{} holds a key context, which a login would replace\n  Move it away, or name another file with --context.",
        path.display()
    );
    Ok(Some(context))
}

fn token(is_on_stdin: bool) -> Result<String> {
    let text = match is_on_stdin {
        true => document::read_up_to(std::io::stdin(), Path::new("standard input"), 1)?,
        false => program::run(Command::new("oc").args(["whoami", "--show-token"])).map_err(|error| {
            anyhow::anyhow!(
                "{error:#}\n  Run `oc login` against the hub cluster, or give a token with --token-stdin."
            )
        })?,
    };
    Ok(text.trim().into())
}

fn describe(LoggedIn { context, dashboard }: &LoggedIn) -> String {
    let grants = Vec::from_iter(context.grants.iter().map(ToString::to_string)).join("; ");
    let until = or_dash(context.expires_at.map(|at| format!("{at:.0}")));
    let link = dashboard.as_ref().map(|url| format!("\nThis link opens the dashboard in one browser: {url}"));
    format!("logged in as {} until {until}: {grants}{}", context.name, link.unwrap_or_default())
}
