//! `sluice rollout` follows and steers rollouts.

use anyhow::Result;
use clap::{Args, Subcommand};
use sluice_api::admin::{ChangeReply, RolloutFilter, RolloutState, RolloutView};
use sluice_api::name::{NodeRef, PoolName, RolloutId};
use sluice_api::request::ChangeRequest;
use sluice_api::rollout::PoolProgress;
use sluice_client::Client;
use sluice_node::output::{Format, fields, joined, note, or_dash, table};
use sluice_node::{Exit, Global};

use crate::{progress, report};

const SHOWN_FAILURES: usize = 10;

#[derive(Subcommand)]
pub enum Command {
    /// List rollouts, oldest first
    #[command(after_help = "Examples:\n  sluice rollout list\n  sluice rollout list --recent -o json")]
    List {
        /// List every rollout that is kept [default for JSON and YAML]
        #[arg(long)]
        all: bool,
        /// List the open rollouts, and the 50 that ended last [default for a table]
        #[arg(long, conflicts_with = "all")]
        recent: bool,
    },
    /// Show a rollout's progress, and what it is waiting for
    #[command(after_help = "Example:\n  sluice rollout show 1")]
    Show { id: RolloutId },
    /// Show progress until a rollout ends or halts
    #[command(after_help = "Example:\n  sluice rollout watch 1")]
    Watch { id: RolloutId },
    /// Show counts and times by stage and pool, and failures by cause
    #[command(after_help = "Examples:\n  sluice rollout report 1\n  sluice rollout report 1 -o csv")]
    Report { id: RolloutId },
    /// Let pools that need approval go on
    #[command(after_help = "Example:\n  sluice rollout approve 1 gateways")]
    Approve {
        #[command(flatten)]
        steer: Steer,
        /// They need not be waiting yet [default: those that are waiting now]
        #[arg(value_delimiter = ',')]
        pools: Vec<PoolName>,
    },
    /// Undo a rollout, from wherever it has got to
    #[command(after_help = "Example:\n  sluice rollout abort 1 --wait")]
    Abort {
        #[command(flatten)]
        steer: Steer,
        /// Do not wait for maintenance windows
        #[arg(long)]
        now: bool,
    },
    /// Give failed nodes their step again
    #[command(after_help = "Example:\n  sluice rollout retry 1 --wait")]
    Retry(Steer),
    /// Go on without a node, or past a failed task of a pool or cluster, and accept that packets may be lost
    #[command(after_help = "Example:\n  sluice rollout skip 1 worker-3")]
    Skip {
        #[command(flatten)]
        steer: Steer,
        node: NodeRef,
    },
}

#[derive(Args)]
pub struct Steer {
    id: RolloutId,
    /// Show progress until the rollout ends or halts
    #[arg(long)]
    wait: bool,
    /// Accepted for scripts; this command does not ask
    #[arg(long, short)]
    yes: bool,
}

impl Command {
    pub async fn run(self, global: &Global) -> Result<Exit> {
        let client = global.client()?;
        let (view, wait) = match self {
            Self::List { all, recent } => {
                let is_cut = !all && !recent && global.output == Format::Table;
                let rollouts = client.rollouts(&RolloutFilter { recent: recent || is_cut }).await?;
                global.output.print(&rollouts, |all| list(all))?;
                if is_cut && rollouts.last().is_some_and(|last| last.id > rollouts.len() as u64) {
                    note(
                        "These are the recent rollouts. `sluice rollout list --all` has every one that is kept.",
                    );
                }
                return Ok(Exit::Done);
            }
            Self::Show { id } => {
                return global.output.print(&client.rollout(id).await?, show).map(|()| Exit::Done);
            }
            Self::Report { id } => {
                return report::print(&client.rollout_report(id).await?, global.output).map(|()| Exit::Done);
            }
            Self::Approve { steer: Steer { id, wait, .. }, pools } => {
                (client.approve_pools(id, pools).await?, wait)
            }
            Self::Watch { id } => (client.rollout(id).await?, true),
            Self::Retry(Steer { id, wait, .. }) => (client.retry_rollout(id).await?, wait),
            Self::Skip { steer: Steer { id, wait, .. }, node } => {
                let view = client.skip_node(id, node.clone()).await?;
                note(format_args!(
                    "warning: {node} is skipped, so the promise of no loss no longer covers it"
                ));
                (view, wait)
            }
            Self::Abort { steer: Steer { id, wait, .. }, now } => {
                let view = client.abort_rollout(id, now).await?;
                return conclude(
                    &client,
                    global,
                    view,
                    wait,
                    &[RolloutState::Aborted, RolloutState::RolledBack],
                )
                .await;
            }
        };
        conclude(&client, global, view, wait, &[RolloutState::Succeeded]).await
    }
}

