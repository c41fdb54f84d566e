//! These dialogs start an MTU change or a stage of an upgrade. Each shows the coordinator's dry run first.

use axum::Extension;
use maud::{Markup, html};
use sluice_api::admin::RolloutView;
use sluice_api::grant::Role;
use sluice_api::kinds::RolloutRequest;
use sluice_api::kinds::mtu::request::{InterfaceChange, MtuPlanView, MtuRequest};
use sluice_api::kinds::upgrade::request::{PlannedNode, UpgradePlan, UpgradeRequest};
use sluice_api::refusal::{Refusal, some_of};

use crate::actions::{dialog, notice};
use crate::forms::Input::{Check, Choice, List, Subcommand, Text};
use crate::forms::{Entries, Form};
use crate::parts::{button, fields, or_dash, rollout_link, table, warnings};
use crate::session::{Session, Shared};
use crate::view::{View, view};

const STAGGER: &str = "Stagger, or how long after a pool begins the next one may";

const FORMS: [Form; 2] = [
    Form {
        kind: "mtu",
        title: "Change an MTU",
        command: "sluice mtu set",
        usual: 5,
        fields: &[
            ("cluster", "Cluster, or none for every cluster in the pools", Text),
            ("pools", "Pools, in order and with commas", List),
            ("machine", "Machine MTU, for the nodes' own network", Text),
            ("overlay", "Overlay MTU, for the pods' network", Text),
            (
                "strategy",
                "Strategy, where mco goes through the operators and reboots",
                Choice(&["live", "mco"]),
            ),
            ("pause_before", "Pools to pause, when their turn to resize comes", List),
            ("probe", "Outside hosts, which must carry the new size too", List),
            ("skip", "Nodes to leave out, whose packets may then be lost", List),
            ("stagger", STAGGER, Text),
            ("force", "Go ahead despite the checks that can be overridden", Check),
        ],
    },
    Form {
        kind: "upgrade",
        title: "Start an upgrade stage",
        command: "sluice upgrade",
        usual: 5,
        fields: &[
            ("stage", "Stage", Subcommand(&["prep", "start", "finalize", "run", "rollback", "abort"])),
            ("pools", "Pools, in order and with commas", List),
            ("image", "Seed image, for prep and run", Text),
            ("version", "OpenShift version, which the seed must hold", Text),
            ("failed", "Only nodes whose last stage failed", Check),
            ("nodes", "Further nodes, each as CLUSTER/NAME", List),
            ("pull_secret", "Pull secret, as NAMESPACE/NAME", Text),
            ("extra_manifests", "ConfigMaps of extra manifests, each as NAMESPACE/NAME", List),
            ("oadp_content", "ConfigMaps of OADP backups, each as NAMESPACE/NAME", List),
            ("download_rate", "Download rate, such as 20Mbit", Text),
            ("healthy_for", "Time to stay healthy, such as 5m", Text),
            ("timeout", "Timeout, after which a trial falls back", Text),
            ("soak", "Soak, before a run finalizes", Text),
            ("stagger", STAGGER, Text),
            ("kexec", "Enter the new system with no firmware", Check),
        ],
    },
];

pub fn buttons(session: &Session) -> Markup {
    html! { @if session.has(Role::Operator) {
        div.actions #starts { @for form in &FORMS { (button("start", form.title, "from a form", &[("kind", form.kind.into())])) } }
    } }
}

struct Outcome {
    plan: Markup,
    has_work: bool,
    rollout: Option<RolloutView>,
}

async fn send(session: &Session, request: RolloutRequest, dry_run: bool) -> anyhow::Result<Outcome> {
    Ok(match request {
        RolloutRequest::Mtu(request) => {
            let reply = session.client.change(&MtuRequest { dry_run, ..request }).await?;
            // A cluster that has the MTU already still takes it as its setting.
            Outcome { plan: mtu_plan(&reply.plan), has_work: true, rollout: reply.rollout }
        }
        RolloutRequest::Upgrade(request) => {
            let reply = session.client.change(&UpgradeRequest { dry_run, ..*request }).await?;
            Outcome {
                plan: upgrade_plan(&reply.plan),
                has_work: !reply.plan.steps.is_empty(),
                rollout: reply.rollout,
            }
        }
    })
}

