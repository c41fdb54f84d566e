//! This benchmark measures the time and memory of `sluice skew diff` on two real must-gathers, beside `diff -r`.
//! `docs/reference/figures.md` has the method.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use liblzma::read::XzDecoder;
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use regex::Regex;
use serde_json::{Value, json};
use sluice_test_kit::measure::rounded;
use sluice_test_kit::paths::{self, data, tempdir_on_disk};
use walkdir::WalkDir;

const PAIR: [&str; 2] = ["azure-4.8.11", "vsphere-4.8.11"];
const ROUNDS: usize = 9;
const SCALE: usize = 10;

fn main() -> Result<()> {
    let scratch = tempdir_on_disk();
    let output = scratch.path().join("output");
    let [fresh, updated] = PAIR.map(|name| unpack(name, scratch.path()));
    let pair = [fresh?, updated?];
    let [fresh, updated] = pair.each_ref().map(|gather| multiply(gather));
    let large = [fresh?, updated?];
    nix::unistd::syncfs(File::open(scratch.path())?)?;
    let sluice = |pair: &[PathBuf; 2]| {
        run(Command::new(paths::sluice()).args(["skew", "diff", "-o", "json"]).args(pair), &output)
    };
    let count = || -> Result<(u64, usize)> {
        let report: Value = serde_json::from_slice(&fs::read(&output)?)?;
        let objects = ["fresh", "updated"].iter().filter_map(|side| report[side]["objects"].as_u64()).sum();
        Ok((objects, report["findings"].as_array().context("the report has no findings")?.len()))
    };

    // The kernel keeps one memory peak for all child processes, so the smaller run must come first.
    sluice(&pair)?;
    let (rss, (objects, findings)) = (peak_mib()?, count()?);
    sluice(&large)?;
    let (large_rss, (large_objects, _)) = (peak_mib()?, count()?);

    // The three commands take turns, so that a busy moment slows all of them.
    let mut runs: [Vec<Run>; 3] = Default::default();
    for _ in 0..ROUNDS {
        runs[0].push(run(Command::new("diff").arg("-r").args(&pair), &output)?);
        runs[1].push(sluice(&pair)?);
        runs[2].push(sluice(&large)?);
    }
    let [diff, small, large] = runs.map(median);

    let figures = json!({
        "objects": objects,
        "findings": findings,
        "seconds": rounded(small.seconds),
        "cpu_seconds": rounded(small.cpu_seconds),
        "diff_seconds": rounded(diff.seconds),
        "ratio": rounded(small.seconds / diff.seconds),
        "rss_mib": rounded(rss),
        "tenfold": {
            "objects": large_objects,
            "seconds": rounded(large.seconds),
            "time_ratio": rounded(large.seconds / small.seconds),
            "rss_mib": rounded(large_rss),
            "rss_ratio": rounded(large_rss / rss),
        },
    });
    println!("{figures}");
    Ok(())
}

/// Unpacks a must-gather, and returns its top folder. The folders below that have the same names in both must-gathers,
/// as `diff -r` needs.
fn unpack(name: &str, scratch: &Path) -> Result<PathBuf> {
    let path = data(&format!("must-gather/{name}.tar.xz"));
    let archive = File::open(&path).with_context(|| {
        format!("cannot open {}\n  Set SLUICE_TEST_DATA, as docs/reference/testing.md says.", path.display())
    })?;
    tar::Archive::new(XzDecoder::new(archive)).unpack(scratch.join(name))?;
    Ok(fs::read_dir(scratch.join(name))?.next().context("the archive is empty")??.path())
}

/// Makes a must-gather that has every file ten times. The objects of each copy have a prefix on their names.
fn multiply(gather: &Path) -> Result<PathBuf> {
    // `oc` indents an object's own name by two spaces, or by four in a List.
    let name = Regex::new(r"(?m)^((?:  ){1,2}name: )([a-z0-9][a-z0-9.:-]*)$")?;
    let large = gather.with_extension("large");
    for entry in WalkDir::new(gather) {
        let entry = entry?;
        if !entry.file_type().is_file() {
            continue;
        }
        let text = String::from_utf8_lossy(&fs::read(entry.path())?).into_owned();
        for copy in 0..SCALE {
            let prefix = if copy == 0 { String::new() } else { format!("copy{copy}-") };
            let path = large.join(copy.to_string()).join(entry.path().strip_prefix(gather)?);
            fs::create_dir_all(path.parent().context("a file has no folder")?)?;
            fs::write(path, name.replace_all(&text, format!("${{1}}{prefix}${{2}}")).as_bytes())?;
        }
    }
    Ok(large)
}

struct Run {
    seconds: f64,
    cpu_seconds: f64,
}

/// Times one command. Both `diff` and `sluice` exit 1 when they find differences.
fn run(command: &mut Command, output: &Path) -> Result<Run> {
    let cpu = || -> Result<f64> {
        let usage = getrusage(UsageWho::RUSAGE_CHILDREN)?;
        Ok((usage.user_time() + usage.system_time()).num_microseconds() as f64 / 1e6)
    };
    command.stdout(File::create(output)?);
    let (before, started) = (cpu()?, Instant::now());
    let status = command.status()?;
    let seconds = started.elapsed().as_secs_f64();
    ensure!(status.code() == Some(1), "{command:?} ended with {status}");
    Ok(Run { seconds, cpu_seconds: cpu()? - before })
}

fn peak_mib() -> Result<f64> {
    Ok(getrusage(UsageWho::RUSAGE_CHILDREN)?.max_rss() as f64 / 1024.0)
}

fn median(mut runs: Vec<Run>) -> Run {
    runs.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
    runs.swap_remove(runs.len() / 2)
}
