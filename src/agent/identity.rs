//! Keeps the node's name, key and certificate in one file, so that they can never disagree.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use jiff::Timestamp;
use rcgen::{CertificateParams, KeyPair, PublicKeyData};
use serde::{Deserialize, Serialize};
use sluice_api::name::NodeId;
use sluice_api::refusal::{Refusal, RefusalKind};
use sluice_api::trust::Fingerprint;
use sluice_client::{Credentials, new_key};
use sluice_executors::journal::IDENTITY_FILE;
use sluice_host::{certificate, kubelet};
use sluice_os::{document, file};

use crate::config::Config;

const VERSION: u32 = 1;

#[derive(Clone, Serialize, Deserialize)]
struct IdentityRecord {
    version: u32,
    key: String,
    enrolment: Option<Enrolment>,
    /// The node has been removed. A coordinator that is restored from an older backup would not know that.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    revoked: bool,
}

#[derive(Clone, Serialize, Deserialize)]
struct Enrolment {
    node: NodeId,
    certificate: String,
    renew_at: Timestamp,
}

fn read(path: &Path) -> Result<Option<IdentityRecord>> {
    document::read_versioned(path, VERSION)
}

pub struct Identity {
    path: PathBuf,
    node: NodeId,
    key: KeyPair,
    stored: IdentityRecord,
}

impl Identity {
    /// The first start makes the key. Once enrolled the name is kept, whatever becomes of the host name.
    pub fn open(config: &Config) -> Result<Self> {
        let path = config.state_dir.join(IDENTITY_FILE);
        let stored = match read(&path)? {
            Some(stored) => stored,
            None => {
                let stored = IdentityRecord {
                    version: VERSION,
                    key: new_key()?.serialize_pem(),
                    enrolment: None,
                    revoked: false,
                };
                file::replace(&path, &serde_json::to_vec_pretty(&stored)?, file::SECRET)?;
                stored
            }
        };
        let node = match &stored.enrolment {
            Some(Enrolment { node, .. }) => node.clone(),
            None => name(config)?,
        };
        ensure!(
            config.cluster.iter().all(|it| *it == node.cluster)
                && config.node.iter().all(|it| *it == node.name),
            "this machine is enrolled as {node}, and its configuration now gives another name\n  \
             To rename it, run `sluice node remove {node}` and delete {}.",
            path.display()
        );
        let key = KeyPair::from_pem(&stored.key)
            .with_context(|| format!("the key in {} is damaged", path.display()))?;
        Ok(Self { path, node, key, stored })
    }

    pub fn node(&self) -> &NodeId {
        &self.node
    }

    pub fn fingerprint(&self) -> Fingerprint {
        Fingerprint::of(&self.key.subject_public_key_info())
    }

    pub fn credentials(&self) -> Option<Credentials<'_>> {
        let enrolment = self.stored.enrolment.as_ref()?;
        Some(Credentials { certificate: &enrolment.certificate, key: &self.stored.key })
    }

    pub fn is_due(&self) -> bool {
        self.stored.enrolment.as_ref().is_none_or(|enrolment| enrolment.renew_at <= Timestamp::now())
    }

    pub fn renew_now(&mut self) {
        self.stored.enrolment.iter_mut().for_each(|enrolment| enrolment.renew_at = Timestamp::UNIX_EPOCH);
    }

    pub fn signing_request(&self) -> Result<String> {
        Ok(CertificateParams::default().serialize_request(&self.key)?.pem()?)
    }

    /// Stores the certificate, which is due for renewal half way through its life.
    pub fn accept(&mut self, certificate: String) -> Result<()> {
        let parsed =
            certificate::read(&certificate).context("the coordinator sent an unreadable certificate")?;
        let expires_at = parsed.expires_at.as_second();
        let now = Timestamp::now().as_second();
        // If this node's clock says that the new certificate has expired, renewing at once would not help.
        let renew_at =
            Timestamp::from_second(if expires_at > now { now.midpoint(expires_at) } else { now + 3600 })?;
        self.stored.enrolment = Some(Enrolment { node: self.node.clone(), certificate, renew_at });
        self.save();
        Ok(())
    }

    pub fn check_not_revoked(&self) -> Result<(), Refusal> {
        let error = || format!("the key of {} was revoked when the node was removed", self.node);
        let hint = || {
            format!(
                "To enrol this machine again, stop its agent, delete {}, and start it.",
                self.path.display()
            )
        };
        if self.stored.revoked { Err(Refusal::new(RefusalKind::Forbidden, error(), hint())) } else { Ok(()) }
    }

    pub fn record_revocation(&mut self) {
        self.stored.revoked = true;
        self.save();
    }

    /// A failure is only logged: the agent goes on from memory, and the coordinator can repeat what it said.
    fn save(&self) {
        let text = serde_json::to_vec_pretty(&self.stored).map_err(Into::into);
        if let Err(error) = text.and_then(|text| file::replace(&self.path, &text, file::SECRET)) {
            tracing::error!("{error:#}");
        }
    }
}

fn name(config: &Config) -> Result<NodeId> {
    let cluster = match config.cluster.clone() {
        Some(cluster) => cluster,
        None => kubelet::cluster_name(&config.root)?.context(
            "the cluster's name is not in the kubelet's kubeconfig\n  Set `cluster` in agent.toml.",
        )?,
    };
    let name =
        match config.node.clone().map_or_else(|| kubelet::node_name(&config.root), |name| Ok(Some(name)))? {
            Some(name) => name,
            None => {
                let host = nix::unistd::gethostname().context("cannot read the host name")?;
                host.to_string_lossy()
                    .to_lowercase()
                    .parse()
                    .map_err(|error| anyhow!("{error}\n  Set `node` in agent.toml."))?
            }
        };
    Ok(NodeId { cluster, name })
}

#[test]
fn every_released_format_opens_whole_and_a_newer_one_is_left_untouched() {
    sluice_formats::assert_opens("identity", "identity.json", |dir| read(&dir.join("identity.json")));
}
