//! `sluice pool` defines, pauses and resumes pools.

use std::time::Duration;

use anyhow::Result;
use clap::Subcommand;
use sluice_api::admin::{PoolRequest, PoolView};
use sluice_api::limit::Limit;
use sluice_api::name::{Labels, PoolName};
use sluice_api::pool::{Pause, Pool};
use sluice_api::window::Window;
use sluice_node::output::{joined, or_dash, table};
use sluice_node::{Exit, Global};

#[derive(Subcommand)]
pub enum Command {
    /// List pools
    #[command(after_help = "Example:\n  sluice pool list")]
    List,
    /// Make a pool, or change the given options of one
    #[command(
        after_help = "Examples:\n  sluice pool set apps --selector role=app --max-unavailable 25% --canaries 1\n  \
                      sluice pool set apps --window 'Mon-Fri 22:00-04:00 Europe/Paris' --window 'Sun 00:00-24:00'"
    )]
    Set {
        name: PoolName,
        /// The labels that its nodes all have
        #[arg(long, value_name = "KEY=VALUE,...")]
        selector: Option<Labels>,
        /// How many nodes may be in a disruptive step or offline at once [default: 1]
        #[arg(long, value_name = "N|N%")]
        max_unavailable: Option<Limit>,
        /// How many nodes may fail before a rollout halts [default: 0]
        #[arg(long, value_name = "N|N%")]
        max_failures: Option<Limit>,
        /// Cordon each node and evict its pods before a disruptive step; needs `sluice cluster add`
        #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
        drain: Option<bool>,
        /// Let a drain evict pods that no controller would make again
        #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
        force: Option<bool>,
        /// Let a drain evict pods that have an emptyDir volume, whose data is then lost
        #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
        delete_emptydir_data: Option<bool>,
        /// How many nodes take a change before the rest; if one fails, the rollout halts [default: 0]
        #[arg(long, value_name = "N")]
        canaries: Option<usize>,
        /// When disruptive steps may run, in UTC unless a zone is given; may be repeated, and replaces the old ones
        #[arg(long, value_name = "[DAYS] HH:MM-HH:MM [ZONE]")]
        window: Option<Vec<Window>>,
        /// Let disruptive steps run at any time again
        #[arg(long, conflicts_with = "window")]
        no_windows: bool,
        /// How long the next pool waits after this one has taken a change [default: 0s]
        #[arg(long, value_parser = humantime::parse_duration, value_name = "TIME")]
        soak: Option<Duration>,
        /// Wait for `sluice rollout approve` before each change
        #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
        require_approval: Option<bool>,
    },
    /// Delete a pool. Its nodes fall to the pool "default"
    #[command(after_help = "Example:\n  sluice pool delete apps")]
    Delete { name: PoolName },
    /// Give a pool's nodes no more orders. Steps that have begun still finish
    #[command(after_help = "Example:\n  sluice pool pause storage --reason CHG-1042")]
    Pause {
        name: PoolName,
        /// Shown wherever the pause holds something up
        #[arg(long)]
        reason: Option<String>,
    },
    /// Let a paused pool go on
    #[command(after_help = "Examples:\n  sluice pool resume storage\n  sluice pool resume --after-restore")]
    Resume {
        #[arg(required_unless_present = "after_restore")]
        name: Option<PoolName>,
        /// Every pool that `sluice restore` paused, and that nobody has paused since
        #[arg(long, conflicts_with = "name")]
        after_restore: bool,
    },
}

impl Command {
    pub async fn run(self, global: &Global) -> Result<Exit> {
        let (client, output) = (global.client()?, global.output);
        let say =
            |view: PoolView, what| output.print(&view, |view| format!("pool {} is {what}", view.pool.name));
        match self {
            Self::List => output.print(&client.pools().await?, |pools| list(pools)),
            Self::Set {
                name,
                selector,
                max_unavailable,
                max_failures,
                drain,
                force,
                delete_emptydir_data,
                canaries,
                window,
                no_windows,
                soak,
                require_approval,
            } => {
                let windows = window.or(no_windows.then(Vec::new));
                let request = PoolRequest {
                    selector,
                    max_unavailable,
                    max_failures,
                    drain,
                    force,
                    delete_emptydir_data,
                    canaries,
                    windows,
                    soak,
                    require_approval,
                };
                let view = client.set_pool(&name, &request).await?;
                output.print(&view, |view| list(std::slice::from_ref(view)))
            }
            Self::Delete { name } => say(client.delete_pool(&name).await?, "deleted"),
            Self::Pause { name, reason } => say(client.pause_pool(&name, reason).await?, "paused"),
            Self::Resume { name: None, .. } => {
                let mut resumed = Vec::new();
                for PoolView { pool, .. } in client.pools().await? {
                    if pool.pause.is_some_and(|pause| pause.by == Pause::BY_RESTORE) {
                        resumed.push(client.resume_pool(&pool.name).await?);
                    }
                }
                output.print(&resumed, |pools| list(pools))
            }
            Self::Resume { name: Some(name), .. } => {
                let view = client.resume_pool(&name).await?;
                let what = match (&view.pool.paused_by_object, view.paused) {
                    (Some(_), _) => "resumed here, but its object on the hub cluster is still paused",
                    (None, true) => "resumed here, but its MachineConfigPool is still paused",
                    (None, false) => "resumed",
                };
                say(view, what)
            }
        }
        .map(|()| Exit::Done)
    }
}

fn drain(pool: &Pool) -> String {
    let parts = [
        Some(if pool.drain { "yes" } else { "no" }),
        pool.eviction.force.then_some("force"),
        pool.eviction.delete_emptydir_data.then_some("delete-emptydir-data"),
    ];
    joined(parts.into_iter().flatten())
}

fn pacing(pool: &Pool) -> String {
    let parts = [
        pool.require_approval.then(|| "approval".into()),
        (pool.canaries > 0).then(|| format!("canaries {}", pool.canaries)),
        (!pool.soak.is_zero()).then(|| format!("soak {}", humantime::format_duration(pool.soak))),
    ];
    joined(parts.into_iter().flatten().chain(pool.windows.iter().map(ToString::to_string)))
}

fn list(pools: &[PoolView]) -> String {
    let pause = |pause: &Pause| {
        let why = pause.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        format!("by {} since {:.0}{why}", pause.by, pause.at)
    };
    let row = |PoolView { pool, nodes, unavailable, owner, .. }: &PoolView| {
        vec![
            pool.name.to_string(),
            or_dash(
                Some(pool.selector.to_string())
                    .filter(|it| !it.is_empty())
                    .or(pool.cluster.as_ref().map(|_| "from its cluster".into())),
            ),
            nodes.to_string(),
            unavailable.to_string(),
            pool.max_unavailable.to_string(),
            pool.max_failures.to_string(),
            drain(pool),
            or_dash(Some(pacing(pool)).filter(|it| !it.is_empty())),
            or_dash(
                (pool.pause.as_ref().map(pause))
                    .or(pool.paused_by_object.as_ref().map(|object| format!("by {object}")))
                    .or(pool.paused_in_cluster.then(|| "in its cluster".into())),
            ),
            or_dash(owner.as_ref()),
        ]
    };
    table(
        [
            "name",
            "selector",
            "nodes",
            "unavailable",
            "max unavailable",
            "max failures",
            "drain",
            "pacing",
            "paused",
            "owner",
        ],
        pools.iter().map(row),
    )
}
