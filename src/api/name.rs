//! Names and labels are checked once, where they are parsed.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::sync::{Arc, LazyLock};

use serde::{Deserialize, Serialize};

const MAX_NAME: usize = 253;
const MAX_LABELS: usize = 128;

fn check(what: &str, text: &str, punctuation: &str) -> Result<(), String> {
    let fits = text.len() <= MAX_NAME
        && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c));
    if fits {
        return Ok(());
    }
    let shown: String = text.chars().take(64).collect();
    Err(format!(
        "{shown:?} is not a valid {what}: start with a letter or digit, and use at most {MAX_NAME} \
         letters, digits and characters from {punctuation:?}"
    ))
}

/// Stores and sends a type as the text that people type for it.
macro_rules! as_text {
    ($type:ty) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                <String as serde::Deserialize>::deserialize(deserializer)?
                    .parse()
                    .map_err(serde::de::Error::custom)
            }
        }
    };
}
pub(super) use as_text;

macro_rules! name {
    ($type:ident, $what:literal, $punctuation:literal) => {
        #[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $type(Arc<str>);

        impl FromStr for $type {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                check($what, text, $punctuation).map(|()| Self(text.into()))
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }

        as_text!($type);
    };
}

name!(ClusterName, "cluster name", "-._");
name!(NodeName, "node name", "-._");
name!(PoolName, "pool name", "-._/");

name!(ConfigName, "config name", "-._");
name!(RolloutName, "rollout name", "-._");
name!(ApplysetName, "applyset name", "-._");
name!(ContextName, "context name", "-._@");

/// A pattern is a cluster's name in which `*` stands for any run of characters.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ClusterPattern(String);

impl ClusterPattern {
    pub fn matches(&self, cluster: &ClusterName) -> bool {
        wildmatch::WildMatch::new(&self.0).matches(&cluster.0)
    }
}

impl FromStr for ClusterPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        check("cluster name or pattern", &text.replacen('*', "x", text.starts_with('*').into()), "-._*")?;
        Ok(Self(text.into()))
    }
}

impl fmt::Display for ClusterPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

as_text!(ClusterPattern);

impl ConfigName {
    /// Names a config that was given no name after its pool.
    pub fn after(pool: Option<&PoolName>) -> Self {
        Self(pool.map_or("workers".into(), |pool| {
            format!("pool-{}", pool.0.rsplit('/').next().unwrap_or_default())
                .chars()
                .take(MAX_NAME)
                .collect::<String>()
                .into()
        }))
    }
}

impl Default for ApplysetName {
    fn default() -> Self {
        Self("default".into())
    }
}

impl PoolName {
    /// Says whether `given` is this name, or is this name less its cluster.
    pub fn answers_to(&self, given: &Self) -> bool {
        self == given || self.0.split_once('/').is_some_and(|(_, own)| *own == *given.0)
    }

    /// Returns the pool of the nodes that no selector matches.
    pub fn fallback() -> Self {
        Self("default".into())
    }
}

/// Node ids sort by cluster first, so a cluster's nodes are one range of a map.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeId {
    pub cluster: ClusterName,
    pub name: NodeName,
}

impl NodeId {
    pub fn all_in(cluster: &ClusterName) -> RangeInclusive<Self> {
        static PAST_ALL: LazyLock<Arc<str>> = LazyLock::new(|| "\u{7f}".into());
        let bound = |name| Self { cluster: cluster.clone(), name: NodeName(name) };
        bound(Arc::default())..=bound(PAST_ALL.clone())
    }
}

impl FromStr for NodeId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (cluster, name) = text.split_once('/').ok_or("a node is written CLUSTER/NAME")?;
        Ok(Self { cluster: cluster.parse()?, name: name.parse()? })
    }
}

impl fmt::Display for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.cluster, self.name)
    }
}

as_text!(NodeId);

/// People name a node as `CLUSTER/NAME`, or as `NAME` alone where that is unambiguous.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct NodeRef {
    pub cluster: Option<ClusterName>,
    pub name: NodeName,
}

impl NodeRef {
    pub fn matches(&self, id: &NodeId) -> bool {
        self.name == id.name && self.cluster.as_ref().is_none_or(|cluster| *cluster == id.cluster)
    }
}

impl FromStr for NodeRef {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Ok(match text.split_once('/') {
            Some((cluster, name)) => Self { cluster: Some(cluster.parse()?), name: name.parse()? },
            None => Self { cluster: None, name: text.parse()? },
        })
    }
}

impl fmt::Display for NodeRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.cluster {
            Some(cluster) => write!(f, "{cluster}/{}", self.name),
            None => self.name.fmt(f),
        }
    }
}

as_text!(NodeRef);

/// The same type holds a node's labels and a selector, which lists the labels that a node must all have.
/// They are a list sorted by key, since a map would keep room for eleven on every node.
#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(try_from = "BTreeMap<String, String>")]
pub struct Labels(Arc<[(String, String)]>);

impl Serialize for Labels {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}

