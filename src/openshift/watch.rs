//! This module follows a cluster's Nodes and pools, and fails as soon as what it knows may be stale.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use futures_util::stream::{self, BoxStream, SelectAll, StreamExt};
use k8s_openapi::api::core::v1::Node;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ListParams};
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, ResourceExt};
use sluice_api::cluster::{ClusterRecord, Observation, ObservedNode, ObservedPool};
use sluice_api::name::{ClusterName, PoolName};
use tokio::time::{Interval, MissedTickBehavior, timeout};

use crate::access::{self, ask};
use crate::resources::machine_config::{KubeletConfig, MachineConfigPool, UPDATING, WAS_PAUSED, pools_of};
use crate::resources::parse_dynamic;
use crate::{capi, node};

/// A watch that has been cut off says nothing, so the API is also asked at intervals.
const HEARTBEAT: Duration = Duration::from_secs(3);
/// The server ends each watch after this long, because one connection can be cut off while others work.
/// kube replaces a watch that is silent for 5 seconds more than this.
const WATCH_SECONDS: u32 = 10;
const NODE_POOL_LABEL: &str = "hypershift.openshift.io/nodePool";
const FIRST_LIST: Duration = Duration::from_secs(20);

/// A cache holds the objects of one kind. A new listing takes the old one's place only when it is whole.
struct Cache<T> {
    items: Option<BTreeMap<String, T>>,
    listing: BTreeMap<String, T>,
}

impl<T> Cache<T> {
    fn new(is_served: bool) -> Self {
        Self { items: (!is_served).then(BTreeMap::new), listing: BTreeMap::new() }
    }

    fn apply<K: ResourceExt>(&mut self, event: Event<K>, digest: impl Fn(K) -> T) {
        match (event, &mut self.items) {
            (Event::Init, _) => self.listing.clear(),
            (Event::InitApply(object), _) => self.listing.extend([(object.name_any(), digest(object))]),
            (Event::InitDone, items) => *items = Some(std::mem::take(&mut self.listing)),
            (Event::Apply(object), Some(items)) => items.extend([(object.name_any(), digest(object))]),
            (Event::Delete(object), Some(items)) => drop(items.remove(&object.name_any())),
            (Event::Apply(_) | Event::Delete(_), None) => (),
        }
    }
}

enum WatchEvent {
    Node(Box<Event<Node>>),
    Pool(Box<Event<DynamicObject>>),
    KubeletConfig(Box<Event<DynamicObject>>),
}

pub struct Watch {
    pub client: Client,
    pub server: String,
    record: ClusterRecord,
    management: Option<Client>,
    events: SelectAll<BoxStream<'static, watcher::Result<WatchEvent>>>,
    heartbeat: Interval,
    served_kinds: [bool; 2],
    /// Each node comes with all of its labels, because pools may select by one that Sluice does not keep.
    nodes: Cache<(ObservedNode, BTreeMap<String, String>)>,
    pools: Cache<MachineConfigPool>,
    kubelet_configs: Cache<KubeletConfig>,
    node_pools: capi::NodePools,
}

fn operator_apis(client: &Client) -> [Api<DynamicObject>; 2] {
    ["MachineConfigPool", "KubeletConfig"].map(|kind| {
        let kind = GroupVersionKind::gvk("machineconfiguration.openshift.io", "v1", kind);
        Api::all_with(client.clone(), &ApiResource::from_gvk(&kind))
    })
}

/// Hosted control planes and plain Kubernetes have neither MachineConfigPools nor KubeletConfigs.
async fn are_served(client: &Client) -> Result<[bool; 2]> {
    let mut served = [false; 2];
    for (api, served) in operator_apis(client).iter().zip(&mut served) {
        *served = ask(async {
            match api.list_metadata(&ListParams::default().limit(1)).await {
                Err(kube::Error::Api(status)) if status.code == 404 => Ok(false),
                listed => listed.map(|_| true),
            }
        })
        .await?;
    }
    Ok(served)
}

impl Watch {
    /// Returns once everything has been listed.
    pub async fn open(record: &ClusterRecord) -> Result<(Self, Observation)> {
        let (client, server) = access::connect(&record.access).await?;
        let served_kinds = are_served(&client).await?;
        let config = || watcher::Config::default().timeout(WATCH_SECONDS);
        let nodes = watcher::watcher(Api::<Node>::all(client.clone()), config());
        let mut events =
            stream::select_all([nodes.map(|event| event.map(|it| WatchEvent::Node(it.into()))).boxed()]);
        let kinds: [fn(_) -> WatchEvent; 2] = [WatchEvent::Pool, WatchEvent::KubeletConfig];
        for ((api, wrap), _) in
            operator_apis(&client).into_iter().zip(kinds).zip(served_kinds).filter(|(_, served)| *served)
        {
            events.push(
                watcher::watcher(api, config()).map(move |event| event.map(|it| wrap(it.into()))).boxed(),
            );
        }
        let management = match &record.node_pools {
            Some(source) => Some(access::connect(&source.access).await?.0),
            None => None,
        };
        let mut heartbeat = tokio::time::interval(HEARTBEAT);
        heartbeat.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut watch = Self {
            client,
            server,
            record: record.clone(),
            management,
            events,
            heartbeat,
            served_kinds,
            nodes: Cache::new(true),
            pools: Cache::new(served_kinds[0]),
            kubelet_configs: Cache::new(served_kinds[1]),
            node_pools: Default::default(),
        };
        watch.read_node_pools().await?;
        let first = timeout(FIRST_LIST, watch.next()).await.context("listing its Nodes takes too long")??;
        Ok((watch, first))
    }

