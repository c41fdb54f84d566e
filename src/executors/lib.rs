//! The node's side of each kind of change: the steps that run on a host as root, and the journal that records them.

pub mod journal;
pub mod mtu;
pub mod pids;
pub mod upgrade;
