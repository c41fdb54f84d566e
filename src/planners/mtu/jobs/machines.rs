//! This module inspects, configures and probes the machine network of a cluster that has no agents.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::json;
use sluice_api::kinds::mtu::operator::InspectionResult;
use sluice_api::kinds::mtu::{HostName, Owner};
use sluice_api::refusal::some_of;
use sluice_api::task::{TaskOrder, TaskStatus};
use sluice_openshift::mtu_owners;
use sluice_openshift::objects::Objects;
use sluice_openshift::resources::Resource;
use sluice_openshift::resources::kubernetes::Node;
use sluice_openshift::resources::machine_config::{MachineConfig, ROLE, is_windows, pools_of};

use super::status::DONE;
use super::{pods, pools};
use crate::mtu::peers::neighbours;

const FILE: &str = "/etc/NetworkManager/conf.d/99-sluice-mtu.conf";
const OWN_LABEL: &str = "sluice/mtu";

struct LinuxNode {
    name: String,
    /// A MachineConfig needs this role to reach the node.
    role: String,
    rendered: String,
    addresses: Vec<String>,
}

/// `node.py` gives this answer to `inspect`.
#[derive(Deserialize)]
struct Inspection {
    mtu: u32,
    uplinks: BTreeSet<String>,
    parents: BTreeMap<String, u32>,
    others: BTreeSet<String>,
    /// These are the other VLANs on the same links, each with its parent and its MTU.
    siblings: BTreeMap<String, (String, u32)>,
    arguments: Vec<String>,
    profiles: BTreeMap<String, (String, u32)>,
    has_nmstate_bridge: bool,
}

impl Inspection {
    /// Returns the links that are to get `mtu`. A VLAN's parent is never shrunk, as in the operator's own script.
    fn links_for(&self, mtu: u32) -> impl Iterator<Item = &String> {
        self.uplinks
            .iter()
            .chain(self.parents.iter().filter(move |(_, own)| **own < mtu).map(|(name, _)| name))
    }

    /// Returns the links whose present MTU has to be written down. An earlier MachineConfig of Sluice's may be all
    /// that gave a parent its size, and a sibling would rise with its parent.
    fn kept_at(&self, mtu: u32) -> impl Iterator<Item = (&String, u32)> {
        let parents =
            self.parents.iter().filter(move |(_, own)| **own >= mtu).map(|(name, own)| (name, *own));
        parents.chain(self.siblings.iter().map(|(name, (_, own))| (name, *own)))
    }

    fn other_owner(&self, mtu: u32, rendered: &MachineConfig) -> Result<Option<String>> {
        let links: Vec<String> = self.links_for(mtu).cloned().chain(["br-ex".into()]).collect();
        let mut owners = mtu_owners::in_rendered(rendered, FILE, &self.arguments, &links)?.into_iter();
        Ok(owners.find(|owner| owner.mtu != Some(mtu)).map(|Owner { what, link, .. }| {
            format!(
                "the MTU of {link} belongs to {what}; remove it there, or add --force if it decides nothing"
            )
        }))
    }

    /// Says why this node cannot take `mtu` from a MachineConfig for its pool that names `links`.
    fn obstacle(&self, mtu: u32, links: &BTreeSet<String>) -> Option<String> {
        if self.has_nmstate_bridge || self.uplinks.is_empty() {
            return Some(
                "br-ex is not one that configure-ovs made, so its MTU has to change in its own file".into(),
            );
        }
        let own: BTreeSet<&String> = self.links_for(mtu).collect();
        if let Some((link, (file, theirs))) =
            self.profiles.iter().find(|(link, it)| own.contains(link) && it.1 != mtu)
        {
            return Some(format!(
                "the profile {file} gives {link} MTU {theirs}, which would override the MachineConfig; remove it there"
            ));
        }
        if let Some((name, (on, needs))) =
            self.siblings.iter().find(|(_, it)| own.contains(&it.0) && it.1 > mtu)
        {
            return Some(format!("{name} needs MTU {needs} of {on}; lower that first"));
        }
        let mut unchanged = self.others.iter().chain(self.parents.keys()).filter(|it| !own.contains(it));
        let link = unchanged.find(|link| links.contains(*link))?;
        Some(format!("{link} has to change on other nodes of its pool, and must not here; split the pool"))
    }
}

