//! This crate finds born-in skew, which is what a cluster keeps from the release that it was installed with.

mod check;
mod cluster;
mod diff;
pub mod exceptions;
mod finding;
mod gather;
pub mod report;

pub use check::check;
pub use diff::diff;
pub use finding::Difference;
