//! This module steers pools and rollouts. A request first gets a dialog, and is carried out when that is sent back.

use axum::Extension;
use axum::Form;
use maud::{Markup, html};
use serde::Deserialize;
use sluice_api::name::{NodeRef, PoolName, RolloutId};
use sluice_api::refusal::Refusal;
use std::str::FromStr;

use crate::parts::{MAX_ROWS, hidden};
use crate::session::Shared;
use crate::view::{View, view};

#[derive(Deserialize)]
pub struct SteerForm {
    verb: String,
    pool: Option<PoolName>,
    rollout: Option<RolloutId>,
    #[serde(default)]
    reason: String,
    #[serde(default)]
    node: String,
    #[serde(default)]
    now: bool,
    #[serde(default)]
    confirmed: bool,
}

/// An empty answer closes the dialog.
const DONE: Markup = maud::PreEscaped(String::new());

/// Cancel has the focus unless there is something to type, so that a second Enter does no harm.
pub fn dialog(route: &str, title: &str, body: Markup, buttons: Markup) -> Markup {
    html! { form data-act=(route) {
        h2 #dialog-title { (title) }
        (body)
        p.warning role="alert" hidden {}
        div.actions { button type="button" data-close { "Cancel" } (buttons) }
    } }
}

/// A notice tells the user what came of an action.
pub fn notice(title: &str, body: Markup) -> Markup {
    html! { h2 #dialog-title { (title) } (body) div.actions { button data-close { "Close" } } }
}

pub fn checkbox(name: &str, label: &str, flag: &str, is_checked: bool) -> Markup {
    html! { label.check { input type="checkbox" name=(name) value="true" checked[is_checked]; span { (label) " " code { (flag) } } } }
}

pub fn parse<T: FromStr<Err = String>>(text: &str) -> Result<T, Refusal> {
    text.trim().parse().map_err(|error| Refusal::invalid(error, "Nothing was changed."))
}

pub async fn steer(Extension(session): Shared, Form(form): Form<SteerForm>) -> View {
    let (client, SteerForm { verb, pool, rollout, reason, node, now, confirmed }) = (&session.client, form);
    let ask = |title: String, label: &str, body: Markup| {
        let known =
            [("pool", pool.as_ref().map(ToString::to_string)), ("rollout", rollout.map(|id| id.to_string()))];
        let known = known.into_iter().filter_map(|(name, value)| Some((name, value?)));
        let fields = Vec::from_iter(known.chain([("verb", verb.clone()), ("confirmed", "true".into())]));
        view(dialog("steer", &title, html! { (hidden(&fields)) (body) }, html! { button.main { (label) } }))
    };
    match (verb.as_str(), &pool, rollout, confirmed) {
        ("pause", Some(pool), _, false) => {
            let body = html! {
                p { "Its nodes get no more orders, of any rollout. A step that has begun still finishes." }
                label { "Reason" input name="reason" autofocus; }
            };
            return ask(format!("Pause pool {pool}"), "Pause", body);
        }
        ("resume", Some(pool), _, false) => {
            return ask(
                format!("Resume pool {pool}"),
                "Resume",
                html! { p { "Every rollout that waits for it goes on." } },
            );
        }
        ("approve", Some(pool), Some(id), false) => {
            let body = html! { p { "Its nodes take the change as soon as the other rules allow." } };
            return ask(format!("Approve pool {pool} for rollout {id}"), "Approve", body);
        }
        ("retry", _, Some(id), false) => {
            return ask(
                format!("Retry rollout {id}"),
                "Retry",
                html! { p { "Failed nodes get their step again." } },
            );
        }
        ("skip", _, Some(id), false) => {
            let failures = client.rollout(id).await?.progress.failures;
            let first =
                failures.first().map(|it| it.node.to_string()).filter(|_| node.is_empty()).unwrap_or(node);
            let body = html! {
                p { "The rollout goes on without the node, so the promise of no loss no longer covers it." }
                label { "Node, or the pool or cluster of a failed task" input name="node" value=(first) list="failed" required autofocus; }
                datalist #failed { @for failure in failures.iter().take(MAX_ROWS) { option { (failure.node) } } }
            };
            return ask(format!("Skip a node in rollout {id}"), "Skip", body);
        }
        ("abort", _, Some(id), false) => {
            let body = html! {
                p { (client.rollout(id).await?.change) }
                p { "A new plan undoes what each node was sent into. It obeys pauses and slots, and never reverts a committed upgrade." }
                (checkbox("now", "Do not wait for maintenance windows", "--now", false))
            };
            return ask(format!("Abort rollout {id}"), "Abort", body);
        }
        ("pause", Some(pool), _, true) => {
            drop(
                client
                    .pause_pool(pool, Some(reason.trim().into()).filter(|it: &String| !it.is_empty()))
                    .await?,
            );
        }
        ("resume", Some(pool), _, true) => {
            if client.resume_pool(pool).await?.paused {
                let body = html! { p.warning { "Its MachineConfigPool is still paused. Lift that in the cluster." } };
                return view(notice(&format!("Pool {pool} is resumed here"), body));
            }
        }
        ("approve", Some(pool), Some(id), true) => drop(client.approve_pools(id, vec![pool.clone()]).await?),
        ("skip", _, Some(id), true) => drop(client.skip_node(id, parse::<NodeRef>(&node)?).await?),
        ("retry", _, Some(id), true) => drop(client.retry_rollout(id).await?),
        ("abort", _, Some(id), true) => drop(client.abort_rollout(id, now).await?),
        _ => return Err(Refusal::invalid("there is no such action", "Load the page again.").into()),
    }
    view(DONE)
}
