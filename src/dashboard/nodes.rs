//! These views search the nodes, and show one node in full.

use axum::extract::{Path, Query, State};
use maud::{Markup, html};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use sluice_api::admin::{NodeFilter, NodeState, NodeView};
use sluice_api::kinds::mtu::{NetworkFacts, describe};
use sluice_api::kinds::pids::{PidsFacts, PidsMax};
use sluice_api::kinds::upgrade::UpgradeFacts;
use sluice_api::name::{ClusterName, NodeName, NodeRef};
use sluice_client::Client;

use crate::parts::{fields, node_link, or_dash, rollout_link, table, utc, warnings};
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

#[derive(Deserialize)]
pub struct Search {
    #[serde(default)]
    pub find: String,
}

pub async fn list(State(session): Shared, Query(Search { find }): Query<Search>) -> View {
    let (mut nodes, wanted) = (list_without_facts(&session.client).await?, find.trim().to_lowercase());
    nodes.retain(|node| {
        let (pool, badge) = (or_dash(node.pool.as_ref()), NodeBadge::of(node).words());
        format!("{}\n{pool}\n{}\n{badge}", node.id(), node.labels).to_lowercase().contains(&wanted)
    });
    let row = |node: &NodeView| {
        let badge = NodeBadge::of(node);
        html! { tr data-key=(node.id()) {
            th scope="row" { (node_link(&node.id())) }
            td { (or_dash(node.pool.as_ref())) }
            td { span.badge.(badge.class()) { (badge.words()) } }
            td { (or_dash(node.step.as_ref())) }
            td.prose { (node.problems.join("; ")) }
        } }
    };
    view(html! {
        h1 { "Nodes" @if !wanted.is_empty() { ": " (find) } " " span.quiet { (nodes.len()) } }
        @if !wanted.is_empty() { p { a href={ "#/pools?find=" (utf8_percent_encode(&wanted, NON_ALPHANUMERIC)) } { "Look among pools" } } }
        section { (table(&["Node", "Pool", "State", "Step", "Problems"], nodes.iter().map(row))) }
    })
}

pub async fn show(State(session): Shared, Path((cluster, name)): Path<(ClusterName, NodeName)>) -> View {
    let node = session.client.node(&NodeRef { cluster: Some(cluster), name }).await?;
    let badge = NodeBadge::of(&node);
    view(html! {
        h1 { (node.id()) " " span.badge.(badge.class()) { (badge.words()) } }
        section {
            (warnings(&node.problems))
            (fields([
                ("Connection", Some(node.state.to_string())),
                ("Pool", node.pool.as_ref().map(ToString::to_string)),
                ("Labels", Some(node.labels.to_string()).filter(|it| !it.is_empty())),
                ("Step", node.step.clone()),
                ("Agent", node.facts.as_ref().map(|facts| facts.agent_version.clone())),
            ]))
        }
        div.columns {
            @if let Some(facts) = &node.facts {
                section { h2 { "Interfaces" } (interfaces(&facts.network)) }
                section { h2 { "PID headroom" } (headroom(&facts.pids)) }
                section { h2 { "Stateroots" } (stateroots(&facts.upgrade)) }
            }
            section { h2 { "History" } (history(&node)) }
        }
    })
}

fn interfaces(network: &NetworkFacts) -> Markup {
    let links = network.interfaces.iter().map(|link| {
        html! { tr { th scope="row" { (link.name) } td { (link.layer) } td { (link.mtu) } td { (or_dash(link.max_mtu)) } } }
    });
    let pods = network
        .pods
        .iter()
        .map(|pods| html! { tr { th scope="row" { (pods) } td { "pod" } td { (pods.mtu) } td {} } });
    html! {
        (warnings(network.problem.iter().chain(&network.drift())))
        @if !network.clamp.is_empty() { p { "Clamped to " (describe(&network.clamp)) } }
        (table(&["Interface", "Layer", "MTU", "At most"], Vec::from_iter(links.chain(pods)).into_iter()))
    }
}

fn headroom(pids: &PidsFacts) -> Markup {
    let Some(limit) = pids.effective() else { return html! { p.quiet { "This node has no kubelet." } } };
    let ceilings =
        pids.ceilings_below(limit).map(|(source, cap)| format!("The {source} of {cap} is met first."));
    let pods = pids.usage.busiest.iter().map(|pod| {
        html! { tr {
            th.prose scope="row" { (pod.pod) }
            td { @if let PidsMax::At(limit) = pod.limit { progress.problem[pod.is_near_limit()] max=(limit) value=(pod.current) {} } }
            td { (pod.current) " of " (pod.limit) }
            td { (pod.refused_forks) }
        } }
    });
    html! {
        (warnings(pids.problem.iter().chain(&Vec::from_iter(ceilings))))
        (fields([
            ("Limit", Some(format!("{limit}, {}", pids.source()))),
            ("Kubelet has", pids.loaded.map(|cap| cap.to_string())),
            ("Near the limit", Some(format!("{} of {} pods", pids.usage.pods_near_limit, pids.usage.pods))),
        ]))
        (table(&["Busiest pods", "Use", "PIDs", "Forks refused"], pods))
    }
}

fn stateroots(upgrade: &UpgradeFacts) -> Markup {
    if upgrade.booted.is_none() {
        return html! { p.quiet { "This node does not run ostree." } };
    }
    html! {
        (warnings(upgrade.reason.iter().chain(&upgrade.warnings)))
        (fields([
            ("Booted", upgrade.booted.clone()),
            ("New", upgrade.target.as_ref().map(|target| format!("{}, from {}", target.stateroot(), target.image))),
            ("Old", upgrade.old.clone()),
            ("Upgrade", Some(upgrade.state.in_words())),
            ("Since", upgrade.since.map(utc)),
            ("Progress", upgrade.progress.clone()),
            ("Rollback until", upgrade.rollback_expires_at.map(utc)),
        ]))
        @if !upgrade.failed_boot_log.is_empty() { h3 { "The boot that failed" } pre { (upgrade.failed_boot_log.join("\n")) } }
    }
}

fn history(node: &NodeView) -> Markup {
    let past = node.history.iter().rev().map(|past| {
        html! { tr {
            th scope="row" { (rollout_link(past.rollout)) }
            td.prose { (past.change) }
            td.prose { (past.outcome) @if let Some(reason) = &past.failure { div.quiet { (reason) } } }
            td { (utc(past.ended_at)) }
        } }
    });
    html! {
        @for id in &node.rollouts { p { (rollout_link(*id)) " is under way." } }
        @if node.history.is_empty() {
            p.quiet { "No rollout has ended here." }
        } @else {
            (table(&["Rollout", "Change", "Here", "Ended"], past))
        }
    }
}
