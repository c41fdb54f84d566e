//! Defines the options that every rollout takes.

use std::time::Duration;

use clap::Args;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::schema::DurationSchema;

/// These options say how fast a rollout moves, whatever it changes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema, Args)]
#[serde(default, deny_unknown_fields)]
pub struct Pacing {
    /// Let each pool begin this long after the one before it began, even if that one has not finished
    #[arg(long, value_parser = humantime::parse_duration, value_name = "TIME")]
    #[serde(with = "humantime_serde")]
    #[schemars(with = "Option<DurationSchema>")]
    pub stagger: Option<Duration>,
    /// A step with no result after this long has failed [default: each step's own]
    #[arg(long, value_parser = humantime::parse_duration, value_name = "TIME")]
    #[serde(with = "humantime_serde")]
    #[schemars(with = "Option<DurationSchema>")]
    pub step_deadline: Option<Duration>,
    /// Maintenance windows are ignored.
    #[arg(skip)]
    pub now: bool,
}

impl Pacing {
    pub fn is_usual(&self) -> bool {
        *self == Self::default()
    }
}
