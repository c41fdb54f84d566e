//! This crate has what every Sluice process needs from the operating system, on a node or not.

pub mod document;
pub mod file;
pub mod proxy;
pub mod secret;
pub mod signal;

use std::path::Path;

use anyhow::Result;

/// The kernel makes a new id at every boot.
pub fn boot_id(root: &Path) -> Result<String> {
    Ok(document::read_text(&root.join("proc/sys/kernel/random/boot_id"))?.trim().into())
}
