//! The PID limit on a node. A step writes what is wanted to the journal, and one routine keeps the host to it.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use sluice_api::kinds::pids::{PidsAction, PidsFacts, PidsMax, PidsStep, PidsUsage, check};
use sluice_api::name::NodeId;
use sluice_api::protocol::{Order, StepState};
use sluice_host::cgroups::{Hierarchy, PodWatch};
use sluice_host::systemd::Systemd;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::kubelet::{self, Kubelet};
use super::pods;
use crate::journal::{Entry, Journal, KubeletRun, PendingLimit, PidsRecord};

/// Reading every cgroup of a full node is too dear to do for each report.
const USAGE_LIFE: Duration = Duration::from_mins(5);
/// A busy systemd must not hold up a report, which may be what stops an undo timer.
const REPORT_PATIENCE: Duration = Duration::from_secs(2);
/// Each pass reads every pod, and a node may run for months before its kubelet restarts.
const HEALTHY_POLL: Duration = Duration::from_secs(30);
const TROUBLED_POLL: Duration = Duration::from_secs(1);
const KUBELET_START: Duration = Duration::from_mins(15);
/// If the node is still up by then, it is not going to reboot.
const SHUTDOWN: Duration = Duration::from_mins(20);

pub struct NodePids {
    root: PathBuf,
    journal: Arc<Journal>,
    usage: Mutex<Option<(Instant, PidsUsage)>>,
    /// The platform's limit and the loaded one, as they were last read.
    last_limits: Mutex<Option<(PidsMax, Option<PidsMax>)>>,
    /// Why the last pass failed.
    failure: Mutex<Option<String>>,
    /// Held while the host is changed.
    turn: Mutex<Turn>,
}

/// What one pass leaves for the next.
#[derive(Default)]
struct Turn {
    failed_start: Option<u64>,
    is_reloaded: bool,
}

/// How things stand after a pass.
struct Standing {
    target: PidsMax,
    /// Absent while the kubelet is not running.
    loaded: Option<PidsMax>,
}

impl NodePids {
    pub fn new(root: PathBuf, journal: Arc<Journal>) -> Self {
        Self {
            root,
            journal,
            usage: Mutex::default(),
            last_limits: Mutex::default(),
            failure: Mutex::default(),
            turn: Mutex::default(),
        }
    }

    /// The next facts will be read afresh.
    pub async fn forget_usage(&self) {
        self.usage.lock().await.take();
    }

    pub async fn facts(&self) -> PidsFacts {
        self.facts_within(REPORT_PATIENCE).await
    }

    async fn facts_within(&self, patience: Duration) -> PidsFacts {
        let mut cached = self.usage.lock().await;
        cached.take_if(|(read_at, _)| read_at.elapsed() > USAGE_LIFE);
        let usage = cached.get_or_insert_with(|| (Instant::now(), pods::usage(&self.root))).1.clone();
        drop(cached);
        let record = self.journal.read().pids.unwrap_or_default();
        let unread = record.pending.map(|_| "it has not been read back yet".into());
        let facts = PidsFacts {
            wanted: record.applied(),
            failure: self.failure.lock().await.clone().or(unread),
            withdrawn: record.for_kubelet != record.limit,
            usage,
            ..Default::default()
        };
        let read = async {
            let kubelet = Kubelet::inspect(&self.root, &Systemd::connect(&self.root).await?).await?;
            let run = if kubelet.is_running() { self.current_run(&kubelet, &record)? } else { None };
            let limits = (kubelet.platform_limit()?, run.map(|run| run.loaded));
            anyhow::Ok(*self.last_limits.lock().await.insert(limits))
        };
        let limits = match timeout(patience, read).await {
            Ok(limits) => limits,
            Err(_) => self.last_limits.lock().await.context("systemd is slow to answer"),
        };
        match limits {
            Ok((platform, loaded)) => PidsFacts { platform: Some(platform), loaded, ..facts },
            Err(error) => PidsFacts { problem: Some(format!("{error:#}")), ..facts },
        }
    }

