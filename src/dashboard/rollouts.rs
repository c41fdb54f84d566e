//! These views show a rollout as a table of pools by phases, with its waits, failures and times.

use axum::Extension;
use axum::extract::{Path, Query};
use maud::{Markup, html};
use sluice_api::admin::{PoolView, RolloutFilter, RolloutState, RolloutView, Wait};
use sluice_api::grant::Role;
use sluice_api::name::{PoolName, RolloutId};
use sluice_api::rollout::PoolProgress;
use sluice_api::summary::{Cause, Spread, StageRow, short_duration};

use crate::listing::Listing;
use crate::parts::{MAX_ROWS, badge, button, node_links, rollout_link, table, utc, warnings};
use crate::session::{Session, Shared};
use crate::view::{View, ViewError, view};
use crate::{pools, starts, timeline};

pub const COLUMNS: [&str; 5] = ["Rollout", "Change", "State", "Started", "By"];
const WITH_ARCHIVE: &str = "all that are kept";

pub async fn list(Extension(session): Shared, Query(listing): Query<Listing>) -> View {
    let recent = listing.get("history") != WITH_ARCHIVE;
    let mut all = session.client.rollouts(&RolloutFilter { recent }).await?;
    all.retain(|it| listing.finds(&format!("{}\n{}\n{}", it.change, it.state.in_words(), it.started_by)));
    all.sort_by_key(|rollout| (rollout.ended_at.is_some(), std::cmp::Reverse(rollout.id)));
    let history = html! { label { "History" select name="history" {
        option value="" { "recent" } option selected[!recent] { (WITH_ARCHIVE) }
    } } };
    view(html! {
        // The archive is read from the store each time.
        header { h1 data-refresh=[(!recent).then_some(30000)] { "Rollouts " span.quiet { (all.len()) } } (starts::buttons(&session)) }
        section { (listing.filters("Change, state or person", history)) (listing.table(&COLUMNS, &[], &all, row)) }
    })
}

pub fn row(rollout: &RolloutView) -> Markup {
    html! { tr {
        th scope="row" { (rollout_link(rollout.id)) }
        td.prose { (rollout.change) }
        td { (badge(rollout.state)) }
        td { (utc(rollout.started_at)) }
        td { (rollout.started_by) }
    } }
}

pub async fn show(Extension(session): Shared, Path(id): Path<RolloutId>) -> View {
    let client = &session.client;
    let (rollout, pools) = tokio::try_join!(client.rollout(id), client.pools())?;
    let report = client.rollout_report(id).await;
    view(html! {
        h1.unseen { "Rollout " (id) }
        (card(&session, &rollout, &pools))
        @match &report {
            Ok(report) => {
                section #timeline { h2 { "Timeline" } (timeline::show(report)) }
                section #causes { h2 { "Failures by cause" } (causes(&report.summary.causes)) }
                section #durations {
                    header { h2 { "Step durations" } button data-csv=(id) { "Download CSV" } }
                    (durations(&report.summary.stages))
                }
            }
            Err(error) => section { p.quiet { (format!("{error:#}")) } }
        }
    })
}

pub async fn csv(Extension(session): Shared, Path(id): Path<RolloutId>) -> Result<String, ViewError> {
    Ok(session.client.rollout_report(id).await?.to_csv()?)
}

