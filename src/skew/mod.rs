//! Born-in skew: what a cluster keeps from the release that it was installed with.

mod check;
mod cluster;
mod diff;
mod embedded;
pub mod exceptions;
mod finding;
pub mod fleet;
mod gather;
mod mask;
mod path;
mod release;
pub mod report;
mod rules;
mod value;
mod versioned;
mod yaml;

pub use check::check;
pub use diff::diff;
pub use finding::Difference;
pub use mask::Masks;
pub use rules::Rules;
