//! The MTU change: a pure plan, the steps that carry it out on a node, and the jobs that do so through a cluster's API.

mod check;
mod clamp;
mod connections;
mod facts;
pub mod jobs;
mod keeper;
mod links;
pub mod members;
pub mod offline;
mod operator;
mod outlook;
mod owners;
pub mod peers;
pub mod phases;
pub mod plan;
mod probe;
mod profiles;
mod reload;
pub mod settings;
mod stack;
pub mod steps;
mod survey;
mod vendor;

pub use survey::NetworkConfig;
