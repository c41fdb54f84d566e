//! This view shows the fleet at a glance.

use std::collections::BTreeMap;

use axum::Extension;
use maud::{Markup, html};
use sluice_api::admin::{NodeView, RolloutView};
use sluice_api::grant::Role;

use crate::nodes::{self, NodeBadge};
use crate::parts::table;
use crate::session::Shared;
use crate::view::{View, view};
use crate::{rollouts, starts};

const OPEN_SHOWN: usize = 6;
const ENDED_SHOWN: usize = 5;
/// With more pools than this, those of the same name in many clusters are drawn as one.
const MAX_GROUPS: usize = 60;

pub async fn context(Extension(session): Shared) -> View {
    view(html! { (session.context.name) @if session.context.role == Role::Viewer { " (read-only)" } })
}

pub async fn show(Extension(session): Shared) -> View {
    let client = &session.client;
    let (nodes, all, pools) =
        tokio::try_join!(nodes::list_without_facts(client), client.recent_rollouts(), client.pools())?;
    let (mut open, ended): (Vec<&RolloutView>, Vec<_>) =
        all.iter().rev().partition(|it| it.ended_at.is_none());
    open.sort_by_key(|rollout| rollout.started_by == sluice_api::rollout::CATCH_UP);
    view(html! {
        header { h1 { "Overview" } (starts::buttons(&session)) }
        div.tiles {
            a.tile href="#/nodes" { b { (nodes.len()) } span { "nodes" } }
            @for badge in NodeBadge::ALL {
                a.tile href={ "#/nodes?state=" (badge.words()) } {
                    b { (nodes.iter().filter(|node| NodeBadge::of(node) == badge).count()) }
                    span { i.cell.(badge.class()) {} (badge.words()) }
                }
            }
        }
        div.columns {
            div {
                @for rollout in open.iter().take(OPEN_SHOWN) { (rollouts::card(&session, rollout, &pools)) }
                @if open.len() > OPEN_SHOWN {
                    p #more { a href="#/rollouts" { (open.len() - OPEN_SHOWN) " more are under way" } }
                } @else if open.is_empty() {
                    section #idle { p.quiet { "No rollout is under way." } }
                }
                @if !ended.is_empty() {
                    section #ended { h2 { "Ended lately" } (table(&rollouts::COLUMNS, ended.into_iter().take(ENDED_SHOWN).map(rollouts::row))) }
                }
            }
            section #map { h2 { "Nodes" } (map(&nodes)) }
        }
    })
}

fn groups(nodes: &[NodeView], name: impl Fn(String) -> String) -> BTreeMap<String, Vec<&NodeView>> {
    let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for node in nodes {
        let pool = node.pool.as_ref().map_or("in no pool".into(), |pool| name(pool.to_string()));
        groups.entry(pool).or_default().push(node);
    }
    groups
}

/// Each pool is one stop for Tab, and the arrow keys move within it.
fn map(nodes: &[NodeView]) -> Markup {
    let mut pools = groups(nodes, |pool| pool);
    if pools.len() > MAX_GROUPS {
        pools =
            groups(nodes, |pool| pool.rsplit_once('/').map_or(pool.clone(), |(_, own)| format!("*/{own}")));
    }
    html! {
        @if nodes.is_empty() { p.quiet { "No node has enrolled. " code { "sluice token create" } " lets them." } }
        @for (pool, members) in pools {
            h3 { (pool) " " span.quiet { (members.len()) } }
            div.map.roomy[nodes.len() <= 300] role="group" aria-label={ "Nodes of " (pool) } {
                @for (at, node) in members.iter().enumerate() {
                    @let (id, badge) = (node.id(), NodeBadge::of(node));
                    a.cell.(badge.class()) href={ "#/nodes/" (id) } tabindex=(if at == 0 { 0 } else { -1 })
                        title={ (id) ": " (badge.words()) @if let Some(step) = &node.step { ", " (step) } } {}
                }
            }
        }
    }
}
