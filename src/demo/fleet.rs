//! `sluice demo fleet` sends a bad image to a fleet of simulated sites, through the real coordinator.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde::Serialize;
use sluice_api::admin::{RolloutState, RolloutView};
use sluice_client::context::Context;

use crate::lab::{self, Process};
use crate::{Verdict, keep, sites, until_interrupted};

const WAVES: usize = 7;

#[derive(Serialize)]
pub struct Results {
    pub simulated: bool,
    pub sites: usize,
    pub waves: usize,
    /// These counts are the sites' own, and not the coordinator's.
    pub booted_bad_image: usize,
    pub fell_back: usize,
    pub never_rebooted: usize,
    pub halted: bool,
}

/// Returns whether the image was stopped at the first wave's canaries.
pub fn run(
    count: usize,
    keep: bool,
    note: fn(&str),
    show: impl FnOnce(&Results) -> Result<()> + Send + 'static,
) -> Result<bool> {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    ensure!(
        most >= count as u64 + 300,
        "each site needs a connection, and this process may open only {most} files\n  Give fewer --nodes, or raise `ulimit -Hn`."
    );
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    let dir = crate::temporary_folder()?;
    let path = dir.path().to_owned();
    until_interrupted(move |verdict| demo(count, keep, &path, note, show, verdict))
}

fn sluice(dir: &Path, arguments: &str) -> Result<Command> {
    let mut command = lab::tethered(std::env::current_exe()?);
    command.current_dir(dir).env("SLUICE_CONTEXT", "admin.toml").args(arguments.split_whitespace());
    Ok(command)
}

fn demo(
    count: usize,
    keep: bool,
    dir: &Path,
    note: fn(&str),
    show: impl FnOnce(&Results) -> Result<()>,
    verdict: Verdict,
) -> Result<()> {
    note(
        "The sites are SIMULATED: each has its own key and connection, but its steps only wait. The coordinator is real.\n",
    );
    let mut coordinator = sluice(dir, "coordinator --state-dir . --listen 127.0.0.1:0")?;
    let _coordinator = Process(coordinator.stderr(File::create(dir.join("log"))?).spawn()?);
    let run = |arguments: &str| lab::output_of(sluice(dir, arguments)?);
    lab::eventually(|| run("pool list").map(drop))
        .with_context(|| fs::read_to_string(dir.join("log")).unwrap_or_default())?;

    note(&format!(
        "1. {count} single-node clusters enrol, in {WAVES} waves. Each wave tries a change on its canaries first."
    ));
    let waves = Vec::from_iter((1..=WAVES).map(|wave| format!("wave-{wave}")));
    let sites = sites::start(count, &waves, &Context::load(&dir.join("admin.toml"))?, None, run)?;

    let upgrade =
        format!("upgrade run --pools {} --image {} --version 4.19.3", waves.join(","), sites::BAD_IMAGE);
    note(&format!("2. They are all sent an image whose cluster never becomes healthy:\n   sluice {upgrade}"));
    run(&format!("{upgrade} --yes"))?;
    let rollout = loop {
        std::thread::sleep(Duration::from_millis(250));
        let view: RolloutView = serde_json::from_str(&run("rollout show 1 -o json")?)?;
        if view.state != RolloutState::Running && sites.ledger().work.iter().all(|step| step.ended.is_some())
        {
            break serde_json::from_str::<RolloutView>(&run("rollout show 1 -o json")?)?;
        }
    };
    note(&format!("3. The rollout has {}.", rollout.state.in_words()));
    rollout.progress.failures.iter().for_each(|it| note(&format!("   {}: {}", it.node, it.reason)));
    note("");

    let starts =
        Vec::from_iter(sites.ledger().work.iter().filter(|it| it.step == "start").map(|it| it.failed));
    let results = Results {
        simulated: true,
        sites: count,
        waves: WAVES,
        booted_bad_image: starts.len(),
        fell_back: starts.iter().filter(|has_failed| **has_failed).count(),
        never_rebooted: count - starts.len(),
        halted: rollout.state == RolloutState::Halted,
    };
    show(&results)?;
    verdict.set(results.halted && starts.len() <= sites::canaries(count, WAVES));
    if keep {
        let recovery = ["rollout report 1", "rollout abort 1 --wait", "upgrade abort --failed --wait"];
        let commands =
            recovery.map(|it| format!("sluice {it}")).into_iter().chain(sites::suggestions("wave-1"));
        note(&keep::invitation(&dir.join("admin.toml"), commands));
        loop {
            std::thread::park();
        }
    }
    Ok(())
}
