//! The lab is a cluster made of network namespaces, with the real coordinator and agents as processes.
//! The demo runs on it, and so do the tests and benchmarks.

mod cluster;
mod network;
mod offload;
mod processes;
mod sandbox;
pub mod simulated;
mod traffic;

pub use self::cluster::{
    CLUSTER, COORDINATOR, Host, Lab, LabSpec, Mtus, Node, POOLS, Pod, Process, SWITCH_MTU,
};
pub(crate) use self::processes::{eventually, output_of, tethered};
pub use self::sandbox::{Scratch, enter_sandbox};
pub use self::traffic::{Flow, Traffic};
