//! This crate reads what Sluice knows about clusters from rule files: known risks, harmless differences, and what a
//! credential looks like. Skew reports and upgrades both use it.

pub mod embedded;
pub mod files;
pub mod fleet;
pub mod layout;
mod mask;
pub mod parts;
pub mod path;
pub mod release;
pub mod risk;
pub mod value;
pub mod versioned;
pub mod yaml;

pub use self::files::Rules;
pub use self::mask::Masks;
