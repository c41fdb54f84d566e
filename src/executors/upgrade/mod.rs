//! These modules carry out an image-based upgrade: a second ostree stateroot is built from a seed image,
//! and booted on trial.

mod backups;
mod carry;
mod cleanup;
mod coordinators;
mod diagnosis;
mod download;
pub mod executor;
mod extra_manifests;
mod fallback;
mod handoff;
mod health;
mod homes;
mod machine;
mod manifests;
mod precache;
mod prep;
mod report;
pub mod seed;
mod session;
mod settle;
mod site;
mod stages;
mod stateroot;
mod switch;
mod tree;
pub mod trial;
mod volumes;

pub use self::machine::{AgentFiles, Machine};
pub use self::report::{facts, is_unsettled};
pub use self::stages::admit;
