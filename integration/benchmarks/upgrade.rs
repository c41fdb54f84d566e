//! This benchmark measures the speed and memory of an upgrade, beside the steps of OpenShift's lifecycle agent.
//! `docs/reference/figures.md` has the method.

#![allow(clippy::unwrap_used, clippy::expect_used)]

use std::fs;
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use sluice_test_kit::measure::{mib, percentile, rounded};
use sluice_test_kit::ostree::seed::{Seed, TAR};
use sluice_test_kit::ostree::{Kind, Machine, Sno, sh};
use sluice_test_kit::paths::cache;
use sluice_test_kit::prelude::*;
use sluice_test_kit::rootfs::{self, AGENT};

const ROUNDS: usize = 3;
/// The seed holds this many copies of the test system's /usr, so that its archives come to over 1 GB.
const COPIES_IN_COMMIT: usize = 4;
const COPIES_IN_VAR: usize = 2;

/// Copies real programs and libraries into the folder. Each file gets a different ending, so that ostree does not
/// already have it as an object.
fn add_copies(into: &Path, copies: std::ops::Range<usize>) {
    let usr = cache("ostree").join("root/usr");
    for copy in copies {
        sh(into, &format!("cp -a {} copy-{copy}", usr.display()));
        let files = walkdir::WalkDir::new(into.join(format!("copy-{copy}"))).into_iter().flatten();
        for file in files.filter(|it| it.file_type().is_file()) {
            let mut file = fs::File::options().append(true).open(file.path()).unwrap();
            std::io::Write::write_all(&mut file, format!("copy {copy}").as_bytes()).unwrap();
        }
    }
}

/// Builds a seed whose commit holds the node's own files, and four times as much again that is new.
fn large_seed(sno: &Sno, work: &Path) -> Seed {
    let mut seed = Seed::new(sno, "good");
    sh(work, "mkdir -p delta/usr/lib");
    add_copies(&work.join("delta/usr/lib"), 0..COPIES_IN_COMMIT);
    add_copies(&seed.system.join("var/lib"), COPIES_IN_COMMIT..COPIES_IN_COMMIT + COPIES_IN_VAR);
    let commit = sh(
        work,
        &format!(
            "cp -a {} repo; ostree --repo=repo commit --fsync=false --orphan --tree=ref={} --tree=dir=delta; rm -r delta",
            seed.repo.display(),
            seed.commit
        ),
    );
    sh(work, &format!("rm -r repo/refs/heads/*; ostree --repo=repo refs --create=ostree/0/1/0 {commit}"));
    sh(
        &seed.image,
        &format!("sed -i s/{0}/{commit}/ *.json *.origin; mv *.origin ostree-{commit}.3.origin", seed.commit),
    );
    (seed.repo, seed.commit, seed.is_whole) = (work.join("repo"), commit, true);
    seed
}

/// Times the commands that the lifecycle agent runs, from the mounted image to the finished stateroot. Like Sluice,
/// they end with everything synced to disk.
fn baseline(sno: &Sno, seed: &Seed) -> f64 {
    let (image, commit) = (seed.image.strip_prefix(sno.dir.join("sysroot")).unwrap().display(), &seed.commit);
    let writable = |script: &str| {
        let remount = "for dir in /sysroot /boot; do mount -o remount,bind,rw $dir $dir; done";
        sno.run(&format!("unshare --mount bash -ef <<'END'\n{remount}\n{script}\nEND"))
    };
    sno.run(&format!("cat /sysroot/{image}/*.tgz >/dev/null; sync --file-system /sysroot"));
    let started = Instant::now();
    writable(&format!(
        "mkdir /var/tmp/ostree; {TAR} -xzf /sysroot/{image}/ostree.tgz -C /var/tmp/ostree
         ostree pull-local --disable-verify-bindings /var/tmp/ostree
         ostree admin os-init theirs
         ostree admin deploy --os theirs --no-prune --karg ibu=1 {commit} --not-as-default
         {TAR} -xzf /sysroot/{image}/var.tgz -C /ostree/deploy/theirs
         {TAR} -xzf /sysroot/{image}/etc.tgz -C /ostree/deploy/theirs/deploy/{commit}.0
         rm -r /var/tmp/ostree; sync --file-system /sysroot"
    ));
    let seconds = started.elapsed().as_secs_f64();
    writable("ostree admin undeploy 1; rm -rf /ostree/deploy/theirs");
    seconds
}

