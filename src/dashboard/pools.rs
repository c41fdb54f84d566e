//! This view lists the pools, and pauses or resumes them.

use axum::Extension;
use axum::extract::Query;
use maud::{Markup, html};
use sluice_api::admin::PoolView;
use sluice_api::grant::Role;

use crate::listing::Listing;
use crate::parts::{button, utc};
use crate::session::Shared;
use crate::view::{View, view};

/// The button ignores the pause of a MachineConfigPool or a hub's object, which can be lifted only there.
pub fn pause_button(PoolView { pool, .. }: &PoolView) -> Markup {
    let (verb, label) = if pool.pause.is_some() { ("resume", "Resume") } else { ("pause", "Pause") };
    button("steer", label, &pool.name, &[("verb", verb.into()), ("pool", pool.name.to_string())])
}

pub async fn list(Extension(session): Shared, Query(listing): Query<Listing>) -> View {
    let mut pools = session.client.pools().await?;
    pools.retain(|view| listing.finds(&view.pool.name.to_string()));
    listing.sort(&mut pools, |view, column| match column {
        "nodes" => (view.nodes, None),
        "unavailable" => (view.unavailable, None),
        "pause" => (usize::from(!view.paused), None),
        _ => (0, Some(view.pool.name.clone())),
    });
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
        section {
            (listing.filters("Name", html! {}))
            (listing.table(&["Pool", "Nodes", "Unavailable", "Windows", "Pause", ""], &["Pool", "Nodes", "Unavailable", "Pause"], &pools, row))
        }
    })
}
