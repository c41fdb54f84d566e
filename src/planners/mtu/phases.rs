//! Builds the phases of a live MTU change. The same ones serve an increase and a decrease: while every sender keeps
//! to the smaller size, links may differ in any way.

use std::collections::BTreeSet;
use std::time::Duration;

use sluice_api::kinds::Action;
use sluice_api::kinds::Job;
use sluice_api::kinds::mtu::operator::{Migration, MtuJob, OvnkubeConfig, RebootGuard};
use sluice_api::kinds::mtu::{Mtu, MtuAction, MtuStep, Network, NetworkFacts, PerNetwork};
use sluice_api::rollout::{Barrier, Phase, Step};
use sluice_api::task::Task;

use crate::planner::Timing;

pub(super) const LAST_PROBE: &str = "probe";

pub(super) const RELOAD: &str = "restart ovnkube";
/// The kubelet has to bring the new configuration, and ovnkube has to start.
const RELOAD_DEADLINE: Duration = Duration::from_mins(5);
const TASK_DEADLINE: Duration = Duration::from_mins(30);

/// Large packets that were sent before the clamp get this long to leave the queues.
const QUEUE_FLUSH: Duration = Duration::from_secs(1);

/// These are the sizes that a group of nodes starts from.
#[derive(Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Sizes {
    /// A network is listed only if all the nodes agree on its size.
    pub from: PerNetwork<u32>,
    pub clamp: PerNetwork<u32>,
}

impl Sizes {
    /// Lowers the overlay's clamp to what every pod on the networks carries. A pod may be older than the last change.
    pub fn with_networks(mut self, nodes: &[&NetworkFacts], networks: &BTreeSet<String>) -> Self {
        let pods =
            nodes.iter().flat_map(|node| networks.iter().filter_map(|it| node.secondary_networks.get(it)));
        if let Some(clamp) = self.clamp.get_mut(&Network::Overlay) {
            *clamp = pods.map(|pods| pods.mtu).fold(*clamp, u32::min);
        }
        self
    }

    pub fn of(nodes: &[&NetworkFacts], to: &PerNetwork<Mtu>) -> Self {
        let mut sizes = Self::default();
        for (network, mtu) in to {
            let smallest = nodes.iter().flat_map(|node| node.sizes(*network)).fold(mtu.get(), u32::min);
            sizes.clamp.insert(*network, smallest);
            let present: BTreeSet<u32> = nodes.iter().filter_map(|node| node.mtu(*network)).collect();
            sizes.from.extend(present.first().filter(|_| present.len() == 1).map(|mtu| (*network, *mtu)));
        }
        sizes
    }
}

/// A builder holds all that the phases depend on.
pub(super) struct PhaseBuilder {
    /// Each step gets its own variation of this action.
    pub action: MtuAction,
    /// This is false where no node has anyone to probe before the end.
    pub has_peers: bool,
    pub timing: Timing,
    pub ovn: Option<Ovn>,
}

/// This describes an overlay change on OVN-Kubernetes.
#[derive(Clone, Copy)]
pub(super) struct Ovn {
    pub migration: Migration,
    /// With no guard, the operator has the new MTU already, and only nodes are behind.
    pub guard: Option<RebootGuard>,
}

pub(super) fn task(name: &str, job: MtuJob) -> Task {
    Task {
        name: name.into(),
        job: Job::Mtu(job),
        pool: None,
        deadline: TASK_DEADLINE,
        needs: Duration::ZERO,
        undoes: None,
    }
}

pub(super) fn guard_tasks(by: RebootGuard) -> [Task; 2] {
    let (on, off) = match by {
        RebootGuard::Policy => ("add policy", "remove policy"),
        RebootGuard::Pause => ("pause pools", "restore pools"),
    };
    [task(on, MtuJob::PreventReboots { by }), task(off, MtuJob::AllowReboots { by })]
}

fn phase(name: &str, tasks: &[Task], steps: impl IntoIterator<Item = Step>) -> Phase {
    let settle = if name == "clamp" { QUEUE_FLUSH } else { Duration::ZERO };
    let barrier = (name != "release").then_some(Barrier { settle });
    Phase {
        name: name.into(),
        tasks: tasks.into(),
        barrier,
        ..Phase::new(steps.into_iter().collect(), Vec::new())
    }
}

