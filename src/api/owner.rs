//! An owner is what declares a pool, a setting or a rollout: a set of files, or an object of the hub cluster.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::name::{ApplysetName, ClusterName, ConfigName, PoolName, RolloutName};

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Item {
    Pool(PoolName),
    Kubeletconfig(Option<ClusterName>, ConfigName),
    Rollout(RolloutName),
    /// A cluster's MTU belongs to the objects that own a rollout of it, so this is never stored.
    Mtu(ClusterName),
}

impl Item {
    /// Returns `KIND/NAME`, with the name that an apply's outcome has.
    pub fn key(&self) -> String {
        match self {
            Self::Pool(name) => format!("pool/{name}"),
            Self::Kubeletconfig(Some(cluster), name) => format!("kubeletconfig/{cluster}/{name}"),
            Self::Kubeletconfig(None, name) => format!("kubeletconfig/{name}"),
            Self::Rollout(name) => format!("rollout/{name}"),
            Self::Mtu(cluster) => format!("mtu/{cluster}"),
        }
    }
}

impl fmt::Display for Item {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pool(name) => write!(f, "pool \"{name}\""),
            Self::Kubeletconfig(_, name) => write!(f, "the config \"{name}\""),
            Self::Rollout(name) => write!(f, "rollout \"{name}\""),
            Self::Mtu(cluster) => write!(f, "the MTU of cluster \"{cluster}\""),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Owner {
    /// An apply of this set made the item, and may prune it. Anyone may edit it.
    Applyset(ApplysetName),
    /// Only this object may edit the item. It is written `KIND/NAME`, which no context's name can be.
    Object(String),
}

impl Owner {
    pub fn object(&self) -> Option<&str> {
        match self {
            Self::Applyset(_) => None,
            Self::Object(object) => Some(object),
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Ownership {
    pub item: Item,
    pub owner: Owner,
}

impl crate::record::Record for Ownership {
    const KIND: &'static str = "owner";

    fn key(&self) -> String {
        self.item.key()
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Owned{T}")]
pub struct Owned<T> {
    #[serde(flatten)]
    pub value: T,
    /// This object of the hub cluster owns it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub owner: Option<String>,
}

impl<T> std::ops::Deref for Owned<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}
