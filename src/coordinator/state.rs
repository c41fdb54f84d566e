//! All that the coordinator knows, in memory, and the writes that will make it durable.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use jiff::Timestamp;

use super::clusters::Clusters;
use super::config::Config;
use super::enrolment::Trust;
use super::sessions::Sessions;
use super::store::{Store, Write};
use crate::gate::{self, Event, Gate};
use crate::host::kernel;
use crate::model::mtu::MtuSetting;
use crate::model::name::{ClusterName, NodeId};
use crate::model::node::NodeRecord;
use crate::model::pids::KubeletConfig;
use crate::model::pool::Pool;
use crate::model::refusal::Refusal;
use crate::model::rollout::Rollout;
use crate::pids::plan::Configs;

pub struct State {
    pub config: Config,
    pub now: Timestamp,
    pub gate: Gate,
    pub trust: Trust,
    pub sessions: Sessions,
    pub clusters: Clusters,
    boot_id: String,
    pub mtu_settings: BTreeMap<ClusterName, MtuSetting>,
    pub kubelet_configs: BTreeMap<ClusterName, Configs>,
    /// Nothing is answered until these are committed.
    pub writes: Vec<Write>,
}

impl State {
    pub fn load(store: &Store, config: Config, now: Timestamp) -> Result<Self> {
        let (gate, writes) = Gate::take_over(store.load()?, store.load()?, store.load()?, now);
        let settings = store.load::<MtuSetting>()?.into_iter();
        let mut state = Self {
            now,
            clusters: Clusters::default(),
            boot_id: kernel::boot_id(Path::new("/"))?,
            trust: Trust::load(store, &gate)?,
            sessions: Sessions::expecting(&gate, gate::after(now, config.offline_after)),
            mtu_settings: settings.map(|setting| (setting.cluster.clone(), setting)).collect(),
            kubelet_configs: BTreeMap::new(),
            writes: Vec::new(),
            gate,
            config,
        };
        for config in store.load::<KubeletConfig>()? {
            state
                .kubelet_configs
                .entry(config.cluster.clone())
                .or_default()
                .insert(config.name.clone(), config);
        }
        state.keep(writes);
        state.load_clusters(store.load()?)?;
        Ok(state)
    }

    pub fn decide(&mut self, event: Event) -> Result<(), Refusal> {
        let writes = self.gate.decide(event, self.now)?;
        self.keep(writes);
        Ok(())
    }

    fn keep(&mut self, writes: Vec<gate::Write>) {
        for write in writes {
            let write = match write {
                gate::Write::Node(record) => {
                    self.sessions.wake(&record.id);
                    self.clusters.note_drain(&record.id, record.drain.as_ref().map(|drain| drain.stage));
                    Write::put(&record)
                }
                gate::Write::NodeRemoved(id) => {
                    self.clusters.note_drain(&id, None);
                    Write::delete::<NodeRecord>(&id)
                }
                gate::Write::Pool(pool) => Write::put(&pool),
                gate::Write::PoolRemoved(name) => Write::delete::<Pool>(&name),
                gate::Write::Rollout(rollout) => {
                    self.log(&rollout);
                    self.leave_settings(&rollout);
                    for cluster in rollout.claim.clusters.iter().filter(|_| rollout.end.is_some()) {
                        self.call_on_laggards(cluster);
                    }
                    Write::put(&rollout)
                }
            };
            self.writes.push(write);
        }
    }

    /// Finds the coordinator's own node, before an admin's rollout is planned. Containers and test labs can put
    /// several nodes on one kernel, and then none is taken for it.
    pub fn find_host(&mut self) -> Result<(), Refusal> {
        let here = self
            .gate
            .nodes()
            .filter(|node| node.record.facts.as_ref().is_some_and(|it| it.boot_id == self.boot_id));
        let here: Vec<NodeId> = here.map(|node| node.record.id.clone()).take(2).collect();
        let found = <[NodeId; 1]>::try_from(here).ok().map(|[only]| only);
        self.decide(Event::Host(self.config.own_node.clone().or(found)))
    }

    fn log(&self, rollout: &Rollout) {
        let state = self.gate.rollout_view(rollout).state;
        let why = rollout.undo.as_ref().map(|undo| format!(": {}", undo.reason)).unwrap_or_default();
        tracing::info!(
            "rollout {} ({}), by {}: {state}{why}",
            rollout.id,
            rollout.change,
            rollout.started_by
        );
    }

    pub fn next_tick(&self) -> Option<Timestamp> {
        self.gate.next_tick().into_iter().chain(self.sessions.next_expiry()).min()
    }

    pub fn tick(&mut self) -> Result<(), Refusal> {
        while let Some(node) = self.sessions.pop_expired(self.now) {
            tracing::info!("node {node} is offline");
            self.decide(Event::Offline(node))?;
        }
        if self.gate.next_tick().is_some_and(|at| at <= self.now) {
            self.decide(Event::Tick)?;
        }
        Ok(())
    }
}