impl Labels {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, key: &str) -> Option<&String> {
        self.0.binary_search_by(|(own, _)| own.as_str().cmp(key)).ok().map(|at| &self.0[at].1)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&String, &String)> {
        self.0.iter().map(|(key, value)| (key, value))
    }

    pub fn has_control_plane_role(&self) -> bool {
        ["node-role.kubernetes.io/master", "node-role.kubernetes.io/control-plane"]
            .iter()
            .any(|role| self.get(role).is_some())
    }

    pub fn has_worker_role(&self) -> bool {
        self.get("node-role.kubernetes.io/worker").is_some()
    }

    /// Keeps as many of a Node's labels as are valid here and leave room for others. Roles come first.
    pub fn from_node(labels: &BTreeMap<String, String>) -> Self {
        let is_valid = |(key, value): &(String, String)| {
            Self::try_from(BTreeMap::from([(key.clone(), value.clone())])).is_ok()
        };
        let mut labels: Vec<(String, String)> = labels.clone().into_iter().filter(is_valid).collect();
        labels.sort_by_key(|(key, _)| (!key.starts_with("node-role."), key.starts_with("feature.node.")));
        labels.truncate(MAX_LABELS / 2);
        labels.sort();
        Self(labels.into())
    }

    /// As in Kubernetes' MachineConfigPools, an empty selector matches nothing.
    pub fn selects(&self, labels: &Self) -> bool {
        !self.is_empty() && self.0.iter().all(|(key, value)| labels.get(key) == Some(value))
    }

    /// Returns the labels that `others` lacks, or has with another value.
    pub fn beyond(&self, others: &Self) -> Self {
        Self(self.0.iter().filter(|(key, value)| others.get(key) != Some(value)).cloned().collect())
    }

    pub fn edited(&self, set: &Self, remove: &[String]) -> Result<Self, String> {
        let mut labels: BTreeMap<_, _> = self.0.iter().cloned().collect();
        labels.extend(set.0.iter().cloned());
        labels.retain(|key, _| !remove.contains(key));
        labels.try_into()
    }
}

impl TryFrom<BTreeMap<String, String>> for Labels {
    type Error = String;

    fn try_from(labels: BTreeMap<String, String>) -> Result<Self, String> {
        if labels.len() > MAX_LABELS {
            return Err(format!("{} labels are more than the limit of {MAX_LABELS}", labels.len()));
        }
        for (key, value) in &labels {
            check("label key", key, "-._/")?;
            if !value.is_empty() {
                check("label value", value, "-._")?;
            }
        }
        Ok(Self(labels.into_iter().collect()))
    }
}

impl FromStr for Labels {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut labels = BTreeMap::new();
        for pair in text.split(',').map(str::trim).filter(|pair| !pair.is_empty()) {
            let (key, value) = pair.split_once('=').ok_or(format!("{pair:?} is not written KEY=VALUE"))?;
            if labels.insert(key.trim().to_owned(), value.trim().to_owned()).is_some() {
                return Err(format!("the key {key:?} is given twice"));
            }
        }
        labels.try_into()
    }
}

impl fmt::Display for Labels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pairs: Vec<String> = self.0.iter().map(|(key, value)| format!("{key}={value}")).collect();
        f.write_str(&pairs.join(","))
    }
}

impl ClusterName {
    /// Names a cluster after its API's URL: `api-int.edge-7.example.com` gives `edge-7.example.com`.
    pub fn of_api_server(server: &str) -> Option<Self> {
        let url = url::Url::parse(server).ok()?;
        let host = url.domain()?;
        host.strip_prefix("api-int.").or(host.strip_prefix("api.")).unwrap_or(host).parse().ok()
    }
}

pub type RolloutId = u64;

crate::schema::schemas! {
    ClusterName: {"type": "string"},
    ClusterPattern: {"type": "string", "description": "A cluster's name, in which * stands for any run of characters"},
    NodeName: {"type": "string"},
    PoolName: {"type": "string"},
    ConfigName: {"type": "string"},
    RolloutName: {"type": "string"},
    ApplysetName: {"type": "string"},
    ContextName: {"type": "string"},
    NodeId: {"type": "string", "description": "CLUSTER/NAME"},
    NodeRef: {"type": "string", "description": "CLUSTER/NAME, or NAME alone if no other cluster has one"},
    Labels: {"type": "object", "additionalProperties": {"type": "string"}},
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_that_could_be_taken_for_paths_or_flags_are_refused() {
        for bad in ["", "..", "-x", "a b", "a/b", "a\n", "é", &"a".repeat(254)] {
            assert!(bad.parse::<NodeName>().is_err(), "{bad:?}");
        }
    }

    #[test]
    fn a_cluster_range_holds_that_cluster_alone() {
        let range = NodeId::all_in(&"a".parse().unwrap());
        assert!(range.contains(&"a/zzz".parse().unwrap()));
        assert!(!range.contains(&"a-1/n".parse().unwrap()));
    }

    #[test]
    fn a_selector_needs_every_label_and_an_empty_one_matches_nothing() {
        let labels: Labels = "pool=a, node-role.kubernetes.io/master=".parse().unwrap();
        assert!("pool=a".parse::<Labels>().unwrap().selects(&labels));
        assert!(!"pool=a,rack=1".parse::<Labels>().unwrap().selects(&labels));
        assert!(!Labels::default().selects(&labels));
        assert!("pool=a,pool=b".parse::<Labels>().is_err());
    }
}