/// Prints the rollout that a change has started, or its plan if it has started none.
pub async fn report_change<R: ChangeRequest>(
    client: &Client,
    global: &Global,
    reply: ChangeReply<R>,
    wait: bool,
    describe: fn(&R::Plan) -> String,
) -> Result<Exit> {
    match reply.rollout {
        Some(started) => conclude(client, global, started, wait, &[RolloutState::Succeeded]).await,
        None => global.output.print(&reply.plan, describe).map(|()| Exit::Done),
    }
}

/// Prints a rollout at once, or when it has ended. An end in any state but an `expected` one is a failure.
async fn conclude(
    client: &Client,
    global: &Global,
    view: RolloutView,
    wait: bool,
    expected: &[RolloutState],
) -> Result<Exit> {
    let view = if wait { progress::follow(client, view).await? } else { view };
    global.output.print(&view, show)?;
    match (wait, expected.contains(&view.state)) {
        (_, true) => (),
        (false, false) => note(format_args!("Follow it with: sluice rollout watch {}", view.id)),
        (true, false) => {
            let cause =
                view.progress.failures.first().map(|failure| format!("{}: {}", failure.node, failure.reason));
            let halt = view.waiting_for.first().cloned();
            let cause = cause
                .or(halt.map(|wait| wait.reason))
                .or(view.undo.map(|undo| undo.reason))
                .map(|it| format!(": {it}"))
                .unwrap_or_default();
            note(format_args!("error: rollout {} {}{cause}", view.id, view.state.in_words()));
            return Ok(Exit::Failed);
        }
    }
    Ok(Exit::Done)
}

fn list(rollouts: &[RolloutView]) -> String {
    let row = |view: &RolloutView| {
        vec![
            view.id.to_string(),
            view.change.to_string(),
            view.state.in_words(),
            or_dash(view.phase.as_ref()),
            view.progress.pools.iter().map(|pool| pool.nodes).sum::<usize>().to_string(),
            format!("{:.0}", view.started_at),
            view.started_by.clone(),
        ]
    };
    table(["id", "change", "state", "phase", "nodes", "started", "by"], rollouts.iter().map(row))
}

fn show(view: &RolloutView) -> String {
    let head = fields([
        ("Rollout", view.id.to_string()),
        ("Name", view.name.as_ref().map(ToString::to_string).unwrap_or_default()),
        ("Change", view.change.to_string()),
        ("State", view.state.in_words()),
        ("Started", format!("{:.0} by {}", view.started_at, view.started_by)),
        ("Ended", view.ended_at.map(|at| format!("{at:.0}")).unwrap_or_default()),
        (
            if view.undo.as_ref().is_some_and(|undo| undo.is_stop) { "Stopped for" } else { "Undone for" },
            view.undo.as_ref().map(|undo| undo.reason.clone()).unwrap_or_default(),
        ),
        ("Skipped", joined(&view.progress.skipped)),
    ]);
    let row = |pool: &PoolProgress| {
        let finished = pool.finished.iter().map(|finished| format!("{finished}/{}", pool.nodes));
        [pool.name.to_string()].into_iter().chain(finished).collect()
    };
    let header = ["pool"].into_iter().chain(view.phases.iter().map(String::as_str));
    let pools = match view.phases.is_empty() {
        true => "No node had been changed.".into(),
        false => table(header, view.progress.pools.iter().map(row)),
    };
    let failures = view
        .progress
        .failures
        .iter()
        .take(SHOWN_FAILURES)
        .map(|it| format!("Failed: {} at \"{}\": {}", it.node, it.step, it.reason));
    let failed: usize = view.progress.pools.iter().map(|pool| pool.failed).sum();
    let rest =
        format!("{failed} have failed in all; `sluice rollout report {}` groups them by cause.", view.id);
    let failures = failures.chain((failed > SHOWN_FAILURES).then_some(rest));
    let said = view.progress.notes.iter().map(|note| format!("Note: {note}"));
    let notes: Vec<String> =
        failures.chain(said).chain(view.waiting_for.iter().map(progress::describe_wait)).collect();
    format!("{head}\n{pools}\n\n{}", notes.join("\n"))
}
