//! `sluice_kubeletconfig` is a pod PID limit. It has the attributes of `rhcs_kubeletconfig`, and more.

use anyhow::Result;
use serde_json::{Value, json};
use sluice_api::admin::{NodeState, RolloutView};
use sluice_api::apply::{ConfigSpec, Manifest};
use sluice_api::kinds::Change;
use sluice_api::kinds::pids::KubeletConfig;
use sluice_api::kinds::pids::request::{ConfigVerb, KubeletConfigRequest, RolloutOptions};
use sluice_api::name::{ClusterName, ConfigName, NodeRef, PoolName};
use sluice_client::Client;

use super::{Resource, Started};
use crate::protocol::Schema;
use crate::rollout;
use crate::schema::attributes_of;
use crate::value::Attributes;

pub struct Kubeletconfig;

fn keys(state: &Attributes) -> Result<(Option<ClusterName>, ConfigName)> {
    Ok(serde_json::from_value(json!([state.get("cluster"), state.get("name")]))?)
}

async fn find(client: &Client, state: &Attributes) -> Result<Option<KubeletConfig>> {
    let (cluster, name) = keys(state)?;
    let all = client.kubelet_configs().await?.into_iter().map(|it| it.value);
    Ok(all.into_iter().find(|it| it.cluster == cluster && it.name == name))
}

/// A `limit` of null finds the config's deletion.
async fn rollout_to(client: &Client, state: &Attributes, limit: &Value) -> Result<Option<RolloutView>> {
    let (cluster, name) = keys(state)?;
    rollout::find_open(client, |change| {
        matches!(change, Change::Pids(it) if it.cluster == cluster && it.config.as_ref() == Some(&name) && json!(it.limit) == *limit)
    })
    .await
}

fn pools(state: &Attributes) -> Result<Vec<PoolName>> {
    Ok(serde_json::from_value::<Option<_>>(state.get("pools").clone())?.unwrap_or_default())
}

fn has_pools(config: &KubeletConfig, state: &Attributes) -> Result<bool> {
    let given = pools(state)?;
    Ok(config.pools.len() == given.len()
        && config.pools.iter().zip(&given).all(|(real, it)| real.answers_to(it)))
}

fn is_as_wanted(config: &KubeletConfig, wanted: &Attributes) -> Result<bool> {
    Ok(json!(config.pod_pids_limit) == *wanted.get("pod_pids_limit") && has_pools(config, wanted)?)
}

/// A node that is away does not count, since it catches up by itself.
async fn has_nodes_behind(client: &Client, config: &KubeletConfig) -> Result<bool> {
    let covered = client.kubelet_config(config.cluster.as_ref(), Some(&config.name)).await?.nodes;
    let behind = covered
        .into_iter()
        .filter(|it| it.pids.problem.is_none() && !it.pids.is_at(Some(config.pod_pids_limit)));
    for node in behind {
        let node = NodeRef { cluster: node.cluster.or(config.cluster.clone()), name: node.node };
        if client.node(&node).await?.state == NodeState::Online {
            return Ok(true);
        }
    }
    Ok(false)
}

impl Resource for Kubeletconfig {
    const KEYS: &[&str] = &["cluster", "name"];

    fn schema() -> Schema {
        let mut attributes = attributes_of::<ConfigSpec>();
        for name in attributes.iter_mut().filter(|it| it.name == "name") {
            (name.required, name.optional, name.computed) = (false, true, true);
        }
        attributes.extend([super::id(), super::timeout()]);
        Schema::new("How many processes each pod may have, on running pods too", attributes)
    }

    fn complete(wanted: &mut Attributes) -> Result<()> {
        match (wanted.get("name").is_null() && !wanted.is_unknown("name"), wanted.is_unknown("pools")) {
            (true, true) => wanted.set_unknown("name"),
            (true, false) => wanted.set("name", ConfigName::after(pools(wanted)?.first()).to_string()),
            (false, _) => (),
        }
        Ok(())
    }

    fn manifest(wanted: &Attributes) -> Result<Manifest> {
        Ok(Manifest { kubeletconfigs: vec![wanted.parse()?], ..Manifest::default() })
    }

    async fn read(client: &Client, mut state: Attributes) -> Result<Option<Attributes>> {
        let Some(config) = find(client, &state).await? else {
            // A config leaves the store when its deletion starts, and stays in the state until that has ended.
            state.set("pod_pids_limit", Value::Null);
            return Ok(rollout_to(client, &state, &Value::Null).await?.map(|_| state));
        };
        if !has_pools(&config, &state)? {
            state.set("pools", json!(config.pools));
        }
        // A config is stored when its rollout starts. Until that has ended, the plan must not say that all is done.
        let limit = json!(config.pod_pids_limit);
        let is_unfinished =
            rollout_to(client, &state, &limit).await?.is_some() || has_nodes_behind(client, &config).await?;
        state.set("pod_pids_limit", if is_unfinished { Value::Null } else { limit });
        Ok(Some(state))
    }

    /// The id is `CLUSTER/NAME`, `-/NAME` for a config that spans clusters, or `CLUSTER` if that has only one.
    async fn keys_of(client: &Client, id: &str) -> Result<Attributes> {
        let (cluster, name) = id.split_once('/').map_or((id, None), |(cluster, name)| (cluster, Some(name)));
        let cluster = (cluster != KubeletConfig::EVERY_CLUSTER).then_some(cluster);
        let (cluster, name): (Option<ClusterName>, Option<ConfigName>) =
            serde_json::from_value(json!([cluster, name]))?;
        let config = client.kubelet_config(cluster.as_ref(), name.as_ref()).await?.config;
        Ok(Attributes::of(json!({"cluster": config.cluster, "name": config.name})))
    }

    async fn rollout_under_way(client: &Client, wanted: &Attributes) -> Result<Option<RolloutView>> {
        match find(client, wanted).await? {
            Some(config) if is_as_wanted(&config, wanted)? => {
                rollout_to(client, wanted, wanted.get("pod_pids_limit")).await
            }
            _ => Ok(None),
        }
    }

    async fn start(client: &Client, wanted: &Attributes, is_new: bool) -> Result<Started> {
        let verb = match find(client, wanted).await? {
            // Editing only an option such as `reboot` changes no node, as in a file.
            Some(config) if is_as_wanted(&config, wanted)? => {
                match has_nodes_behind(client, &config).await? {
                    true => ConfigVerb::Edit,
                    false => return Ok(Started::default()),
                }
            }
            Some(config) if is_new => {
                let id = KubeletConfig::path(config.cluster.as_ref(), &config.name);
                return Err(super::exists_already(&format!("the config \"{}\"", config.name), &id));
            }
            Some(_) => ConfigVerb::Edit,
            None => ConfigVerb::Create,
        };
        let reply = client.change(&wanted.parse::<ConfigSpec>()?.request(verb)).await?;
        Ok(Started { rollout: reply.rollout, warnings: reply.plan.warnings })
    }

    async fn destroy(client: &Client, state: &Attributes, dry_run: bool) -> Result<Started> {
        let Some(KubeletConfig { cluster, name, .. }) = find(client, state).await? else {
            return Ok(Started {
                rollout: rollout_to(client, state, &Value::Null).await?,
                ..Started::default()
            });
        };
        let options =
            RolloutOptions { force: *state.get("force") == true, dry_run, ..RolloutOptions::default() };
        let reply = client.change(&KubeletConfigRequest::deletion(cluster, name, options)).await?;
        Ok(Started { rollout: reply.rollout, warnings: reply.plan.warnings })
    }
}
