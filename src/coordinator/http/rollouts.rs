//! These routes show rollouts, and approve, abort, retry or skip in them.

use std::collections::BTreeSet;

use sluice_api::admin::{AbortOptions, PoolApproval, RolloutFilter, RolloutReport, RolloutView, SkipRequest};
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
use crate::state::history::read_archive;

/// This many archived rollouts are in memory at a time.
const READ_AT_ONCE: usize = 50;

pub async fn list(
    user: User,
    Query(paging): Query<Paging>,
    Query(filter): Query<RolloutFilter>,
) -> Listing<RolloutView> {
    let list = user.run_with_store(true, move |state, by, store| {
        let live =
            state.gate.rollouts().map(|it| it.id).filter(|id| !filter.recent || state.history.is_recent(*id));
        let (archived, after) = (state.history.archived().take_while(|_| !filter.recent), paging.after()?);
        let ids = Vec::from_iter(BTreeSet::from_iter(live.chain(archived).filter(|id| Some(*id) > after)));
        let mut views = Vec::new();
        for ids in ids.chunks(READ_AT_ONCE) {
            let archived = Vec::from_iter(ids.iter().filter(|id| state.history.is_archived(**id)));
            let read = archived
                .first()
                .zip(archived.last())
                .map(|(first, last)| read_archive(store, **first, **last));
            let read = read.transpose()?.unwrap_or_default();
            let rollouts = ids.iter().filter_map(|id| state.gate.rollout(*id).ok().or(read.get(id)));
            views.extend(
                rollouts
                    .filter(|it| by.sees_rollout(&state.gate, it))
                    .map(|it| state.rollout_view_for(by, it)),
            );
            if paging.is_overfull(views.len()) {
                break;
            }
        }
        Ok(paging.fill(views.into_iter(), |view| view.id))
    });
    Ok(list.await?.0)
}

/// Shows a rollout, whether or not it is archived.
async fn read<T: Send + 'static>(
    user: User,
    id: RolloutId,
    show: impl FnOnce(&State, &Principal, &Rollout) -> Result<T, Refusal> + Send + 'static,
) -> Reply<T> {
    user.run_with_store(true, move |state, by, store| {
        let archived = state.history.is_archived(id).then(|| read_archive(store, id, id)).transpose()?;
        match archived.as_ref().and_then(|read| read.get(&id)) {
            Some(rollout) => state.check_seen(by, rollout).and_then(|()| show(state, by, rollout)),
            None => show(state, by, state.rollout_for(by, id)?),
        }
    })
    .await
}

pub async fn show(user: User, Path(id): Path<RolloutId>) -> Reply<RolloutView> {
    read(user, id, |state, by, rollout| Ok(state.rollout_view_for(by, rollout))).await
}

pub async fn report(user: User, Path(id): Path<RolloutId>) -> Reply<RolloutReport> {
    read(user, id, move |state, by, rollout| {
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
            estimate: state
                .is_wholly_seen(by, rollout)
                .then(|| state.gate.estimate(rollout, state.now))
                .flatten(),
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
        if state.history.is_archived(id) {
            return Err(Refusal::ended(id));
        }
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
