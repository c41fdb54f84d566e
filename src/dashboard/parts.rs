//! Several views share these pieces of HTML.

use std::fmt::Display;

use jiff::Timestamp;
use maud::{Markup, html};
use sluice_api::admin::RolloutState;
use sluice_api::name::{NodeId, RolloutId};

/// A table that has no pages has at most this many rows. The CLI shows the rest.
pub const MAX_ROWS: usize = 200;

pub fn table(header: &[&str], rows: impl ExactSizeIterator<Item = Markup>) -> Markup {
    let more = rows.len().saturating_sub(MAX_ROWS);
    html! {
        div.scroll { table {
            thead { tr { @for title in header { th scope="col" { (title) } } } }
            tbody { @for row in rows.take(MAX_ROWS) { (row) } }
        } }
        @if more > 0 { p.quiet { (more) " more are not shown." } }
    }
}

/// A field that has no value is left out.
pub fn fields<'a>(fields: impl IntoIterator<Item = (&'a str, Option<String>)>) -> Markup {
    html! { dl { @for (name, value) in fields { @if let Some(value) = value { dt { (name) } dd { (value) } } } } }
}

pub fn warnings<'a>(lines: impl IntoIterator<Item = &'a String>) -> Markup {
    html! { @for line in lines { p.warning { (line) } } }
}

pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or("–".into(), |value| value.to_string())
}

pub fn utc(at: Timestamp) -> String {
    at.strftime("%F %T UTC").to_string()
}

pub fn node_link(id: &NodeId) -> Markup {
    html! { a href={ "#/nodes/" (id) } { (id) } }
}

/// Links to the first few nodes, and says how many of `count` are left out.
pub fn node_links(nodes: &[NodeId], count: usize) -> Markup {
    let shown = &nodes[..nodes.len().min(5)];
    html! {
        @for (at, node) in shown.iter().enumerate() { @if at > 0 { ", " } (node_link(node)) }
        @if count > shown.len() { " and " (count - shown.len()) " more" }
    }
}

pub fn rollout_link(id: RolloutId) -> Markup {
    html! { a href={ "#/rollouts/" (id) } { "Rollout " (id) } }
}

pub fn badge(state: RolloutState) -> Markup {
    let tone = match state {
        RolloutState::Running | RolloutState::Undoing => "busy",
        RolloutState::Succeeded => "well",
        RolloutState::Halted | RolloutState::Failed | RolloutState::RolledBack => "problem",
        RolloutState::Aborted => "offline",
    };
    html! { span.badge.(tone) { (state.in_words()) } }
}

/// A form sends these fields besides what is typed into it.
pub fn hidden(fields: &[(&str, String)]) -> Markup {
    html! { @for (name, value) in fields { input type="hidden" name=(name) value=(value); } }
}

/// The button opens a dialog. `subject` tells it from others of the same label, for a screen reader.
pub fn button(route: &str, label: &str, subject: impl Display, fields: &[(&str, String)]) -> Markup {
    // One button both pauses and resumes, and keeps the focus.
    html! {
        form.inline data-act=(route) data-key={ (label.replace("Resume", "Pause")) (subject) } { (hidden(fields)) button aria-label={ (label) " " (subject) } { (label) } }
    }
}
