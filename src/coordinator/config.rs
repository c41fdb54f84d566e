//! The coordinator's optional configuration file.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use humantime::format_duration;
use serde::Deserialize;

use crate::gate::ORDER_LIFETIME;
use crate::host::file;
use crate::model::name::NodeId;
use crate::mtu::plan::Timing;

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    #[serde(with = "humantime_serde")]
    pub node_certificate_lifetime: Duration,
    #[serde(with = "humantime_serde")]
    pub offline_after: Duration,
    #[serde(with = "humantime_serde")]
    pub step_deadline: Duration,
    #[serde(with = "humantime_serde")]
    pub revert_after: Duration,
    /// The managed node that the coordinator runs on. By default, the one that shares its kernel's boot id.
    pub own_node: Option<NodeId>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            node_certificate_lifetime: Duration::from_hours(30 * 24),
            offline_after: Duration::from_secs(20),
            step_deadline: Duration::from_mins(5),
            revert_after: Duration::from_mins(1),
            own_node: None,
        }
    }
}

impl Config {
    pub fn load(path: Option<&Path>) -> Result<Self> {
        let Some(path) = path else { return Ok(Self::default()) };
        let config: Self = file::read_toml(path)?;
        let path = path.display();
        for (key, span) in [
            ("node_certificate_lifetime", config.node_certificate_lifetime),
            ("offline_after", config.offline_after),
            ("step_deadline", config.step_deadline),
            ("revert_after", config.revert_after),
        ] {
            let allowed = Duration::from_secs(2)..=Duration::from_hours(3653 * 24);
            ensure!(allowed.contains(&span), "{path}: {key} must be from 2 seconds to 10 years");
        }
        let least = ORDER_LIFETIME + config.revert_after;
        ensure!(
            config.step_deadline > least,
            "{path}: step_deadline must be above {}, so that a silent node has put its links back by then\n  \
             Raise step_deadline, or lower revert_after.",
            format_duration(least)
        );
        Ok(config)
    }

    pub fn mtu_timing(&self) -> Timing {
        Timing { step_deadline: self.step_deadline, revert_after: self.revert_after }
    }
}
