//! Defines sets of CPUs, and how a performance profile divides them.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::name::as_text;

/// RHEL's kernel is built for this many CPUs.
const MAX_CPUS: u32 = 8192;

/// A set of CPUs is written as the kernel writes it, such as `0-1,52-53`.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct CpuSet(BTreeSet<u32>);

impl CpuSet {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn without(&self, other: &Self) -> Self {
        Self(&self.0 - &other.0)
    }

    pub fn with(&self, other: &Self) -> Self {
        Self(&self.0 | &other.0)
    }
}

impl FromStr for CpuSet {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut cpus = BTreeSet::new();
        for range in text.trim().split(',').filter(|it| !it.is_empty()) {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let ends = first.parse::<u32>().ok().zip(last.parse().ok());
            let (first, last) = ends
                .filter(|(first, last)| first <= last && *last < MAX_CPUS)
                .ok_or("CPUs are listed as in 0-3,8")?;
            cpus.extend(first..=last);
        }
        Ok(Self(cpus))
    }
}

impl fmt::Display for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cpus = Vec::from_iter(self.0.iter().copied());
        let ranges = cpus.chunk_by(|cpu, next| cpu + 1 == *next).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run.iter().map(u32::to_string).collect(),
        });
        f.write_str(&Vec::from_iter(ranges).join(","))
    }
}

as_text!(CpuSet);

crate::schema::schemas! {
    CpuSet: {"type": "string", "description": "A list of CPUs, such as 0-1,52-53"},
}

/// Both sets are empty on a system with no performance profile.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct CpuLayout {
    pub reserved: CpuSet,
    pub isolated: CpuSet,
}

impl CpuLayout {
    /// Reads the layout from kernel arguments. A list in a form that no profile writes, such as `1-N`, is passed by.
    pub fn of(arguments: &[&str]) -> Self {
        let mut layout = Self::default();
        for (name, list) in arguments.iter().filter_map(|it| it.split_once('=')) {
            let set = match name {
                "systemd.cpu_affinity" => &mut layout.reserved,
                "isolcpus" | "nohz_full" | "rcu_nocbs" => &mut layout.isolated,
                _ => continue,
            };
            // isolcpus may begin with flags.
            let list = list.trim_start_matches(|c: char| !c.is_ascii_digit());
            *set = set.with(&list.parse().unwrap_or_default());
        }
        layout
    }
}

impl fmt::Display for CpuLayout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |set: &CpuSet| if set.is_empty() { "none".into() } else { set.to_string() };
        write!(f, "{} reserved, {} isolated", list(&self.reserved), list(&self.isolated))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_performance_profiles_arguments_give_its_layout() {
        let arguments = [
            "nohz=on",
            "rcu_nocbs=2-51,54-103",
            "systemd.cpu_affinity=0,1,53,52,104",
            "isolcpus=managed_irq,2-51,54-103",
            "nohz_full=1-N",
            "rcu_nocbs=0-4000000000",
        ];
        assert_eq!(CpuLayout::of(&arguments).to_string(), "0-1,52-53,104 reserved, 2-51,54-103 isolated");
    }
}
