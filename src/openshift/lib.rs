//! This crate gives typed access to a cluster's Kubernetes API.

pub mod access;
pub mod capi;
pub mod drain;
pub mod mtu_owners;
pub mod node;
pub mod objects;
pub mod operators;
pub mod resources;
pub mod watch;
