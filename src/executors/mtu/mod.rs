//! The MTU change: a pure plan, the steps that carry it out on a node, and the jobs that do so through a cluster's API.

mod clamp;
mod connections;
mod facts;
mod keeper;
mod links;
pub mod offline;
mod owners;
mod probe;
mod profiles;
mod reload;
mod stack;
pub mod steps;
mod survey;

pub use survey::NetworkConfig;