/// Returns the cluster's Linux nodes, sorted by role.
async fn machines(api: &Objects) -> Result<Vec<LinuxNode>> {
    let pools = pools::list(api).await?;
    // A node that cannot be placed is an error. Passed over, it would keep its MTU, and no probe would show that.
    let machine = |node: &Node| {
        let (name, own) =
            (node.name(), pools_of(&node.metadata.labels, pools.iter()).pop().unwrap_or_default());
        let pool = pools.iter().find(|pool| pool.name() == own);
        let pool = pool.with_context(|| format!("node {name} is in no MachineConfigPool"))?;
        let addresses = node.addresses("InternalIP");
        ensure!(!addresses.is_empty(), "node {name} has not reported its address");
        Ok(LinuxNode {
            name: name.into(),
            role: if pool.takes_role(&own) { own } else { "worker".into() },
            rendered: pool.spec.configuration.name.clone(),
            addresses,
        })
    };
    let nodes = api.all::<Node>().list().await?;
    let machines = nodes.iter().filter(|node| !is_windows(&node.metadata.labels)).map(machine);
    let mut machines = machines.collect::<Result<Vec<_>>>()?;
    ensure!(!machines.is_empty(), "the cluster lists no nodes");
    machines.sort_by(|a, b| a.role.cmp(&b.role));
    Ok(machines)
}

fn file_in(config: &MachineConfig) -> Option<&String> {
    config.files().iter().find(|file| file.path == FILE)?.contents.source.as_ref()
}

/// Returns the file that each role's MachineConfig of Sluice's holds now.
async fn written(api: &Objects) -> Result<BTreeMap<String, String>> {
    let entry =
        |config: &MachineConfig| Some((config.metadata.labels.get(ROLE)?.clone(), file_in(config)?.clone()));
    Ok(api.all().list_labelled(OWN_LABEL).await?.iter().filter_map(entry).collect())
}

pub async fn inspect(
    api: &Objects,
    task_order: &TaskOrder,
    wanted: Option<u32>,
    least: u32,
    force: bool,
) -> Result<TaskStatus> {
    let (machines, earlier) = (machines(api).await?, written(api).await?);
    let arguments = machines.iter().map(|it| (it.name.clone(), vec!["inspect".into()])).collect();
    let mut answers = pods::run::<Inspection>(api, task_order, arguments).await?;
    let reject = |machine: &LinuxNode, reason| {
        anyhow::Ok(TaskStatus::Rejected(machine.name.parse().map_err(anyhow::Error::msg)?, reason))
    };
    let mut all = Vec::new();
    for machine in &machines {
        match answers.remove(&machine.name).context("a node has no answer")? {
            Ok(found) => all.push((machine, found)),
            Err(reason) => return reject(machine, reason),
        }
    }
    let (smallest, found) =
        all.iter().min_by_key(|(_, found)| found.mtu).context("the cluster has no nodes")?;
    let mut findings = InspectionResult { machine: found.mtu, earlier, ..InspectionResult::default() };
    if wanted.unwrap_or(found.mtu) < least {
        return reject(
            smallest,
            format!("br-ex has MTU {}, and the overlay needs {least}; give --machine", found.mtu),
        );
    }
    if let Some(mtu) = wanted.filter(|mtu| all.iter().any(|(_, found)| found.mtu != *mtu)) {
        for (machine, found) in &all {
            findings.links.entry(machine.role.clone()).or_default().extend(found.links_for(mtu).cloned());
            for (link, size) in found.kept_at(mtu) {
                let kept = findings.kept.entry(machine.role.clone()).or_default().entry(link.clone());
                kept.and_modify(|kept| *kept = size.max(*kept)).or_insert(size);
            }
        }
        let mut rendered = MachineConfig::default();
        for (machine, found) in &all {
            if rendered.spec.config.is_none() || rendered.name() != machine.rendered {
                rendered = pools::rendered(api, &machine.rendered).await?;
            }
            let obstacle = findings.links.get(&machine.role).and_then(|links| found.obstacle(mtu, links));
            if let Some(reason) = obstacle.or(found.other_owner(mtu, &rendered)?.filter(|_| !force)) {
                return reject(machine, reason);
            }
        }
    }
    Ok(TaskStatus::Done(Some(findings)))
}

/// The worker role's MachineConfig sorts first, so that a custom pool's own takes its place.
fn config_name(role: &str) -> String {
    format!("{}-{role}-sluice-mtu", if role == "worker" { 98 } else { 99 })
}

