//! These routes start rollouts, each from what its nodes report and its clusters show just then.

use std::sync::Arc;

use axum::Json;
use sluice_api::admin::ChangeReply;
use sluice_api::apply::{ApplyRequest, ItemOutcome};
use sluice_api::kinds::RolloutRequest;
use sluice_api::owner::Owner;
use sluice_api::refusal::some_of;
use sluice_api::request::ChangeRequest;
use sluice_planners::{FileReadings, Registered, RequestSummary};

use super::error::{HttpError, Reply};
use super::extract::{Body, LARGE};
use super::fresh_reports::{MOST_FOR_NODE_BY_NODE, SilentNodes, request_reports};
use super::user::User;
use crate::changes::Origin;
use crate::state::audit::AuditEvent;

/// Serves `POST /v1/ROUTE` for every kind of change.
pub async fn change<P: Registered>(
    user: User,
    Body(request): Body<P::Request>,
) -> Reply<ChangeReply<P::Request>> {
    let RequestSummary { action, target, skipped, is_node_by_node, .. } = P::summarize(&request);
    let (audit_event, dry_run) = (AuditEvent::new(action, target).with(&request), request.is_dry_run());
    // A caller who is refused must not set off reports and readings.
    let asked = request.clone();
    let check = user
        .plan_or_change(dry_run, audit_event.clone(), move |state, by| state.check_request::<P>(by, &asked));
    let Json(()) = check.await?;
    let asked = request.clone();
    let most = if is_node_by_node { MOST_FOR_NODE_BY_NODE } else { usize::MAX };
    let reports = request_reports(&user, skipped, most, move |state| {
        let named = state.resolve_all(P::summarize(&asked).named)?;
        P::of(&state.planners).nodes_to_ask(&state.gate, &asked, &named)
    });
    let (silent, readings) = tokio::try_join!(reports, read_for_request::<P>(&user, request.clone()))?;
    let owner = user.as_owner();
    user.plan_or_change(dry_run, audit_event, move |state, by| {
        // Nodes may have joined or changed pools while the reports came in.
        state.check_request::<P>(by, &request)?;
        let origin = Origin { by: &by.name, name: None, owner: owner.as_ref() };
        let mut reply =
            silent.plan_without(state, dry_run, |state| state.change::<P>(&request, &readings, origin))?;
        if let Some(view) = reply.rollout.as_mut().filter(|_| by.is_scoped()) {
            *view = state.rollout_view_for(by, state.gate.rollout(view.id)?);
        }
        Ok(reply)
    })
    .await
}

async fn read_for_request<P: Registered>(user: &User, request: P::Request) -> Result<P::Readings, HttpError> {
    let mut readings = P::Readings::default();
    let choose = user.read(move |state, _| {
        P::choose_clusters(&state.gate, &state.clusters.records, &request, &mut readings);
        Ok(readings)
    });
    let Json(mut readings) = choose.await?;
    P::read_clusters(&mut readings).await;
    Ok(readings)
}

async fn read_for_file(user: &User, requests: Vec<RolloutRequest>) -> Result<FileReadings, HttpError> {
    let mut readings = FileReadings::default();
    let choose = user.read(move |state, _| {
        requests.iter().for_each(|it| readings.choose_clusters(&state.gate, &state.clusters.records, it));
        Ok(readings)
    });
    let Json(mut readings) = choose.await?;
    readings.read_clusters().await;
    Ok(readings)
}

pub async fn apply(user: User, Body(request): Body<ApplyRequest, LARGE>) -> Reply<Vec<ItemOutcome>> {
    let owner = user.as_owner().unwrap_or(Owner::Applyset(request.applyset.clone()));
    let dry_run = request.dry_run;
    let shared = Arc::new((request, owner));
    user.authorise(dry_run, &AuditEvent::new("apply", "")).await?;
    let asked = shared.clone();
    // A pipeline may apply the same files every minute, and that must not stir the fleet.
    let Json(is_quiet) = user
        .run(true, move |state, by| {
            let tried = state.dry_run_copy().apply(&asked.0, &asked.1, &FileReadings::default(), &by.name);
            Ok(tried.is_ok_and(|all| !all.iter().any(ItemOutcome::depends_on_reports)))
        })
        .await?;
    let (mut silent, mut readings) = (SilentNodes::default(), FileReadings::default());
    if !is_quiet {
        let requests = shared.0.manifest.rollouts.iter().filter_map(|spec| spec.request().ok()).collect();
        let asked = shared.clone();
        let reports =
            request_reports(&user, &[], usize::MAX, move |state| Ok(state.nodes_to_ask_for(&asked.0)));
        (silent, readings) = tokio::try_join!(reports, read_for_file(&user, requests))?;
    }
    user.run(dry_run, move |state, by| {
        let by = &by.name;
        silent.plan_without(state, dry_run, |state| {
            let (request, owner) = &*shared;
            let tried = state.dry_run_copy().apply(request, owner, &readings, by)?;
            if dry_run {
                return Ok(tried);
            }
            let changed = || tried.iter().filter(|it| it.is_change());
            let target = |it: &ItemOutcome| {
                format!("{} {}{}", it.kind, it.name, if it.is_pruned() { " (deleted)" } else { "" })
            };
            let audit_event = AuditEvent::new("apply", some_of(changed().map(target)));
            let audit_event = audit_event.with(&changed().map(|it| &it.after).collect::<Vec<_>>());
            state.audited(by, audit_event, |state| state.apply(request, owner, &readings, by))
        })
    })
    .await
}
