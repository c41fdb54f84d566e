//! `sluice_mtu` is one cluster's MTU. Destroying it changes nothing, since a cluster always has one.

use anyhow::{Result, bail};
use serde_json::{Value, json};
use sluice_api::admin::{NodeFilter, NodeState, RolloutView};
use sluice_api::apply::Manifest;
use sluice_api::kinds::mtu::Network;
use sluice_api::kinds::mtu::request::{MtuRequest, MtuSpec};
use sluice_api::kinds::{Change, RolloutRequest, RolloutSpec};
use sluice_api::name::{ClusterName, NodeRef};
use sluice_client::Client;

use super::{Resource, Started};
use crate::protocol::Schema;
use crate::rollout;
use crate::schema::attributes_of;
use crate::value::Attributes;

pub struct Mtu;

const NETWORKS: [Network; 2] = [Network::Machine, Network::Overlay];
/// An apply file has these keys beside its `mtu` section.
const OUTER_KEYS: [&str; 3] = ["pools", "stagger", "step_deadline"];

fn rollout_spec(wanted: &Attributes) -> Result<RolloutSpec> {
    let (mut section, mut outer) = (wanted.clone(), Attributes::of(json!({"name": "terraform-plan"})));
    OUTER_KEYS.into_iter().for_each(|key| outer.set(key, section.known.remove(key)));
    Ok(RolloutSpec { mtu: Some(section.parse()?), ..outer.parse()? })
}

fn cluster(state: &Attributes) -> Result<ClusterName> {
    Ok(serde_json::from_value(state.get("cluster").clone())?)
}

/// Returns the network's size on each node that is in touch and is not skipped, after the size that late nodes get.
async fn real_sizes(client: &Client, state: &Attributes) -> Result<[Vec<u32>; 2]> {
    let cluster = cluster(state)?;
    let skipped: Vec<NodeRef> =
        serde_json::from_value::<Option<_>>(state.get("skip").clone())?.unwrap_or_default();
    let setting = client.mtu_settings().await?.into_iter().find(|it| it.cluster == cluster);
    let mut nodes = client.nodes(&NodeFilter { cluster: Some(cluster), ..NodeFilter::default() }).await?;
    nodes.retain(|node| node.state == NodeState::Online && !skipped.iter().any(|it| it.matches(&node.id())));
    Ok(NETWORKS.map(|network| {
        let set = setting.as_ref().and_then(|it| it.mtu.get(&network)).map(|mtu| mtu.get());
        set.into_iter()
            .chain(nodes.iter().filter_map(|node| node.facts.as_ref()?.network.mtu(network)))
            .collect()
    }))
}

async fn open_rollout(
    client: &Client,
    state: &Attributes,
    is_wanted: impl Fn(&Value) -> bool,
) -> Result<Option<RolloutView>> {
    let cluster = Some(cluster(state)?);
    rollout::find_open(
        client,
        |change| matches!(change, Change::Mtu(it) if it.cluster == cluster && is_wanted(&json!(it.to))),
    )
    .await
}

impl Resource for Mtu {
    const KEYS: &[&str] = &["cluster"];

    fn schema() -> Schema {
        let mut attributes = attributes_of::<MtuSpec>();
        for cluster in attributes.iter_mut().filter(|it| it.name == "cluster") {
            (cluster.required, cluster.optional, cluster.description) =
                (true, false, "The cluster to change".into());
        }
        attributes.extend(
            attributes_of::<RolloutSpec>().into_iter().filter(|it| OUTER_KEYS.contains(&it.name.as_str())),
        );
        attributes.extend([super::id(), super::timeout()]);
        Schema::new("The MTU of a cluster's machine and pod networks", attributes)
    }

    fn manifest(wanted: &Attributes) -> Result<Manifest> {
        Ok(Manifest { rollouts: vec![rollout_spec(wanted)?], ..Manifest::default() })
    }

    async fn read(client: &Client, mut state: Attributes) -> Result<Option<Attributes>> {
        let is_changing = open_rollout(client, &state, |_| true).await?.is_some();
        for (network, sizes) in NETWORKS.into_iter().zip(real_sizes(client, &state).await?) {
            let key = network.to_string();
            let Some(declared) = state.get(&key).as_u64() else { continue };
            // While a change is under way, the plan must not say that all is done.
            match sizes.into_iter().find(|size| u64::from(*size) != declared) {
                _ if is_changing => state.set(&key, Value::Null),
                Some(other) => state.set(&key, other),
                None => (),
            }
        }
        Ok(Some(state))
    }

    /// An import takes the networks that Sluice has changed, or else all that the nodes have.
    async fn keys_of(client: &Client, id: &str) -> Result<Attributes> {
        let mut state = Attributes::of(json!({"cluster": id}));
        let name = cluster(&state)?;
        let setting = client.mtu_settings().await?.into_iter().find(|it| it.cluster == name);
        for (network, sizes) in NETWORKS.into_iter().zip(real_sizes(client, &state).await?) {
            let is_taken = setting.as_ref().is_none_or(|it| it.mtu.contains_key(&network));
            state.set(&network.to_string(), sizes.first().copied().filter(|_| is_taken));
        }
        if state.known.len() == 1 {
            bail!(
                "cluster \"{id}\" has no MTU setting, and no node that is online\n  `sluice node list` shows the clusters."
            );
        }
        Ok(state)
    }

    async fn rollout_under_way(client: &Client, wanted: &Attributes) -> Result<Option<RolloutView>> {
        open_rollout(client, wanted, |to| {
            NETWORKS.iter().map(ToString::to_string).all(|key| to[&key] == *wanted.get(&key))
        })
        .await
    }

    async fn start(client: &Client, wanted: &Attributes, _: bool) -> Result<Started> {
        let RolloutRequest::Mtu(request) = rollout_spec(wanted)?.request()? else {
            bail!("it is not an MTU change");
        };
        let reply = client.change::<MtuRequest>(&request).await?;
        Ok(Started { rollout: reply.rollout, warnings: reply.plan.warnings })
    }

    async fn destroy(_: &Client, state: &Attributes, _: bool) -> Result<Started> {
        let warning = format!("cluster \"{}\" keeps its MTU, and so do nodes that join it", cluster(state)?);
        Ok(Started { rollout: None, warnings: vec![warning] })
    }
}
