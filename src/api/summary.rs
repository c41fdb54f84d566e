//! How long a rollout's steps took, and why they failed.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::name::{NodeId, PoolName};

/// A node's last try at one step.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Attempt {
    pub undoing: bool,
    pub position: usize,
    pub started_at: Timestamp,
    /// Absent unless it succeeded.
    pub ended_at: Option<Timestamp>,
    /// The step's last failure on this node, which a later success leaves on record.
    pub failure: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Summary {
    /// For each stage its total, and then its pools.
    pub stages: Vec<StageRow>,
    /// The commonest first.
    pub causes: Vec<Cause>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StageRow {
    pub stage: String,
    /// Absent for the total.
    pub pool: Option<PoolName>,
    pub nodes: usize,
    pub succeeded: usize,
    pub failed: usize,
    pub skipped: usize,
    /// Those that succeeded after a failure.
    pub recovered: usize,
    /// From the order to its result, over the nodes that succeeded.
    pub seconds: Option<Spread>,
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

pub fn short_duration(seconds: f64) -> String {
    match seconds.round() as u64 {
        _ if seconds < 1.0 => format!("{:.0}ms", seconds * 1000.0),
        ..60 => format!("{seconds:.1}s"),
        whole @ ..3600 => format!("{}m{:02}s", whole / 60, whole % 60),
        whole => format!("{}h{:02}m", whole / 3600, whole / 60 % 60),
    }
}

/// Failures whose reasons differ only in names and numbers.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Cause {
    pub stage: String,
    /// As the first of the nodes gave it.
    pub reason: String,
    pub failed: usize,
    pub recovered: usize,
    /// The first few.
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
