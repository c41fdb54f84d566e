//! These routes show rollouts, and approve, abort, retry or skip in them.

use sluice_api::admin::{AbortOptions, PoolApproval, RolloutReport, RolloutView, SkipRequest};
use sluice_api::name::{NodeId, RolloutId};
use sluice_api::refusal::{Refusal, RefusalKind};
use sluice_api::rollout::Rollout;
use sluice_gate::{Event, Gate};

use super::error::Reply;
use super::extract::{Body, Path, Query};
use super::paging::{Listing, Paging};
use super::user::User;
use crate::principal::Principal;
use crate::state::State;
use crate::state::audit::AuditEvent;

pub async fn list(user: User, paging: Query<Paging>) -> Listing<RolloutView> {
    user.list(paging, |state, by, paging| {
        let rollouts = state.gate.rollouts().filter(|it| by.sees_rollout(&state.gate, it));
        paging.page(rollouts, |it| it.id, |it| Ok(state.rollout_view_for(by, it)))
    })
    .await
}

pub async fn show(user: User, Path(id): Path<RolloutId>) -> Reply<RolloutView> {
    user.read(move |state, by| Ok(state.rollout_view_for(by, state.rollout_for(by, id)?))).await
}

pub async fn report(user: User, Path(id): Path<RolloutId>) -> Reply<RolloutReport> {
    user.read(move |state, by| {
        let rollout = state.rollout_for(by, id)?;
        let summary = state.summary_for(by, rollout).ok_or_else(|| {
            let error = format!("rollout {id} ended under a coordinator that kept no times");
            Refusal::new(RefusalKind::NotFound, error, format!("`sluice rollout show {id}` has its counts."))
        })?;
        Ok(RolloutReport {
            id,
            change: rollout.change.to_string(),
            state: state.gate.state_of(rollout),
            started_at: rollout.started_at,
            ended_at: rollout.end.as_ref().map(|end| end.at),
            summary,
        })
    })
    .await
}

async fn decide(
    user: User,
    id: RolloutId,
    audit_event: AuditEvent,
    event: impl FnOnce(&State, &Principal, &Rollout) -> Result<Event, Refusal> + Send + 'static,
) -> Reply<RolloutView> {
    user.change(audit_event, move |state, by| {
        let event = event(state, by, state.rollout_for(by, id)?)?;
        let ends_halt = !matches!(event, Event::Approve(..));
        state.decide(event)?;
        if ends_halt {
            state.end_halt(id);
        }
        Ok(state.rollout_view_for(by, state.gate.rollout(id)?))
    })
    .await
}

/// The gate refuses to steer a rollout that has ended, and says so better.
fn check_covered(state: &State, by: &Principal, rollout: &Rollout) -> Result<(), Refusal> {
    let is_covered = rollout.end.is_some() || by.covers_rollout(&state.gate, rollout);
    by.check(is_covered, format_args!("a part of rollout {}", rollout.id))
}

pub async fn approve(
    user: User,
    Path(id): Path<RolloutId>,
    Body(request): Body<PoolApproval>,
) -> Reply<RolloutView> {
    let audit_event = AuditEvent::new("rollout approve", id).with(&request);
    decide(user, id, audit_event, move |state, by, rollout| {
        if rollout.started_by == by.name {
            let error = format!("\"{}\" started rollout {id}, and so cannot approve it", by.name);
            return Err(Refusal::new(RefusalKind::Forbidden, error, "Ask another approver or admin."));
        }
        if request.pools.is_empty() || !request.pools.iter().all(|pool| by.covers_pool(&state.gate, pool)) {
            check_covered(state, by, rollout)
                .map_err(|it| Refusal::new(it.kind, it.error, "Name the pools that are yours."))?;
        }
        Ok(Event::Approve(id, request.pools))
    })
    .await
}

pub async fn abort(
    user: User,
    Path(id): Path<RolloutId>,
    Query(options): Query<AbortOptions>,
) -> Reply<RolloutView> {
    let audit_event = AuditEvent::new("rollout abort", id).with(&options);
    decide(user, id, audit_event, move |state, by, rollout| {
        check_covered(state, by, rollout)?;
        Ok(Event::Abort { rollout: id, by: by.name.clone(), now: options.now })
    })
    .await
}

pub async fn retry(user: User, Path(id): Path<RolloutId>) -> Reply<RolloutView> {
    decide(user, id, AuditEvent::new("rollout retry", id), move |state, by, rollout| {
        check_covered(state, by, rollout).map(|()| Event::Retry(id))
    })
    .await
}

pub async fn skip(
    user: User,
    Path(id): Path<RolloutId>,
    Body(request): Body<SkipRequest>,
) -> Reply<RolloutView> {
    decide(user, id, AuditEvent::new("rollout skip", id).with(&request), move |state, by, rollout| {
        check_covered(state, by, rollout)?;
        if Gate::task_target(rollout).is_some_and(|it| it.to_string() == request.node.to_string())
            && state.gate.is_task_stuck(id)
        {
            return Ok(Event::SkipTask(id));
        }
        // Other clusters may have a node of the same name.
        let members = state.gate.members(id).map(|(node, _)| &node.record.id);
        let named: Vec<&NodeId> = members.filter(|it| request.node.matches(it)).collect();
        Ok(Event::Skip(
            id,
            if let [only] = named[..] { only.clone() } else { state.resolve_for(by, &request.node)? },
        ))
    })
    .await
}
