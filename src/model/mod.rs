//! Plain data that is stored or sent. Released fields keep their names; new ones get defaults.

pub mod api;
pub mod cluster;
pub mod host;
pub mod limit;
pub mod mtu;
pub mod name;
pub mod node;
pub mod pids;
pub mod pool;
pub mod protocol;
pub mod refusal;
pub mod rollout;
pub mod trust;
pub mod upgrade;
