//! The data sources give the fleet's nodes, and one kubelet config.

use anyhow::{Result, bail};
use serde_json::{Value, json};
use sluice_api::admin::{NodeFilter, NodeView};
use sluice_api::kinds::mtu::Network;
use sluice_api::kinds::pids::KubeletConfig;
use sluice_api::name::{ClusterName, ConfigName};
use sluice_client::Client;

use crate::protocol::{Attribute, Schema};
use crate::value::Attributes;

const NODES: &str = "sluice_nodes";
const KUBELETCONFIG: &str = "sluice_kubeletconfig";

pub fn schemas() -> [(String, Schema); 2] {
    let text = || json!("string");
    let node = json!({
        "cluster": "string", "name": "string", "state": "string", "pool": "string", "labels": ["map", "string"],
        "agent_version": "string", "machine_mtu": "number", "overlay_mtu": "number", "pod_pids_limit": "number",
        "upgrade_state": "string", "problems": ["list", "string"],
    });
    let nodes = vec![
        Attribute::optional("cluster", text(), "Take only this cluster's nodes"),
        Attribute::optional("pool", text(), "Take only this pool's nodes"),
        Attribute::computed("nodes", json!(["list", ["object", node]]), "The nodes, by cluster and name"),
    ];
    let config = vec![
        Attribute::optional("cluster", text(), "The cluster; leave it out for a config that spans clusters"),
        Attribute {
            computed: true,
            ..Attribute::optional("name", text(), "The name, if the cluster has several configs")
        },
        Attribute::computed("id", text(), "CLUSTER/NAME"),
        Attribute::computed(
            "pod_pids_limit",
            json!("number"),
            "How many processes and threads one pod may have",
        ),
        Attribute::computed(
            "pools",
            json!(["list", "string"]),
            "The pools that it covers; none stands for all workers",
        ),
    ];
    [
        (NODES.into(), Schema::new("The nodes of the fleet", nodes)),
        (KUBELETCONFIG.into(), Schema::new("A pod PID limit", config)),
    ]
}

fn describe(node: &NodeView) -> Value {
    let facts = node.facts.as_deref();
    let mtu = |network| facts.and_then(|it| it.network.mtu(network));
    json!({
        "cluster": node.cluster, "name": node.name, "state": node.state, "pool": node.pool, "labels": node.labels,
        "agent_version": facts.map(|it| &it.agent_version),
        "machine_mtu": mtu(Network::Machine),
        "overlay_mtu": mtu(Network::Overlay),
        "pod_pids_limit": facts.and_then(|it| it.pids.effective()),
        "upgrade_state": facts.map(|it| it.upgrade.state),
        "problems": node.problems,
    })
}

pub async fn read(client: &Client, name: &str, mut given: Attributes) -> Result<Attributes> {
    match name {
        NODES => {
            let nodes = client.nodes(&given.parse::<NodeFilter>()?).await?;
            given.set("nodes", Vec::from_iter(nodes.iter().map(describe)));
            Ok(given)
        }
        KUBELETCONFIG => {
            let keys = json!([given.get("cluster"), given.get("name")]);
            let (cluster, name): (Option<ClusterName>, Option<ConfigName>) = serde_json::from_value(keys)?;
            if cluster.is_none() && name.is_none() {
                bail!("no config was chosen\n  Give `cluster`, `name` or both.");
            }
            let config = client.kubelet_config(cluster.as_ref(), name.as_ref()).await?.config.value;
            let mut found = Attributes::of(json!(config));
            found.set("id", KubeletConfig::path(config.cluster.as_ref(), &config.name));
            Ok(found)
        }
        other => bail!("there is no data source {other}"),
    }
}
