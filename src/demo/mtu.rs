//! `sluice demo` shows the naive change, Sluice's change and a bad switch port, on a cluster of network namespaces.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use sluice_api::admin::{RolloutState, RolloutView};
use sluice_api::refusal::some_of;

use crate::lab::{self, Lab, LabSpec, Mtus, Scratch, Traffic};
use crate::{keep, until_interrupted};

const SMALL: Mtus = Mtus { machine: 1500, overlay: 1450 };
const LARGE: Mtus = Mtus { machine: 9000, overlay: 8950 };
/// The naive change takes this long to get round the cluster, which is far quicker than people are.
const NAIVE_ROUND: Duration = Duration::from_secs(2);

#[derive(Serialize)]
pub struct Results {
    pub naive: Figures,
    pub sluice: Figures,
    pub bad_path: BadPath,
}

#[derive(Serialize)]
pub struct Figures {
    pub sent: u64,
    pub lost: u64,
}

#[derive(Serialize)]
pub struct BadPath {
    #[serde(flatten)]
    pub figures: Figures,
    pub rolled_back: bool,
}

/// Returns whether Sluice lost nothing and caught the bad port. Call it before any thread has been started.
pub fn run(
    nodes: u8,
    keep: bool,
    note: fn(&str),
    show: impl FnOnce(&Results) -> Result<()> + Send + 'static,
) -> Result<bool> {
    let listener = keep.then(keep::listen).transpose()?;
    lab::enter_sandbox()?;
    let dir = crate::temporary_folder()?;
    // The cluster's files are in memory, so even a process that is still running cannot leave one behind.
    let scratch = Scratch::mount(dir.path().join("lab"))?;
    let (outside, inside) = (dir.path().to_owned(), scratch.path().to_owned());
    until_interrupted(move |verdict| {
        let mut lab = build(nodes, &inside, note)?;
        let results = compare(&mut lab, note)?;
        show(&results)?;
        verdict.set(results.sluice.lost + results.bad_path.figures.lost == 0 && results.bad_path.rolled_back);
        listener.map_or(Ok(()), |listener| keep::serve(&lab, listener, &outside, note))
    })
}

fn build(nodes: u8, dir: &Path, note: fn(&str)) -> Result<Lab> {
    note(&format!("Building {nodes} nodes in 3 pools, with 2 pods each on a dual-stack VXLAN overlay."));
    let mut lab = Lab::build(&LabSpec { nodes, pods: 2, mtus: SMALL }, dir, &std::env::current_exe()?)?;
    lab.start()?;
    Ok(lab)
}

fn compare(lab: &mut Lab, note: fn(&str)) -> Result<Results> {
    note("Hosts and pods send each other datagrams as large as their paths allow.\n");
    note("1. The naive way, node by node: 1500 -> 9000 -> 1500.");
    let pause = NAIVE_ROUND / u32::try_from(lab.nodes.len())?;
    let (naive, ()) = under_traffic(lab, note, || {
        [LARGE, SMALL].into_iter().try_for_each(|to| lab.change_naively(to, pause))
    })?;

    note("2. With Sluice, pool by pool: 1500 -> 9000 -> 1500.");
    let (sluice, ()) = under_traffic(lab, note, || {
        [LARGE, SMALL].into_iter().try_for_each(|to| {
            let rollout = change(lab, to)?;
            ensure!(
                rollout.state == RolloutState::Succeeded,
                "the change to {} {}: {}\n  On a very busy machine, try again with --nodes 3.",
                to.machine,
                rollout.state.in_words(),
                some_of(
                    rollout
                        .progress
                        .failures
                        .iter()
                        .map(|it| &it.reason)
                        .chain(rollout.undo.iter().map(|it| &it.reason))
                )
            );
            Ok(())
        })
    })?;

    let victim = &lab.nodes[lab.nodes.len() / 2];
    note(&format!("3. With Sluice, 1500 -> 9000, but the switch port of {} is left at 1500.", victim.name));
    lab.set_switch_port(victim, SMALL.machine)?;
    let (figures, rollout) = under_traffic(lab, note, || change(lab, LARGE))?;
    lab.set_switch_port(victim, lab::SWITCH_MTU)?;
    note(&format!("   {}\n", rollout.undo.map_or("The port went unnoticed.".into(), |undo| undo.reason)));
    let rolled_back = rollout.state == RolloutState::RolledBack && lab.is_at(SMALL)?;
    Ok(Results { naive, sluice, bad_path: BadPath { figures, rolled_back } })
}

fn under_traffic<T>(lab: &Lab, note: fn(&str), work: impl FnOnce() -> Result<T>) -> Result<(Figures, T)> {
    let traffic = Traffic::start(&lab.flows())?;
    let result = work()?;
    let counts = traffic.stop()?;
    note(&format!("   Lost {} of {}.", counts.lost, counts.sent));
    Ok((Figures { sent: counts.sent, lost: counts.lost }, result))
}

fn change(lab: &Lab, to: Mtus) -> Result<RolloutView> {
    let output = lab.sluice(&format!("{} --wait -o json", to.command()))?.output()?;
    serde_json::from_slice(&output.stdout)
        .with_context(|| String::from_utf8_lossy(&output.stderr).into_owned())
}
