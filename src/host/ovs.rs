//! Reads and changes Open vSwitch through the host's own `ovs-vsctl`.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::de::StrRead;
use sluice_os::document;

use crate::program;

/// One of these links exists if the kernel's datapath or the one in user space is in use.
pub const DATAPATHS: [&str; 2] = ["ovs-system", "ovs-netdev"];
pub const GENEVE_PORT: u16 = 6081;
const RUN: &str = "run/openvswitch";

#[derive(Debug)]
pub struct Interface {
    pub name: String,
    pub bridge: String,
    /// The type is empty for an ordinary kernel link.
    pub kind: String,
    pub mtu_request: Option<u64>,
    pub external_ids: BTreeMap<String, String>,
    pub options: BTreeMap<String, String>,
}

impl Interface {
    pub fn is_system(&self) -> bool {
        ["", "system"].contains(&self.kind.as_str())
    }

    /// Says whether Open vSwitch would undo an MTU that was set through netlink.
    pub fn owns_mtu(&self) -> bool {
        self.kind == "internal" || self.mtu_request.is_some()
    }

    pub fn tunnel_port(&self) -> Option<u16> {
        let usual = match self.kind.as_str() {
            "geneve" => GENEVE_PORT,
            "vxlan" => 4789,
            _ => return None,
        };
        Some(self.options.get("dst_port").and_then(|port| port.parse().ok()).unwrap_or(usual))
    }

    pub fn has_ipsec(&self) -> bool {
        ["remote_name", "remote_cert", "psk"].iter().any(|key| self.options.contains_key(*key))
    }
}

/// This is Open vSwitch's database at one moment.
#[derive(Debug, Default)]
pub struct Switch {
    run_dir: PathBuf,
    pub interfaces: Vec<Interface>,
    /// OVN's tunnels start from this address.
    pub encap_ip: Option<IpAddr>,
}

#[derive(Deserialize)]
struct Table<Row> {
    data: Vec<Row>,
}

/// OVSDB writes a UUID as `["uuid", ID]`, a map as `["map", PAIRS]` and a set as `["set", ELEMENTS]`.
#[derive(Deserialize)]
struct Tagged<T>(IgnoredAny, T);

type Uuid = Tagged<String>;
type Pairs = Tagged<Vec<(String, String)>>;

/// A set of one is written as its element.
#[derive(Deserialize)]
#[serde(untagged)]
enum OvsdbSet<T> {
    Many(Tagged<Vec<T>>),
    One(T),
}

impl<T> OvsdbSet<T> {
    fn elements(&self) -> &[T] {
        match self {
            Self::Many(Tagged(_, all)) => all,
            Self::One(only) => std::slice::from_ref(only),
        }
    }
}

/// ovs-vsctl prints one JSON document for each table.
fn next_table<Row: DeserializeOwned>(printed: &mut serde_json::Deserializer<StrRead>) -> Result<Vec<Row>> {
    match Table::deserialize(printed) {
        Err(error) if error.is_eof() => bail!("ovs-vsctl printed too little"),
        table => Ok(table?.data),
    }
}

async fn vsctl(run_dir: &Path, arguments: &[&str]) -> Result<String> {
    let mut command = Command::new("ovs-vsctl");
    command
        .arg(format!("--db=unix:{}", run_dir.join("db.sock").display()))
        .arg("--timeout=5")
        .args(arguments);
    tokio::task::spawn_blocking(move || program::run(&mut command)).await?
}

impl Switch {
    pub async fn read(root: &Path) -> Result<Self> {
        const QUERY: &str = "--format=json -- --columns=name,ports list Bridge -- --columns=_uuid,interfaces list Port \
            -- --columns=_uuid,name,type,mtu_request,external_ids,options list Interface \
            -- --columns=external_ids list Open_vSwitch";
        let run_dir = root.join(RUN);
        let printed = vsctl(&run_dir, &Vec::from_iter(QUERY.split_whitespace())).await;
        let printed = printed.context("Open vSwitch's ovsdb-server does not answer")?;
        Self::parse(run_dir, &printed)
    }

