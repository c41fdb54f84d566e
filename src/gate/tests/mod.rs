//! This module has a small fleet to drive the gate with, and a store that keeps its writes.

mod clusters;
mod pacing;
mod properties;
mod rules;
mod simulation;
mod soak;
mod stalls;
mod tasks;

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use sluice_api::admin::RolloutView;
use sluice_api::cluster::{Observation, ObservedNode};
use sluice_api::kinds::mtu::MtuChange;
use sluice_api::kinds::{Action, Change};
use sluice_api::limit::Limit;
use sluice_api::name::{NodeId, PoolName, RolloutId};
use sluice_api::node::NodeRecord;
use sluice_api::pool::{Pause, Pool};
use sluice_api::protocol::{Order, Report, StepState};
use sluice_api::refusal::Refusal;
use sluice_api::rollout::{Barrier, Claim, Phase, Rollout, Step};
use sluice_api::trust::Fingerprint;

use crate::{Event, Gate, Proposal, Write, after};

const DEADLINE: Duration = Duration::from_secs(300);
const MINUTE: Duration = Duration::from_mins(1);
const CONTROL_PLANE: &str = "node-role.kubernetes.io/master=";

fn step(name: &str) -> Step {
    Step {
        disruptive: matches!(name, "move" | "move back"),
        after_pool: name == "verify",
        revert_after: (name == "move").then_some(Duration::from_secs(60)),
        undoes: match name {
            "move back" => Some(1),
            "tidy" => Some(0),
            _ => None,
        },
        ..Step::new(name, Action::Unknown(Default::default()), DEADLINE)
    }
}

fn phase(steps: &[&str], barrier: bool, undo: &[Phase]) -> Phase {
    Phase {
        barrier: barrier.then_some(Barrier { settle: Duration::ZERO }),
        paced: steps.contains(&"move"),
        ..Phase::new(steps.iter().map(|name| step(name)).collect(), undo.to_vec())
    }
}

/// This plan has a step of every kind.
fn full_plan() -> Vec<Phase> {
    let back = [phase(&["move back"], true, &[]), phase(&["tidy"], false, &[])];
    vec![
        phase(&["prepare"], true, &back[1..]),
        phase(&["move", "verify"], true, &back),
        phase(&["finish"], false, &back),
    ]
}

fn move_only() -> Vec<Phase> {
    vec![phase(&["move"], false, &[])]
}

#[derive(Clone, Default)]
struct Store {
    nodes: BTreeMap<NodeId, NodeRecord>,
    pools: BTreeMap<PoolName, Pool>,
    rollouts: BTreeMap<RolloutId, Rollout>,
}

impl Store {
    fn apply(&mut self, write: Write) {
        match write {
            Write::Node { record, .. } => drop(self.nodes.insert(record.id.clone(), *record)),
            Write::NodeRemoved(id) => drop(self.nodes.remove(&id)),
            Write::Pool(pool) => drop(self.pools.insert(pool.name.clone(), pool)),
            Write::PoolRemoved(name) => drop(self.pools.remove(&name)),
            Write::Rollout(rollout) => drop(self.rollouts.insert(rollout.id, *rollout)),
        }
    }

    fn open(&self, now: Timestamp) -> (Gate, Vec<Write>) {
        let Self { nodes, pools, rollouts } = self.clone();
        Gate::take_over(
            nodes.into_values().collect(),
            pools.into_values().collect(),
            rollouts.into_values().collect(),
            10,
            now,
        )
    }
}

/// Nodes are named after their pool: `a1` is in pool `a`. Pool `m` is the control plane.
fn record(id: &NodeId) -> NodeRecord {
    let pool = &id.name.to_string()[..1];
    let labels = format!("pool={pool},{}", if pool == "m" { CONTROL_PLANE } else { "" });
    NodeRecord::new(
        id.clone(),
        Fingerprint::of(id.to_string().as_bytes()),
        labels.parse().unwrap(),
        Timestamp::UNIX_EPOCH,
    )
}

fn id(name: &str) -> NodeId {
    name.parse().or(format!("x/{name}").parse()).unwrap()
}

fn pool(name: &str, max_unavailable: usize, max_failures: usize, paused: bool) -> Pool {
    Pool {
        selector: format!("pool={name}").parse().unwrap(),
        max_unavailable: Limit::Count(max_unavailable),
        max_failures: Limit::Count(max_failures),
        pause: paused.then(|| Pause {
            by: "admin".into(),
            reason: Some("night one".into()),
            at: Timestamp::UNIX_EPOCH,
        }),
        ..Pool::new(name.parse().unwrap())
    }
}

