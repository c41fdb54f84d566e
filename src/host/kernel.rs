//! What the running kernel says about itself.

use std::path::Path;

use anyhow::Result;

use super::file;

/// New at every boot.
pub fn boot_id(root: &Path) -> Result<String> {
    Ok(file::read_text(&root.join("proc/sys/kernel/random/boot_id"))?.trim().into())
}

/// Spaces within double quotes do not end an argument.
pub fn split_arguments(line: &str) -> impl Iterator<Item = &str> {
    let mut is_quoted = false;
    let ends_argument = move |c: char| {
        is_quoted ^= c == '"';
        c.is_whitespace() && !is_quoted
    };
    line.split(ends_argument).filter(|it| !it.is_empty())
}
