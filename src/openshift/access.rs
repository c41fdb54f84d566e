//! This module connects to a cluster, with the credentials that the coordinator keeps or with those on a node.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use sluice_api::cluster::Access;
use sluice_os::document;

pub(crate) const TIMEOUT: Duration = Duration::from_secs(5);
pub const NODE_ADMIN: &str =
    "etc/kubernetes/static-pod-resources/kube-apiserver-certs/secrets/node-kubeconfigs/lb-ext.kubeconfig";

/// The parser's own message is dropped, because it would quote lines that may hold a key.
fn parse(text: &str) -> Result<Kubeconfig> {
    Kubeconfig::from_yaml(text).map_err(|_| anyhow!("it is not a kubeconfig"))
}

/// Parses a kubeconfig that OpenShift wrote. The way round through JSON spares the node's program a large YAML reader
/// for kube's types.
fn parse_generated(text: &str) -> Result<Kubeconfig> {
    let json = serde_saphyr::from_str(text).ok().and_then(|json| serde_json::from_value(json).ok());
    json.context("it is not a kubeconfig")
}

/// Keeps only the current context, and embeds the files that it names. `locate` says where such a file is.
fn flatten(mut config: Kubeconfig, locate: impl Fn(&Path) -> std::path::PathBuf) -> Result<Kubeconfig> {
    config.contexts.retain(|context| Some(&context.name) == config.current_context.as_ref());
    let context =
        config.contexts.first().and_then(|it| it.context.clone()).context("it has no current context")?;
    config.clusters.retain(|cluster| cluster.name == context.cluster);
    config.auth_infos.retain(|user| Some(&user.name) == context.user.as_ref());

    let read =
        |path: Option<String>| path.map(|path| document::read_text(&locate(Path::new(&path)))).transpose();
    let embed = |path| anyhow::Ok(read(path)?.map(|text| BASE64_STANDARD.encode(text)));
    for cluster in config.clusters.iter_mut().filter_map(|it| it.cluster.as_mut()) {
        let ca = embed(cluster.certificate_authority.take())?;
        cluster.certificate_authority_data = cluster.certificate_authority_data.take().or(ca);
    }
    for user in config.auth_infos.iter_mut().filter_map(|it| it.auth_info.as_mut()) {
        let (certificate, key) = (embed(user.client_certificate.take())?, embed(user.client_key.take())?);
        user.client_certificate_data = user.client_certificate_data.take().or(certificate);
        user.client_key_data = user.client_key_data.take().or(key.map(Into::into));
        user.token = read(user.token_file.take())?.map(|token| token.trim().into()).or(user.token.take());
    }
    check_self_contained(&config)?;
    Ok(config)
}

/// The coordinator must never read a file or run a program because a kubeconfig says so.
fn check_self_contained(config: &Kubeconfig) -> Result<()> {
    let mut clusters = config.clusters.iter().filter_map(|it| it.cluster.as_ref());
    let mut names_a_file = clusters.any(|cluster| cluster.certificate_authority.is_some());
    for user in config.auth_infos.iter().filter_map(|it| it.auth_info.as_ref()) {
        if user.exec.is_some() || user.auth_provider.is_some() {
            bail!(
                "it signs in through a plugin, which the coordinator will not run\n  Use a service account's token, or a client certificate."
            );
        }
        names_a_file |=
            user.client_certificate.is_some() || user.client_key.is_some() || user.token_file.is_some();
    }
    ensure!(!names_a_file, "it names files, and must embed them");
    Ok(())
}

/// Reads an administrator's kubeconfig, to be sent to the coordinator.
pub fn from_file(path: &Path) -> Result<Access> {
    let config = parse(&document::read_text(path)?)
        .and_then(|config| flatten(config, |named| path.with_file_name("").join(named)));
    let config = config.with_context(|| format!("cannot use {}", path.display()))?;
    Ok(Access::Kubeconfig { text: serde_json::to_string(&config)? })
}

async fn resolve(config: Kubeconfig) -> Result<Config> {
    check_self_contained(&config)?;
    Config::from_custom_kubeconfig(config, &KubeConfigOptions::default())
        .await
        .context("the kubeconfig is unusable")
}

fn client(mut config: Config) -> Result<Client> {
    config.connect_timeout = Some(TIMEOUT);
    // kube would retry a refused eviction in silence, and the drain has to report the refusal.
    config.default_retry = false;
    Client::try_from(config).context("the credentials are unusable")
}

/// Returns a client and the API server's address.
pub async fn connect(access: &Access) -> Result<(Client, String)> {
    let config = match access {
        Access::Kubeconfig { text } => resolve(parse(text)?).await?,
        Access::InCluster => Config::incluster().context("the coordinator is not running in a pod")?,
    };
    let server = config.cluster_url.to_string();
    Ok((client(config)?, server))
}

/// The kubeconfig is read each time, since both it and its certificate rotate. Returns `None` if it does not exist.
pub async fn connect_from_node(root: &Path, kubeconfig: &str) -> Result<Option<Client>> {
    let path = root.join(kubeconfig);
    let Some(text) = document::read_if_present(&path)? else { return Ok(None) };
    let locate = |named: &Path| match named.strip_prefix("/") {
        Ok(within) => root.join(within),
        Err(_) => path.with_file_name("").join(named),
    };
    let config = parse_generated(&text).and_then(|config| flatten(config, locate));
    let config = config.with_context(|| format!("cannot use {}", path.display()))?;
    client(resolve(config).await?).map(Some)
}

/// Puts a time limit on a request, and gives its error in the API server's own words.
pub async fn ask<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T> {
    tokio::time::timeout(TIMEOUT, request)
        .await
        .map_err(|_| anyhow!("no answer in {} s", TIMEOUT.as_secs()))?
        .map_err(explain)
}

/// The API server has answered with this error.
#[derive(Debug)]
pub struct ApiError {
    pub code: u16,
    pub message: String,
}

impl std::fmt::Display for ApiError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for ApiError {}

pub(crate) fn explain(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) if status.code == 401 => {
            anyhow!("the credentials are wrong or have expired")
        }
        kube::Error::Api(status) => ApiError { code: status.code, message: status.message }.into(),
        other => anyhow!("{}", anyhow!(other).root_cause()),
    }
}
