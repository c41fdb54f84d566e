//! `sluice doctor` checks what Sluice assumes about this node or about a whole cluster, and changes nothing.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use serde_json::Value;
use sluice_api::diagnosis::{Check, Diagnosis, Outcome};
use sluice_api::name::ClusterName;
use sluice_api::refusal::some_of;
use sluice_rules::{Masks, Rules};

use crate::exit::Exit;
use crate::flags::Global;

#[derive(Args)]
pub struct Doctor {
    /// Check this cluster and all its nodes, through the coordinator [default: only this node]
    #[arg(long, value_name = "CLUSTER")]
    cluster: Option<ClusterName>,
    /// Keep only the checks for these
    #[arg(long, value_delimiter = ',', value_parser = ["agent", "mtu", "pids", "upgrade"], value_name = "AREA,...")]
    only: Vec<String>,
    /// This node's agent configuration
    #[arg(long, default_value = sluice_agent::DEFAULT_CONFIG, conflicts_with = "cluster", value_name = "FILE")]
    config: PathBuf,
}

impl Doctor {
    /// Only the full program can ask a coordinator, so the caller supplies that.
    pub async fn run(
        self,
        global: &Global,
        ask: impl AsyncFnOnce(&ClusterName) -> Result<Diagnosis>,
    ) -> Result<Exit> {
        let mut diagnosis = match &self.cluster {
            Some(cluster) => ask(cluster).await?,
            None => sluice_agent::diagnosis::run(&self.config).await?,
        };
        // A node whose checks are missing has not passed them, whichever were asked for.
        diagnosis.checks.retain(|check| {
            let is_wanted = self.only.iter().any(|area| check.name.split('.').next() == Some(area));
            is_wanted || self.only.is_empty() || check.name == "agent.checks"
        });
        let rules = Rules::load(&[])?;
        let (masks, mut masked) = (Masks::new(&rules), serde_json::to_value(&diagnosis)?);
        mask(&mut masked, &masks);
        global.output.print(&masked, |_| masks.text(&describe(&diagnosis.checks)))?;
        Ok(Exit::done_if(diagnosis.checks.iter().all(|check| check.outcome != Outcome::Fail)))
    }
}

fn mask(value: &mut Value, masks: &Masks) {
    match value {
        Value::String(text) => *text = masks.text(text),
        Value::Array(items) => items.iter_mut().for_each(|item| mask(item, masks)),
        Value::Object(fields) => fields.values_mut().for_each(|field| mask(field, masks)),
        _ => (),
    }
}

/// Nodes that found the same share a line.
fn describe(checks: &[Check]) -> String {
    let mut lines: Vec<Vec<&Check>> = Vec::new();
    for check in checks {
        let is_same =
            |it: &Check| (&it.name, it.outcome, &it.found) == (&check.name, check.outcome, &check.found);
        match lines.iter().position(|line| is_same(line[0])) {
            Some(at) => lines[at].push(check),
            None => {
                let after_its_kind =
                    lines.iter().rposition(|line| line[0].name == check.name).map(|at| at + 1);
                lines.insert(after_its_kind.unwrap_or(lines.len()), vec![check]);
            }
        }
    }
    let mut text = String::new();
    for line in lines {
        let Check { name, outcome, found, way_out, .. } = line[0];
        let nodes = some_of(line.iter().filter_map(|check| check.node.as_ref()));
        let (on, outcome) = (if nodes.is_empty() { "" } else { ": " }, outcome.to_string().to_uppercase());
        text += &format!("{outcome}  {name:<22}{nodes}{on}{found}\n");
        text.extend(way_out.iter().map(|way_out| format!("{:28}{way_out}\n", "")));
    }
    let count = |outcome| checks.iter().filter(|check| check.outcome == outcome).count();
    let [passed, failed, skipped] = [Outcome::Pass, Outcome::Fail, Outcome::Skip].map(count);
    text + &format!("\n{passed} passed, {failed} failed, {skipped} skipped")
}
