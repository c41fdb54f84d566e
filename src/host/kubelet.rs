//! Reads the names of this node and its cluster from the kubelet's files.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;
use sluice_api::name::{ClusterName, NodeName};
use sluice_os::{document, file};

use crate::certificate;

pub const KUBECONFIG: &str = "var/lib/kubelet/kubeconfig";
const CERTIFICATE: &str = "var/lib/kubelet/pki/kubelet-client-current.pem";

#[derive(Deserialize)]
struct Kubeconfig {
    clusters: Vec<NamedCluster>,
}

#[derive(Deserialize)]
struct NamedCluster {
    cluster: ClusterEndpoint,
}

#[derive(Deserialize)]
struct ClusterEndpoint {
    server: String,
}

/// OpenShift calls the kubeconfig's own entry the same everywhere, so the name comes from the API's host:
/// `api-int.edge-7.example.com` gives `edge-7.example.com`.
pub fn cluster_name(root: &Path) -> Result<Option<ClusterName>> {
    let path = root.join(KUBECONFIG);
    let Some(text) = document::read_if_present(&path)? else { return Ok(None) };
    // The parser's message would quote lines that may hold a key.
    let config: Kubeconfig =
        serde_saphyr::from_str(&text).map_err(|_| anyhow!("{} is not a kubeconfig", path.display()))?;
    Ok(config.clusters.first().and_then(|entry| ClusterName::of_api_server(&entry.cluster.server)))
}

/// Reads the name from the kubelet's client certificate, since that is the name that the cluster knows.
pub fn node_name(root: &Path) -> Result<Option<NodeName>> {
    let path = root.join(CERTIFICATE);
    let Some(text) = document::read_if_present(&path)? else {
        // A new node's kubeconfig names the certificate before it is issued, and its host name may not be its name.
        let kubeconfig = document::read_if_present(&root.join(KUBECONFIG))?.unwrap_or_default();
        ensure!(
            !kubeconfig.contains(CERTIFICATE),
            "the kubelet has no certificate yet, so this node's name is not known\n  \
             It gets one when its signing request is approved. Or set `node` in agent.toml."
        );
        return Ok(None);
    };
    let certificate = certificate::read(&text).with_context(|| format!("cannot use {}", path.display()))?;
    Ok(certificate.common_name.strip_prefix("system:node:").and_then(|name| name.parse().ok()))
}

/// Returns how full the image storage may get, in percent, before the kubelet deletes the images that no pod uses.
pub fn image_gc_threshold(root: &Path) -> Result<u64> {
    #[derive(Deserialize)]
    struct KubeletConfig {
        #[serde(rename = "imageGCHighThresholdPercent")]
        threshold: Option<u64>,
    }
    let mut drop_ins = file::list(&root.join("etc/openshift/kubelet.conf.d"))?;
    drop_ins.retain(|path| path.extension().is_some_and(|it| it == "conf"));
    let mut threshold = 85;
    for path in [root.join("etc/kubernetes/kubelet.conf")].iter().chain(&drop_ins) {
        let configs: Vec<KubeletConfig> =
            document::parse_yaml(&document::read_if_present(path)?.unwrap_or_default())
                .with_context(|| format!("cannot use {}", path.display()))?;
        threshold = configs.iter().find_map(|it| it.threshold).unwrap_or(threshold);
    }
    Ok(threshold)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_come_from_the_kubelets_files() {
        let root = tempfile::tempdir().unwrap();
        assert_eq!(cluster_name(root.path()).unwrap(), None);
        std::fs::create_dir_all(root.path().join("var/lib/kubelet/pki")).unwrap();
        let kubeconfig = "clusters:\n- cluster:\n    server: https://api-int.edge-7.example.com:6443\n  name: default-cluster\n";
        std::fs::write(root.path().join(KUBECONFIG), kubeconfig).unwrap();
        let key = rcgen::KeyPair::generate().unwrap();
        let mut params = rcgen::CertificateParams::default();
        params.distinguished_name.push(rcgen::DnType::CommonName, "system:node:worker-0");
        let pem = params.self_signed(&key).unwrap().pem() + &key.serialize_pem();
        std::fs::write(root.path().join(CERTIFICATE), pem).unwrap();

        assert_eq!(cluster_name(root.path()).unwrap().unwrap().to_string(), "edge-7.example.com");
        assert_eq!(node_name(root.path()).unwrap().unwrap().to_string(), "worker-0");
    }

    #[test]
    fn a_kubelet_that_awaits_its_certificate_gives_no_name_to_guess() {
        let root = tempfile::tempdir().unwrap();
        assert_eq!(node_name(root.path()).unwrap(), None);
        std::fs::create_dir_all(root.path().join("var/lib/kubelet")).unwrap();
        let kubeconfig = format!("users:\n- user:\n    client-certificate: /{CERTIFICATE}\n");
        std::fs::write(root.path().join(KUBECONFIG), kubeconfig).unwrap();
        assert!(node_name(root.path()).unwrap_err().to_string().contains("no certificate yet"));
    }
}
