//! These modules read, match and make seed images, in the lifecycle agent's format 4.

pub(super) mod contents;
pub mod create;
mod credentials;
mod files;
pub mod info;
mod layout;
mod prerequisites;
mod recert;
