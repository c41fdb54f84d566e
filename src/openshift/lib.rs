//! Thin adapters over a cluster's Kubernetes API.

pub mod access;
pub mod capi;
pub mod drain;
pub mod mtu_owners;
pub mod node;
pub mod objects;
pub mod operators;
pub mod pools;
pub mod watch;
