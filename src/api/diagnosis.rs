//! Defines what `sluice doctor` finds: one check for each thing that Sluice assumes about a cluster or a node.

use std::fmt::Display;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::kinds::Facts;
use crate::name::{ClusterName, NodeName};

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Pass,
    /// The check does not apply here, or depends on one that failed.
    Skip,
    #[serde(other)]
    Fail,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Check {
    /// The name begins with what the check is for, as in `mtu.routes`.
    pub name: String,
    /// A check of the whole cluster names no node, and nor does one that is printed on its own node.
    pub node: Option<NodeName>,
    pub outcome: Outcome,
    pub found: String,
    /// Only a check that failed has a way out.
    pub way_out: Option<String>,
}

impl Check {
    /// An error that names a way out of its own, on a further line, keeps that one.
    pub fn of(name: &str, result: Result<String, impl Display>, way_out: &str) -> Self {
        match result {
            Ok(found) => Self::pass(name, found),
            Err(error) => Self::fail(name, &format!("{error:#}"), way_out),
        }
    }

    /// The check passes as `if_none` unless there is a fault.
    pub fn unless(name: &str, fault: Option<String>, if_none: &str, way_out: &str) -> Self {
        fault.map_or_else(|| Self::pass(name, if_none.into()), |fault| Self::fail(name, &fault, way_out))
    }

    pub fn pass(name: &str, found: String) -> Self {
        Self { name: name.into(), node: None, outcome: Outcome::Pass, found, way_out: None }
    }

    pub fn skip(name: &str, why: &str) -> Self {
        Self { outcome: Outcome::Skip, ..Self::pass(name, why.into()) }
    }

    pub fn fail(name: &str, fault: &str, way_out: &str) -> Self {
        let (found, way_out) = fault.split_once("\n  ").unwrap_or((fault, way_out));
        Self { outcome: Outcome::Fail, way_out: Some(way_out.into()), ..Self::pass(name, found.into()) }
    }

    pub fn on(self, node: &NodeName) -> Self {
        Self { node: Some(node.clone()), ..self }
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct Diagnosis {
    /// This is the release of the coordinator, or of the program that ran on a node.
    pub sluice_version: String,
    pub cluster: Option<ClusterName>,
    pub checks: Vec<Check>,
    /// These are the nodes' own reports, for whoever reads a bug report.
    pub nodes: Vec<DiagnosedNode>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct DiagnosedNode {
    pub name: NodeName,
    pub facts: Arc<Facts>,
}

crate::wire::display_as_json!(Outcome);
