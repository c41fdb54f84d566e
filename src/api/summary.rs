//! A summary says how long a rollout's steps took, and why they failed.

use std::fmt;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::name::{NodeId, PoolName};
use crate::schema::TimestampSchema;

/// An attempt is a node's last try at one step.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Attempt {
    pub undoing: bool,
    pub position: usize,
    pub started_at: Timestamp,
    /// Only a step that succeeded has an end.
    pub ended_at: Option<Timestamp>,
    /// The step's last failure on this node stays on record after a later success.
    pub failure: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Summary {
    /// Each stage has a row for its total, and then one for each pool.
    pub stages: Vec<StageRow>,
    /// The commonest cause comes first.
    pub causes: Vec<Cause>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StageRow {
    pub stage: String,
    /// The row for the total has no pool.
    pub pool: Option<PoolName>,
    pub nodes: usize,
    pub succeeded: usize,
    pub failed: usize,
    pub skipped: usize,
    /// This many nodes succeeded after a failure.
    pub recovered: usize,
    /// The time runs from the order to its result, and covers the nodes that succeeded.
    pub seconds: Option<Spread>,
    /// The first order was given then.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<TimestampSchema>")]
    pub started_at: Option<Timestamp>,
    /// The last success so far came then.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<TimestampSchema>")]
    pub ended_at: Option<Timestamp>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Spread {
    pub min: f64,
    pub avg: f64,
    pub p50: f64,
    pub p95: f64,
    pub p99: f64,
    pub max: f64,
}

impl Spread {
    /// Percentiles are interpolated between the two nearest samples.
    pub fn of(mut samples: Vec<f64>) -> Option<Self> {
        samples.sort_by(f64::total_cmp);
        let last = samples.len().checked_sub(1)?;
        let rounded = |seconds: f64| (seconds * 1000.0).round() / 1000.0;
        let percentile = |rank: usize| {
            let (at, share) = (last * rank / 100, (last * rank % 100) as f64 / 100.0);
            rounded(samples[at] + (samples[last.min(at + 1)] - samples[at]) * share)
        };
        let [min, p50, p95, p99, max] = [0, 50, 95, 99, 100].map(percentile);
        Some(Self {
            min,
            avg: rounded(samples.iter().sum::<f64>() / samples.len() as f64),
            p50,
            p95,
            p99,
            max,
        })
    }
}

/// An estimate takes each step to last as long as it has so far, and no pause, approval or window to hold it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Estimate {
    #[schemars(with = "TimestampSchema")]
    pub ends_at: Timestamp,
    /// No node has finished these steps yet, so their time is left out.
    pub untimed: Vec<String>,
}

impl fmt::Display for Estimate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "With no pause, approval or window to wait for, it would end at about {}.",
            self.ends_at.strftime("%F %T UTC")
        )?;
        match self.untimed.is_empty() {
            true => Ok(()),
            false => write!(
                f,
                " That leaves out steps that no node has finished yet: {}.",
                self.untimed.join(", ")
            ),
        }
    }
}

pub fn short_duration(seconds: f64) -> String {
    match seconds.round() as u64 {
        _ if seconds < 1.0 => format!("{:.0}ms", seconds * 1000.0),
        ..60 => format!("{seconds:.1}s"),
        whole @ ..3600 => format!("{}m{:02}s", whole / 60, whole % 60),
        whole => format!("{}h{:02}m", whole / 3600, whole / 60 % 60),
    }
}

/// A cause groups failures whose reasons differ only in names and numbers.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Cause {
    pub stage: String,
    /// The reason is worded as the first of the nodes gave it.
    pub reason: String,
    pub failed: usize,
    pub recovered: usize,
    /// Only the first few nodes are listed.
    pub nodes: Vec<NodeId>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_interpolated() {
        let spread = Spread { min: 1.0, avg: 4.0, p50: 2.5, p95: 8.95, p99: 9.79, max: 10.0 };
        assert_eq!(Spread::of(vec![10.0, 1.0, 3.0, 2.0]), Some(spread));
        assert_eq!(Spread::of(vec![7.0]).unwrap().p99, 7.0);
        assert_eq!(Spread::of(Vec::new()), None);
    }
}
