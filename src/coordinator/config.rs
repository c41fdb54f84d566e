//! Reads the coordinator's optional configuration file.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use humantime::format_duration;
use schemars::JsonSchema;
use serde::Deserialize;
use sluice_api::grant::{Grant, Role};
use sluice_api::name::{ClusterPattern, NodeId, PoolName};
use sluice_api::number;
use sluice_api::protocol::{LONG_POLL, LONGEST_REST, REPLY_TIMEOUT};
use sluice_client::Endpoint;
use sluice_gate::ORDER_LIFETIME;
use sluice_os::document;

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// A node's certificate is valid for this long. The agent renews it by itself.
    #[serde(with = "humantime_serde")]
    #[schemars(with = "String")]
    pub node_certificate_lifetime: Duration,
    /// A node counts as offline this long after its last request has ended.
    #[serde(with = "humantime_serde")]
    #[schemars(with = "String")]
    pub offline_after: Duration,
    /// A step that has no result by then has failed. It must exceed `revert_after` by more than 30 seconds.
    #[serde(with = "humantime_serde")]
    #[schemars(with = "String")]
    pub step_deadline: Duration,
    /// A node that has resized its links puts them back unless the coordinator acknowledges within this time.
    #[serde(with = "humantime_serde")]
    #[schemars(with = "String")]
    pub revert_after: Duration,
    /// The coordinator runs on this managed node, as `CLUSTER/NODE`. By default it is the node that shares its kernel's
    /// boot id.
    pub own_node: Option<NodeId>,
    /// This many agents may stay connected. The default is 95% of the open-file limit.
    #[serde(deserialize_with = "number::lenient")]
    pub max_connections: usize,
    /// When connections run short, idle agents stay away for this long between reports.
    #[serde(with = "humantime_serde")]
    #[schemars(with = "String")]
    pub rest_for: Duration,
    /// This many ended rollouts are kept, and as many catch-ups. The one that started first is then deleted.
    #[serde(deserialize_with = "number::lenient")]
    pub keep_rollouts: usize,
    /// Each node's record says how this many of its last rollouts went.
    #[serde(deserialize_with = "number::lenient")]
    pub keep_node_history: usize,
    /// The audit trail keeps this many changes.
    #[serde(deserialize_with = "number::lenient")]
    pub keep_audit_entries: usize,
    /// These addresses of the other coordinators go into `admin.toml`.
    #[schemars(with = "Vec<String>")]
    pub peers: Vec<Endpoint>,
    /// This file holds the key of the stored secrets. The default is the systemd credential `secrets.key`, or else that
    /// file in the state folder.
    pub secrets_key_file: Option<PathBuf>,
    /// With this table, the fleet is kept in etcd, and several coordinators can share it.
    pub etcd: Option<EtcdConfig>,
    /// This table says what `sluice login` grants.
    pub login: LoginConfig,
    /// With this table, the coordinator also serves a certificate from your own PKI.
    pub tls: Option<TlsConfig>,
    /// Each of these receivers is told when a rollout halts, ends or waits for approval.
    pub webhooks: Vec<WebhookConfig>,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct LoginConfig {
    /// A login lasts this long, and at most 24 hours.
    #[serde(with = "humantime_serde")]
    #[schemars(with = "String")]
    pub ttl: Duration,
    /// Each entry gives a role to the members of one group of the hub cluster.
    pub groups: Vec<GroupGrant>,
}

