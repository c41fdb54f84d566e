//! Plans and starts a change of any kind, through its planner.

use std::time::Duration;

use humantime::format_duration;
use sluice_api::admin::{ChangeReply, RolloutView};
use sluice_api::name::{NodeId, RolloutName};
use sluice_api::owner::Owner;
use sluice_api::pacing::Pacing;
use sluice_api::refusal::{Refusal, some_of};
use sluice_api::request::ChangeRequest;
use sluice_api::rollout::Step;
use sluice_api::window;
use sluice_gate::{Event, ORDER_LIFETIME, Proposal};
use sluice_planners::{Planned, Planners, Registered, RequestSummary};

use crate::state::State;

/// This size leaves room for the rollout's end, in a record that etcd takes in one request.
const MAX_PLAN: usize = 640 << 10;
const LONGEST_WAIT: Duration = Duration::from_hours(30 * 24);

/// An origin says who asks for a rollout, and under which name and owner if it comes from a file or an object.
#[derive(Clone, Copy)]
pub struct Origin<'a> {
    pub by: &'a str,
    pub name: Option<&'a RolloutName>,
    pub owner: Option<&'a Owner>,
}

fn set_deadline(step: &mut Step, deadline: Duration, warnings: &mut Vec<String>) -> Result<(), Refusal> {
    let least = step.revert_after.map_or(Duration::from_secs(1), |timer| timer + ORDER_LIFETIME);
    if deadline <= least {
        return Err(Refusal::invalid(
            format!("step \"{}\" needs a deadline above {}", step.name, format_duration(least)),
            "Raise --step-deadline, or leave it out.",
        ));
    }
    step.deadline = Planners::step_deadline(&step.action, deadline, warnings);
    Ok(())
}

impl State {
    /// Plans the request, and starts its rollout unless it is a dry run.
    pub fn change<P: Registered>(
        &mut self,
        request: &P::Request,
        readings: &P::Readings,
        origin: Origin,
    ) -> Result<ChangeReply<P::Request>, Refusal> {
        let planned = self.plan::<P>(request, readings, origin)?;
        if request.is_dry_run() {
            return Ok(ChangeReply { plan: planned.plan, rollout: None });
        }
        let mut new = P::of(&self.planners).edited_settings(&self.gate, request);
        new.retain(|item| !self.exists(item));
        let reply = self.start(planned)?;
        new.into_iter().for_each(|item| self.note_editor(item, origin.owner, true));
        Ok(reply)
    }

    pub fn plan<P: Registered>(
        &mut self,
        request: &P::Request,
        readings: &P::Readings,
        origin: Origin,
    ) -> Result<Planned<P>, Refusal> {
        self.find_own_node()?;
        let settings = P::of(&self.planners).edited_settings(&self.gate, request);
        settings.iter().try_for_each(|item| self.check_owner(item, origin.owner))?;
        let RequestSummary { named, pacing, .. } = P::summarize(request);
        let named = self.resolve_all(named)?;
        let mut planned = P::of(&self.planners).plan(&self.gate, request, &named, readings, origin.by)?;
        if let Some(proposal) = &mut planned.proposal {
            P::warnings(&mut planned.plan).extend(self.pace(proposal, pacing, origin)?);
        }
        Ok(planned)
    }

    pub fn start<P: Registered>(&mut self, planned: Planned<P>) -> Result<ChangeReply<P::Request>, Refusal> {
        let first_write = self.writes.len();
        let rollout = planned.proposal.map(|proposal| self.start_rollout(proposal)).transpose()?;
        let updates = P::of_mut(&mut self.planners).accept(&self.gate, planned.edit);
        self.carry_out(updates, first_write)?;
        Ok(ChangeReply { plan: planned.plan, rollout })
    }

    fn start_rollout(&mut self, proposal: Proposal) -> Result<RolloutView, Refusal> {
        let id = self.gate.next_rollout_id();
        self.decide(Event::Start(proposal))?;
        Ok(self.gate.rollout_view(self.gate.rollout(id)?))
    }

    /// Finds the coordinator's own node, before an admin's rollout is planned. Containers and test labs can put
    /// several nodes on one kernel, and then none is taken for it.
    fn find_own_node(&mut self) -> Result<(), Refusal> {
        let here = self
            .gate
            .nodes()
            .filter(|node| node.record.facts.as_ref().is_some_and(|it| it.boot_id == self.boot_id));
        let here: Vec<NodeId> = here.map(|node| node.record.id.clone()).take(2).collect();
        let found = <[NodeId; 1]>::try_from(here).ok().map(|[only]| only);
        self.decide(Event::Host(self.config.own_node.clone().or(found)))
    }

    /// Makes a plan ready to start, and warns of what will hold it up.
    fn pace(&self, proposal: &mut Proposal, pacing: Pacing, origin: Origin) -> Result<Vec<String>, Refusal> {
        if pacing.stagger.max(pacing.step_deadline) > Some(LONGEST_WAIT) {
            return Err(Refusal::invalid("a stagger or a step deadline is too long", "The limit is 30d."));
        }
        (proposal.pacing, proposal.name) = (pacing, origin.name.cloned());
        let Proposal { change, claim, phases, pools, .. } = proposal;
        let mut warnings = Vec::new();
        if let Some(deadline) = pacing.step_deadline {
            phases.iter_mut().flat_map(|phase| &mut phase.tasks).for_each(|task| task.deadline = deadline);
            for step in phases.iter_mut().flat_map(|phase| &mut phase.steps) {
                set_deadline(step, deadline, &mut warnings)?;
            }
        }
        // A pool is in the record twice, the second time with its counts.
        let size = serde_json::to_vec(&(&change, &claim, &phases, &pools, &pools)).map_or(0, |it| it.len());
        if size + 80 * pools.len() > MAX_PLAN {
            return Err(Refusal::invalid(
                format!(
                    "this rollout names too many clusters or pools: its plan is above {} KiB",
                    MAX_PLAN >> 10
                ),
                "Make the change to some of its pools at a time.",
            ));
        }

        let pools = || pools.iter().filter_map(|name| self.gate.pool(name).ok());
        let steps = phases.iter().flat_map(|phase| &phase.steps);
        let tasks = phases.iter().flat_map(|phase| &phase.tasks).filter(|task| task.pool.is_some());
        let needs = steps
            .filter(|step| step.disruptive)
            .map(sluice_gate::time_needed)
            .chain(tasks.map(|task| task.needs));
        if let Some(needs) = needs.max().filter(|_| !pacing.now) {
            let closed =
                pools().filter(|pool| !pool.windows.is_empty()).filter_map(|pool| match window::next_starts(
                    &pool.windows,
                    self.now,
                    needs,
                ) {
                    Some(starts) if starts.start <= self.now => None,
                    Some(starts) => Some(format!("{} (until {:.0})", pool.name, starts.start)),
                    None => Some(format!("{} (none is as long as {})", pool.name, format_duration(needs))),
                });
            let closed = some_of(closed);
            warnings.extend(
                (!closed.is_empty()).then(|| format!("these pools will wait for a window: {closed}")),
            );
        }
        let need_approval = some_of(pools().filter(|pool| pool.require_approval).map(|pool| &pool.name));
        if !need_approval.is_empty() && phases.iter().any(|phase| phase.paced) {
            warnings.push(format!("these pools will wait for `sluice rollout approve`: {need_approval}"));
        }
        Ok(warnings)
    }
}