    /// Returns the cluster as it is after the next change or heartbeat. After an error, the watch is unusable.
    pub async fn next(&mut self) -> Result<Observation> {
        loop {
            tokio::select! {
                event = self.events.next() => match event.context("the watch ended")? {
                    Ok(WatchEvent::Node(event)) => self.nodes.apply(*event, |it| (node::observe(&it), it.labels().clone())),
                    Ok(WatchEvent::Pool(event)) => self.pools.apply(*event, |it| parse_dynamic(&it)),
                    Ok(WatchEvent::KubeletConfig(event)) => self.kubelet_configs.apply(*event, |it| parse_dynamic(&it)),
                    Err(watcher::Error::InitialListFailed(error) | watcher::Error::WatchStartFailed(error) | watcher::Error::WatchFailed(error)) => {
                        return Err(access::explain(error));
                    }
                    Err(error) => return Err(anyhow!("{error}")),
                },
                _ = self.heartbeat.tick() => {
                    if are_served(&self.client).await? != self.served_kinds {
                        bail!("its MachineConfigPool API has come or gone");
                    }
                    self.read_node_pools().await?;
                }
            }
            if let Some(seen) = self.observation() {
                return Ok(seen);
            }
        }
    }

    async fn read_node_pools(&mut self) -> Result<()> {
        if let Some((client, source)) = self.management.as_ref().zip(self.record.node_pools.as_ref()) {
            let read = timeout(access::TIMEOUT, capi::node_pools(client, &source.namespace, &source.cluster));
            self.node_pools =
                read.await.map_err(Into::into).flatten().context("cannot read its management cluster")?;
        }
        Ok(())
    }

    fn observation(&self) -> Option<Observation> {
        let (nodes, pools, configs) =
            (self.nodes.items.as_ref()?, self.pools.items.as_ref()?, self.kubelet_configs.items.as_ref()?);
        let cluster = &self.record.name;
        let mut seen = Observation::default();
        if !self.record.has_machine_config_pools() {
            let labelled = nodes.values().filter_map(|(_, labels)| labels.get(NODE_POOL_LABEL));
            let names = match self.management {
                Some(_) => self.node_pools.names.clone(),
                None => labelled.cloned().collect(),
            };
            seen.pools
                .extend(names.iter().filter_map(|pool| pool_name(cluster, pool)).map(ObservedPool::named));
        } else {
            seen.pools.extend(pools.iter().filter_map(|(name, pool)| {
                let is_held = pool.metadata.annotations.contains_key(WAS_PAUSED);
                // While Sluice lets a pool update, a pause on it is someone else's.
                let is_paused_by_sluice = is_held && !pool.metadata.annotations.contains_key(UPDATING);
                Some(ObservedPool {
                    name: pool_name(cluster, name)?,
                    max_unavailable: Some(pool.max_unavailable()),
                    paused: pool.spec.paused && !is_paused_by_sluice,
                    is_held,
                })
            }));
        }
        for (name, (node, labels)) in nodes {
            let own = match self.management {
                Some(_) => self.node_pools.of_node.get(name).cloned().into_iter().collect(),
                None if self.record.hypershift => labels.get(NODE_POOL_LABEL).cloned().into_iter().collect(),
                None => pools_of(labels, pools.values()),
            };
            let pools = own.iter().filter_map(|pool| pool_name(cluster, pool)).collect();
            seen.nodes.extend(name.parse().ok().map(|name| (name, ObservedNode { pools, ..node.clone() })));
        }
        for (name, config) in configs.iter().filter(|(_, it)| it.spec.kubelet_config.pod_pids_limit.is_some())
        {
            let covered = pools.iter().filter(|(_, pool)| config.applies_to(pool));
            seen.pid_configs
                .push((name.clone(), covered.filter_map(|(pool, _)| pool_name(cluster, pool)).collect()));
        }
        Some(seen)
    }
}

fn pool_name(cluster: &ClusterName, pool: &str) -> Option<PoolName> {
    format!("{cluster}/{pool}").parse().ok()
}
