//! This module finds the management cluster as kubectl would.

use std::env;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use kube::client::AuthError;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};

const READ_TIMEOUT: Duration = Duration::from_secs(60);

/// `kube::Config::infer` differs from kubectl: it gives up on a list that names a missing file, and takes the
/// pod's own cluster when a kubeconfig is broken.
pub async fn connect(file: Option<&Path>, context: Option<String>) -> Result<Client> {
    let files = file.map_or_else(usual_files, |file| vec![file.into()]);
    let mut config = if files.is_empty() {
        Config::incluster().ok().filter(|_| context.is_none()).context(
            "no kubeconfig says where the management cluster is\n  \
             Give one with --kubeconfig or KUBECONFIG, or save it as ~/.kube/config.",
        )?
    } else {
        let mut merged = Kubeconfig::default();
        for file in files {
            merged = Kubeconfig::read_from(&file).and_then(|next| merged.merge(next)).map_err(|error| {
                // The error's later lines quote the file, which holds keys.
                let cause = error.to_string().lines().next().unwrap_or_default().to_owned();
                anyhow!("cannot use the kubeconfig {}: {cause}", file.display())
            })?;
        }
        let options = KubeConfigOptions { context, ..KubeConfigOptions::default() };
        Config::from_custom_kubeconfig(merged, &options).await.map_err(|error| {
            anyhow!(
                "cannot use the kubeconfig: {error}\n  \
                 `kubectl config get-contexts` shows its contexts. Choose one with --kube-context."
            )
        })?
    };
    config.read_timeout = Some(READ_TIMEOUT);
    let client = Client::try_from(config).map_err(|error| match error {
        // The plugin's standard output is left out, because it may hold a token.
        kube::Error::Auth(AuthError::AuthExecRun { cmd, out }) => {
            anyhow!("{cmd} ended with {}: {}", out.status, String::from_utf8_lossy(&out.stderr).trim())
        }
        error => error.into(),
    });
    client.context("cannot use the kubeconfig's credentials")
}

fn usual_files() -> Vec<PathBuf> {
    let mut files: Vec<PathBuf> = match env::var_os("KUBECONFIG").filter(|list| !list.is_empty()) {
        Some(list) => env::split_paths(&list).collect(),
        None => env::home_dir().map(|home| home.join(".kube/config")).into_iter().collect(),
    };
    files.retain(|file| file.exists());
    files
}
