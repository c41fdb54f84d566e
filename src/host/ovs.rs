//! Open vSwitch, through the host's own `ovs-vsctl`.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde_json::Value;
use sluice_os::document;

use crate::program;

/// The links by which the kernel's datapath and the one in user space show themselves.
pub const DATAPATHS: [&str; 2] = ["ovs-system", "ovs-netdev"];
pub const GENEVE_PORT: u16 = 6081;
const RUN: &str = "run/openvswitch";

#[derive(Debug)]
pub struct Interface {
    pub name: String,
    pub bridge: String,
    /// Empty for a link of the kernel's own.
    pub kind: String,
    pub mtu_request: Option<u64>,
    pub external_ids: BTreeMap<String, String>,
    pub options: BTreeMap<String, String>,
}

impl Interface {
    pub fn is_system(&self) -> bool {
        ["", "system"].contains(&self.kind.as_str())
    }

    /// Open vSwitch would undo a change made by netlink.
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

/// The database at one moment.
#[derive(Debug, Default)]
pub struct Switch {
    run_dir: PathBuf,
    pub interfaces: Vec<Interface>,
    /// Where OVN's tunnels start.
    pub encap_ip: Option<IpAddr>,
}

#[derive(Deserialize)]
struct Table {
    data: Vec<Vec<Value>>,
}

/// A set of one is written as its element.
fn set(cell: &Value) -> &[Value] {
    cell[1].as_array().filter(|_| cell[0] == "set").map_or(std::slice::from_ref(cell), Vec::as_slice)
}

fn text(cell: &Value) -> String {
    cell.as_str().or(cell[1].as_str()).unwrap_or_default().into()
}

fn map(cell: &Value) -> BTreeMap<String, String> {
    cell[1].as_array().into_iter().flatten().map(|pair| (text(&pair[0]), text(&pair[1]))).collect()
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
        let tables =
            serde_json::Deserializer::from_str(&printed).into_iter().collect::<Result<Vec<Table>, _>>()?;
        let [bridges, ports, interfaces, own] = &tables[..] else { bail!("ovs-vsctl printed too little") };
        let parents = |table: &Table| -> BTreeMap<String, String> {
            let rows = table.data.iter().filter_map(|row| row.first().zip(row.get(1)));
            rows.flat_map(|(parent, children)| set(children).iter().map(|it| (text(it), text(parent))))
                .collect()
        };
        let (bridge_of, port_of) = (parents(bridges), parents(ports));
        let interfaces = interfaces.data.iter().filter_map(|row| {
            let [id, name, kind, request, external_ids, options] = &row[..] else { return None };
            Some(Interface {
                name: text(name),
                bridge: bridge_of.get(port_of.get(&text(id))?)?.clone(),
                kind: text(kind),
                mtu_request: request.as_u64(),
                external_ids: map(external_ids),
                options: map(options),
            })
        });
        let encap = own.data.iter().flatten().find_map(|ids| map(ids).remove("ovn-encap-ip"));
        let encap_ip = encap.and_then(|ips| ips.split(',').next()?.trim().parse().ok());
        Ok(Self { run_dir, interfaces: interfaces.collect(), encap_ip })
    }

    pub fn interface(&self, name: &str) -> Option<&Interface> {
        self.interfaces.iter().find(|interface| interface.name == name)
    }

    /// The database answers even while nothing acts on it.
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
