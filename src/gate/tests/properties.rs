//! Sends random events, and checks the rules by brute force against what was stored, without the gate's index.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use sluice_api::node::{Presence, Run, RunState};
use sluice_api::pacing::Pacing;

use super::*;

const NODES: [&str; 9] = ["x/a1", "x/a2", "x/a3", "x/b1", "x/b2", "x/m1", "x/m2", "y/a4", "y/b3"];

#[derive(Debug, Clone)]
enum Op {
    /// The node takes its order if it has one, and reports.
    Work(usize, StepState),
    /// The node reports, and takes no order.
    Idle(usize),
    Offline(usize),
    Replace(usize),
    Pool {
        name: &'static str,
        max_unavailable: usize,
        max_failures: usize,
        paused: bool,
    },
    Pace {
        name: &'static str,
        canaries: usize,
        soak: u64,
        has_window: bool,
        require_approval: bool,
    },
    Start {
        full: bool,
        stagger: Option<u64>,
    },
    Approve(bool),
    Rest(usize),
    Relabel(usize, &'static str),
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
    let rarely = || prop::bool::weighted(0.3);
    let pace = (prop::sample::select(&["a", "b", "m"][..]), 0..3_usize, 0..3_u64, rarely(), rarely());
    prop_oneof![
        200 => (node(), state).prop_map(|(node, state)| Op::Work(node, state)),
        10 => node().prop_map(Op::Idle),
        6 => node().prop_map(Op::Offline),
        1 => node().prop_map(Op::Replace),
        12 => pool.prop_map(|(name, max_unavailable, max_failures, paused)| Op::Pool { name, max_unavailable, max_failures, paused }),
        8 => pace.prop_map(|(name, canaries, soak, has_window, require_approval)| Op::Pace { name, canaries, soak: soak * 50, has_window, require_approval }),
        8 => (any::<bool>(), prop::option::weighted(0.3, 0..100_u64)).prop_map(|(full, stagger)| Op::Start { full, stagger }),
        6 => any::<bool>().prop_map(Op::Approve),
        4 => node().prop_map(Op::Rest),
        1 => (node(), prop::sample::select(&["a", "b"][..])).prop_map(|(node, pool)| Op::Relabel(node, pool)),
        1 => any::<bool>().prop_map(Op::Abort),
        10 => any::<bool>().prop_map(Op::Retry),
        1 => (any::<bool>(), node()).prop_map(|(last, node)| Op::Skip(last, node)),
        6 => (1..400_u64).prop_map(Op::Wait),
    ]
}

struct World {
    fleet: Fleet,
    /// Each agent would send this report.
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
            if let Write::Node { record, .. } = &write {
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
        // Nothing that sleeps could have gone on, and nothing starts before the gate has asked to be woken.
        let wakes_at = gate.next_tick().unwrap_or(after(self.fleet.now, Duration::from_hours(48)));
        for now in [self.fleet.now, wakes_at - Duration::from_nanos(1)] {
            let mut roused = gate.clone();
            roused.wake_all();
            assert!(roused.decide(Event::Tick, now).unwrap().is_empty(), "the gate overslept");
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
                Some((node, &**node.runs.get(&rollout.id).filter(|run| run.state != RunState::Skipped)?))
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
            let start = end - phase.steps.len();
            let is_overlapped = rollout.pacing.stagger.is_some() && rollout.undo.is_none();
            let soak = store.pools[&other.pool].soak;
            let has_begun = |(_, it): &(_, &Run)| it.pool == run.pool && it.reached >= Some(start);
            if phase.paced && rank(other) < rank(run) && !frees_slot && !others.iter().any(has_begun) {
                let ended =
                    other.attempts.iter().filter(|it| it.position + 1 == end).filter_map(|it| it.ended_at);
                assert!(ended.map(|at| at + soak).all(|at| at <= order.issued_at), "a soak was cut short");
            }
            assert!(
                rank(other) >= rank(run) || other.position >= end || is_deferred || is_overlapped,
                "a pool went out of turn"
            );
            if order.step == "verify"
                && other.pool == run.pool
                && node.id.cluster == record.id.cluster
                && !is_deferred
            {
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

        let pool = &store.pools[&run.pool];
        if order.disruptive && !pool.windows.is_empty() {
            assert!(
                order.issued_at.as_second() % 86_400 < 15 * 60 - 330,
                "a step started outside its window"
            );
        }
        if order.step == "move" {
            assert!(
                !pool.require_approval || rollout.approved.contains(&pool.name),
                "a pool was not approved"
            );
            let mates = || others.iter().filter(|(node, it)| it.pool == run.pool && node.id != record.id);
            let passed = mates().filter(|(_, it)| it.position > run.position).count();
            let trying = mates().filter(|(_, it)| it.is_canary).count();
            let was = &before.runs[&order.rollout];
            let is_allowed = passed >= pool.canaries || (run.is_canary && passed + trying < pool.canaries);
            assert!(
                is_allowed || was.is_canary || was.holds_slot,
                "a node went before its canaries had passed"
            );
        }
        if order.disruptive && !before.runs[&order.rollout].holds_slot {
            let is_down = |node: &&NodeRecord| {
                let is_away =
                    presence(node) != Presence::Online && (!node.skipped_by_name || node.is_control_plane());
                node.id != record.id && (is_away || node.runs.values().any(|run| run.holds_slot))
            };
            let down: Vec<_> = store
                .nodes
                .values()
                .filter(|node| pool.selector.selects(&node.labels))
                .filter(is_down)
                .collect();
            assert!(down.len() < pool.max_unavailable.of(0), "too many nodes are unavailable");
            let is_peer =
                |node: &&NodeRecord| node.is_control_plane() && node.id.cluster == record.id.cluster;
            let peer = store.nodes.values().filter(is_peer).find(is_down);
            assert!(!record.is_control_plane() || peer.is_none(), "two control-plane nodes are unavailable");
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
                let Pool { max_unavailable, max_failures, pause, name, .. } =
                    pool(name, max_unavailable, max_failures, paused);
                Event::SetPool(Pool {
                    max_unavailable,
                    max_failures,
                    pause,
                    ..self.fleet.store.pools[&name].clone()
                })
            }
            Op::Pace { name, canaries, soak, has_window, require_approval } => Event::SetPool(Pool {
                canaries,
                soak: Duration::from_secs(soak),
                windows: has_window.then(|| "00:00-00:15".parse().unwrap()).into_iter().collect(),
                require_approval,
                ..self.fleet.store.pools[&name.parse().unwrap()].clone()
            }),
            Op::Start { full, stagger } => {
                let (plan, resource) = if full { (full_plan(), "node") } else { (move_only(), "other") };
                let pacing = Pacing { stagger: stagger.map(Duration::from_secs), ..Pacing::default() };
                Event::Start(Proposal { pacing, ..proposal(&self.fleet.gate, plan, resource) })
            }
            Op::Approve(last) => Event::Approve(self.open_rollout(last), Vec::new()),
            Op::Rest(at) => Event::Rest(node(at)),
            Op::Relabel(at, pool) => Event::Relabel(node(at), format!("pool={pool}").parse().unwrap()),
            Op::Abort(last) => {
                Event::Abort { rollout: self.open_rollout(last), by: "admin".into(), now: false }
            }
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
            let canaries = self.fleet.store.pools[&name.parse().unwrap()].canaries;
            self.apply(
                Op::Pace { name, canaries, soak: 0, has_window: false, require_approval: false },
                None,
            );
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
        world.apply(Op::Start { full: true, stagger: None }, None);
        for (op, crash) in ops {
            world.apply(op, crash);
        }
        world.heal();
    }
}
