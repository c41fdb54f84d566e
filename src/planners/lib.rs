//! The coordinator's side of each kind of change: it turns requests into phases.

pub mod mtu;
pub mod pids;
pub mod upgrade;
