//! The test kit holds what the suites and benchmarks in `integration/` share: the harness, and rigs that run Sluice
//! beside real components in namespaces, containers and virtual machines.

#![allow(clippy::unwrap_used, clippy::expect_used, reason = "a rig fails its test by panicking")]

pub mod browser;
pub mod cli;
pub mod cluster;
pub mod etcd;
pub mod fleet;
pub mod guest;
pub mod harness;
pub mod kube;
pub mod lab;
pub mod measure;
pub mod network_manager;
pub mod nspawn;
pub mod ostree;
pub mod overlay_guest;
pub mod ovn;
pub mod paths;
pub mod pki;
pub mod pods;
pub mod ran;
pub mod rootfs;
mod shell;
pub mod systemd;
pub mod wait;
pub mod wide_area;

/// Nearly every file of tests needs these names.
pub mod prelude {
    pub use crate::cli::{Cli, assert_says};
    pub use crate::harness::Test;
    pub use crate::shell::Shell;
    pub use crate::tests;
    pub use crate::wait::until;
}

/// Gives a rig the methods of the simpler rig that it holds in `$field`.
#[macro_export]
macro_rules! deref_to {
    ($rig:ty, $field:ident: $inner:ty) => {
        impl std::ops::Deref for $rig {
            type Target = $inner;

            fn deref(&self) -> &$inner {
                &self.$field
            }
        }

        impl std::ops::DerefMut for $rig {
            fn deref_mut(&mut self) -> &mut $inner {
                &mut self.$field
            }
        }
    };
}
