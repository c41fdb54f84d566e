//! Holds all that the coordinator knows, in memory, and the writes that will make it durable.
//! The files beside this folder add the operations that requests and reports ask for.

pub mod audit;
pub mod clusters;
pub mod history;
mod nodes;
pub mod sessions;
pub mod trust;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use jiff::Timestamp;
use serde_json::{Value, json};
use sluice_api::apply::Applied;
use sluice_api::audit::AuditEntry;
use sluice_api::cluster::ClusterRecord;
use sluice_api::kinds::RolloutSpec;
use sluice_api::name::{ClusterName, RolloutName};
use sluice_api::owner::{Item, Owner, Ownership};
use sluice_api::pool::Pool;
use sluice_api::record::{Record, Snapshot, Write};
use sluice_api::refusal::Refusal;
use sluice_api::rollout::Rollout;
use sluice_api::trust::Fingerprint;
use sluice_gate::{Event, Gate, Node};
use sluice_planners::{CatchUpScope, Planners, Timing, Update};

use self::audit::{Audit, AuditEvent};
use self::clusters::Clusters;
use self::history::History;
use self::sessions::Sessions;
use self::trust::Trust;
use crate::config::Config;
use crate::metrics::EndedStep;
use crate::rotation::Rotation;
use crate::webhooks::Deliveries;

pub struct State {
    pub config: Config,
    pub now: Timestamp,
    pub gate: Gate,
    pub trust: Trust,
    pub rotation: Option<Rotation>,
    pub deliveries: BTreeMap<Fingerprint, Deliveries>,
    pub sessions: Sessions,
    pub clusters: Clusters,
    pub history: History,
    pub audit: Audit,
    pub boot_id: String,
    is_dry_run: bool,
    pub planners: Planners,
    pub applied: BTreeMap<RolloutName, Applied>,
    pub owners: BTreeMap<Item, Owner>,
    /// Nothing is answered until these are committed.
    pub writes: Vec<Write>,
    /// Even with nothing to write, nothing is answered until the store has shown that this coordinator is active.
    pub must_fence: bool,
    pub steps_ended: Vec<EndedStep>,
}

impl State {
    pub fn load(mut store: Snapshot, config: Config, now: Timestamp) -> Result<Self> {
        store.check_whole()?;
        let (nodes, migrations) = nodes::load(&mut store)?;
        let (gate, writes) =
            Gate::take_over(nodes, store.take()?, store.take()?, config.keep_node_history, now);
        let timing = Timing { step_deadline: config.step_deadline, revert_after: config.revert_after };
        let expected_by = sluice_gate::after(now, config.time_to_reconnect(gate.nodes().count()));
        let mut state = Self {
            now,
            clusters: Clusters::default(),
            history: History::load(&gate, &mut store)?,
            audit: Audit::load(store.take()?),
            boot_id: sluice_os::boot_id(Path::new("/"))?,
            is_dry_run: false,
            trust: Trust::load(&mut store, &gate)?,
            rotation: store.take()?.pop(),
            deliveries: store.take::<Deliveries>()?.into_iter().map(|it| (it.webhook, it)).collect(),
            sessions: Sessions::expecting(&gate, expected_by),
            planners: Planners::load(&mut store, timing)?,
            applied: take_applied(&mut store)?.into_iter().map(|it| (it.spec.name.clone(), it)).collect(),
            owners: store.take::<Ownership>()?.into_iter().map(|it| (it.item, it.owner)).collect(),
            writes: migrations,
            must_fence: false,
            steps_ended: Vec::new(),
            gate,
            config,
        };
        state.queue(writes);
        state.load_clusters(store.take()?)?;
        Ok(state)
    }

    /// Makes a copy to try several changes on, so that they can be refused as a whole. It reaches no store and no node.
    pub fn dry_run_copy(&self) -> Self {
        Self {
            config: self.config.clone(),
            now: self.now,
            gate: self.gate.clone(),
            trust: Trust::default(),
            rotation: None,
            deliveries: BTreeMap::new(),
            sessions: Sessions::default(),
            clusters: self.clusters.clone(),
            history: History::default(),
            audit: Audit::default(),
            boot_id: self.boot_id.clone(),
            is_dry_run: true,
            planners: self.planners.clone(),
            applied: self.applied.clone(),
            owners: self.owners.clone(),
            writes: Vec::new(),
            must_fence: false,
            steps_ended: Vec::new(),
        }
    }

    pub fn decide(&mut self, event: Event) -> Result<(), Refusal> {
        let writes = self.gate.decide(event, self.now)?;
        self.queue(writes);
        self.gate.take_report_requests().iter().for_each(|node| self.sessions.request_report(node));
        Ok(())
    }

    /// Carries out a planner's updates. `first_write` is where the writes of the present request or report begin.
    pub fn carry_out(&mut self, updates: Vec<Update>, first_write: usize) -> Result<(), Refusal> {
        for update in updates {
            match update {
                Update::Store(write) => self.writes.push(write),
                Update::StoreWithRollout(write) => {
                    write.insert_with::<Rollout>(&mut self.writes, first_write)
                }
                Update::Decide(event) => self.decide(*event)?,
            }
        }
        Ok(())
    }

