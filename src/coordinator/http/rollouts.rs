//! These routes show rollouts, and approve, abort, retry or skip in them.

use sluice_api::admin::{AbortOptions, PoolApproval, RolloutReport, RolloutView, SkipRequest};
use sluice_api::name::{NodeId, RolloutId};
use sluice_api::refusal::{Refusal, RefusalKind};
use sluice_gate::{Event, Gate};

use super::error::Reply;
use super::extract::{Body, Path, Query, User};
use super::paging::{Listing, Paging};
use crate::state::State;
use crate::state::audit::AuditEvent;

pub async fn list(user: User, paging: Query<Paging>) -> Listing<RolloutView> {
    user.list(paging, |state, paging| {
        paging.page(state.gate.rollouts(), |it| it.id, |it| Ok(state.gate.rollout_view(it)))
    })
    .await
}

fn view(state: &State, id: RolloutId) -> Result<RolloutView, Refusal> {
    Ok(state.gate.rollout_view(state.gate.rollout(id)?))
}

pub async fn show(user: User, Path(id): Path<RolloutId>) -> Reply<RolloutView> {
    user.read(move |state| view(state, id)).await
}

pub async fn report(user: User, Path(id): Path<RolloutId>) -> Reply<RolloutReport> {
    user.read(move |state| {
        let rollout = state.gate.rollout(id)?;
        let summary = state.gate.summary(rollout).ok_or_else(|| {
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
    event: impl FnOnce(&State, &str) -> Result<Event, Refusal> + Send + 'static,
) -> Reply<RolloutView> {
    user.change(audit_event, move |state, by| state.decide(event(state, by)?).and_then(|()| view(state, id)))
        .await
}

pub async fn approve(
    user: User,
    Path(id): Path<RolloutId>,
    Body(request): Body<PoolApproval>,
) -> Reply<RolloutView> {
    let audit_event = AuditEvent::new("rollout approve", id).with(&request);
    decide(user, id, audit_event, move |_, _| Ok(Event::Approve(id, request.pools))).await
}

pub async fn abort(
    user: User,
    Path(id): Path<RolloutId>,
    Query(options): Query<AbortOptions>,
) -> Reply<RolloutView> {
    let audit_event = AuditEvent::new("rollout abort", id).with(&options);
    decide(user, id, audit_event, move |_, by| {
        Ok(Event::Abort { rollout: id, by: by.into(), now: options.now })
    })
    .await
}

pub async fn retry(user: User, Path(id): Path<RolloutId>) -> Reply<RolloutView> {
    decide(user, id, AuditEvent::new("rollout retry", id), move |_, _| Ok(Event::Retry(id))).await
}

pub async fn skip(
    user: User,
    Path(id): Path<RolloutId>,
    Body(request): Body<SkipRequest>,
) -> Reply<RolloutView> {
    decide(user, id, AuditEvent::new("rollout skip", id).with(&request), move |state, _| {
        if Gate::task_target(state.gate.rollout(id)?)
            .is_some_and(|it| it.to_string() == request.node.to_string())
            && state.gate.is_task_stuck(id)
        {
            return Ok(Event::SkipTask(id));
        }
        // Other clusters may have a node of the same name.
        let members = state.gate.members(id).map(|(node, _)| &node.record.id);
        let named: Vec<&NodeId> = members.filter(|it| request.node.matches(it)).collect();
        Ok(Event::Skip(id, if let [only] = named[..] { only.clone() } else { state.resolve(&request.node)? }))
    })
    .await
}
