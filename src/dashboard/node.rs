//! This view shows one node in full.

use axum::Extension;
use axum::extract::Path;
use maud::{Markup, html};
use sluice_api::admin::NodeView;
use sluice_api::grant::Role;
use sluice_api::kinds::mtu::{NetworkFacts, describe};
use sluice_api::kinds::pids::{PidsFacts, PidsMax};
use sluice_api::kinds::upgrade::UpgradeFacts;
use sluice_api::name::{ClusterName, NodeName, NodeRef};

use crate::nodes::NodeBadge;
use crate::parts::{button, fields, or_dash, rollout_link, table, utc, warnings};
use crate::session::{Session, Shared};
use crate::view::{View, view};

pub async fn show(Extension(session): Shared, Path((cluster, name)): Path<(ClusterName, NodeName)>) -> View {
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
            section { h2 { "History" } (history(&session, &node)) }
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

fn history(session: &Session, node: &NodeView) -> Markup {
    let past = node.history.iter().rev().map(|past| {
        html! { tr {
            th scope="row" { (rollout_link(past.rollout)) }
            td.prose { (past.change) }
            td.prose { (past.outcome) @if let Some(reason) = &past.failure { div.quiet { (reason) } } }
            td { (utc(past.ended_at)) }
        } }
    });
    html! {
        @for id in &node.rollouts {
            div data-key=(id) {
                (rollout_link(*id)) " is under way. "
                @if session.has(Role::Operator) {
                    (button("steer", "Skip", format!("this node in rollout {id}"), &[("verb", "skip".into()), ("rollout", id.to_string()), ("node", node.id().to_string())]))
                }
            }
        }
        @if node.history.is_empty() {
            p.quiet { "No rollout has ended here." }
        } @else {
            (table(&["Rollout", "Change", "Here", "Ended"], past))
        }
    }
}
