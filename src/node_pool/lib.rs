//! This crate manages the node pools of a Cluster API cluster, which are the MachineDeployments in its topology.
//!
//! `topology` decides an edit and `status` reads the result, both with no I/O. `change` stores the edit.

pub mod change;
mod class;
pub mod file;
pub mod management;
mod overrides;
pub mod status;
#[cfg(test)]
mod tests;
mod topology;
