//! Parses OpenShift versions, as far as their order matters.

use serde::Deserialize;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub struct Release(pub u32, pub u32, pub u32);

impl Release {
    /// Reads `4.8`, `v4.8.0` and `4.16.0-rc.1`.
    pub fn parse(text: &str) -> Option<Self> {
        let mut parts = text.trim_start_matches('v').split(['-', '+']).next()?.split('.').map(str::parse);
        Some(Self(parts.next()?.ok()?, parts.next()?.ok()?, parts.next().unwrap_or(Ok(0)).ok()?))
    }

    /// `418.94.202410090804-0` is 4.18's. From 4.19 on, RHCOS has RHEL's version, which gives only a floor.
    pub fn of_boot_image(build: &str) -> Option<Self> {
        let (first, rest) = build.split_once('.')?;
        match first.strip_prefix('4') {
            // 4.1 wrote 410.8, and 4.10 wrote 410.84.
            Some("10") if rest.starts_with("8.") => Some(Self(4, 1, 0)),
            Some(minor) => Some(Self(4, minor.parse().ok()?, 0)),
            None => matches!(first, "9" | "10").then_some(Self(4, 19, 0)),
        }
    }
}

impl TryFrom<String> for Release {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Self::parse(&text).ok_or_else(|| format!("`{text}` is not a version, such as 4.9 or 4.12.54"))
    }
}

impl std::fmt::Display for Release {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self(major, minor, 0) => write!(f, "{major}.{minor}"),
            Self(major, minor, patch) => write!(f, "{major}.{minor}.{patch}"),
        }
    }
}