pub async fn configure(
    api: &Objects,
    findings: &InspectionResult,
    machine: Option<u32>,
) -> Result<TaskStatus> {
    let mut wanted = findings.earlier.clone();
    for (role, links) in &findings.links {
        let Some(mtu) = machine else { break };
        let kept = findings.kept.get(role).into_iter().flatten();
        let sizes = links.iter().map(|link| (link, &mtu)).chain(kept).enumerate();
        let text: String = sizes
            .map(|(at, (link, mtu))| {
                format!("[connection-sluice-{at}]\nmatch-device=interface-name:={link}\nethernet.mtu={mtu}\n")
            })
            .collect();
        wanted.insert(
            role.clone(),
            format!("data:text/plain;charset=utf-8;base64,{}", BASE64_STANDARD.encode(text)),
        );
    }
    let present = written(api).await?;
    for role in present.keys().filter(|role| !wanted.contains_key(*role)) {
        api.all::<MachineConfig>().delete(&config_name(role)).await?;
    }
    for (role, source) in wanted.iter().filter(|(role, source)| present.get(*role) != Some(source)) {
        let file = json!({"path": FILE, "mode": 0o644, "overwrite": true, "contents": {"source": source}});
        let config = json!({
            "apiVersion": "machineconfiguration.openshift.io/v1",
            "kind": "MachineConfig",
            "metadata": {"name": config_name(role), "labels": {ROLE: role, OWN_LABEL: ""}},
            "spec": {"config": {"ignition": {"version": "3.2.0"}, "storage": {"files": [file]}}},
        });
        api.all::<MachineConfig>().apply(&config_name(role), pools::FIELD_MANAGER, &config).await?;
    }
    pools::await_rendered(api, |pool, rendered| {
        let own =
            wanted.iter().filter(|(role, _)| pool.takes_role(role)).max_by_key(|(role, _)| config_name(role));
        file_in(rendered) == own.map(|(_, source)| source)
    })
    .await
}

pub async fn probe(
    api: &Objects,
    task_order: &TaskOrder,
    size: u32,
    outside: &[HostName],
) -> Result<TaskStatus> {
    let machines = machines(api).await?;
    let roles: Vec<&String> = machines.iter().map(|machine| &machine.role).collect();
    let arguments = machines.iter().enumerate().map(|(own, machine)| {
        let peers = neighbours(&roles, own).into_iter().flat_map(|at| machines[at].addresses.clone());
        let hosts = peers.chain(outside.iter().map(ToString::to_string));
        (machine.name.clone(), ["probe".into(), size.to_string()].into_iter().chain(hosts).collect())
    });
    let answers = pods::run::<Vec<String>>(api, task_order, arguments.collect()).await?;
    let faults = answers.into_iter().flat_map(|(node, answer)| {
        answer
            .unwrap_or_else(|reason| vec![reason])
            .into_iter()
            .map(move |fault| format!("on {node}, {fault}"))
    });
    match Vec::from_iter(faults) {
        faults if faults.is_empty() => DONE,
        faults => Ok(TaskStatus::Failed(some_of(faults))),
    }
}

#[cfg(test)]
mod tests {
    use sluice_openshift::resources::parse;

    use super::*;

    fn vlan_on_a_bond() -> Inspection {
        let found = json!({"mtu": 9000, "uplinks": ["bond0.10"], "parents": {"bond0": 9000}, "others": [],
            "siblings": {"bond0.20": ["bond0", 1500]}, "arguments": [], "profiles": {}, "has_nmstate_bridge": false});
        serde_json::from_value(found).unwrap()
    }

    #[test]
    fn the_machine_config_holds_a_parent_that_must_not_shrink_and_a_sibling_that_must_not_rise() {
        let kept = |mtu| json!(BTreeMap::from_iter(vlan_on_a_bond().kept_at(mtu)));
        assert_eq!(kept(8000), json!({"bond0": 9000, "bond0.20": 1500}));
        assert_eq!(kept(9100), json!({"bond0.20": 1500}));
    }

    #[test]
    fn another_machine_config_is_an_owner_and_sluices_own_is_not() {
        let owner = |path: &str| {
            let file =
                json!({"path": path, "contents": {"source": "data:,ip%20link%20set%20bond0%20mtu%209000"}});
            vlan_on_a_bond()
                .other_owner(9100, &parse(&json!({"spec": {"config": {"storage": {"files": [file]}}}})))
                .unwrap()
        };
        assert!(owner("/usr/local/bin/jumbo").unwrap().contains("bond0 belongs to a MachineConfig's /usr"));
        assert_eq!(owner(FILE), None);
    }
}