fn report(generation: u64, step: Option<StepState>) -> Report {
    Report { generation, step, note: None, facts: Default::default() }
}

fn proposal(gate: &Gate, phases: Vec<Phase>, resource: &str) -> Proposal {
    let nodes: Vec<NodeId> = gate.nodes().map(|node| node.record.id.clone()).collect();
    let change = MtuChange { cluster: Some(id("a1").cluster), ..Default::default() };
    let claim =
        Claim { resource: resource.into(), clusters: nodes.iter().map(|id| id.cluster.clone()).collect() };
    let pools = ["a", "b", "m"].map(|name| name.parse().unwrap()).into();
    Proposal { pools, nodes, ..Proposal::new(Change::Mtu(change), claim, phases, "admin") }
}

struct Fleet {
    gate: Gate,
    store: Store,
    now: Timestamp,
}

impl Fleet {
    fn new(nodes: &[&str]) -> Self {
        let (store, now) = (Store::default(), Timestamp::UNIX_EPOCH);
        let mut fleet = Self { gate: store.open(now).0, store, now };
        for name in ["a", "b", "m"] {
            fleet.send(Event::SetPool(pool(name, 1, 0, false)));
        }
        nodes.iter().for_each(|name| fleet.join(name));
        fleet
    }

    fn with_pool(nodes: &[&str], pool: Pool) -> Self {
        let mut fleet = Self::new(nodes);
        fleet.send(Event::SetPool(pool));
        fleet
    }

    fn start_on_many_sites(&mut self, phases: Vec<Phase>) {
        let change = Change::Mtu(MtuChange::default());
        self.send(Event::Start(Proposal { change, ..proposal(&self.gate, phases, "node") }));
    }

    fn try_send(&mut self, event: Event) -> Result<(), Refusal> {
        self.gate.decide(event, self.now)?.into_iter().for_each(|write| self.store.apply(write));
        Ok(())
    }

    fn send(&mut self, event: Event) {
        self.try_send(event).unwrap();
    }

    fn join(&mut self, name: &str) {
        self.send(Event::Join(record(&id(name))));
        self.send(Event::Report(id(name), report(0, None)));
    }

    fn start(&mut self, phases: Vec<Phase>) {
        self.send(Event::Start(proposal(&self.gate, phases, "node")));
    }

    fn wait(&mut self, span: Duration) {
        self.now = after(self.now, span);
        self.send(Event::Tick);
    }

    /// Sleeps as the coordinator does, until the gate asks to be woken.
    fn wait_for_alarm(&mut self) {
        self.now = self.gate.next_tick().unwrap();
        self.send(Event::Tick);
    }

    fn clock(&self) -> String {
        self.now.strftime("%a %T").to_string()
    }

    fn restart(&mut self) {
        self.gate = self.store.open(self.now).0;
        for record in self.store.nodes.clone().into_values() {
            self.send(Event::Report(
                record.id,
                report(record.generation, record.order.map(|_| StepState::Running)),
            ));
        }
    }

    fn order(&self, name: &str) -> Option<Order> {
        self.gate.node(&id(name)).unwrap().record.order.as_deref().cloned()
    }

    fn answer(&mut self, name: &str, state: StepState) {
        self.send(Event::Report(id(name), report(self.order(name).unwrap().generation, Some(state))));
    }

    fn finish(&mut self, names: &[&str]) {
        names.iter().for_each(|name| self.answer(name, StepState::Done));
    }

    /// Returns text such as "a1 move, a2 move".
    fn in_flight(&self) -> String {
        let orders = self
            .gate
            .nodes()
            .filter_map(|node| Some((&node.record.id.name, &node.record.order.as_ref()?.step)));
        orders.map(|(name, step)| format!("{name} {step}")).collect::<Vec<_>>().join(", ")
    }

    /// Sends a fresh report with no news in it.
    fn hear_from(&mut self, name: &str) {
        let record = &self.store.nodes[&id(name)];
        let step = record.order.as_ref().map(|_| StepState::Running);
        self.send(Event::Report(id(name), report(record.generation, step)));
    }

    /// Makes the API of cluster x show these Nodes.
    fn observe(&mut self, nodes: &[(&str, ObservedNode)]) {
        let nodes = nodes.iter().map(|(name, seen)| (id(name).name, seen.clone())).collect();
        self.send(Event::Observe(id("a1").cluster, Observation { nodes, ..Default::default() }));
    }

    fn waits(&self) -> String {
        format!("{:?}", self.view().waiting_for)
    }

    fn view(&self) -> RolloutView {
        self.gate.rollout_view(self.gate.rollouts().next_back().unwrap())
    }
}