    /// A node may not ask its kubelet what it has loaded. So that is read from its files, before Sluice changes them.
    fn current_run(&self, kubelet: &Kubelet, record: &PidsRecord) -> Result<Option<KubeletRun>> {
        let Some(started_at) = kubelet.run() else { return Ok(None) };
        let boot_id = sluice_os::boot_id(&self.root)?;
        Ok(Some(
            match record.run.as_ref().filter(|run| run.boot_id == boot_id && run.started_at == started_at) {
                Some(known) => known.clone(),
                None => KubeletRun { boot_id, started_at, loaded: kubelet.loaded_limit()? },
            },
        ))
    }

    pub async fn run(&self, node: &NodeId, order: &Order, action: &PidsAction) -> StepState {
        let result = match action.step {
            PidsStep::Apply => {
                self.forget_usage().await;
                if let Err(refusal) =
                    check::fits(node, &self.facts_within(Duration::MAX).await, action.limit, action.force)
                {
                    return StepState::Rejected { reason: refusal.to_string() };
                }
                self.apply(action).await
            }
            PidsStep::Reboot => self.reboot(order).await,
            PidsStep::Unknown => Err(anyhow!("this agent does not know the step; upgrade it")),
        };
        self.forget_usage().await;
        result.map_or_else(|error| StepState::Failed { reason: format!("{error:#}") }, |()| StepState::Done)
    }

    async fn apply(&self, action: &PidsAction) -> Result<()> {
        if action.limit.is_some() || self.journal.read().pids.is_some() {
            let _turn = self.turn.lock().await;
            self.journal.update(|entry| {
                let record = entry.pids.get_or_insert_default();
                record.pending = Some(PendingLimit { previous: record.applied() });
                (record.limit, record.for_kubelet, record.swept) = (action.limit, action.limit, None);
            })?;
        }
        self.pass().await.map(drop)
    }

    /// Runs twice: to ask for the reboot, and after it to wait for the kubelet.
    async fn reboot(&self, order: &Order) -> Result<()> {
        let boot_id = sluice_os::boot_id(&self.root)?;
        let asked_in = self.journal.read().reboot.filter(|(generation, _)| *generation == order.generation);
        if asked_in.is_none_or(|(_, asked_in)| asked_in == boot_id) {
            self.journal.update(|entry| entry.reboot = Some((order.generation, boot_id)))?;
            Systemd::connect(&self.root).await?.reboot().await?;
            sleep(SHUTDOWN).await;
            bail!("the node was asked to reboot, and has not");
        }
        let give_up_at = Instant::now() + KUBELET_START;
        loop {
            let facts = self.facts().await;
            match facts.loaded {
                Some(_) if facts.withdrawn => {
                    bail!("the kubelet would not start with the limit, and has its old configuration back")
                }
                Some(loaded) if Some(loaded) == facts.effective() => return self.pass().await.map(drop),
                Some(loaded) => bail!(
                    "the kubelet came back with a limit of {loaded}; check that Sluice's early-boot unit is enabled"
                ),
                None => ensure!(Instant::now() < give_up_at, "the kubelet has not started since the reboot"),
            }
            sleep(TROUBLED_POLL).await;
        }
    }

    /// For early boot: the override has to be in place before the kubelet starts.
    pub async fn restore(&self) -> Result<()> {
        self.pass().await.map(drop)
    }

    /// For uninstalling: the kubelet's files and the running pods go back to the platform's limit.
    pub async fn abandon(&self) -> Result<()> {
        self.journal.update_regardless(|entry| {
            if let Some(record) = &mut entry.pids {
                (record.limit, record.for_kubelet) = (None, None);
            }
        });
        self.restore().await
    }

    /// Makes the kubelet's files and the running pods match the journal. `None` when it asks nothing.
    async fn pass(&self) -> Result<Option<Standing>> {
        let mut turn = self.turn.lock().await;
        let standing = self.reconcile(&mut turn).await;
        *self.failure.lock().await = standing.as_ref().err().map(|error| format!("{error:#}"));
        standing
    }

