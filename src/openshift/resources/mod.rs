//! These modules declare the objects that Sluice reads from a cluster, each with only the fields that it reads.

pub mod addons;
pub mod cluster_api;
pub mod config;
mod fields;
pub mod kubernetes;
pub mod machine_config;
mod meta;
pub mod network;

pub(crate) use self::fields::parse_dynamic;
pub use self::fields::{WithJson, parse};
pub use self::meta::{Condition, Conditions, Manifest, Metadata, Resource};
