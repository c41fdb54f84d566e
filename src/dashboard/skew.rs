//! This view shows what `sluice skew fleet` finds.

use axum::Extension;
use maud::html;
use sluice_rules::Rules;
use sluice_rules::fleet::{Fleet, Group};

use crate::parts::{MAX_ROWS, fields, node_links, warnings};
use crate::session::Shared;
use crate::view::{View, view};

pub async fn show(Extension(session): Shared) -> View {
    let fleet = Fleet::of_enrolled(&session.client.nodes(&Default::default()).await?, &Rules::load(&[])?);
    view(html! {
        // This view refreshes slowly, since it needs every node's facts and they seldom change.
        h1 data-refresh="30000" { "Fleet skew" }
        @if fleet.groups.is_empty() { section { p.quiet { "No node has sent host facts." } } }
        @for group in fleet.groups.iter().take(MAX_ROWS) {
            @let Group { nodes, profile, differences, risks } = group;
            section {
                h2 { (group.title()) " " span.quiet { (nodes.len()) } }
                p { (node_links(nodes, nodes.len())) }
                @if differences.is_empty() {
                    @let names = Vec::from_iter(profile.facts.keys().map(|name| name.replace('_', " ")));
                    (fields(names.iter().map(String::as_str).zip(profile.facts.values().cloned().map(Some))))
                    p { @for argument in &profile.kernel_arguments { code { (argument) } " " } }
                }
                ul { @for difference in differences { li { (difference) } } }
                (warnings(&Vec::from_iter(risks.iter().map(ToString::to_string))))
            }
        }
        @if fleet.groups.len() > MAX_ROWS { p { code { "sluice skew fleet" } " has the other groups." } }
        @if !fleet.unreported.is_empty() {
            section { h2 { "No host facts" } p { (node_links(&fleet.unreported, fleet.unreported.len())) } }
        }
    })
}
