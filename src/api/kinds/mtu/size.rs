//! Defines an MTU, and the networks that have one.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::number::read_leniently;

/// This MTU is in the range that may be asked for. The MTU that a link happens to have is a plain number.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, JsonSchema)]
pub struct Mtu(#[schemars(range(min = Mtu::MIN, max = Mtu::MAX))] u32);

read_leniently!(Mtu);

impl Mtu {
    pub const MIN: u32 = 576;
    pub const MIN_IPV6: u32 = 1280;
    const MAX: u32 = 65535;

    pub fn get(self) -> u32 {
        self.0
    }
}

impl TryFrom<u32> for Mtu {
    type Error = String;

    fn try_from(bytes: u32) -> Result<Self, String> {
        match bytes {
            ..Self::MIN => Err(format!(
                "MTU {bytes} is below {}, the least that IPv4 hosts must accept. Use {0} or more, or {} with IPv6",
                Self::MIN,
                Self::MIN_IPV6
            )),
            Self::MIN..=Self::MAX => Ok(Self(bytes)),
            _ => Err(format!(
                "MTU {bytes} is above the maximum size of an IP packet. Use {} or less",
                Self::MAX
            )),
        }
    }
}

impl FromStr for Mtu {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse::<u32>().map_err(|_| "an MTU is a whole number of bytes, such as 9000")?.try_into()
    }
}

impl fmt::Display for Mtu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Network {
    Machine,
    Overlay,
}

impl fmt::Display for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Machine => "machine",
            Self::Overlay => "overlay",
        })
    }
}

/// A network that is left out is left alone.
pub type PerNetwork<T> = BTreeMap<Network, T>;

/// Returns text such as "machine 9100, overlay 8900".
pub fn describe<T: fmt::Display>(sizes: &PerNetwork<T>) -> String {
    sizes.iter().map(|(network, size)| format!("{network} {size}")).collect::<Vec<_>>().join(", ")
}
