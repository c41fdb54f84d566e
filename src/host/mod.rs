//! Thin adapters over the machine that Sluice runs on.

pub mod archive;
pub mod bus;
pub mod certificate;
pub mod cgroups;
pub mod file;
pub mod grub;
pub mod icmp;
pub mod images;
pub mod kernel;
pub mod kubelet;
pub mod memory;
pub mod monitor;
pub mod mounts;
pub mod netlink;
pub mod netns;
pub mod network_manager;
pub mod origin;
pub mod ostree;
pub mod ovnkube;
pub mod ovs;
pub mod program;
pub mod retry;
pub mod service;
pub mod signal;
pub mod sockets;
pub mod systemd;
