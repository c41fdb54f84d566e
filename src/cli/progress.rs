//! This module shows live progress by pool: bars on a terminal, and a line for each change elsewhere.

use std::collections::BTreeMap;
use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use sluice_api::admin::{RolloutState, RolloutView, Wait};
use sluice_api::name::PoolName;
use sluice_api::rollout::PoolProgress;
use sluice_client::Client;
use sluice_node::output::{note, printable};

const MIN_POLL_INTERVAL: Duration = Duration::from_millis(100);
/// Each answer costs the coordinator in proportion to the rollout's pools.
const POLL_INTERVAL_PER_POOL: Duration = Duration::from_millis(1);
/// Polling slows down to this, since a rollout may be paused for days.
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(2);
/// In a log, a wait is worth a line only once it has lasted this long.
const MIN_LOGGED_WAIT: Duration = Duration::from_secs(2);

/// Returns when the rollout has ended or halted. It outlasts a coordinator that is away for a while.
pub async fn follow(client: &Client, mut view: RolloutView) -> Result<RolloutView> {
    let mut display = ProgressDisplay::new()?;
    let (mut changed_at, mut outage) = (Instant::now(), None);
    loop {
        display.pools(&view);
        if !matches!(view.state, RolloutState::Running | RolloutState::Undoing) {
            return Ok(view);
        }
        let waits = || view.waiting_for.iter().map(describe_wait).collect::<Vec<_>>().join("\n");
        display.waits(
            outage.clone().unwrap_or_else(waits),
            outage.is_some() || changed_at.elapsed() > MIN_LOGGED_WAIT,
        );
        let for_pools = POLL_INTERVAL_PER_POOL * u32::try_from(view.progress.pools.len())?;
        tokio::time::sleep(
            (changed_at.elapsed() / 10).max(for_pools).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL),
        )
        .await;
        match client.rollout(view.id).await {
            Ok(now) => {
                if now != view {
                    changed_at = Instant::now();
                }
                (view, outage) = (now, None);
            }
            Err(error) if sluice_client::is_permanent(&error) => return Err(error),
            Err(error) => outage = Some(format!("Still trying: {error:#}")),
        }
    }
}

pub fn describe_wait(wait: &Wait) -> String {
    let command =
        wait.command.as_ref().map(|command| format!("\n  To move it on: {command}")).unwrap_or_default();
    format!("Waiting: {}{command}", wait.reason)
}

struct ProgressDisplay {
    bars: MultiProgress,
    style: ProgressStyle,
    pools: BTreeMap<PoolName, ProgressBar>,
    footer: ProgressBar,
}

impl ProgressDisplay {
    fn new() -> Result<Self> {
        let bars = MultiProgress::new();
        let footer = bars.add(ProgressBar::new(0).with_style(ProgressStyle::with_template("{msg}")?));
        let style = ProgressStyle::with_template("{prefix:16} [{bar:30}] {msg}")?.progress_chars("=> ");
        Ok(Self { bars, style, pools: BTreeMap::new(), footer })
    }

    fn is_plain(&self) -> bool {
        self.bars.is_hidden() || !io::stderr().is_terminal()
    }

    fn pools(&mut self, view: &RolloutView) {
        let is_plain = self.is_plain();
        for pool in &view.progress.pools {
            let bar = self.pools.entry(pool.name.clone()).or_insert_with(|| {
                let bar =
                    ProgressBar::new(0).with_style(self.style.clone()).with_prefix(pool.name.to_string());
                self.bars.insert_before(&self.footer, bar)
            });
            let line = describe_pool(view, pool);
            if is_plain && bar.message() != line {
                note(format_args!("pool {}: {line}", pool.name));
            }
            bar.set_length((pool.nodes * pool.finished.len()) as u64);
            bar.set_position(pool.finished.iter().sum::<usize>() as u64);
            bar.set_message(line);
        }
    }

    fn waits(&self, text: String, has_lasted: bool) {
        let text = printable(&text);
        if self.is_plain() {
            if !has_lasted || text.is_empty() || self.footer.message() == text {
                return;
            }
            note(&text);
        }
        self.footer.set_message(text);
    }
}

/// Names the furthest phase that the pool has reached, and says how many nodes have finished it.
fn describe_pool(view: &RolloutView, pool: &PoolProgress) -> String {
    let open =
        pool.finished.iter().position(|finished| *finished < pool.nodes).unwrap_or(pool.finished.len());
    let has_begun =
        pool.in_flight + pool.failed > 0 || pool.finished.get(open).is_some_and(|finished| *finished > 0);
    let at = if has_begun { open } else { open.saturating_sub(1) };
    let undo = if view.undo.as_ref().is_some_and(|undo| !undo.is_stop) { "undo: " } else { "" };
    let failed = if pool.failed > 0 { format!(", {} failed", pool.failed) } else { String::new() };
    match view.phases.get(at).zip(pool.finished.get(at)) {
        Some((phase, finished)) => format!("{undo}{phase} {finished}/{}{failed}", pool.nodes),
        None => "nothing to undo".into(),
    }
}
