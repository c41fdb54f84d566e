//! The live MTU change: a pure plan for the coordinator, and the steps that carry it out on a node.

mod check;
mod clamp;
mod keeper;
pub mod members;
pub mod peers;
pub mod phases;
pub mod plan;
mod probe;
pub mod settings;
pub mod steps;
mod survey;

pub use survey::NetworkConfig;
