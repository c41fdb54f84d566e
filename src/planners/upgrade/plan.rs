//! Chooses the nodes that take part in a stage, and plans the rollout that takes them through it.

use std::time::Duration;

use sluice_api::kinds::upgrade::request::{PlannedNode, UpgradePlan, UpgradeRequest};
use sluice_api::kinds::upgrade::{Transition, UpgradeAction, UpgradeState, Verb};
use sluice_api::kinds::{Action, Change};
use sluice_api::name::NodeId;
use sluice_api::node::RunState;
use sluice_api::refusal::{Refusal, some_of};
use sluice_api::rollout::{Claim, Phase, Step};
use sluice_gate::{Gate, Node, Proposal};
use sluice_rules::fleet;

use crate::selection;

const RESOURCE: &str = "upgrade";
/// Each prep pulls many gigabytes, often from one registry.
const CONCURRENCY: usize = 100;
const PREP_DEADLINE: Duration = Duration::from_hours(4);
/// A prep that is held to a rate also gets the time for this many bytes.
const LARGE_DOWNLOAD: u64 = 20_000_000_000;
/// This is time enough for a shutdown, the firmware and a boot, or for a clean-up.
const TURNAROUND: Duration = Duration::from_mins(20);

/// Gives the nodes that the request chooses, by their pools or as `named` nodes.
pub fn select<'a>(
    gate: &'a Gate,
    request: &UpgradeRequest,
    named: &[NodeId],
) -> Result<Vec<&'a Node>, Refusal> {
    match request.pools.is_empty() && named.is_empty() {
        true if request.failed => Ok(gate.nodes().collect()),
        true => Err(Refusal::invalid("no nodes were chosen", "Give --pools, --nodes or --failed.")),
        false => selection::select(gate, &request.pools, named),
    }
}

fn state_of(node: &Node) -> UpgradeState {
    node.record.facts.as_ref().map(|facts| facts.upgrade.state).unwrap_or_default()
}

/// Finds an open upgrade rollout that still has steps for the node.
fn busy_in(gate: &Gate, node: &Node) -> Option<u64> {
    let mut runs = node.record.runs.iter().filter(|(_, run)| run.state == RunState::Active);
    let is_at_work = |id: u64, position: usize| {
        gate.rollout(id).is_ok_and(|it| it.claim.resource == RESOURCE && position < it.steps().count())
    };
    runs.find(|(id, run)| is_at_work(**id, run.position)).map(|(id, _)| *id)
}

enum Participation {
    Takes,
    Done,
    LeftOut(String),
}

fn participation(
    gate: &Gate,
    node: &Node,
    request: &UpgradeRequest,
    is_named: bool,
) -> Result<Participation, Refusal> {
    let (verb, id) = (request.action.verb, &node.record.id);
    let Some(facts) = node.record.facts.as_ref().map(|facts| &facts.upgrade) else {
        return Ok(Participation::LeftOut("it has never reported".into()));
    };
    let busy = busy_in(gate, node);
    if let Some(other) = busy.filter(|_| !verb.interrupts()) {
        return Err(Refusal::conflict(
            format!("rollout {other} is still at work on node {id}"),
            format!(
                "Follow it with `sluice rollout watch {other}`, or end it with `sluice rollout abort {other}`."
            ),
        ));
    }
    let is_asked_for = is_named || request.failed || verb.interrupts();
    let builds = matches!(verb, Verb::Prep | Verb::Run);
    // A start that is asked to retry preps first.
    let first =
        if verb == Verb::Start && facts.state.is_failed() && is_asked_for { Verb::Prep } else { verb };
    Ok(match facts.transition(first, request.action.target.as_ref()) {
        _ if facts.state.is_failed() && !is_asked_for => {
            Participation::LeftOut("it is kept for analysis; --failed takes it".into())
        }
        _ if facts.state == UpgradeState::RolledBack && builds && !is_named => {
            Participation::LeftOut("only --nodes upgrades it again".into())
        }
        _ if builds && gate.cluster(&id.cluster).nth(1).is_some() => {
            Participation::LeftOut("its cluster has other nodes".into())
        }
        Transition::Allowed => Participation::Takes,
        // An abort also keeps a node that has yet to begin from beginning.
        Transition::AlreadyThere if busy.is_some() => Participation::Takes,
        Transition::AlreadyThere => Participation::Done,
        Transition::Refused(way_out) => Participation::LeftOut(way_out.into()),
    })
}

