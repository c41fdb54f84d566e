//! Changes the pod PID limit of a node's kubelet and of its running pods.

pub mod command;
mod executor;
mod kubelet;
mod pods;
mod reconciler;
