//! Defines how a rule file describes a known risk.

use serde::Deserialize;

use crate::parts::{Expression, Reason, Scope};
use crate::path::{Glob, Pattern};
use crate::release::Release;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Risk {
    pub name: String,
    pub reason: Reason,
    pub link: String,
    /// The risk breaks these updates.
    pub updates: String,
    pub when: Option<Condition>,
    pub host: Option<HostCondition>,
}

/// Every part that is given must hold of one node.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HostCondition {
    pub boot_image_before: Option<Release>,
    pub kernel_argument: Option<Glob>,
    pub cgroup_version: Option<u8>,
    pub static_boot_config: Option<bool>,
}

impl Risk {
    /// A condition with no parts would hold of everything, or of nothing.
    pub fn has_no_condition(&self) -> bool {
        let is_empty = |it: &HostCondition| {
            matches!(
                it,
                HostCondition {
                    boot_image_before: None,
                    kernel_argument: None,
                    cgroup_version: None,
                    static_boot_config: None
                }
            )
        };
        self.when.is_none() && self.host.is_none()
            || self.when.iter().any(|it| it.leaves().is_empty())
            || self.host.iter().any(is_empty)
    }
}

/// A condition holds, does not hold, or cannot be told from what was collected.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Condition {
    All(Vec<Condition>),
    Any(Vec<Condition>),
    /// The first part that can be told decides.
    First(Vec<Condition>),
    /// This part can rule the risk out, but cannot prove it.
    Needs(Box<Condition>),
    Trait {
        name: String,
        is: String,
    },
    BornBefore(Release),
    BootImageBefore(Release),
    /// Some object has a value at the path that matches.
    Has(Probe),
    /// Some object has no value at the path that matches.
    Lacks(Probe),
    Absent(Scope),
    /// The cluster-version operator's folder for some past release has a name that matches.
    PayloadFolder(Expression),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Probe {
    pub on: Scope,
    /// Only objects with such a value are looked at.
    pub only: Option<(Pattern, Expression)>,
    /// Objects with such a value are left out.
    pub unless: Option<(Pattern, Expression)>,
    pub path: Pattern,
    pub value: Expression,
}

impl Condition {
    fn leaves(&self) -> Vec<&Self> {
        match self {
            Self::All(parts) | Self::Any(parts) | Self::First(parts) => {
                parts.iter().flat_map(Self::leaves).collect()
            }
            Self::Needs(part) => part.leaves(),
            _ => vec![self],
        }
    }

    pub fn traits(&self) -> impl Iterator<Item = &str> {
        self.leaves().into_iter().filter_map(|leaf| match leaf {
            Self::Trait { name, .. } => Some(name.as_str()),
            _ => None,
        })
    }

    pub fn scopes(&self) -> impl Iterator<Item = &Scope> {
        self.leaves().into_iter().filter_map(|leaf| match leaf {
            Self::Has(Probe { on, .. }) | Self::Lacks(Probe { on, .. }) | Self::Absent(on) => Some(on),
            _ => None,
        })
    }
}