    /// Queues the gate's writes for the store, and tells the rest of the state about them.
    fn queue(&mut self, writes: Vec<sluice_gate::Write>) {
        for write in writes {
            match write {
                sluice_gate::Write::Node { .. } if self.is_dry_run => (),
                sluice_gate::Write::Node { record, has_new_facts } => {
                    self.sessions.wake(&record.id);
                    self.clusters.note_drain(&record.id, record.drain.as_ref().map(|drain| drain.stage));
                    self.writes.extend(nodes::put(*record, has_new_facts));
                }
                sluice_gate::Write::NodeRemoved(id) => {
                    self.clusters.note_drain(&id, None);
                    self.writes.extend(nodes::delete(&id));
                }
                sluice_gate::Write::Pool(pool) => self.writes.push(Write::put(&pool)),
                sluice_gate::Write::PoolRemoved(name) => self.writes.push(Write::delete::<Pool>(&name)),
                sluice_gate::Write::Rollout(rollout) => {
                    self.log(&rollout);
                    self.clusters.note_task_order(&rollout);
                    self.history.note(&rollout);
                    self.leave_settings(&rollout);
                    if rollout.end.is_some() {
                        self.unblock_catch_ups(&rollout);
                    }
                    self.writes.push(Write::put(&*rollout));
                }
            }
        }
    }

    fn leave_settings(&mut self, rollout: &Rollout) {
        let writes = self.planners.leave_settings(rollout);
        if !writes.is_empty() {
            rollout.claim.clusters.iter().for_each(|cluster| self.wake_cluster(cluster));
        }
        self.writes.extend(writes);
    }

    /// A cluster's nodes may have something to hear once its settings have changed.
    pub fn wake_cluster(&mut self, cluster: &ClusterName) {
        self.gate.cluster(cluster).for_each(|node| self.sessions.wake(&node.record.id));
    }

    fn unblock_catch_ups(&mut self, ended: &Rollout) {
        ended.claim.clusters.iter().for_each(|cluster| self.prompt_catch_ups(Some(cluster)));
        match Planners::blocked_catch_ups(&ended.change) {
            CatchUpScope::NoOthers => (),
            CatchUpScope::Cluster(cluster) => self.prompt_catch_ups(Some(cluster)),
            CatchUpScope::Fleet => self.prompt_catch_ups(None),
        }
    }

    /// Asks the nodes that are behind their settings for the fresh report that starts a catch-up. With no cluster
    /// given, it looks at the whole fleet.
    pub fn prompt_catch_ups(&mut self, cluster: Option<&ClusterName>) {
        let nodes: Vec<&Node> =
            cluster.map_or_else(|| self.gate.nodes().collect(), |it| self.gate.cluster(it).collect());
        for node in nodes.into_iter().filter(|node| !self.planners.catch_ups(&self.gate, node).is_empty()) {
            self.sessions.request_report(&node.record.id);
        }
    }

    /// Nothing is known of a cluster until its controller has read it.
    fn load_clusters(&mut self, records: Vec<ClusterRecord>) -> Result<(), Refusal> {
        for node in self.gate.nodes() {
            self.clusters.note_drain(&node.record.id, node.record.drain.as_ref().map(|drain| drain.stage));
        }
        self.gate.rollouts().for_each(|rollout| self.clusters.note_task_order(rollout));
        for record in records {
            self.decide(Event::ClusterUnreachable(
                record.name.clone(),
                "the coordinator has only just started".into(),
            ))?;
            self.clusters.records.insert(record.name.clone(), record);
        }
        Ok(())
    }

    /// If `work` changes anything, the event is stored ahead of it, so that no crash leaves a change with no entry.
    pub fn audited<T>(
        &mut self,
        by: &str,
        audit_event: AuditEvent,
        work: impl FnOnce(&mut Self) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let (first_write, next_rollout) = (self.writes.len(), self.gate.next_rollout_id());
        let result = work(self);
        if self.writes.len() == first_write || self.is_dry_run {
            return result;
        }
        let rollout = (self.gate.next_rollout_id() > next_rollout).then_some(next_rollout);
        let entry = AuditEntry { rollout, ..self.audit.draft(self.now, by, &audit_event) };
        tracing::info!("audit: {by}: {} {} {}", entry.action, entry.target, entry.detail);
        self.writes.insert(first_write, Write::put(&entry));
        self.writes.extend(self.audit.push(entry, self.config.keep_audit_entries));
        result
    }

    pub fn audit_refusal(&mut self, by: &str, audit_event: &AuditEvent, why: &str) {
        self.writes.extend(self.audit.refuse(self.now, by, audit_event, why));
    }

    fn log(&self, rollout: &Rollout) {
        if self.is_dry_run {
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
        self.tidy_history();
        Ok(())
    }
}

/// Passes over the records for a kind of change that only a newer coordinator knows. They stay in the store.
fn take_applied(store: &mut Snapshot) -> Result<Vec<Applied>> {
    // A spec refuses unknown keys, so it can be asked which ones it knows.
    let is_known = |key: &str| serde_json::from_value::<RolloutSpec>(json!({"name": "a", key: null})).is_ok();
    let is_of_unknown_kind = |text: &str| {
        let record: Value = serde_json::from_str(text).unwrap_or_default();
        // The section of its kind is the only object in a spec.
        let fields = record.get("spec").and_then(Value::as_object).into_iter().flatten();
        let mut sections = fields.filter(|(_, value)| value.is_object()).peekable();
        sections.peek().is_some() && sections.all(|(key, _)| !is_known(key))
    };
    let records = store.0.get_mut(Applied::KIND).into_iter();
    for (name, _) in records.flat_map(|all| all.extract_if(.., |_, text| is_of_unknown_kind(text))) {
        tracing::warn!("the applied rollout {name:?} is of a kind that this coordinator cannot read");
    }
    store.take()
}
