//! A limit is a number of nodes, given as a count or as a share of a pool.

use std::fmt;
use std::str::FromStr;

use serde::{Serialize, Serializer};

use crate::number::read_leniently;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Limit {
    Count(usize),
    Percent(u8),
}

impl Limit {
    /// A share rounds down, as it does for MachineConfigPools.
    pub fn of(self, nodes: usize) -> usize {
        match self {
            Self::Count(count) => count,
            Self::Percent(percent) => nodes * usize::from(percent) / 100,
        }
    }
}

impl FromStr for Limit {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.strip_suffix('%') {
            Some(share) => share.parse().ok().filter(|share| *share <= 100).map(Self::Percent),
            None => text.parse().ok().map(Self::Count),
        }
        .ok_or(format!("{text:?} is neither a count, such as 3, nor a share from 0% to 100%"))
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Count(count) => write!(f, "{count}"),
            Self::Percent(percent) => write!(f, "{percent}%"),
        }
    }
}

impl Serialize for Limit {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

read_leniently!(Limit);

crate::schema::schemas! {
    Limit: {"type": ["string", "integer"], "examples": ["3", "25%"]},
}
