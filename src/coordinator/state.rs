//! All that the coordinator knows, in memory, and the writes that will make it durable.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use jiff::Timestamp;
use serde_json::{Value, json};
use sluice_api::apply::{Applied, UndoneConfig};
use sluice_api::kinds::RolloutSpec;
use sluice_api::kinds::mtu::MtuSetting;
use sluice_api::kinds::pids::KubeletConfig;
use sluice_api::name::{ClusterName, NodeId, RolloutName};
use sluice_api::node::NodeRecord;
use sluice_api::pool::Pool;
use sluice_api::refusal::Refusal;
use sluice_api::rollout::Rollout;
use sluice_gate::{Event, Gate};
use sluice_planners::pids::configs::Configs;

use crate::audit::Audit;
use crate::clusters::Clusters;
use crate::config::Config;
use crate::enrolment::Trust;
use crate::history::History;
use crate::metrics::EndedStep;
use crate::sessions::Sessions;
use crate::store::{Record, Snapshot, Write};

pub struct State {
    pub config: Config,
    pub now: Timestamp,
    pub gate: Gate,
    pub trust: Trust,
    pub sessions: Sessions,
    pub clusters: Clusters,
    pub history: History,
    pub audit: Audit,
    boot_id: String,
    pub is_rehearsal: bool,
    pub mtu_settings: BTreeMap<ClusterName, MtuSetting>,
    pub kubelet_configs: Configs,
    pub applied: BTreeMap<RolloutName, Applied>,
    pub undone_configs: BTreeMap<String, UndoneConfig>,
    /// Nothing is answered until these are committed.
    pub writes: Vec<Write>,
    /// Even with nothing to write, nothing is answered until the store has shown that this coordinator is active.
    pub must_fence: bool,
    pub steps_ended: Vec<EndedStep>,
}

impl State {
    pub fn load(mut store: Snapshot, config: Config, now: Timestamp) -> Result<Self> {
        store.check_whole()?;
        let (gate, writes) = Gate::take_over(store.take()?, store.take()?, store.take()?, now);
        let settings = store.take::<MtuSetting>()?.into_iter();
        let gathered_at = sluice_gate::after(now, config.time_to_gather(gate.nodes().count()));
        let mut state = Self {
            now,
            clusters: Clusters::default(),
            history: History::load(&gate),
            audit: Audit::load(store.take()?),
            boot_id: sluice_os::boot_id(Path::new("/"))?,
            is_rehearsal: false,
            trust: Trust::load(&mut store, &gate)?,
            sessions: Sessions::expecting(&gate, gathered_at),
            mtu_settings: settings.map(|setting| (setting.cluster.clone(), setting)).collect(),
            kubelet_configs: Configs::default(),
            undone_configs: store.take::<UndoneConfig>()?.into_iter().map(|it| (it.key(), it)).collect(),
            applied: take_applied(&mut store)?.into_iter().map(|it| (it.spec.name.clone(), it)).collect(),
            writes: Vec::new(),
            must_fence: false,
            steps_ended: Vec::new(),
            gate,
            config,
        };
        for config in store.take::<KubeletConfig>()? {
            state.kubelet_configs.set(config.cluster.as_ref(), &config.name, Some(config.clone()));
        }
        state.keep(writes);
        state.load_clusters(store.take()?)?;
        Ok(state)
    }

    /// A copy to try several changes on, so that they can be refused as a whole. It reaches no store and no node.
    pub fn rehearsal(&self) -> Self {
        Self {
            config: self.config.clone(),
            now: self.now,
            gate: self.gate.clone(),
            trust: Trust::default(),
            sessions: Sessions::default(),
            clusters: self.clusters.clone(),
            history: History::default(),
            audit: Audit::default(),
            boot_id: self.boot_id.clone(),
            is_rehearsal: true,
            mtu_settings: self.mtu_settings.clone(),
            kubelet_configs: self.kubelet_configs.clone(),
            applied: self.applied.clone(),
            undone_configs: self.undone_configs.clone(),
            writes: Vec::new(),
            must_fence: false,
            steps_ended: Vec::new(),
        }
    }

    pub fn decide(&mut self, event: Event) -> Result<(), Refusal> {
        let writes = self.gate.decide(event, self.now)?;
        self.keep(writes);
        self.gate.take_report_requests().iter().for_each(|node| self.sessions.call_on(node));
        Ok(())
    }

    fn keep(&mut self, writes: Vec<sluice_gate::Write>) {
        for write in writes {
            let write = match write {
                sluice_gate::Write::Node(_) if self.is_rehearsal => continue,
                sluice_gate::Write::Node(record) => {
                    self.sessions.wake(&record.id);
                    self.clusters.note_drain(&record.id, record.drain.as_ref().map(|drain| drain.stage));
                    Write::put(&*record)
                }
                sluice_gate::Write::NodeRemoved(id) => {
                    self.clusters.note_drain(&id, None);
                    Write::delete::<NodeRecord>(&id)
                }
                sluice_gate::Write::Pool(pool) => Write::put(&pool),
                sluice_gate::Write::PoolRemoved(name) => Write::delete::<Pool>(&name),
                sluice_gate::Write::Rollout(rollout) => {
                    self.log(&rollout);
                    self.clusters.note_task_order(&rollout);
                    self.history.note(&rollout);
                    self.leave_settings(&rollout);
                    if rollout.end.is_some() {
                        self.call_on_those_behind(&rollout);
                    }
                    Write::put(&*rollout)
                }
                sluice_gate::Write::RolloutRemoved(id) => Write::delete::<Rollout>(&id),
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
        if self.is_rehearsal {
            return;
        }
        let state = self.gate.state_of(rollout);
        let why = rollout.undo.as_ref().map(|undo| format!(": {}", undo.reason)).unwrap_or_default();
        let task = rollout.next_task().filter(|_| rollout.tasks.running_since.is_some());
        let task = task.map(|(task, ..)| format!(", at task \"{}\"", task.name)).unwrap_or_default();
        tracing::info!(
            "rollout {} ({}), by {}: {state}{task}{why}",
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
        self.forget_old_rollouts()
    }
}

/// Passes over the records for a kind of change that only a newer coordinator knows. They stay in the store.
fn take_applied(store: &mut Snapshot) -> Result<Vec<Applied>> {
    // A spec refuses unknown keys, so it can be asked which ones it knows.
    let is_known = |key: &str| serde_json::from_value::<RolloutSpec>(json!({"name": "a", key: null})).is_ok();
    let is_of_unknown_kind = |text: &str| {
        let record: Value = serde_json::from_str(text).unwrap_or_default();
        // The section of its kind is the only object in a spec.
        record["spec"].as_object().is_some_and(|spec| {
            let has_known_kind = spec.iter().any(|(key, it)| it.is_object() && is_known(key));
            !has_known_kind && spec.iter().any(|(key, it)| it.is_object() && !is_known(key))
        })
    };
    let records = store.0.get_mut(Applied::KIND).into_iter();
    for (name, _) in records.flat_map(|all| all.extract_if(.., |_, text| is_of_unknown_kind(text))) {
        tracing::warn!("the applied rollout {name:?} is of a kind that this coordinator cannot read");
    }
    store.take()
}
