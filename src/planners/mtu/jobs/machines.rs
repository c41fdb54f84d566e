//! This module inspects and probes the machine network of a cluster that has no agents.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use sluice_api::kinds::mtu::operator::{Confirmation, InspectionResult};
use sluice_api::kinds::mtu::{HostName, Owner};
use sluice_api::refusal::some_of;
use sluice_api::task::{TaskOrder, TaskStatus};
use sluice_openshift::mtu_owners;
use sluice_openshift::objects::Objects;
use sluice_openshift::resources::Resource;
use sluice_openshift::resources::kubernetes::Node;
use sluice_openshift::resources::machine_config::{MachineConfig, is_windows, pools_of};

use super::configs::FILE;
use super::status::DONE;
use super::{configs, pods, pools};
use crate::mtu::peers::neighbours;

struct LinuxNode {
    name: String,
    pool: String,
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
    /// Open vSwitch has this many links as ports of br-ex.
    ports: usize,
    /// NetworkManager's profile for br-ex states this MTU.
    profile_mtu: Option<u32>,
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
        // Sluice's unit runs after nmstate at each boot, so nmstate's own file has no say.
        let decides =
            |owner: &Owner| !(self.has_nmstate_bridge && owner.what.contains("/etc/nmstate/openshift/"));
        Ok(owners.find(|owner| owner.mtu != Some(mtu) && decides(owner)).map(|Owner { what, link, .. }| {
            format!(
                "the MTU of {link} belongs to {what}; remove it there, or add --force if it decides nothing"
            )
        }))
    }

    /// Says what the node shows, if that is not the MTU that its MachineConfig should have given it.
    fn departure_from(&self, confirmation: Confirmation) -> Option<String> {
        let (place, found, wanted) = match confirmation {
            Confirmation::Profile(mtu) => ("the profile of br-ex", self.profile_mtu, mtu),
            Confirmation::Links(mtu) => ("br-ex", Some(self.mtu), mtu),
        };
        let has = found.map_or("no MTU".into(), |mtu| format!("MTU {mtu}"));
        (found != Some(wanted)).then(|| format!("{place} has {has}, and not {wanted}"))
    }

    /// Says why this node cannot take `mtu` from a MachineConfig for its pool that names `links`.
    fn obstacle(&self, mtu: u32, links: &BTreeSet<String>) -> Option<String> {
        let own: BTreeSet<&String> = self.links_for(mtu).collect();
        if let Some((link, (file, theirs))) = self
            .profiles
            .iter()
            .find(|(link, it)| own.contains(link) && it.1 != mtu && !self.has_nmstate_bridge)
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
            pool: own.clone(),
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

pub async fn inspect(
    api: &Objects,
    task_order: &TaskOrder,
    wanted: Option<u32>,
    least: u32,
    force: bool,
) -> Result<TaskStatus> {
    let (machines, earlier) = (machines(api).await?, configs::written(api).await?);
    let arguments = machines.iter().map(|it| (it.name.clone(), vec!["inspect".into()])).collect();
    let mut answers = pods::run::<Inspection>(api, task_order, arguments).await?;
    let reject = |machine: &LinuxNode, reason| {
        anyhow::Ok(TaskStatus::Rejected(machine.name.parse().map_err(anyhow::Error::msg)?, reason))
    };
    let mut all = Vec::new();
    for machine in &machines {
        match answers.remove(&machine.name).context("a node has no answer")? {
            Ok(found) if found.ports != 1 => {
                let ports = found.ports;
                return reject(
                    machine,
                    format!("br-ex has {ports} uplinks of its own, and OpenShift's migration needs one"),
                );
            }
            Ok(found) => all.push((machine, found)),
            Err(reason) => return reject(machine, reason),
        }
    }
    let (smallest, found) =
        all.iter().min_by_key(|(_, found)| found.mtu).context("the cluster has no nodes")?;
    let with_nmstate = all.iter().filter(|(_, found)| found.has_nmstate_bridge);
    let mut findings = InspectionResult {
        machine: found.mtu,
        earlier,
        with_nmstate: with_nmstate.map(|(machine, _)| machine.role.clone()).collect(),
        adapted_earlier: configs::adapted(api).await?,
        ..InspectionResult::default()
    };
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

/// Fails unless every node of the pool shows that Sluice's MachineConfig has taken effect.
pub async fn confirm(
    api: &Objects,
    task_order: &TaskOrder,
    pool: &str,
    confirmation: Confirmation,
) -> Result<TaskStatus> {
    let machines = machines(api).await?.into_iter().filter(|machine| machine.pool == pool);
    let arguments = machines.map(|machine| (machine.name, vec!["inspect".into()])).collect();
    let answers = pods::run::<Inspection>(api, task_order, arguments).await?;
    let faults = answers.into_iter().filter_map(|(node, answer)| {
        let fault = answer.map_or_else(Some, |found| found.departure_from(confirmation))?;
        Some(format!("on {node}, {fault}"))
    });
    match some_of(faults) {
        faults if faults.is_empty() => DONE,
        faults => Ok(TaskStatus::Failed(format!(
            "the MachineConfig has not taken effect: {faults}. Find what else gives the uplink an MTU there"
        ))),
    }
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
    use serde_json::json;
    use sluice_openshift::resources::parse;

    use super::*;

    fn vlan_on_a_bond() -> Inspection {
        let found = json!({"mtu": 9000, "uplinks": ["bond0.10"], "parents": {"bond0": 9000}, "others": [],
            "siblings": {"bond0.20": ["bond0", 1500]}, "arguments": [], "profiles": {}, "has_nmstate_bridge": false, "ports": 1});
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
