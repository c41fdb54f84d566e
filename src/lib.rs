//! Sluice changes running OpenShift nodes one pool at a time.
//!
//! The product is the `sluice` command. This library only runs it.

mod agent;
mod cli;
mod client;
mod cluster;
mod coordinator;
mod dashboard;
mod demo;
#[cfg(test)]
mod fixtures;
mod gate;
mod host;
mod install;
mod journal;
mod model;
mod mtu;
mod node_pool;
mod pids;
mod skew;
mod upgrade;

pub use cli::main;
#[cfg(feature = "rig")]
#[doc(hidden)]
pub use {coordinator::check_store, demo::lab};
