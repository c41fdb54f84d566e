//! Plans changes to the pod PID limit.

pub mod configs;
pub mod plan;