    async fn reconcile(&self, turn: &mut Turn) -> Result<Option<Standing>> {
        let Turn { failed_start: last_failure, is_reloaded } = turn;
        let Some(mut record) = self.journal.read().pids else { return Ok(None) };
        let systemd = Systemd::connect(&self.root).await?;
        let kubelet = Kubelet::inspect(&self.root, &systemd).await?;

        // One failed start can be bad luck.
        let failed = kubelet.failed_start().filter(|_| record.for_kubelet.is_some());
        let withdraws = failed
            .is_some_and(|start| kubelet.is_given_up() || last_failure.is_some_and(|last| last != start));
        *last_failure = failed.or(last_failure.filter(|_| !kubelet.is_running())).filter(|_| !withdraws);
        if withdraws {
            tracing::error!("the kubelet does not start, so it gets its old configuration back");
            record.for_kubelet = record.proven.take().filter(|proven| Some(*proven) != record.for_kubelet);
        }
        let run = self.current_run(&kubelet, &record)?;
        let loaded = run.as_ref().filter(|_| kubelet.is_running()).map(|run| run.loaded);
        if record.for_kubelet.is_some_and(|limit| loaded == Some(limit.into())) {
            record.proven = record.for_kubelet;
        }
        record.run = run;
        self.journal.update_regardless(|entry| entry.pids = Some(record.clone()));
        // Pods get the limit even if the kubelet cannot.
        let configured = kubelet.configure(&systemd, record.for_kubelet, is_reloaded).await;
        if withdraws && kubelet.is_given_up() {
            systemd.revive(kubelet::UNIT).await?;
        }

        let target = record.limit.map_or_else(|| kubelet.platform_limit(), |limit| Ok(limit.into()))?;
        // One last sweep follows the kubelet's loading the limit. After that, pods are the kubelet's business again.
        if loaded != Some(target) || record.swept != Some(target) {
            pods::set_limit(&self.root, target).await?;
        }
        configured?;
        if record.pending.take().is_some() && record.limit.is_some() {
            let pods = Hierarchy::of(&self.root).pods();
            let is_enforced = pods.is_empty() || pods.iter().any(|pod| pod.limit().is_some());
            ensure!(is_enforced, "pods' cgroups have no pids controller, so no limit can take effect");
        }
        record.swept = Some(target).filter(|_| loaded == Some(target));
        let is_over = record.limit.is_none() && record.swept.is_some();
        self.journal.update(|entry| entry.pids = Some(record).filter(|_| !is_over))?;
        Ok(Some(Standing { target, loaded }))
    }

    /// Corrects new pods until the kubelet has loaded the limit, and watches over the kubelet's starts.
    pub async fn follow(&self) -> Result<()> {
        let (mut journal, mut watch, mut last_error) = (self.journal.watch(), None, None);
        loop {
            if self.journal.read().pids.is_none() {
                watch = None;
                journal.wait_for(|entry| entry.pids.is_some()).await?;
            }
            let error = self.round(&mut watch).await.err().map(|error| format!("{error:#}"));
            if let Some(error) = &error {
                if last_error.as_ref() != Some(error) {
                    tracing::warn!("cannot keep the pod PID limit as ordered, and will try again: {error}");
                }
                sleep(TROUBLED_POLL).await;
            }
            last_error = error;
        }
    }

    /// A pass, and then the time until the next is due.
    async fn round(&self, watch: &mut Option<PodWatch>) -> Result<()> {
        let mut journal = self.journal.watch();
        let limit = self.journal.read().pids.map(|record| record.limit);
        let Some(Standing { target, loaded }) = self.pass().await? else { return Ok(()) };
        let next_at = Instant::now() + if loaded.is_some() { HEALTHY_POLL } else { TROUBLED_POLL };
        if loaded == Some(target) {
            *watch = None;
        } else if watch.is_none() {
            *watch = Some(PodWatch::open()?);
        }
        loop {
            let is_replaced = |entry: &Entry| entry.pids.as_ref().map(|record| record.limit) != limit;
            if let Some(watch) = watch {
                let _turn = self.turn.lock().await;
                if is_replaced(&self.journal.read()) {
                    return Ok(());
                }
                watch.renew(&Hierarchy::of(&self.root))?;
                pods::set_limit(&self.root, target).await?;
            }
            let pod_changed = async {
                match watch {
                    Some(watch) => watch.changed().await,
                    None => std::future::pending().await,
                }
            };
            tokio::select! {
                result = pod_changed => result?,
                _ = journal.wait_for(is_replaced) => return Ok(()),
                () = sleep_until(next_at) => return Ok(()),
            }
        }
    }
}
