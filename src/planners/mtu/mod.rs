//! Plans MTU changes, and runs their tasks through a cluster's API.

pub mod jobs;
mod mco;
pub mod members;
mod operator;
mod outlook;
pub mod peers;
pub mod phases;
pub mod plan;
pub mod settings;
