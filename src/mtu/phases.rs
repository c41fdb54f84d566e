//! The phases of an MTU change. The same ones serve an increase and a decrease: while every sender keeps to
//! the smaller size, links may differ in any way.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::model::mtu::{Mtu, MtuAction, MtuStep, NetworkFacts, PerNetwork};
use crate::model::rollout::{Action, Barrier, Phase, Step};

pub(super) const LAST_PROBE: &str = "probe";

/// Time for large packets sent before the clamp to leave the queues.
const DRAIN: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Copy)]
pub struct Timing {
    pub step_deadline: Duration,
    pub revert_after: Duration,
}

/// Where some nodes start from.
#[derive(Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Sizes {
    /// For each network on which they all agree.
    pub from: PerNetwork<u32>,
    pub clamp: PerNetwork<u32>,
}

impl Sizes {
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

/// `has_peers` is false where no node has another to probe before the end.
pub(super) fn phases(
    to: &PerNetwork<Mtu>,
    clamp: &PerNetwork<u32>,
    has_peers: bool,
    timing: Timing,
) -> Vec<Phase> {
    let grows = to.iter().any(|(network, mtu)| clamp.get(network).is_some_and(|least| *least < mtu.get()));
    let step = |name: &str, step: MtuStep| {
        let action = Action::Mtu(MtuAction { step, to: to.clone(), clamp: clamp.clone(), peers: Vec::new() });
        Step {
            disruptive: matches!(step, MtuStep::Resize | MtuStep::Restore),
            // Restoring has no timer: there is no better state to fall back to.
            revert_after: (step == MtuStep::Resize).then_some(timing.revert_after),
            ..Step::new(name, action, timing.step_deadline)
        }
    };
    let phase = |steps: Vec<Step>, settle: Option<Duration>, undo: &[Phase]| Phase {
        barrier: settle.map(|settle| Barrier { settle }),
        ..Phase::new(steps, undo.to_vec())
    };

    let mut resize = vec![step("resize", MtuStep::Resize)];
    resize.extend(
        (grows && has_peers).then(|| Step { after_pool: true, ..step("probe pool", MtuStep::Probe) }),
    );
    let (clamp_at, resize_at) = (1, 2);
    let release_at = resize_at + resize.len() + 1;
    let undoing = |forward, step| vec![Step { undoes: Some(forward), ..step }];
    let back = [
        phase(undoing(release_at, step("clamp", MtuStep::Clamp)), Some(DRAIN), &[]),
        phase(undoing(resize_at, step("restore", MtuStep::Restore)), Some(Duration::ZERO), &[]),
        phase(undoing(clamp_at, step("release", MtuStep::Release)), None, &[]),
    ];
    vec![
        phase(vec![step("check", MtuStep::Check)], Some(Duration::ZERO), &[]),
        phase(vec![step("clamp", MtuStep::Clamp)], Some(DRAIN), &back[2..]),
        Phase { paced: true, ..phase(resize, Some(Duration::ZERO), &back[1..]) },
        phase(vec![step(LAST_PROBE, MtuStep::Probe)], Some(Duration::ZERO), &back[1..]),
        phase(vec![step("release", MtuStep::Release)], None, &back),
    ]
}