/// Returns the time, in seconds, at which the words were last logged.
fn logged_at(log: &str, words: &str) -> f64 {
    let line =
        log.lines().rfind(|line| line.contains(words)).unwrap_or_else(|| panic!("{words} was not logged"));
    line.split(' ').next().unwrap().parse().unwrap()
}

/// Returns the highest total, in MiB, of the memory peaks of Sluice's own processes in the agent's unit while `work`
/// runs.
fn peak_memory(sno: &mut Sno, work: impl FnOnce(&mut Sno)) -> f64 {
    let Machine::Container(container) = &sno.machine else { unreachable!() };
    let (members, (working, over)) = (container.members(AGENT), mpsc::channel::<()>());
    let watch = move || {
        let mut peak: f64 = 0.0;
        while over.recv_timeout(Duration::from_millis(100)) == Err(RecvTimeoutError::Timeout) {
            let pids = fs::read_to_string(&members).unwrap_or_default();
            let is_sluice =
                |pid: &&str| fs::read_link(format!("/proc/{pid}/exe")).is_ok_and(|it| it.ends_with("sluice"));
            // A child that has yet to exec counts its parent's memory again, which can only make the figure too high.
            peak = peak.max(
                pids.lines().filter(is_sluice).filter_map(|pid| mib(pid.parse().ok()?, "VmHWM").ok()).sum(),
            );
        }
        peak
    };
    std::thread::scope(|scope| {
        let watcher = scope.spawn(watch);
        work(sno);
        drop(working);
        rounded(watcher.join().unwrap())
    })
}

fn main() -> anyhow::Result<()> {
    rootfs::sandbox("ostree").map_err(anyhow::Error::msg)?;
    let mut sno = Sno::start(Kind::ContainerOnDisk);
    let small = Seed::new(&sno, "good").pack().push(&sno, "small");
    let small_mib = peak_memory(&mut sno, |sno| sno.succeeds(&format!("prep --pools a {small}")));
    sno.succeeds("abort --pools a");

    let work = tempfile::tempdir()?;
    let mut seed = large_seed(&sno, work.path());
    let image = seed.pack().push(&sno, "large");
    let bytes: u64 = sh(&seed.image, "cat *.tgz | wc -c").parse()?;
    let visible = sno.dir.join("sysroot/seed");
    fs::rename(&seed.image, &visible)?;
    seed.image = visible;
    drop(work);

    let (mut theirs, mut ours, mut peak) = (Vec::new(), Vec::new(), 0.0_f64);
    let log = "journalctl --directory /ostree/deploy/rhcos/var/log/journal --output short-unix";
    for round in 0..ROUNDS {
        if round > 0 {
            sno.succeeds("abort --pools a");
        }
        theirs.push(baseline(&sno, &seed));
        peak = peak.max(peak_memory(&mut sno, |sno| sno.succeeds(&format!("prep --pools a {image}"))));
        let log = sno.run(log);
        ours.push(logged_at(&log, "removing the seed image") - logged_at(&log, "unpacking the seed"));
        let steps =
            ["unpacking the seed", "importing the commit", "deploying the commit", "filling the stateroot"];
        eprintln!(
            "{:.1} s beside {:.1} s; steps began at {:.1?}",
            ours[round],
            theirs[round],
            steps.map(|it| logged_at(&log, it) - logged_at(&log, steps[0]))
        );
    }

    let mut start = Value::Null;
    peak = peak.max(peak_memory(&mut sno, |sno| {
        start = sno.outcome(sno.start_upgrade("start --pools a --healthy-for 1s"))
    }));
    anyhow::ensure!(start["state"] == "succeeded", "{start:#}");
    let ordered_at: jiff::Timestamp = serde_json::from_value(start["started_at"].clone())?;
    let switch_s = logged_at(&sno.run(log), "System is rebooting") - ordered_at.as_duration().as_secs_f64();

    let (setup_s, baseline_s) = (percentile(ours.into_iter(), 50), percentile(theirs.into_iter(), 50));
    let figures = json!({
        "image_gb": rounded(bytes as f64 / 1e9),
        "setup_s": setup_s,
        "baseline_s": baseline_s,
        "ratio": rounded(setup_s / baseline_s),
        "agent_rss_mib": peak,
        "agent_rss_small_image_mib": small_mib,
        "switch_s": rounded(switch_s),
    });
    println!("{figures}");
    Ok(())
}
