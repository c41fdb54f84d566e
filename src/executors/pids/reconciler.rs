//! Keeps the kubelet's files and the running pods at the PID limit that the journal holds.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use sluice_api::kinds::pids::{PidLimit, PidsFacts, PidsMax, PidsUsage};
use sluice_host::cgroups::{Hierarchy, PodWatch};
use sluice_host::systemd::Systemd;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::kubelet::{self, Kubelet};
use super::pods;
use crate::journal::pids::{KubeletRun, PendingLimit, PidsRecord};
use crate::journal::{Entry, Journal};

/// Usage is cached, since reading every cgroup of a full node costs too much for each report.
const USAGE_LIFE: Duration = Duration::from_mins(5);
/// A busy systemd must not hold up a report, which may be what stops an undo timer.
const REPORT_TIMEOUT: Duration = Duration::from_secs(2);
/// Passes are this far apart, since each reads every pod and a kubelet may not restart for months.
const HEALTHY_POLL: Duration = Duration::from_secs(30);
pub const RETRY_POLL: Duration = Duration::from_secs(1);

pub struct PidsReconciler {
    pub root: PathBuf,
    pub journal: Arc<Journal>,
    usage: Mutex<Option<(Instant, PidsUsage)>>,
    /// The platform's limit and the loaded limit are kept from the last read, in case systemd is slow to answer.
    last_limits: Mutex<Option<(PidsMax, Option<PidsMax>)>>,
    /// This says why the last pass failed.
    failure: Mutex<Option<String>>,
    /// This lock is held while the host is changed.
    state: Mutex<ReconcileState>,
}

/// One pass leaves this state for the next.
#[derive(Default)]
struct ReconcileState {
    failed_start: Option<u64>,
    is_reloaded: bool,
}

pub struct ReconciledLimits {
    target: PidsMax,
    /// A kubelet that is not running has loaded no limit.
    loaded: Option<PidsMax>,
}

impl PidsReconciler {
    pub fn new(root: PathBuf, journal: Arc<Journal>) -> Self {
        Self {
            root,
            journal,
            usage: Mutex::default(),
            last_limits: Mutex::default(),
            failure: Mutex::default(),
            state: Mutex::default(),
        }
    }

    /// The next facts will be read afresh.
    pub async fn forget_usage(&self) {
        self.usage.lock().await.take();
    }

    pub async fn facts(&self) -> PidsFacts {
        self.facts_within(REPORT_TIMEOUT).await
    }

    pub async fn facts_within(&self, patience: Duration) -> PidsFacts {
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
            let is_unknown = Hierarchy::of(&self.root).is_under_cgroupfs_driver();
            anyhow::ensure!(!is_unknown, "the kubelet uses the cgroupfs driver, and Sluice needs systemd's");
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
        let Some(started_at) = kubelet.started_at() else { return Ok(None) };
        let boot_id = sluice_os::boot_id(&self.root)?;
        Ok(Some(
            match record.run.as_ref().filter(|run| run.boot_id == boot_id && run.started_at == started_at) {
                Some(known) => known.clone(),
                None => KubeletRun { boot_id, started_at, loaded: kubelet.loaded_limit()? },
            },
        ))
    }

    /// Journals the limit and puts it in force. With no limit, the node returns to the platform's.
    pub async fn apply(&self, limit: Option<PidLimit>) -> Result<()> {
        if limit.is_some() || self.journal.read().pids.is_some() {
            let _lock = self.state.lock().await;
            self.journal.update(|entry| {
                let record = entry.pids.get_or_insert_default();
                record.pending = Some(PendingLimit { previous: record.applied() });
                (record.limit, record.for_kubelet, record.swept) = (limit, limit, None);
            })?;
        }
        self.reconcile().await.map(drop)
    }

    /// Makes the kubelet's files and the running pods match the journal. With no PID record there is nothing to do.
    pub async fn reconcile(&self) -> Result<Option<ReconciledLimits>> {
        let mut state = self.state.lock().await;
        let result = self.reconcile_locked(&mut state).await;
        *self.failure.lock().await = result.as_ref().err().map(|error| format!("{error:#}"));
        result
    }

    async fn reconcile_locked(&self, state: &mut ReconcileState) -> Result<Option<ReconciledLimits>> {
        let ReconcileState { failed_start: last_failure, is_reloaded } = state;
        let Some(mut record) = self.journal.read().pids else { return Ok(None) };
        let systemd = Systemd::connect(&self.root).await?;
        let kubelet = Kubelet::inspect(&self.root, &systemd).await?;

        // One failed start can be bad luck, so the limit is withdrawn only after a second, or once systemd gives up.
        let failed = kubelet.failed_start().filter(|_| record.for_kubelet.is_some());
        let withdraws = failed
            .is_some_and(|start| kubelet.has_failed() || last_failure.is_some_and(|last| last != start));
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
        if withdraws && kubelet.has_failed() {
            systemd.reset_and_start(kubelet::UNIT).await?;
        }

        let target = record.limit.map_or_else(|| kubelet.platform_limit(), |limit| Ok(limit.into()))?;
        // Pods are set once more after the kubelet has loaded the limit. From then on the kubelet alone sets them.
        if loaded != Some(target) || record.swept != Some(target) {
            pods::set_limit(&self.root, target).await?;
        }
        let is_configured = configured?;
        if record.pending.take().is_some() && record.limit.is_some() {
            let pods = Hierarchy::of(&self.root).pods();
            let is_enforced = pods.is_empty() || pods.iter().any(|pod| pod.limit().is_some());
            ensure!(is_enforced, "pods' cgroups have no pids controller, so no limit can take effect");
        }
        record.swept = Some(target).filter(|_| loaded == Some(target));
        let is_over = record.limit.is_none() && record.swept.is_some() && is_configured;
        self.journal.update(|entry| entry.pids = Some(record).filter(|_| !is_over))?;
        Ok(Some(ReconciledLimits { target, loaded }))
    }

    /// Corrects new pods until the kubelet has loaded the limit, and watches over the kubelet's starts.
    pub async fn keep_in_force(&self) -> Result<()> {
        let (mut journal, mut watch, mut last_error) = (self.journal.watch(), None, None);
        loop {
            if self.journal.read().pids.is_none() {
                watch = None;
                journal.wait_for(|entry| entry.pids.is_some()).await?;
            }
            let error = self.reconcile_and_watch(&mut watch).await.err().map(|error| format!("{error:#}"));
            if let Some(error) = &error {
                if last_error.as_ref() != Some(error) {
                    tracing::warn!("cannot keep the pod PID limit as ordered, and will try again: {error}");
                }
                sleep(RETRY_POLL).await;
            }
            last_error = error;
        }
    }

    /// Reconciles once, and then corrects new pods until the next pass is due.
    async fn reconcile_and_watch(&self, watch: &mut Option<PodWatch>) -> Result<()> {
        let mut journal = self.journal.watch();
        let limit = self.journal.read().pids.map(|record| record.limit);
        let Some(ReconciledLimits { target, loaded }) = self.reconcile().await? else { return Ok(()) };
        let next_at = Instant::now() + if loaded.is_some() { HEALTHY_POLL } else { RETRY_POLL };
        if loaded == Some(target) {
            *watch = None;
        } else if watch.is_none() {
            *watch = Some(PodWatch::open()?);
        }
        loop {
            let is_replaced = |entry: &Entry| entry.pids.as_ref().map(|record| record.limit) != limit;
            if let Some(watch) = watch {
                let _lock = self.state.lock().await;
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
