//! The pod PID limit: a pure plan for the coordinator, and the steps that carry it out on a node.

mod kubelet;
mod pods;
pub mod steps;
