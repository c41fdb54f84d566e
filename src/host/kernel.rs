//! Reads the kernel's arguments and the ages of processes.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::time::{ClockId, clock_gettime};
use sluice_os::document;

/// Spaces within double quotes do not end an argument.
pub fn split_arguments(line: &str) -> impl Iterator<Item = &str> {
    let mut is_quoted = false;
    let ends_argument = move |c: char| {
        is_quoted ^= c == '"';
        c.is_whitespace() && !is_quoted
    };
    line.split(ends_argument).filter(|it| !it.is_empty())
}

/// Returns how long init has been running. Unlike the uptime, that is this boot's age in a container too.
pub fn boot_age(root: &Path) -> Result<Duration> {
    age_of(&root.join("proc/1"))
}

/// `process` is the process's folder in /proc.
pub(crate) fn age_of(process: &Path) -> Result<Duration> {
    let stat = document::read_text(&process.join("stat"))?;
    // The 22nd field is the start time, in hundredths of a second. The second field is a name, which may have spaces.
    let started =
        stat.rsplit(')').next().and_then(|rest| rest.split_whitespace().nth(19)?.parse::<u64>().ok());
    let started = Duration::from_millis(started.context("a process has no start time")? * 10);
    Ok(Duration::from(clock_gettime(ClockId::CLOCK_BOOTTIME)?).saturating_sub(started))
}