impl PhaseBuilder {
    fn step(&self, name: &str, step: MtuStep, only: Option<Network>) -> Step {
        let mut action = MtuAction { step, only, ..self.action.clone() };
        action.outside.retain(|_| matches!(step, MtuStep::Check | MtuStep::Probe));
        action.connection_wait.take_if(|_| step != MtuStep::Clamp);
        // Veths lose nothing, and cannot cut the node off.
        let moves_machine =
            matches!(step, MtuStep::Resize | MtuStep::Restore) && only != Some(Network::Overlay);
        let deadline = self.timing.step_deadline + action.connection_wait.unwrap_or_default();
        Step {
            disruptive: moves_machine,
            drain_if_network_lost: moves_machine,
            // Restoring has no timer: there is no better state to fall back to.
            revert_after: (moves_machine && step == MtuStep::Resize).then_some(self.timing.revert_after),
            ..Step::new(name, Action::Mtu(action), deadline)
        }
    }

    fn single_step(&self, name: &str, step: MtuStep, only: Option<Network>, tasks: &[Task]) -> Phase {
        phase(name, tasks, [self.step(name, step, only)])
    }

    /// A node that joins late may find ovnkube's configuration further on than the step, so it may have any of them.
    fn with_ovnkube(mut step: Step, configs: &[OvnkubeConfig]) -> Step {
        if let Action::Mtu(action) = &mut step.action {
            action.ovnkube = configs.into();
        }
        step
    }

    fn reload(&self, configs: &[OvnkubeConfig]) -> Step {
        let step = Self::with_ovnkube(self.step(RELOAD, MtuStep::Reload, None), configs);
        Step { disruptive: true, deadline: step.deadline.max(RELOAD_DEADLINE), ..step }
    }

    fn resize(&self, only: Option<Network>, tasks: &[Task]) -> Phase {
        let MtuAction { to, clamp, .. } = &self.action;
        let grows = |(on, mtu): (&Network, &Mtu)| {
            only.is_none_or(|only| only == *on) && clamp.get(on).is_some_and(|least| *least < mtu.get())
        };
        let probe = Step { after_pool: true, ..self.step("probe pool", MtuStep::Probe, only) };
        let probe = (self.has_peers && to.iter().any(grows)).then_some(probe);
        phase("resize", tasks, [self.step("resize", MtuStep::Resize, only)].into_iter().chain(probe))
    }

    pub fn phases(&self) -> Vec<Phase> {
        let (mut forward, back) = self.ovn.map_or_else(|| self.plain(), |ovn| self.through_ovnkube(ovn));
        forward.splice(0..0, [self.check(), self.single_step("clamp", MtuStep::Clamp, None, &[])]);
        // A resize of the overlay alone disrupts no node, but workloads can feel it all the same.
        let affects_workloads =
            |phase: &Phase| phase.name == "resize" || phase.steps.iter().any(|step| step.disruptive);
        if let Some(first) = forward.iter_mut().find(|phase| affects_workloads(phase)) {
            first.paced = true;
        }
        let steps: Vec<String> =
            forward.iter().flat_map(|it| &it.steps).map(|step| step.name.clone()).collect();
        let position = |name: &str| steps.iter().position(|own| own == name);
        let clamp_again = ("release", self.single_step("clamp", MtuStep::Clamp, None, &[]));
        let mut back: Vec<(&str, Phase)> = [clamp_again].into_iter().chain(back).collect();
        for step in back.iter_mut().flat_map(|(_, phase)| &mut phase.steps) {
            let Action::Mtu(action) = &mut step.action else { continue };
            action.connection_wait = None;
            // ovnkube may have restarted by itself on any node, so every one that was clamped is looked at.
            step.undoes = match (action.step, action.only) {
                (MtuStep::Clamp, _) => position("release"),
                (MtuStep::Restore, None | Some(Network::Machine)) => position("resize"),
                _ => position("clamp"),
            };
        }
        let mut begun = BTreeSet::new();
        for phase in &mut forward {
            begun.insert(phase.name.clone());
            phase.undo =
                back.iter().filter(|(of, _)| begun.contains(*of)).map(|(_, it)| it.clone()).collect();
            if !begun.contains("migrate") {
                phase.undo.iter_mut().for_each(|phase| phase.tasks.clear());
            } else if self.ovn.is_some_and(|ovn| ovn.guard.is_none()) {
                // ovnkube stays at the larger size, so br-ex must too.
                phase.undo.retain(|phase| phase.name == "release");
            }
        }
        forward
    }

