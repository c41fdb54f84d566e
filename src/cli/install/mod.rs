//! This module makes the objects that deliver the agent by MachineConfig. Nothing here applies them.

pub mod input;
pub mod machineconfig;
pub mod policy;
