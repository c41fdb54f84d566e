//! Random events, with the rules checked by brute force against what was stored, and not through the gate's index.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::model::node::{Presence, Run, RunState};

const NODES: [&str; 9] = ["x/a1", "x/a2", "x/a3", "x/b1", "x/b2", "x/m1", "x/m2", "y/a4", "y/b3"];

#[derive(Debug, Clone)]
enum Op {
    /// The node takes its order if it has one, and reports.
    Work(usize, StepState),
    /// It reports, and takes nothing.
    Idle(usize),
    Offline(usize),
    Replace(usize),
    Pool {
        name: &'static str,
        max_unavailable: usize,
        max_failures: usize,
        paused: bool,
    },
    Start {
        full: bool,
    },
    Abort(bool),
    Retry(bool),
    Skip(bool, usize),
    Wait(u64),
}

fn op() -> impl Strategy<Value = Op> {
    let node = || 0..NODES.len();
    let state = prop_oneof![
        60 => Just(StepState::Done),
        6 => Just(StepState::Running),
        6 => Just(StepState::Armed),
        2 => Just(StepState::Failed { reason: "no".into() }),
        1 => Just(StepState::Rejected { reason: "no".into() }),
    ];
    let pool =
        (prop::sample::select(&["a", "b", "m"][..]), 1..4_usize, 0..2_usize, prop::bool::weighted(0.2));
    prop_oneof![
        200 => (node(), state).prop_map(|(node, state)| Op::Work(node, state)),
        10 => node().prop_map(Op::Idle),
        6 => node().prop_map(Op::Offline),
        1 => node().prop_map(Op::Replace),
        12 => pool.prop_map(|(name, max_unavailable, max_failures, paused)| Op::Pool { name, max_unavailable, max_failures, paused }),
        8 => any::<bool>().prop_map(|full| Op::Start { full }),
        1 => any::<bool>().prop_map(Op::Abort),
        10 => any::<bool>().prop_map(Op::Retry),
        1 => (any::<bool>(), node()).prop_map(|(last, node)| Op::Skip(last, node)),
        3 => (1..400_u64).prop_map(Op::Wait),
    ]
}

struct World {
    fleet: Fleet,
    /// What each agent would report.
    agents: BTreeMap<NodeId, Report>,
}

impl World {
    fn open_rollout(&self, last: bool) -> RolloutId {
        let mut open =
            self.fleet.gate.rollouts().filter(|rollout| rollout.end.is_none()).map(|rollout| rollout.id);
        if last { open.next_back() } else { open.next() }.unwrap_or(0)
    }

    /// With `crash`, only that many of the decision's writes are stored, and a new coordinator takes over.
    fn send(&mut self, event: Event, crash: Option<usize>) {
        let Ok(mut writes) = self.fleet.gate.decide(event, self.fleet.now) else { return };
        if let Some(kept) = crash {
            writes.drain(..).take(kept).for_each(|write| self.fleet.store.apply(write));
            (self.fleet.gate, writes) = self.fleet.store.open(self.fleet.now);
        }
        for write in writes {
            if let Write::Node(record) = &write {
                self.check_if_new_order(record);
            }
            self.fleet.store.apply(write);
        }
        let Fleet { gate, store, .. } = &self.fleet;
        assert!(
            gate.nodes().map(|node| &node.record).eq(store.nodes.values()),
            "memory and the store differ"
        );
        for rollout in gate.rollouts().filter(|rollout| rollout.end.is_none()) {
            assert!(
                !gate.rollout_view(rollout).waiting_for.is_empty(),
                "rollout {} does not say why it waits",
                rollout.id
            );
        }
    }