    fn check(&self) -> Phase {
        let configs = self.ovn.into_iter().flat_map(|Ovn { migration, guard }| {
            let on_the_way = guard.map(|_| [OvnkubeConfig::at(migration.from), migration.config()]);
            on_the_way.into_iter().flatten().chain([OvnkubeConfig::at(migration.to)])
        });
        phase(
            "check",
            &[],
            [Self::with_ovnkube(self.step("check", MtuStep::Check, None), &Vec::from_iter(configs))],
        )
    }

    /// Gives the phases after the clamp, and the whole way back. Each part of that comes with the name of the phase
    /// that makes it necessary.
    fn plain(&self) -> (Vec<Phase>, Vec<(&'static str, Phase)>) {
        let release = self.single_step("release", MtuStep::Release, None, &[]);
        (
            vec![
                self.resize(None, &[]),
                self.single_step(LAST_PROBE, MtuStep::Probe, None, &[]),
                release.clone(),
            ],
            vec![("resize", self.single_step("restore", MtuStep::Restore, None, &[])), ("clamp", release)],
        )
    }

    /// ovnkube needs br-ex to carry its MTU, which in a migration is the larger one. So machine links move before
    /// the migration if the overlay grows, and after it if the overlay shrinks. The way back is the mirror image.
    fn through_ovnkube(&self, Ovn { migration, guard }: Ovn) -> (Vec<Phase>, Vec<(&'static str, Phase)>) {
        let (machine, overlay) = (Some(Network::Machine), Some(Network::Overlay));
        let (old, both, new) =
            (OvnkubeConfig::at(migration.from), migration.config(), OvnkubeConfig::at(migration.to));
        let (grows, has_machine) =
            (migration.from < migration.to, self.action.to.contains_key(&Network::Machine));
        let [on, off] =
            guard.map(guard_tasks).map_or_else(Default::default, |tasks| tasks.map(|it| vec![it]));
        let by_operator = |task: Task| Vec::from_iter(guard.map(|_| task));
        let migrate =
            |to: Migration| [on.clone(), by_operator(task("set migration", MtuJob::Migrate(to)))].concat();
        let settle = |overlay| {
            by_operator(task("end migration", MtuJob::Settle { overlay, machine: migration.machine }))
        };
        let resize = self.step("resize pods", MtuStep::Resize, overlay);
        let restore = self.step("restore pods", MtuStep::Restore, overlay);
        let probe = |tasks: &[Task]| self.single_step(LAST_PROBE, MtuStep::Probe, None, tasks);
        let release = |tasks: &[Task]| self.single_step("release", MtuStep::Release, None, tasks);
        let restore_machine = |tasks: &[Task]| self.single_step("restore", MtuStep::Restore, machine, tasks);
        let reload_both = self.reload(&[both, new]);
        let unwind = [
            ("finalize", phase("migrate", &migrate(migration.reversed()), [self.reload(&[both, old])])),
            (
                "migrate",
                phase(
                    "finalize",
                    &[on.clone(), settle(migration.from)].concat(),
                    [self.reload(&[old]), restore],
                ),
            ),
        ];

        let (mut forward, mut back) = (Vec::new(), Vec::new());
        if grows {
            forward.extend(has_machine.then(|| self.resize(machine, &[])));
            forward.push(self.single_step("probe machine", MtuStep::Probe, machine, &[]));
            forward.extend([phase("migrate", &migrate(migration), [reload_both, resize]), probe(&[])]);
            forward.extend(guard.map(|_| phase("finalize", &settle(migration.to), [self.reload(&[new])])));
            forward.push(release(&off));
            back.extend(unwind);
            back.extend(has_machine.then(|| ("resize", restore_machine(&off))));
            back.push(("clamp", release(if has_machine { &[] } else { &off })));
        } else {
            forward.extend(guard.map(|_| phase("migrate", &migrate(migration), [reload_both])));
            forward.push(phase("finalize", &settle(migration.to), [self.reload(&[new]), resize]));
            forward.extend(has_machine.then(|| self.resize(machine, &off)));
            forward.extend([probe(if has_machine { &[] } else { &off }), release(&[])]);
            back.push(("resize", restore_machine(&[])));
            back.extend(unwind);
            back.push(("clamp", release(&off)));
        }
        // ovnkube cannot go back without the operator.
        back.retain(|(of, _)| guard.is_some() || ["clamp", "resize"].contains(of));
        (forward, back)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// This models one node, and what the operator gives its ovnkube.
    #[derive(Debug, Clone, PartialEq)]
    struct State {
        machine: u32,
        pods: u32,
        configured: OvnkubeConfig,
        running: OvnkubeConfig,
        is_clamped: bool,
        is_guarded: bool,
    }

    impl State {
        fn at((machine, pods): (u32, u32)) -> Self {
            let config = OvnkubeConfig::at(pods);
            Self { machine, pods, configured: config, running: config, is_clamped: false, is_guarded: false }
        }

        fn check(&self) {
            let largest = self.configured.mtu.max(self.running.mtu).max(self.pods);
            assert!(largest + 100 <= self.machine, "{self:?}");
        }

        fn go_through(&mut self, phase: &Phase, from: (u32, u32), to: (u32, u32)) {
            for task in &phase.tasks {
                let before = self.configured;
                match task.job {
                    Job::Mtu(MtuJob::Migrate(migration)) => self.configured = migration.config(),
                    Job::Mtu(MtuJob::Settle { overlay, .. }) => self.configured = OvnkubeConfig::at(overlay),
                    _ => self.is_guarded = matches!(task.job, Job::Mtu(MtuJob::PreventReboots { .. })),
                }
                assert!(self.configured == before || self.is_guarded, "{} would reboot nodes", task.name);
                self.check();
            }
            for step in &phase.steps {
                let Action::Mtu(action) = &step.action else { unreachable!() };
                match action.step {
                    MtuStep::Clamp | MtuStep::Release => self.is_clamped = action.step == MtuStep::Clamp,
                    MtuStep::Reload => {
                        assert_eq!(action.ovnkube[0], self.configured);
                        self.running = self.configured;
                    }
                    MtuStep::Resize | MtuStep::Restore => {
                        assert!(self.is_clamped, "{} moves links with no clamp", step.name);
                        let (machine, pods) = if action.step == MtuStep::Resize { to } else { from };
                        self.machine = if action.covers(Network::Machine) { machine } else { self.machine };
                        self.pods = if action.covers(Network::Overlay) { pods } else { self.pods };
                    }
                    _ => (),
                }
                self.check();
            }
        }
    }

    #[test]
    fn br_ex_always_carries_ovnkube_and_every_way_back_leaves_nothing() {
        let sizes = [(1500, 1400), (9000, 1400), (9000, 8900), (9100, 8900), (9126, 9026), (4000, 3900)];
        let pairs = sizes.into_iter().flat_map(|from| sizes.map(|to| (from, to)));
        for (from, to) in pairs.filter(|(from, to)| from.1 != to.1) {
            let mut action = serde_json::json!({"step": "check", "to": {"overlay": to.1}, "clamp": {}});
            if from.0 != to.0 {
                action["to"]["machine"] = to.0.into();
            }
            let migration = Migration { from: from.1, to: to.1, machine: None };
            let builder = PhaseBuilder {
                action: serde_json::from_value(action).unwrap(),
                has_peers: true,
                timing: Timing { step_deadline: QUEUE_FLUSH, revert_after: QUEUE_FLUSH },
                ovn: Some(Ovn { migration, guard: Some(RebootGuard::Pause) }),
            };
            let mut state = State::at(from);
            for phase in builder.phases() {
                state.go_through(&phase, from, to);
                let mut undone = state.clone();
                phase.undo.iter().for_each(|back| undone.go_through(back, from, to));
                assert_eq!(undone, State::at(from), "{from:?} to {to:?}, undone in {}", phase.name);
            }
            assert_eq!(state, State::at(to));
        }
    }
}
