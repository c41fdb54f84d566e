//! Knows where `oc adm must-gather` and `oc adm inspect` put things. The folders above may have any name.

use crate::value::Text;

/// A collection is the objects of one resource in one namespace, which is what one List file holds.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Collection {
    pub namespace: Text,
    pub group: Text,
    pub resource: Text,
}

impl Collection {
    pub fn new(namespace: &str, group: &str, resource: &str) -> Self {
        let group = if group == "core" { "" } else { group };
        Self { namespace: namespace.into(), group: group.into(), resource: resource.into() }
    }
}

#[derive(Debug, PartialEq)]
pub enum FileRole {
    List(Collection),
    Single(Collection, Text),
    /// The log of a machine-config daemon's pod names its node's boot image.
    DaemonLog(Text),
}

/// Returns `None` for other logs, editors' files and everything else that holds no object.
pub fn classify(path: &str) -> Option<FileRole> {
    let (stem, extension) = path.rsplit_once('.')?;
    let parts: Vec<&str> = stem.split('/').collect();
    if !matches!(extension, "yaml" | "log") || parts.last()?.starts_with(['.', '#']) {
        return None;
    }
    let role = (0..parts.len()).find_map(|start| match (extension, &parts[start..]) {
        ("log", ["namespaces", _, "pods", pod, "machine-config-daemon", _, "logs", "current"]) => {
            Some(FileRole::DaemonLog((*pod).into()))
        }
        ("log", _) => None,
        (_, ["cluster-scoped-resources", group, resource]) => {
            Some(FileRole::List(Collection::new("", group, resource)))
        }
        (_, ["cluster-scoped-resources", group, resource, name]) => single("", group, resource, name),
        (_, ["namespaces", namespace, name]) if namespace == name => single("", "", "namespaces", name),
        (_, ["namespaces", namespace, "pods", _, name]) => single(namespace, "", "pods", name),
        (_, ["namespaces", namespace, group, resource]) => {
            Some(FileRole::List(Collection::new(namespace, group, resource)))
        }
        (_, ["namespaces", namespace, group, resource, name]) => single(namespace, group, resource, name),
        _ => None,
    })?;
    // `secrets.orig.yaml` and `secrets (1).yaml` are somebody's copies.
    let is_copy = matches!(&role, FileRole::List(it) if !it.resource.chars().all(|c| c.is_ascii_alphanumeric() || c == '-'));
    (!is_copy).then_some(role)
}

/// Says whether a folder is that of a container whose logs are never read. These are most of a must-gather's folders.
pub fn holds_only_other_logs(folder: &str) -> bool {
    let parts: Vec<&str> = folder.rsplit('/').take(5).collect();
    matches!(parts[..], [container, _, "pods", _, "namespaces"] if container != "machine-config-daemon")
}

fn single(namespace: &str, group: &str, resource: &str, name: &str) -> Option<FileRole> {
    Some(FileRole::Single(Collection::new(namespace, group, resource), name.into()))
}

/// Returns the resource that a kind is served as, by Kubernetes' own guess.
pub fn resource_of(kind: &str) -> String {
    let kind = kind.to_ascii_lowercase();
    match kind.strip_suffix('y') {
        _ if kind == "endpoints" => kind,
        Some(stem) if !stem.ends_with(['a', 'e', 'o']) => format!("{stem}ies"),
        _ if kind.ends_with('s') => format!("{kind}es"),
        _ => format!("{kind}s"),
    }
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
pub struct ObjectId {
    pub group: Text,
    pub kind: Text,
    pub namespace: Text,
    pub name: Text,
}

impl std::fmt::Display for ObjectId {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let slash = if self.namespace.is_empty() { "" } else { "/" };
        // Several groups have a Config or a Network of this name.
        let group = if self.name == "cluster" { format!(".{}", self.group) } else { String::new() };
        write!(f, "{}{} {}{slash}{}", self.kind, group.trim_end_matches('.'), self.namespace, self.name)
    }
}
