//! This module makes the objects that deliver the agent, and holds what the DaemonSet's pods run.

pub mod daemonset;
pub mod files;
pub mod input;
pub mod machineconfig;
pub mod pod;
pub mod policy;
