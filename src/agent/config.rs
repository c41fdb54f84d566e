//! Reads `agent.toml`, and the drop-ins in `agent.toml.d` beside it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use serde::Deserialize;
use sluice_api::name::{ClusterName, Labels, NodeName};
use sluice_client::{AGENT_SOCKET, Endpoint};
use sluice_executors::journal::Journal;
use sluice_executors::{Environment, Executors, NetworkConfig};
use sluice_os::{document, file};

pub const DEFAULT_PATH: &str = "/etc/sluice/agent.toml";

#[derive(Debug)]
pub struct Config {
    pub path: PathBuf,
    pub coordinators: Vec<Endpoint>,
    pub ca_file: PathBuf,
    pub join_token_file: Option<PathBuf>,
    pub cluster: Option<ClusterName>,
    pub node: Option<NodeName>,
    pub state_dir: PathBuf,
    pub socket: PathBuf,
    pub root: PathBuf,
    pub labels: Labels,
    pub network: NetworkConfig,
}

/// Each file is parsed into its own fragment, so that an error can name its file and line.
#[derive(Default, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
struct Fragment {
    /// The agent tries these `https://` addresses in turn. It needs at least one.
    #[cfg_attr(test, schemars(with = "Option<Vec<String>>"))]
    coordinators: Option<Vec<Endpoint>>,
    /// This file holds the coordinator's CA. The default is `ca.crt` beside the configuration. The agent learns of
    /// later CAs by itself.
    ca_file: Option<PathBuf>,
    /// This file holds a join token. The agent reads it at each try, so it can be supplied late.
    join_token_file: Option<PathBuf>,
    /// This names the node's cluster. The default is the API's host in the kubelet's kubeconfig, less `api-int.` or
    /// `api.`.
    cluster: Option<ClusterName>,
    /// This names the node, until it has enrolled. The default is the name in the kubelet's certificate, or else the
    /// host name.
    node: Option<NodeName>,
    /// This folder holds the key and the journal. The default is `/var/lib/sluice`.
    state_dir: Option<PathBuf>,
    /// This is the status socket. The default is `/run/sluice/agent.sock`.
    socket: Option<PathBuf>,
    /// Host files are sought under this folder, by default `/`. It does not apply to the other paths here, or to pods'
    /// namespaces.
    root: Option<PathBuf>,
    /// The node asks for this table of labels when it enrols. Later, `sluice node label` changes them.
    labels: Labels,
    /// The agent finds these by itself, and `sluice status` shows what it has found.
    network: NetworkFragment,
}

#[derive(Default, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
struct NetworkFragment {
    /// This link carries the machine network. The default is the link under the tunnel or with OVN's address, or else
    /// that of the default route.
    machine_interface: Option<String>,
    /// These links carry the pod network, and `[]` means that there is none. The default is `ovn-k8s-mp0`, or else the
    /// one tunnel and its bridge.
    overlay_interfaces: Option<Vec<String>>,
    /// Pods' namespaces are sought in these folders, as the agent and then CRI-O see them, and last in `/proc`. The
    /// default is `/run/netns`.
    pod_namespace_dirs: Option<Vec<PathBuf>>,
}

impl Config {
    pub fn load(path: &Path) -> Result<Self> {
        let config = Self::merge(path, true)?;
        ensure!(
            !config.coordinators.is_empty(),
            "{} names no coordinator\n  Add a line such as: coordinators = [\"https://192.0.2.254:7443\"]",
            path.display()
        );
        Ok(config)
    }

    /// Does not insist on the default file, since deleting the MachineConfig removes it and leaves the drop-ins.
    pub fn load_what_is_left(path: &Path) -> Result<Self> {
        Self::merge(path, path != Path::new(DEFAULT_PATH) || path.try_exists()?)
    }

    pub fn executors(&self, journal: Arc<Journal>) -> Executors {
        Executors::new(&Environment {
            config_path: self.path.clone(),
            root: self.root.clone(),
            state_dir: self.state_dir.clone(),
            network: self.network.clone(),
            journal,
        })
    }