    fn parse(run_dir: PathBuf, printed: &str) -> Result<Self> {
        let printed = &mut serde_json::Deserializer::from_str(printed);
        let bridges: Vec<(String, OvsdbSet<Uuid>)> = next_table(printed)?;
        let ports: Vec<(Uuid, OvsdbSet<Uuid>)> = next_table(printed)?;
        let interfaces: Vec<(Uuid, String, String, OvsdbSet<u64>, Pairs, Pairs)> = next_table(printed)?;
        let own: Vec<(Pairs,)> = next_table(printed)?;

        let (mut bridge_of, mut port_of) = (BTreeMap::new(), BTreeMap::new());
        for (bridge, ports) in &bridges {
            bridge_of.extend(ports.elements().iter().map(|Tagged(_, port)| (port, bridge)));
        }
        for (Tagged(_, port), interfaces) in &ports {
            port_of.extend(interfaces.elements().iter().map(|Tagged(_, interface)| (interface, port)));
        }
        let interfaces = interfaces.into_iter().filter_map(|row| {
            let (Tagged(_, id), name, kind, mtu_request, Tagged(_, external_ids), Tagged(_, options)) = row;
            Some(Interface {
                name,
                bridge: bridge_of.get(port_of.get(&id)?)?.to_string(),
                kind,
                mtu_request: mtu_request.elements().first().copied(),
                external_ids: external_ids.into_iter().collect(),
                options: options.into_iter().collect(),
            })
        });
        let encap = own.into_iter().flat_map(|(Tagged(_, ids),)| ids).find(|(key, _)| key == "ovn-encap-ip");
        let encap_ip = encap.and_then(|(_, ips)| ips.split(',').next()?.trim().parse().ok());
        Ok(Self { run_dir, interfaces: interfaces.collect(), encap_ip })
    }

    pub fn interface(&self, name: &str) -> Option<&Interface> {
        self.interfaces.iter().find(|interface| interface.name == name)
    }

    /// The database answers even while ovs-vswitchd is down, so that daemon is checked separately.
    pub fn check_running(&self) -> Result<()> {
        let connect = || {
            let pid = document::read_text(&self.run_dir.join("ovs-vswitchd.pid"))?;
            anyhow::Ok(UnixStream::connect(self.run_dir.join(format!("ovs-vswitchd.{}.ctl", pid.trim())))?)
        };
        connect().map(drop).context("Open vSwitch's ovs-vswitchd is not running")
    }

    /// An impossible size is accepted and ignored, so the caller reads the link back.
    pub async fn request_mtu(&self, name: &str, mtu: u32) -> Result<()> {
        vsctl(&self.run_dir, &["--", "set", "Interface", name, &format!("mtu_request={mtu}")]).await.map(drop)
    }
}

#[test]
fn sets_of_none_one_and_many_are_read() {
    let printed = r#"{"data":[["br-ex",["set",[["uuid","p1"],["uuid","p2"]]]]],"headings":["name","ports"]}
        {"data":[[["uuid","p1"],["uuid","i1"]],[["uuid","p2"],["uuid","i2"]]]}
        {"data":[[["uuid","i1"],"br-ex","internal",9000,["map",[]],["map",[]]],
                 [["uuid","i2"],"tunnel","geneve",["set",[]],["map",[]],["map",[["dst_port","7000"]]]]]}
        {"data":[[["map",[["ovn-encap-ip","192.0.2.1, 192.0.2.2"]]]]]}"#;
    let switch = Switch::parse(PathBuf::new(), printed).unwrap();
    let found = switch.interfaces.iter().map(|it| (it.bridge.as_str(), it.mtu_request, it.tunnel_port()));
    assert_eq!(Vec::from_iter(found), [("br-ex", Some(9000), None), ("br-ex", None, Some(7000))]);
    assert_eq!(switch.encap_ip, "192.0.2.1".parse().ok());
    assert!(Switch::parse(PathBuf::new(), printed.lines().next().unwrap()).is_err());
}
