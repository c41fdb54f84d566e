//! Reads what a must-gather says of its cluster as a whole.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use serde::Serialize;
use sluice_rules::Rules;
use sluice_rules::files::Trait;
use sluice_rules::layout::ObjectId;
use sluice_rules::release::Release;
use sluice_rules::value::Value;

use crate::gather::{Damage, Gather};

#[derive(Serialize)]
pub struct Cluster {
    pub source: String,
    pub version: Option<String>,
    pub born_in: Option<String>,
    pub traits: BTreeMap<String, String>,
    pub objects: usize,
    pub damaged: Vec<Damage>,
    #[serde(skip)]
    pub ambiguous: Vec<ObjectId>,
    /// The cluster was installed with a release between these two, inclusive.
    #[serde(skip)]
    pub birth: Option<(Release, Release)>,
}

impl Cluster {
    pub fn of(source: String, gather: &Gather, rules: &Rules) -> Self {
        let read = |rule: &Trait| {
            let object = gather.within(&rule.on).next()?;
            let values = rule.paths.iter().flat_map(|path| path.select(&object.body));
            let value = values.map(String::from).find(|it| !it.is_empty()).or(rule.default.clone())?;
            Some((rule.name.clone(), value))
        };
        let traits: BTreeMap<_, _> = rules.traits.iter().filter_map(read).collect();
        let (born_in, birth) = birth(gather).unzip();
        Self {
            source,
            version: traits.get("release").cloned(),
            born_in,
            traits,
            objects: gather.objects.len(),
            damaged: gather.damage.clone(),
            ambiguous: gather.ambiguous.iter().cloned().collect(),
            birth,
        }
    }

    pub fn describe(&self) -> String {
        let known = |it: Option<&String>| it.map_or("unknown".into(), String::clone);
        format!(
            "{}: born in {}, now {}, platform {}",
            self.source,
            known(self.born_in.as_ref()),
            known(self.version.as_ref()),
            known(self.traits.get("platform"))
        )
    }
}

/// The newest entry comes first.
pub fn history(gather: &Gather) -> &[Value] {
    gather.all("ClusterVersion").next().map_or(&[], |it| it.body.at(&["status", "history"]).items())
}

/// History is pruned, which shows when its oldest entry is younger than the cluster.
pub fn is_pruned(gather: &Gather) -> bool {
    let time = |value: &Value| value.as_str().parse::<Timestamp>().ok();
    let created =
        gather.all("ClusterVersion").find_map(|it| time(it.body.at(&["metadata", "creationTimestamp"])));
    let started = history(gather).last().and_then(|entry| time(entry.get("startedTime")));
    created
        .zip(started)
        .is_some_and(|(created, at)| at.duration_since(created) > SignedDuration::from_hours(24))
}

fn birth(gather: &Gather) -> Option<(String, (Release, Release))> {
    let name = history(gather).last()?.get("version").as_str();
    let oldest = Release::parse(name)?;
    if !is_pruned(gather) {
        return Some((name.into(), (oldest, oldest)));
    }
    let installers = gather
        .all("ConfigMap")
        .filter(|it| it.id.namespace == "openshift-config" && it.id.name.starts_with("openshift-install"));
    let installer =
        installers.filter_map(|it| Release::parse(it.body.at(&["data", "version"]).as_str())).min();
    Some(match installer.filter(|it| it.0 >= 4 && *it <= oldest) {
        // The installer's own version has no meaningful patch level.
        Some(Release(major, minor, _)) => (
            format!("{major}.{minor} (history is pruned)"),
            (Release(major, minor, 0), oldest.min(Release(major, minor, u32::MAX))),
        ),
        None => (format!("{name} or earlier (history is pruned)"), (Release(4, 1, 0), oldest)),
    })
}