pub fn plan(
    gate: &Gate,
    request: &UpgradeRequest,
    named: &[NodeId],
    by: &str,
) -> Result<(Option<Proposal>, UpgradePlan), Refusal> {
    let action = &request.action;
    action.check()?;
    let (mut plan, mut taken, mut barred) = (UpgradePlan::default(), Vec::new(), Vec::new());
    for node in
        select(gate, request, named)?.into_iter().filter(|node| !request.failed || state_of(node).is_failed())
    {
        let (id, state) = (&node.record.id, state_of(node));
        let left_out = match participation(gate, node, request, named.contains(id))? {
            Participation::Takes => {
                taken.push(node);
                None
            }
            Participation::Done => Some("it is there already".into()),
            Participation::LeftOut(why) => {
                barred.push(format!("{id} ({}: {why})", state.in_words()));
                Some(why)
            }
        };
        let Some(pool) = node.pools.first().cloned() else { continue };
        plan.nodes.push(PlannedNode { node: id.clone(), pool, state, left_out });
    }
    if taken.is_empty() && !barred.is_empty() && barred.len() == plan.nodes.len() {
        let error = format!("no chosen node can {}: {}", action.verb, some_of(barred));
        return Err(Refusal::conflict(error, "`sluice upgrade status` shows where each node stands."));
    }
    plan.warnings.extend((!barred.is_empty()).then(|| format!("left out: {}", some_of(barred))));
    let phases = phases(request, taken.iter().any(|node| state_of(node).is_failed()))?;
    if taken.is_empty() {
        return Ok((None, plan));
    }

    if matches!(action.verb, Verb::Prep | Verb::Run) {
        let hosts = taken
            .iter()
            .filter_map(|node| Some((node.record.id.to_string(), &node.record.facts.as_ref()?.host)));
        plan.warnings.extend(fleet::born_in_risks(hosts));
        if action.target.as_ref().is_some_and(|target| target.image.digest().is_none()) && taken.len() > 1 {
            plan.warnings.push(
                "each node resolves the tag when its turn comes; a digest gives all the same image".into(),
            );
        }
    }
    // An older agent would pass these options by, and is known by having no such facts.
    let is_silent =
        |node: &&&Node| node.record.facts.as_ref().is_none_or(|facts| facts.upgrade.site.is_none());
    let silent = some_of(taken.iter().filter(is_silent).map(|node| &node.record.id));
    if !silent.is_empty() && (action.download_rate.is_some() || action.terms.kexec) {
        plan.warnings.push(format!("the agents of {silent} may be too old for --download-rate and --kexec, and would then ignore them"));
    }
    plan.pools = selection::pool_order(gate, &request.pools, &taken);
    plan.steps = phases.iter().flat_map(|phase| &phase.steps).map(|step| step.name.clone()).collect();
    let claim = Claim { resource: RESOURCE.into(), clusters: Default::default() };
    let proposal = Proposal {
        pools: plan.pools.clone(),
        nodes: taken.iter().map(|node| node.record.id.clone()).collect(),
        // `participation` has refused the nodes that another rollout is not yet done with.
        takes_over: true,
        ..Proposal::new(Change::Upgrade(action.clone().into()), claim, phases, by)
    };
    Ok((Some(proposal), plan))
}

fn phases(request: &UpgradeRequest, has_failed_nodes: bool) -> Result<Vec<Phase>, Refusal> {
    let action = &request.action;
    let step = |verb: Verb, deadline| Step {
        disruptive: matches!(verb, Verb::Start | Verb::Rollback),
        after_soak: verb == Verb::Finalize,
        at_once: (verb == Verb::Prep).then(|| request.concurrency.map_or(CONCURRENCY, Into::into)),
        // The window must have room for one trial that fails at the last moment, and for the way back.
        needs: (verb == Verb::Start).then(|| action.terms.timeout + TURNAROUND),
        ..Step::new(
            verb.to_string(),
            Action::Upgrade(UpgradeAction { verb, ..action.clone() }.into()),
            deadline,
        )
    };
    // Aborting a rollout lets the steps in flight end, and takes back only the preps that it ordered.
    let back = if matches!(action.verb, Verb::Prep | Verb::Run) { Verb::Withdraw } else { Verb::Settle };
    let undo = Phase::new(vec![Step { undoes: Some(0), ..step(back, TURNAROUND) }], Vec::new());
    let phase = |steps: Vec<Step>| Phase::new(steps, vec![undo.clone()]);
    let paced = |steps: Vec<Step>| Phase { paced: true, ..phase(steps) };

    // The backups and each trial may take the whole timeout.
    let start =
        step(Verb::Start, (action.terms.timeout + TURNAROUND) * (u32::from(action.terms.reboots) + 2));
    let download = action.download_rate.map_or(0, |rate| LARGE_DOWNLOAD / rate.bytes_per_second());
    let download = Duration::from_secs(download);
    let prep = phase(vec![step(Verb::Prep, PREP_DEADLINE + download)]);
    Ok(match action.verb {
        Verb::Prep => vec![prep],
        Verb::Start if has_failed_nodes => vec![prep, paced(vec![start])],
        Verb::Start => vec![paced(vec![start])],
        Verb::Run => {
            let soak = step(Verb::Soak, action.soak + TURNAROUND);
            vec![prep, paced(vec![start, soak]), phase(vec![step(Verb::Finalize, TURNAROUND)])]
        }
        Verb::Rollback | Verb::Finalize | Verb::Abort => vec![phase(vec![step(action.verb, 2 * TURNAROUND)])],
        other => {
            let hint = "The stages are prep, start, rollback, finalize, abort and run.";
            return Err(Refusal::invalid(format!("\"{other}\" is not a stage"), hint));
        }
    })
}