    /// A later file wins key by key, and labels add up.
    fn merge(path: &Path, reads_main: bool) -> Result<Self> {
        let paths =
            reads_main.then(|| path.to_owned()).into_iter().chain(drop_ins(&path.with_added_extension("d"))?);
        let files = paths.map(|path| document::read_toml(&path)).collect::<Result<Vec<Fragment>>>()?;
        macro_rules! last {
            ($($key:ident).+) => {
                files.iter().rev().find_map(|file| file.$($key).+.clone())
            };
        }
        let labels =
            files.iter().try_fold(Labels::default(), |labels, file| labels.edited(&file.labels, &[]));
        let root: PathBuf = last!(root).unwrap_or("/".into());
        let socket: PathBuf = last!(socket).unwrap_or(AGENT_SOCKET.into());
        Ok(Self {
            path: path.into(),
            coordinators: last!(coordinators).unwrap_or_default(),
            ca_file: last!(ca_file).unwrap_or(path.with_file_name("ca.crt")),
            join_token_file: last!(join_token_file),
            cluster: last!(cluster),
            node: last!(node),
            state_dir: last!(state_dir).unwrap_or("/var/lib/sluice".into()),
            socket: socket.clone(),
            root: root.clone(),
            labels: labels.map_err(|error| anyhow!("{}: {error}", path.display()))?,
            network: NetworkConfig {
                root,
                socket: std::path::absolute(socket)?,
                machine_interface: last!(network.machine_interface),
                overlay_interfaces: last!(network.overlay_interfaces),
                pod_namespace_dirs: last!(network.pod_namespace_dirs).unwrap_or(vec!["/run/netns".into()]),
            },
        })
    }
}

/// Hidden files are skipped, because editors leave them behind.
fn drop_ins(dir: &Path) -> Result<Vec<PathBuf>> {
    let mut paths = file::list(dir)?;
    paths.retain(|path| {
        let name = path.file_name().and_then(|name| name.to_str());
        name.is_some_and(|it| it.ends_with(".toml") && !it.starts_with('.'))
    });
    Ok(paths)
}

#[test]
fn the_committed_reference_is_current() {
    use sluice_formats::manual;
    let settings = schemars::generate::SchemaSettings::default().with(|it| it.inline_subschemas = true);
    let schema = settings.into_generator().into_root_schema_for::<Fragment>();
    manual::assert_section_is_committed(
        "docs/reference/configuration.md",
        "agent",
        &manual::keys(schema.as_value(), ""),
    );
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAIN: &str =
        "coordinators = [\"https://192.0.2.254:7443\"]\nnode = \"a\"\n[labels]\npool = \"a\"\nrack = \"1\"\n";

    fn load(main: &str, drop_ins: &[(&str, &str)]) -> Result<Config> {
        let dir = tempfile::tempdir().unwrap();
        std::fs::create_dir(dir.path().join("agent.toml.d")).unwrap();
        std::fs::write(dir.path().join("agent.toml"), main).unwrap();
        for (name, text) in drop_ins {
            std::fs::write(dir.path().join("agent.toml.d").join(name), text).unwrap();
        }
        Config::load(&dir.path().join("agent.toml"))
    }

    #[test]
    fn later_drop_ins_win_and_labels_add_up() {
        let drop_ins = [
            ("20.toml", "node = \"c\""),
            ("10.toml", "node = \"b\"\nlabels.pool = \"b\""),
            ("30.toml~", "?"),
        ];
        let config = load(MAIN, &drop_ins).unwrap();
        assert_eq!(config.node.unwrap().to_string(), "c");
        assert_eq!(config.labels.to_string(), "pool=b,rack=1");
    }

    #[test]
    fn an_unknown_key_is_named_with_its_file_and_line() {
        let error = load(MAIN, &[("10.toml", "# note\n[network]\nmachine_iface = \"eth0\"\n")])
            .unwrap_err()
            .to_string();
        assert!(error.contains("10.toml, line 3") && error.contains("machine_iface"), "{error}");
    }

    #[test]
    fn a_file_saved_on_windows_reads_the_same() {
        let config = load(&format!("\u{feff}{}", MAIN.replace('\n', "\r\n")), &[]).unwrap();
        assert_eq!(config.labels.to_string(), "pool=a,rack=1");
    }
}