pub async fn change(Extension(session): Shared, axum::Form(entries): axum::Form<Entries>) -> View {
    let form = FORMS.iter().find(|form| form.kind == entries.get("kind"));
    let form = form.ok_or_else(|| Refusal::invalid("there is no such form", "Load the page again."))?;
    view(match entries.get("page") {
        "review" => {
            let Outcome { plan, has_work, .. } = send(&session, form.request(&entries)?, true).await?;
            let body = html! {
                (form.hidden_inputs(&entries))
                p.quiet { "This is a dry run. Nothing has changed yet." }
                (plan)
                h3 { "The same from the command line" }
                pre #command { (form.command(&entries)?) }
            };
            let buttons = html! {
                button name="page" value="edit" { "Back" }
                @if has_work { button.main name="page" value="start" { "Start" } }
            };
            dialog("start", form.title, body, buttons)
        }
        "start" => match send(&session, form.request(&entries)?, false).await? {
            Outcome { rollout: Some(it), .. } => {
                notice(form.title, html! { p { (rollout_link(it.id)) " has started: " (it.change) } })
            }
            Outcome { plan, .. } => notice(form.title, plan),
        },
        _ => dialog(
            "start",
            form.title,
            form.inputs(&entries),
            html! { button.main name="page" value="review" { "Review" } },
        ),
    })
}

fn listed(items: &[String]) -> Option<String> {
    (!items.is_empty()).then(|| items.join("; "))
}

fn mtu_plan(plan: &MtuPlanView) -> Markup {
    let row = |it: &InterfaceChange| {
        html! { tr {
            th scope="row" { @if let Some(cluster) = &it.cluster { (cluster) "/" } (it.node) }
            td { (it.pool) } td { (it.interface) } td { (it.old_mtu) } td { (it.new_mtu) }
        } }
    };
    let phases = Vec::from_iter(plan.phases.iter().map(|phase| phase.name.as_str())).join(", ");
    html! {
        (warnings(&plan.warnings))
        @if plan.phases.is_empty() {
            p { "The nodes have this MTU already, so no link changes." }
        } @else {
            (fields([
                ("Pools", Some(some_of(&plan.pools))),
                ("Phases", Some(phases)),
                ("Reboots of each node", Some(plan.reboots.to_string())),
                ("Outage to expect", listed(&plan.outages).or(Some("none".into()))),
                ("Keeps its old MTU", listed(&plan.keeps_old_mtu)),
            ]))
            (table(&["Node", "Pool", "Interface", "Old", "New"], plan.interfaces.iter().map(row)))
        }
    }
}

fn upgrade_plan(plan: &UpgradePlan) -> Markup {
    let row = |it: &PlannedNode| {
        html! { tr {
            th scope="row" { (it.node) }
            td { (it.pool) } td { (it.state.in_words()) } td.prose { (or_dash(it.left_out.as_ref())) }
        } }
    };
    let mut nodes = Vec::from_iter(&plan.nodes);
    nodes.sort_by_key(|node| node.left_out.is_none());
    let taking = nodes.iter().filter(|node| node.left_out.is_none()).count();
    html! {
        (warnings(&plan.warnings))
        @if plan.steps.is_empty() {
            p { "No node has anything to do." }
        } @else {
            (fields([
                ("Steps", Some(plan.steps.join(", "))),
                ("Pools", Some(some_of(&plan.pools))),
                ("Nodes", Some(format!("{taking} of {} take part", nodes.len()))),
            ]))
        }
        @if !nodes.is_empty() { (table(&["Node", "Pool", "State", "Left out because"], nodes.into_iter().map(row))) }
    }
}