    fn check_if_new_order(&self, record: &NodeRecord) {
        let Fleet { gate, store, .. } = &self.fleet;
        let (Some(order), Some(before)) = (&record.order, store.nodes.get(&record.id)) else { return };
        if before.order.as_ref() == Some(order) {
            return;
        }
        assert!(before.order.is_none(), "a node has one step in flight");
        assert!(order.generation > before.generation.max(self.agents[&record.id].generation));

        let (rollout, run) = (&store.rollouts[&order.rollout], &record.runs[&order.rollout]);
        let presence = |node: &NodeRecord| gate.node(&node.id).unwrap().presence;
        let others: Vec<(&NodeRecord, &Run)> = store
            .nodes
            .values()
            .filter_map(|node| {
                Some((node, node.runs.get(&rollout.id).filter(|run| run.state != RunState::Skipped)?))
            })
            .collect();
        assert!(others.iter().all(|(_, other)| other.undoing == rollout.undo.is_some()));
        assert!(store.pools[&run.pool].pause.is_none(), "a paused pool got an order");
        for pool in store.pools.values() {
            let failed = others.iter().filter(|(_, it)| it.pool == pool.name && it.state != RunState::Active);
            assert!(failed.count() <= pool.max_failures.of(0), "a halted rollout gave an order");
        }

        let rank = |run: &Run| rollout.pools.iter().position(|pool| *pool == run.pool);
        let (phase, end) = rollout.phase_ends().find(|(_, end)| run.position < *end).unwrap();
        for (node, other) in &others {
            let frees_slot = order.disruptive && before.runs[&order.rollout].holds_slot;
            let is_deferred = frees_slot
                || other.state != RunState::Active
                || (phase.barrier.is_none() && presence(node) == Presence::Offline);
            assert!(
                rank(other) >= rank(run) || other.position >= end || is_deferred,
                "a pool went out of turn"
            );
            if order.step == "verify" && other.pool == run.pool && !is_deferred {
                assert!(other.position >= run.position, "a pool was verified before it had moved");
            }
            for (_, barrier) in
                rollout.phase_ends().filter(|(phase, end)| phase.barrier.is_some() && *end <= run.position)
            {
                assert!(
                    node.id.cluster != record.id.cluster || other.position >= barrier,
                    "a barrier opened early"
                );
            }
        }

        if order.disruptive && !before.runs[&order.rollout].holds_slot {
            let is_down = |node: &&NodeRecord| {
                let is_away =
                    presence(node) != Presence::Online && (!node.excused || node.is_control_plane());
                node.id != record.id && (is_away || node.runs.values().any(|run| run.holds_slot))
            };
            let pool = &store.pools[&run.pool];
            let down: Vec<_> = store
                .nodes
                .values()
                .filter(|node| pool.selector.selects(&node.labels))
                .filter(is_down)
                .collect();
            assert!(down.len() < pool.max_unavailable.of(0), "too many nodes are unavailable");
            assert!(!record.is_control_plane() || down.is_empty(), "two control-plane nodes are unavailable");
        }
    }

    fn apply(&mut self, op: Op, crash: Option<usize>) {
        let node = |at: usize| id(NODES[at]);
        let event = match op {
            Op::Work(at, state) => {
                let (gate, agent) = (&self.fleet.gate, self.agents.get_mut(&node(at)).unwrap());
                let order = gate.order_to_send(gate.node(&node(at)).unwrap(), self.fleet.now);
                if let Some(order) = order.filter(|order| order.generation > agent.generation) {
                    *agent = report(order.generation, Some(state));
                } else if matches!(agent.step, Some(StepState::Running | StepState::Armed)) {
                    agent.step = Some(state);
                }
                Event::Report(node(at), agent.clone())
            }
            Op::Idle(at) => Event::Report(node(at), self.agents[&node(at)].clone()),
            Op::Offline(at) => Event::Offline(node(at)),
            Op::Replace(at) => {
                self.send(Event::Remove(node(at)), None);
                self.agents.insert(node(at), report(0, None));
                return self.send(Event::Join(record(&node(at))), None);
            }
            Op::Pool { name, max_unavailable, max_failures, paused } => {
                Event::SetPool(pool(name, max_unavailable, max_failures, paused))
            }
            Op::Start { full: true } => Event::Start(proposal(&self.fleet.gate, full_plan(), "node")),
            Op::Start { full: false } => Event::Start(proposal(&self.fleet.gate, move_only(), "other")),
            Op::Abort(last) => Event::Abort { rollout: self.open_rollout(last), by: "admin".into() },
            Op::Retry(last) => Event::Retry(self.open_rollout(last)),
            Op::Skip(last, at) => Event::Skip(self.open_rollout(last), node(at)),
            Op::Wait(seconds) => {
                self.fleet.now = after(self.fleet.now, Duration::from_secs(seconds));
                Event::Tick
            }
        };
        self.send(event, crash);
    }

    /// Everything works from here on, so every rollout must end.
    fn heal(&mut self) {
        for name in ["a", "b", "m"] {
            self.apply(Op::Pool { name, max_unavailable: 1, max_failures: 0, paused: false }, None);
        }
        for _ in 0..80 {
            if self.open_rollout(true) == 0 {
                break;
            }
            [true, false].into_iter().for_each(|last| self.apply(Op::Retry(last), None));
            (0..NODES.len()).for_each(|at| self.apply(Op::Work(at, StepState::Done), None));
        }
        let gate = &self.fleet.gate;
        let stuck: Vec<_> =
            gate.rollouts().filter(|it| it.end.is_none()).map(|it| gate.rollout_view(it)).collect();
        assert!(stuck.is_empty(), "{stuck:#?}");
        assert!(gate.nodes().all(|node| node.record.runs.is_empty() && node.record.order.is_none()));
    }
}

proptest! {
    #![proptest_config(Config { cases: 200, rng_seed: RngSeed::Fixed(7443), failure_persistence: None, ..Config::default() })]

    #[test]
    fn the_rules_hold_through_any_events_and_crashes_and_every_rollout_can_end(
        ops in prop::collection::vec((op(), prop::option::weighted(0.03, 0..12_usize)), 0..300),
    ) {
        let agents = NODES.iter().map(|name| (id(name), report(0, None))).collect();
        let mut world = World { fleet: Fleet::new(&NODES), agents };
        world.apply(Op::Start { full: true }, None);
        for (op, crash) in ops {
            world.apply(op, crash);
        }
        world.heal();
    }
}
