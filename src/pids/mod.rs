//! The pod PID limit: a pure plan for the coordinator, and the steps that carry it out on a node.

pub mod check;
pub mod configs;
mod kubelet;
pub mod plan;
mod pods;
pub mod steps;
