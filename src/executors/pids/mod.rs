//! Changes the pod PID limit of a node's kubelet and of its running pods.

mod command;
mod diagnosis;
pub mod executor;
mod kubelet;
mod pods;
mod reconciler;