pub fn card(session: &Session, rollout: &RolloutView, pools: &[PoolView]) -> Markup {
    let (id, may_steer) = (rollout.id, session.has(Role::Operator) && rollout.ended_at.is_none());
    let may_approve = session.has(Role::Approver) && rollout.started_by != session.context.name;
    let steer = |verb: &str, label| {
        button("steer", label, format!("rollout {id}"), &[("verb", verb.into()), ("rollout", id.to_string())])
    };
    let awaits_approval =
        |pool: &PoolName| rollout.waiting_for.iter().any(|it| it.command == Some(Wait::approval(id, pool)));
    let mut shown = Vec::from_iter(&rollout.progress.pools);
    if shown.len() > MAX_ROWS {
        shown.sort_by_key(|it| (!awaits_approval(&it.name), it.failed == 0, it.in_flight == 0));
    }
    let row = |progress: &PoolProgress| {
        let name = &progress.name;
        let pool = pools.iter().find(|it| it.pool.name == *name).filter(|_| rollout.ended_at.is_none());
        html! { tr data-key=(name) {
            th scope="row" {
                (name)
                @if pool.is_some_and(|it| it.paused) { " " span.badge.pending { "paused" } }
                @if progress.in_flight > 0 { " " span.badge.busy { (progress.in_flight) " busy" } }
                @if progress.failed > 0 { " " span.badge.problem { (progress.failed) " failed" } }
            }
            @for at in 0..rollout.phases.len() { (phase(progress, at)) }
            td.actions {
                @if may_approve && awaits_approval(name) {
                    (button("steer", "Approve", name, &[("verb", "approve".into()), ("rollout", id.to_string()), ("pool", name.to_string())]))
                }
                @if let Some(pool) = pool.filter(|_| may_steer) { (pools::pause_button(pool)) }
            }
        } }
    };
    let header: Vec<&str> =
        ["Pool"].into_iter().chain(rollout.phases.iter().map(String::as_str)).chain([""]).collect();
    html! {
        section.rollout id={ "rollout-" (id) } {
            header {
                h2 { (rollout_link(id)) ": " (rollout.change) " " (badge(rollout.state)) }
                div.actions { @if may_steer {
                    @if rollout.state == RolloutState::Halted || !rollout.progress.failures.is_empty() { (steer("retry", "Retry")) }
                    (steer("skip", "Skip a node"))
                    (steer("abort", "Abort"))
                } }
            }
            p.quiet {
                @if let Some(name) = &rollout.name { (name) ". " }
                "Started " (utc(rollout.started_at)) " by " (rollout.started_by) "."
                @if let Some(at) = rollout.ended_at { " Ended " (utc(at)) "." }
            }
            @if let Some(undo) = &rollout.undo { p.warning data-key="undo" { "Undone for: " (undo.reason) } }
            @if !rollout.phases.is_empty() { div data-key="pools" { (table(&header, shown.into_iter().map(row))) } }
            @if !rollout.waiting_for.is_empty() {
                h3 { "Waiting for" }
                ul.waits { @for wait in &rollout.waiting_for {
                    li { (wait.reason) @if let Some(command) = &wait.command { code { (command) } } }
                } }
            }
            @if !rollout.progress.skipped.is_empty() {
                p { "Skipped: " (node_links(&rollout.progress.skipped, rollout.progress.skipped.len())) }
            }
            (warnings(&rollout.progress.notes))
        }
    }
}

fn phase(pool: &PoolProgress, at: usize) -> Markup {
    let finished = pool.finished.get(at).copied().unwrap_or_default();
    html! { td.phase {
        progress.well[finished == pool.nodes] max=(pool.nodes.max(1)) value=(finished) aria-hidden="true" {}
        (finished) "/" (pool.nodes)
    } }
}

fn causes(causes: &[Cause]) -> Markup {
    let row = |Cause { stage, reason, failed, recovered, nodes }: &Cause| {
        html! { tr {
            td { (failed) } td { (recovered) } td { (stage) } td.prose { (reason) }
            td.prose { (node_links(nodes, failed + recovered)) }
        } }
    };
    match causes {
        [] => html! { p.quiet { "No step has failed." } },
        _ => table(&["Failed", "Recovered", "Step", "Cause", "Nodes"], causes.iter().map(row)),
    }
}

/// All rows share one scale. The numbers beside each bar repeat its figures, for those who cannot see it.
fn durations(stages: &[StageRow]) -> Markup {
    let timed: Vec<(&StageRow, Spread)> = stages.iter().filter_map(|row| Some((row, row.seconds?))).collect();
    let longest = timed.iter().map(|(_, spread)| spread.max).fold(0.001, f64::max);
    let at = |seconds: f64| format!("{:.1}%", 99.0 * seconds / longest);
    let row = |(row, spread): &(&StageRow, Spread)| {
        html! { tr.total[row.pool.is_none()] {
            th scope="row" { @match &row.pool { Some(pool) => (pool), None => (row.stage) } }
            td.chart { svg aria-hidden="true" {
                line x1="0" x2=(at(spread.max)) y1="50%" y2="50%" {}
                rect.slow width=(at(spread.p95)) height="100%" {}
                rect width=(at(spread.p50)) height="100%" {}
                line x1=(at(spread.max)) x2=(at(spread.max)) y1="0" y2="100%" {}
            } }
            @for seconds in [spread.p50, spread.p95, spread.max] { td { (short_duration(seconds)) } }
            td { (row.succeeded) }
        } }
    };
    match timed[..] {
        [] => html! { p.quiet { "No step has finished." } },
        _ => table(
            &[
                "Step and pool",
                "Solid to the median, faint to p95, line to the slowest",
                "Median",
                "p95",
                "Slowest",
                "Nodes",
            ],
            timed.iter().map(row),
        ),
    }
}