impl Default for LoginConfig {
    fn default() -> Self {
        Self { ttl: Duration::from_hours(8), groups: Vec::new() }
    }
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GroupGrant {
    /// This is the group's name.
    pub group: String,
    /// The role is `viewer`, `operator`, `approver` or `admin`.
    role: Role,
    /// The role covers these clusters. In a name, `*` stands for any characters.
    clusters: Option<Vec<ClusterPattern>>,
    /// The role covers these pools. With neither list, it covers the whole fleet.
    pools: Option<Vec<PoolName>>,
}

impl GroupGrant {
    pub fn grant(&self) -> Grant {
        Grant { role: self.role, clusters: self.clusters.clone(), pools: self.pools.clone() }
    }
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TlsConfig {
    /// This file holds the certificate and its chain.
    pub certificate_file: PathBuf,
    /// This file holds its key.
    pub key_file: PathBuf,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WebhookConfig {
    /// Messages are posted to this address.
    pub url: String,
    /// This file holds the secret that signs them, in base64.
    pub secret_file: PathBuf,
    /// This CA vouches for the receiver. By default the host's CAs do.
    pub ca_file: Option<PathBuf>,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct EtcdConfig {
    /// These are the members' `https://` addresses.
    #[schemars(with = "Vec<String>")]
    pub endpoints: Vec<Endpoint>,
    /// This CA vouches for the members.
    pub ca_file: PathBuf,
    /// The coordinator shows this client certificate.
    pub certificate_file: PathBuf,
    /// This file holds its key.
    pub key_file: PathBuf,
    /// All of Sluice's keys start with this.
    #[serde(default = "usual_prefix")]
    pub prefix: String,
    /// A silent coordinator stays the active one for this long.
    #[serde(default = "usual_lease", with = "humantime_serde")]
    #[schemars(with = "String")]
    pub lease: Duration,
    /// Old revisions are kept for this long, which is the time that a backup has to read one.
    #[serde(default = "usual_history", with = "humantime_serde")]
    #[schemars(with = "String")]
    pub history: Duration,
}

fn usual_history() -> Duration {
    Duration::from_mins(5)
}

fn usual_prefix() -> String {
    "/sluice".into()
}

fn usual_lease() -> Duration {
    Duration::from_secs(4)
}

impl Default for Config {
    fn default() -> Self {
        Self {
            node_certificate_lifetime: Duration::from_hours(30 * 24),
            offline_after: Duration::from_secs(20),
            step_deadline: Duration::from_mins(5),
            revert_after: Duration::from_mins(1),
            own_node: None,
            max_connections: usize::MAX,
            rest_for: Duration::from_mins(3),
            keep_rollouts: 500,
            keep_node_history: 10,
            keep_audit_entries: 10_000,
            peers: Vec::new(),
            secrets_key_file: None,
            etcd: None,
            login: LoginConfig::default(),
            tls: None,
            webhooks: Vec::new(),
        }
    }
}

impl Config {
    pub fn load(path: Option<&Path>) -> Result<Self> {
        let Some(path) = path else { return Ok(Self::default()) };
        let mut config: Self = document::read_toml(path)?;
        let of_etcd = config
            .etcd
            .iter_mut()
            .flat_map(|it| [&mut it.ca_file, &mut it.certificate_file, &mut it.key_file]);
        let of_tls = config.tls.iter_mut().flat_map(|it| [&mut it.certificate_file, &mut it.key_file]);
        let of_webhooks =
            config.webhooks.iter_mut().flat_map(|it| it.ca_file.iter_mut().chain([&mut it.secret_file]));
        for file in of_etcd.chain(of_tls).chain(of_webhooks).chain(&mut config.secrets_key_file) {
            *file = path.with_file_name("").join(&file);
        }
        let path = path.display();
        let logins = Duration::from_secs(1)..=Duration::from_hours(24);
        ensure!(logins.contains(&config.login.ttl), "{path}: login's ttl must be from 1 second to 24 hours");
        ensure!(
            config.login.groups.iter().all(|it| it.role != Role::Revoked),
            "{path}: a group's role must be viewer, operator, approver or admin"
        );
        let urls = BTreeSet::from_iter(config.webhooks.iter().map(|it| &it.url));
        ensure!(urls.len() == config.webhooks.len(), "{path}: two webhooks have the same url");
        for (key, span) in [
            ("node_certificate_lifetime", config.node_certificate_lifetime),
            ("offline_after", config.offline_after),
            ("step_deadline", config.step_deadline),
            ("revert_after", config.revert_after),
        ] {
            let allowed = Duration::from_secs(2)..=Duration::from_hours(3653 * 24);
            ensure!(allowed.contains(&span), "{path}: {key} must be from 2 seconds to 10 years");
        }
        let least = ORDER_LIFETIME + config.revert_after;
        ensure!(
            config.step_deadline > least,
            "{path}: step_deadline must be above {}, so that a silent node has put its links back by then\n  \
             Raise step_deadline, or lower revert_after.",
            format_duration(least)
        );
        let rests = Duration::from_secs(1)..=LONGEST_REST;
        ensure!(rests.contains(&config.rest_for), "{path}: rest_for must be from 1 second to 10 minutes");
        for (key, count) in [
            ("max_connections", config.max_connections),
            ("keep_rollouts", config.keep_rollouts),
            ("keep_node_history", config.keep_node_history),
            ("keep_audit_entries", config.keep_audit_entries),
        ] {
            ensure!(count > 0, "{path}: {key} must be 1 or more");
        }
        if let Some(etcd) = &config.etcd {
            ensure!(!etcd.endpoints.is_empty(), "{path}: etcd's `endpoints` lists no address");
            ensure!(etcd.history >= Duration::from_secs(1), "{path}: etcd's `history` must be at least 1s");
            ensure!(
                etcd.lease >= Duration::from_secs(2) && etcd.lease + REPLY_TIMEOUT < config.revert_after,
                "{path}: etcd's lease must be at least 2s, and more than 10s below revert_after\n  \
                 Otherwise nodes would undo their steps before another coordinator could take over."
            );
        }
        Ok(config)
    }

    /// A coordinator that has just taken over waits this long before it calls a node offline. An agent may be
    /// resting, or waiting for a coordinator that has frozen.
    pub fn time_to_reconnect(&self, nodes: usize) -> Duration {
        let frozen = self.etcd.as_ref().map(|_| LONG_POLL + REPLY_TIMEOUT);
        let resting = (nodes > self.idle_connections()).then_some(self.rest_for);
        self.offline_after + frozen.max(resting).unwrap_or_default()
    }

    /// A tenth of the connections are kept free for nodes that are next in line.
    pub fn idle_connections(&self) -> usize {
        self.max_connections - self.max_connections / 10
    }
}

#[test]
fn the_committed_reference_is_current() {
    use sluice_formats::manual;
    let settings = schemars::generate::SchemaSettings::default().with(|it| it.inline_subschemas = true);
    let schema = settings.into_generator().into_root_schema_for::<Config>();
    manual::assert_section_is_committed(
        "docs/reference/configuration.md",
        "coordinator",
        &manual::keys(schema.as_value(), ""),
    );
}
