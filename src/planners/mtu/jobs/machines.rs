//! The machine network of a cluster with no agents: what it is, its MachineConfigs, and whether its paths work.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::{Value, json};
use sluice_api::kinds::mtu::operator::InspectionResult;
use sluice_api::kinds::mtu::{HostName, Owner};
use sluice_api::refusal::some_of;
use sluice_api::task::{TaskOrder, TaskStatus};
use sluice_openshift::mtu_owners;
use sluice_openshift::objects::{Objects, items, name, text};
use sluice_openshift::operators::{MACHINE_CONFIGS, NODES, POOLS, ROLE, labels, takes_role};
use sluice_openshift::pools::{is_windows, pools_of};

use super::{DONE, pods, pools};
use crate::mtu::peers::neighbours;

const FILE: &str = "/etc/NetworkManager/conf.d/99-sluice-mtu.conf";
const OWN: &str = "sluice/mtu";

struct Machine {
    name: String,
    /// The role of the MachineConfig that is to reach it.
    role: String,
    rendered: String,
    addresses: Vec<String>,
}

#[derive(Deserialize)]
struct Inspection {
    mtu: u32,
    uplinks: BTreeSet<String>,
    parents: BTreeMap<String, u32>,
    others: BTreeSet<String>,
    /// Other VLANs, each with its parent and its MTU.
    siblings: BTreeMap<String, (String, u32)>,
    arguments: Vec<String>,
    profiles: BTreeMap<String, (String, u32)>,
    has_nmstate_bridge: bool,
}

impl Inspection {
    /// A VLAN's parent is never shrunk, as in the operator's own script.
    fn links_for(&self, mtu: u32) -> impl Iterator<Item = &String> {
        self.uplinks
            .iter()
            .chain(self.parents.iter().filter(move |(_, own)| **own < mtu).map(|(name, _)| name))
    }

    /// An earlier MachineConfig of Sluice's may be all that gave a parent its size, and a sibling would rise with it.
    fn kept_at(&self, mtu: u32) -> impl Iterator<Item = (&String, u32)> {
        let parents =
            self.parents.iter().filter(move |(_, own)| **own >= mtu).map(|(name, own)| (name, *own));
        parents.chain(self.siblings.iter().map(|(name, (_, own))| (name, *own)))
    }

    fn other_owner(&self, mtu: u32, rendered: &Value) -> Result<Option<String>> {
        let links: Vec<String> = self.links_for(mtu).cloned().chain(["br-ex".into()]).collect();
        let mut owners = mtu_owners::in_rendered(rendered, FILE, &self.arguments, &links)?.into_iter();
        Ok(owners.find(|owner| owner.mtu != Some(mtu)).map(|Owner { what, link, .. }| {
            format!(
                "the MTU of {link} belongs to {what}; remove it there, or add --force if it decides nothing"
            )
        }))
    }

    /// `links` are those that its pool's MachineConfig would name.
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
        let mut strays = self.others.iter().chain(self.parents.keys()).filter(|it| !own.contains(it));
        let stray = strays.find(|link| links.contains(*link))?;
        Some(format!("{stray} has to change on other nodes of its pool, and must not here; split the pool"))
    }
}

/// Sorted by role.
async fn machines(api: &Objects) -> Result<Vec<Machine>> {
    let pools = api.list_required(POOLS).await?;
    let typed: Vec<_> = serde_json::from_value(pools.clone().into())?;
    // A node that was passed over would keep its MTU, and no probe would show it.
    let machine = |node: Value| {
        let (node_name, own) =
            (name(&node), pools_of(&labels(&node), typed.iter()).pop().unwrap_or_default());
        let pool = pools.iter().find(|pool| name(pool) == own);
        let pool = pool.with_context(|| format!("node {node_name} is in no MachineConfigPool"))?;
        let addresses = items(&node["status"]["addresses"]).filter(|it| it["type"] == "InternalIP");
        let addresses: Vec<String> = addresses.map(|it| text(&it["address"]).into()).collect();
        ensure!(!addresses.is_empty(), "node {node_name} has not reported its address");
        Ok(Machine {
            name: node_name.into(),
            role: if takes_role(pool, &own) { own } else { "worker".into() },
            rendered: text(&pool["spec"]["configuration"]["name"]).into(),
            addresses,
        })
    };
    let machines = api.scan(NODES, "", |node| (!is_windows(&labels(&node))).then(|| machine(node))).await?;
    let mut machines = machines.into_iter().collect::<Result<Vec<_>>>()?;
    ensure!(!machines.is_empty(), "the cluster lists no nodes");
    machines.sort_by(|a, b| a.role.cmp(&b.role));
    Ok(machines)
}

fn file_in(config: &Value) -> Option<&str> {
    let mut files = items(&config["spec"]["config"]["storage"]["files"]);
    files.find(|file| file["path"] == FILE)?["contents"]["source"].as_str()
}

/// By role, what Sluice's MachineConfigs hold now.
async fn written(api: &Objects) -> Result<BTreeMap<String, String>> {
    let pick = |config: Value| Some((labels(&config).remove(ROLE)?, file_in(&config)?.to_owned()));
    Ok(api.scan(MACHINE_CONFIGS, OWN, pick).await?.into_iter().collect())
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
    let reject = |machine: &Machine, reason| {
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
        let mut rendered = Value::Null;
        for (machine, found) in &all {
            if rendered.is_null() || name(&rendered) != machine.rendered {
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

/// The worker's sorts first, so that a custom pool's own takes its place.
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
        api.delete(MACHINE_CONFIGS, &config_name(role)).await?;
    }
    for (role, source) in wanted.iter().filter(|(role, source)| present.get(*role) != Some(source)) {
        let file = json!({"path": FILE, "mode": 0o644, "overwrite": true, "contents": {"source": source}});
        let config = json!({
            "apiVersion": "machineconfiguration.openshift.io/v1",
            "kind": "MachineConfig",
            "metadata": {"name": config_name(role), "labels": {ROLE: role, OWN: ""}},
            "spec": {"config": {"ignition": {"version": "3.2.0"}, "storage": {"files": [file]}}},
        });
        api.apply(MACHINE_CONFIGS, pools::MANAGER, &config).await?;
    }
    pools::await_rendered(api, |pool, rendered| {
        let own = wanted
            .iter()
            .filter(|(role, _)| takes_role(pool, role))
            .max_by_key(|(role, _)| config_name(role));
        file_in(rendered) == own.map(|(_, source)| source.as_str())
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
                .other_owner(9100, &json!({"spec": {"config": {"storage": {"files": [file]}}}}))
                .unwrap()
        };
        assert!(owner("/usr/local/bin/jumbo").unwrap().contains("bond0 belongs to a MachineConfig's /usr"));
        assert_eq!(owner(FILE), None);
    }
}
