//! Thin adapters over the machine that Sluice runs on.

pub mod cgroups;
pub mod file;
pub mod icmp;
pub mod kernel;
pub mod kubelet;
pub mod memory;
pub mod monitor;
pub mod netlink;
pub mod netns;
pub mod origin;
pub mod service;
pub mod signal;
pub mod systemd;
