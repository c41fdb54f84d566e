//! This view lists and edits pod PID limits. The coordinator's dry run, with its warnings, is shown before a change.

use std::str::FromStr;

use axum::Extension;
use axum::Form;
use maud::{Markup, html};
use serde::Deserialize;
use sluice_api::grant::Role;
use sluice_api::kinds::pids::KubeletConfig;
use sluice_api::kinds::pids::request::{
    ConfigVerb, KubeletConfigPlan, KubeletConfigRequest, LimitChange, RolloutOptions,
};
use sluice_api::refusal::Refusal;

use crate::actions::{checkbox, dialog, notice, parse};
use crate::parts::{button, hidden, or_dash, rollout_link, table, warnings};
use crate::session::Shared;
use crate::view::{View, view};

#[derive(Default, Deserialize)]
#[serde(rename_all = "snake_case")]
enum DialogPage {
    #[default]
    Edit,
    Review,
    Apply,
}

/// The fields are kept as they were typed, so that going back loses nothing.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct LimitForm {
    stage: DialogPage,
    is_new: bool,
    cluster: String,
    name: String,
    pools: String,
    limit: String,
    high: bool,
    reboot: bool,
    force: bool,
}

pub async fn list(Extension(session): Shared) -> View {
    let configs = session.client.kubelet_configs().await?;
    let row = |config: &KubeletConfig| {
        let form = LimitForm {
            cluster: config.cluster.as_ref().map(ToString::to_string).unwrap_or_default(),
            name: config.name.to_string(),
            limit: config.pod_pids_limit.to_string(),
            ..LimitForm::default()
        };
        html! { tr data-key=(form.subject()) {
            th scope="row" { (config.name) }
            td { (config.clusters()) }
            td.prose { (config.scope()) }
            td { (config.pod_pids_limit) }
            td.actions { @if session.has(Role::Operator) { (button("limit", "Edit", form.subject(), &form.fields())) } }
        } }
    };
    view(html! {
        h1 { "Pod PID limits" }
        section {
            header {
                p.quiet { "The most processes and threads that one pod may have. Nodes that no config covers keep the platform's own." }
                @if session.has(Role::Operator) { (button("limit", "Set", "a new limit", &[("is_new", "true".into())])) }
            }
            @if !configs.is_empty() { (table(&["Config", "Cluster", "Pools", "Limit", ""], configs.iter().map(|it| row(it)))) }
        }
    })
}

pub async fn change(Extension(session): Shared, Form(form): Form<LimitForm>) -> View {
    view(match form.stage {
        DialogPage::Edit => form.edit(),
        DialogPage::Review => form.review(&session.client.change(&form.request(true)?).await?.plan),
        DialogPage::Apply => {
            let reply = session.client.change(&form.request(false)?).await?;
            let body = html! {
                @match &reply.rollout {
                    Some(rollout) => p { (rollout_link(rollout.id)) " is bringing the nodes to it." }
                    None => p { (reply.plan.effect()) }
                }
                (warnings(&reply.plan.warnings))
            };
            notice(&reply.plan.headline(), body)
        }
    })
}

fn parse_if_given<T: FromStr<Err = String>>(text: &str) -> Result<Option<T>, Refusal> {
    (!text.trim().is_empty()).then(|| parse(text)).transpose()
}

impl LimitForm {
    /// Most clusters' configs have the same name.
    fn subject(&self) -> String {
        if self.cluster.is_empty() { self.name.clone() } else { format!("{}/{}", self.cluster, self.name) }
    }

    fn request(&self, dry_run: bool) -> Result<KubeletConfigRequest, Refusal> {
        let pools = self.pools.split(',').filter_map(|pool| parse_if_given(pool).transpose());
        Ok(KubeletConfigRequest {
            verb: if self.is_new { ConfigVerb::Create } else { ConfigVerb::Edit },
            cluster: parse_if_given(&self.cluster)?,
            name: parse_if_given(&self.name)?,
            pod_pids_limit: Some(parse(&self.limit)?),
            allow_high_limit: self.high,
            pools: self.is_new.then(|| pools.collect()).transpose()?,
            options: RolloutOptions { reboot: self.reboot, force: self.force, dry_run, ..Default::default() },
        })
    }

    fn fields(&self) -> [(&str, String); 8] {
        [
            ("is_new", self.is_new.to_string()),
            ("cluster", self.cluster.clone()),
            ("name", self.name.clone()),
            ("pools", self.pools.clone()),
            ("limit", self.limit.clone()),
            ("high", self.high.to_string()),
            ("reboot", self.reboot.to_string()),
            ("force", self.force.to_string()),
        ]
    }

    fn edit(&self) -> Markup {
        let body = html! {
            (hidden(&self.fields()[..if self.is_new { 1 } else { 3 }]))
            @if self.is_new {
                label { "Cluster, or none for pools that span clusters" input name="cluster" value=(self.cluster) autofocus; }
                label { "Pools, with commas, or none for all workers" input name="pools" value=(self.pools); }
            }
            label { "Limit, from 4096 to 16384" input name="limit" value=(self.limit) inputmode="numeric" required autofocus; }
            (checkbox("high", "Allow up to 3694303", "--allow-high-limit", self.high))
            (checkbox("reboot", "Also drain and reboot each node", "--reboot", self.reboot))
            (checkbox("force", "Even if a running pod already uses more", "--force", self.force))
        };
        let title = if self.is_new {
            "Set a pod PID limit".into()
        } else {
            format!("Edit the limit {}", self.subject())
        };
        dialog("limit", &title, body, html! { button.main name="stage" value="review" { "Review" } })
    }

    fn review(&self, plan: &KubeletConfigPlan) -> Markup {
        let row = |it: &LimitChange| {
            html! { tr {
                th scope="row" { @if let Some(cluster) = &it.cluster { (cluster) "/" } (it.node) }
                td { (it.pool) } td { (it.pods) } td { (or_dash(it.old_limit)) } td { (or_dash(it.new_limit)) }
            } }
        };
        let body = html! {
            (hidden(&self.fields()))
            p.warning[plan.reboot] { (plan.effect()) }
            (warnings(&plan.warnings))
            @if !plan.nodes.is_empty() { (table(&["Node", "Pool", "Pods", "Old", "New"], plan.nodes.iter().map(row))) }
        };
        let buttons = html! { button name="stage" value="edit" { "Back" } button.main name="stage" value="apply" { "Apply" } };
        dialog("limit", &plan.headline(), body, buttons)
    }
}
