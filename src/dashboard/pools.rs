//! This view lists the pools, and pauses or resumes them.

use axum::extract::{Query, State};
use maud::{Markup, html};
use sluice_api::admin::PoolView;
use sluice_api::grant::Role;

use crate::nodes::Search;
use crate::parts::{MAX_ROWS, button, table, utc};
use crate::session::Shared;
use crate::view::{View, view};

/// The button ignores the pause of a MachineConfigPool or a hub's object, which can be lifted only there.
pub fn pause_button(PoolView { pool, .. }: &PoolView) -> Markup {
    let (verb, label) = if pool.pause.is_some() { ("resume", "Resume") } else { ("pause", "Pause") };
    button("steer", label, &pool.name, &[("verb", verb.into()), ("pool", pool.name.to_string())])
}

pub async fn list(State(session): Shared, Query(Search { find }): Query<Search>) -> View {
    let mut pools = session.client.pools().await?;
    pools.retain(|view| view.pool.name.to_string().to_lowercase().contains(&find));
    if pools.len() > MAX_ROWS {
        pools.sort_by_key(|view| !view.paused);
    }
    let row = |view @ PoolView { pool, nodes, unavailable, owner, .. }: &PoolView| {
        html! { tr id={ "pool-" (pool.name) } {
            th scope="row" { (pool.name) @if let Some(object) = owner { div.quiet { "Owned by " (object) } } }
            td { (nodes) }
            td { (unavailable) " of " (pool.max_unavailable) " allowed" }
            td { @for window in &pool.windows { div { (window) } } }
            td.prose {
                @if let Some(pause) = &pool.pause {
                    span.badge.pending { "paused" } " by " (pause.by) " at " (utc(pause.at))
                    @if let Some(reason) = &pause.reason { ": " (reason) }
                }
                @if let Some(object) = &pool.paused_by_object { div { (object) " is paused." } }
                @if pool.paused_in_cluster { div { "Its MachineConfigPool is paused." } }
            }
            td.actions { @if session.has(Role::Operator) { (pause_button(view)) } }
        } }
    };
    view(html! {
        h1 { "Pools " span.quiet { (pools.len()) } }
        section { (table(&["Pool", "Nodes", "Unavailable", "Windows", "Pause", ""], pools.iter().map(row))) }
    })
}
