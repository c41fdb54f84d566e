//! This view searches, filters and sorts the nodes.

use std::collections::BTreeSet;

use axum::Extension;
use axum::extract::Query;
use maud::html;
use sluice_api::admin::{NodeFilter, NodeState, NodeView};
use sluice_client::Client;

use crate::listing::Listing;
use crate::parts::{node_link, or_dash};
use crate::session::Shared;
use crate::view::{View, view};

/// A badge sums up a node's connection, step and problems.
#[derive(Clone, Copy, PartialEq)]
pub enum NodeBadge {
    Idle,
    Waiting,
    Busy,
    Problem,
    Offline,
    Pending,
}

impl NodeBadge {
    pub const ALL: [Self; 6] =
        [Self::Idle, Self::Waiting, Self::Busy, Self::Problem, Self::Offline, Self::Pending];

    /// A node that reboots for its step counts as busy, and not as offline.
    pub fn of(node: &NodeView) -> Self {
        match node.state {
            NodeState::Pending | NodeState::Approved => Self::Pending,
            // A node that has failed has no steps left, though its last order may still be in flight.
            _ if node.step.is_some() && node.has_steps_left => Self::Busy,
            NodeState::Offline | NodeState::Unknown => Self::Offline,
            NodeState::Online if !node.problems.is_empty() => Self::Problem,
            NodeState::Online if node.has_steps_left => Self::Waiting,
            NodeState::Online => Self::Idle,
        }
    }

    pub fn class(self) -> &'static str {
        ["well", "enlisted", "busy", "problem", "offline", "pending"][self as usize]
    }

    pub fn words(self) -> &'static str {
        ["at rest", "awaiting a step", "in a step", "with a problem", "offline", "not enrolled"]
            [self as usize]
    }
}

pub async fn list_without_facts(client: &Client) -> anyhow::Result<Vec<NodeView>> {
    client.nodes(&NodeFilter { brief: true, ..NodeFilter::default() }).await
}

const COLUMNS: [&str; 5] = ["Node", "Pool", "State", "Step", "Problems"];

pub async fn list(Extension(session): Shared, Query(listing): Query<Listing>) -> View {
    let (mut nodes, pool_of) =
        (list_without_facts(&session.client).await?, |it: &NodeView| or_dash(it.pool.as_ref()));
    let pools = BTreeSet::from_iter(nodes.iter().map(pool_of));
    nodes.retain(|node| {
        let (pool, badge) = (pool_of(node), NodeBadge::of(node).words());
        listing.allows("pool", &pool)
            && listing.allows("state", badge)
            && listing.finds(&format!(
                "{}\n{pool}\n{}\n{badge}\n{}",
                node.id(),
                node.labels,
                node.problems.join("\n")
            ))
    });
    listing.sort(&mut nodes, |node, column| match column {
        "pool" => pool_of(node),
        "state" => NodeBadge::of(node).words().into(),
        "step" => or_dash(node.step.as_ref()),
        "problems" => or_dash(node.problems.first()),
        _ => node.id().to_string(),
    });
    let row = |node: &NodeView| {
        let badge = NodeBadge::of(node);
        html! { tr data-key=(node.id()) {
            th scope="row" { (node_link(&node.id())) }
            td { (pool_of(node)) }
            td { span.badge.(badge.class()) { (badge.words()) } }
            td { (or_dash(node.step.as_ref())) }
            td.prose { (node.problems.join("; ")) }
        } }
    };
    let choices = html! {
        (listing.choice("Pool", pools))
        (listing.choice("State", NodeBadge::ALL.map(|badge| badge.words().into())))
    };
    view(html! {
        h1 { "Nodes " span.quiet { (nodes.len()) } }
        section {
            (listing.filters("Name, label or problem", choices))
            (listing.table(&COLUMNS, &COLUMNS, &nodes, row))
        }
    })
}
