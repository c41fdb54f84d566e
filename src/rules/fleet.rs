//! Groups nodes by their host facts, and tells which known risks those facts show.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use sluice_api::admin::{NodeState, NodeView};
use sluice_api::host::HostFacts;
use sluice_api::name::NodeId;
use sluice_api::refusal::some_of;

use crate::Rules;
use crate::release::Release;
use crate::risk::HostCondition;

const UNKNOWN: &str = "unknown";

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct HostRisk {
    pub name: String,
    pub evidence: String,
    pub reason: String,
    pub updates: String,
    pub link: String,
}

impl std::fmt::Display for HostRisk {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Self { name, evidence, reason, updates, link } = self;
        write!(f, "{name}: {evidence}. {reason} It breaks updates {updates}: {link}")
    }
}

/// Returns the risks that a node's facts prove. A fact that is unknown proves none.
fn host_risks(facts: &HostFacts, rules: &Rules) -> Vec<HostRisk> {
    let risks = rules.risk.iter().filter_map(|risk| {
        Some(HostRisk {
            evidence: evidence(risk.host.as_ref()?, facts)?,
            name: risk.name.clone(),
            reason: risk.reason.0.clone(),
            updates: risk.updates.clone(),
            link: risk.link.clone(),
        })
    });
    risks.collect()
}

fn evidence(condition: &HostCondition, facts: &HostFacts) -> Option<String> {
    let HostCondition { boot_image_before, kernel_argument, cgroup_version, static_boot_config } = condition;
    let checks = [
        boot_image_before.map(|limit| {
            let build = facts.boot_image.as_ref()?;
            (Release::of_boot_image(build)? < limit).then(|| format!("the boot image is {build}"))
        }),
        kernel_argument.as_ref().map(|glob| {
            let found = facts.kernel_arguments.iter().flatten().find(|it| glob.matches(it))?;
            Some(format!("the kernel has {found}"))
        }),
        cgroup_version.map(|it| (facts.cgroup_version? == it).then(|| format!("cgroups are v{it}"))),
        static_boot_config.map(|it| {
            (facts.static_boot_config? == it).then(|| format!("GRUB's configuration is {}", boot_config(it)))
        }),
    ];
    Some(checks.into_iter().flatten().collect::<Option<Vec<_>>>()?.join(", and "))
}

fn boot_config(is_static: bool) -> &'static str {
    if is_static { "static" } else { "generated" }
}

#[derive(Serialize)]
pub struct Fleet {
    /// The largest group comes first.
    pub groups: Vec<Group>,
    /// These nodes' agents have sent no host facts.
    pub unreported: Vec<NodeId>,
}

#[derive(Serialize)]
pub struct Group {
    pub nodes: Vec<NodeId>,
    #[serde(flatten)]
    pub profile: HostProfile,
    /// A group is an outlier if it differs from the largest one.
    pub differences: Vec<String>,
    pub risks: BTreeSet<HostRisk>,
}

/// A profile holds host facts without the values that are each node's own.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct HostProfile {
    pub facts: BTreeMap<&'static str, String>,
    pub kernel_arguments: BTreeSet<String>,
}

impl Group {
    pub fn title(&self) -> &'static str {
        if self.differences.is_empty() { "Usual" } else { "Outlier" }
    }
}

impl HostProfile {
    fn of(host: &HostFacts, rules: &Rules) -> Self {
        let facts = [
            ("boot_image", host.boot_image.clone()),
            ("bootloader", host.bootloader.clone()),
            ("boot_config", host.static_boot_config.map(|it| boot_config(it).into())),
            ("cgroup_mode", host.cgroup_version.map(|it| format!("v{it}"))),
            ("boot_size", host.boot_size_mib.map(|it| format!("{it} MiB"))),
        ];
        let is_shared = |argument: &&String| {
            let name = argument.split_once('=').map_or(argument.as_str(), |(name, _)| name);
            !rules.kernel_argument.iter().flat_map(|rule| &rule.names).any(|glob| glob.matches(name))
        };
        Self {
            facts: facts.into_iter().map(|(name, it)| (name, it.unwrap_or(UNKNOWN.into()))).collect(),
            kernel_arguments: host.kernel_arguments.iter().flatten().filter(is_shared).cloned().collect(),
        }
    }

    fn differences(&self, usual: &Self) -> Vec<String> {
        let facts = self.facts.iter().zip(usual.facts.values()).filter(|((_, own), usual)| own != usual);
        let facts =
            facts.map(|((name, own), usual)| format!("{} is {own}, not {usual}", name.replace('_', " ")));
        let (own, usual) = (&self.kernel_arguments, &usual.kernel_arguments);
        let added = own.difference(usual).map(|it| format!("the kernel has {it}"));
        let lacking = usual.difference(own).map(|it| format!("the kernel lacks {it}"));
        facts.chain(added).chain(lacking).collect()
    }
}

impl Fleet {
    pub fn of_enrolled(nodes: &[NodeView], rules: &Rules) -> Self {
        let enrolled =
            nodes.iter().filter(|node| !matches!(node.state, NodeState::Pending | NodeState::Approved));
        Self::of(enrolled.map(|node| (node.id(), node.facts.as_ref().map(|facts| &facts.host))), rules)
    }

    pub fn of<'a>(nodes: impl IntoIterator<Item = (NodeId, Option<&'a HostFacts>)>, rules: &Rules) -> Self {
        let (mut alike, mut unreported) = (BTreeMap::<_, (Vec<_>, BTreeSet<_>)>::new(), Vec::new());
        for (node, host) in nodes {
            match host.filter(|it| **it != HostFacts::default()) {
                Some(host) => {
                    let (nodes, risks) = alike.entry(HostProfile::of(host, rules)).or_default();
                    nodes.push(node);
                    risks.extend(host_risks(host, rules));
                }
                None => unreported.push(node),
            }
        }
        let mut alike = Vec::from_iter(alike);
        alike.sort_by_key(|(_, (nodes, risks))| (std::cmp::Reverse(nodes.len()), risks.len()));
        let usual = alike.first().map(|(profile, _)| profile.clone());
        let groups = alike.into_iter().map(|(profile, (nodes, risks))| {
            let differences = usual.iter().flat_map(|usual| profile.differences(usual)).collect();
            Group { nodes, profile, differences, risks }
        });
        Self { groups: groups.collect(), unreported }
    }

    pub fn has_skew(&self) -> bool {
        self.groups.len() > 1 || self.groups.iter().any(|group| !group.risks.is_empty())
    }
}

/// Returns one warning for each known risk that these hosts were born with.
pub fn born_in_risks<'a>(hosts: impl Iterator<Item = (String, &'a HostFacts)>) -> Vec<String> {
    let rules = match Rules::load(&[]) {
        Ok(rules) => rules,
        Err(error) => return vec![format!("born-in risks were not checked: {error:#}")],
    };
    let mut risks: BTreeMap<String, (HostRisk, Vec<String>)> = BTreeMap::new();
    for (name, host) in hosts {
        for risk in host_risks(host, &rules) {
            risks.entry(risk.name.clone()).or_insert((risk, Vec::new())).1.push(name.clone());
        }
    }
    risks.into_values().map(|(risk, nodes)| format!("born-in risk on {}: {risk}", some_of(nodes))).collect()
}
