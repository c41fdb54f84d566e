//! Each simulated node has its own key and connection, and speaks the real protocol through the agent's client.
//! A step only waits, and then changes the facts that the node reports.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use nix::sched::{CloneFlags, setns};
use rcgen::CertificateParams;
use serde_json::json;
use sluice_api::kinds::mtu::MtuStep;
use sluice_api::kinds::upgrade::{UpgradeState, Verb};
use sluice_api::kinds::{Action, Facts};
use sluice_api::protocol::{EnrolReply, EnrolRequest, Order, Report, StepState, SyncRequest};
use sluice_client::backoff::{Backoff, QUICK_STEP};
use sluice_client::{Client, Credentials, Endpoint, new_key};
use tokio::sync::{Semaphore, oneshot, watch};
use tokio::time::{sleep, timeout};

/// A script takes the node's number, the step's name and how often the node has tried that step before.
/// It returns how long the step takes, and why it fails if it does.
pub type Script = Box<dyn Fn(usize, &str, usize) -> (Duration, Option<String>) + Send + Sync>;

pub struct SimulationSpec {
    pub coordinators: Vec<String>,
    pub ca: String,
    /// The tokens are keyed by the labels that they give.
    pub tokens: BTreeMap<String, String>,
    /// Each node is given as CLUSTER/NAME, with its labels and its MTU.
    pub nodes: Vec<(String, String, u32)>,
    pub script: Script,
    /// Every trial of this seed image fails.
    pub bad_image: Option<String>,
}

/// This records one run of a step, as its node saw it.
#[derive(Debug, Clone)]
pub struct StepRun {
    pub node: usize,
    pub rollout: u64,
    pub step: String,
    pub disruptive: bool,
    pub action: serde_json::Value,
    pub started: Instant,
    pub ended: Option<Instant>,
    pub failed: bool,
}

#[derive(Default)]
pub struct Ledger {
    /// The steps are in the order in which they started.
    pub work: Vec<StepRun>,
    /// This counts the nodes whose last exchange with the coordinator worked.
    pub connected: usize,
    /// This counts the replies that told a node to come back later.
    pub rests: usize,
    /// These lines name orders that an agent would have refused, and nodes that gave up.
    pub faults: Vec<String>,
}

#[derive(Clone, Default)]
pub struct Controls {
    /// No step ends while this is set.
    pub holds_steps: bool,
    /// These nodes neither report nor take orders.
    pub silent: Vec<usize>,
}

struct Shared {
    spec: SimulationSpec,
    ledger: Mutex<Ledger>,
    controls: watch::Sender<Controls>,
    enrolling: Semaphore,
}

pub struct Simulation {
    shared: Arc<Shared>,
    thread: Option<(oneshot::Sender<()>, JoinHandle<Result<()>>)>,
}

impl Shared {
    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn until(&self, holds: impl FnMut(&Controls) -> bool) {
        drop(self.controls.subscribe().wait_for(holds).await);
    }
}

impl Simulation {
    /// All nodes share one thread, in the namespace if one is given.
    pub fn start(namespace: Option<&File>, spec: SimulationSpec) -> Result<Self> {
        let (controls, enrolling) = (watch::Sender::default(), Semaphore::new(32));
        let shared = Arc::new(Shared { spec, ledger: Mutex::default(), controls, enrolling });
        let (namespace, own, (stop, stopped)) =
            (namespace.map(File::try_clone).transpose()?, shared.clone(), oneshot::channel());
        let thread = std::thread::spawn(move || {
            namespace.map(|it| setns(it, CloneFlags::CLONE_NEWNET)).transpose()?;
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            for number in 0..own.spec.nodes.len() {
                let shared = own.clone();
                runtime.spawn(async move {
                    if let Err(error) = run(&shared, number).await {
                        shared.ledger().faults.push(format!("node {number}: {error:#}"));
                    }
                });
            }
            Ok(runtime.block_on(stopped)?)
        });
        Ok(Self { shared, thread: Some((stop, thread)) })
    }

    pub fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.shared.ledger()
    }

    pub fn control(&self, change: impl FnOnce(&mut Controls)) {
        self.shared.controls.send_modify(change);
    }
}

impl Drop for Simulation {
    fn drop(&mut self) {
        // A thread that has failed already has nothing left to stop.
        drop(self.thread.take().map(|(stop, thread)| (stop.send(()), thread.join())));
    }
}

/// These facts are about as large as a single-node cluster's.
fn first_facts(id: &str, mtu: u32) -> Result<Facts> {
    let link = |name, layer, mtu| json!({"name": name, "layer": layer, "mtu": mtu, "max_mtu": 9702});
    let pod =
        |at: u32| json!({"pod": format!("{at:036}"), "current": 400 - at, "limit": 4096, "refused_forks": 0});
    let arguments: Vec<String> = (0..20).map(|at| format!("kernel.argument_{at}=value")).collect();
    Ok(serde_json::from_value(json!({
        "agent_version": env!("CARGO_PKG_VERSION"),
        "boot_id": id,
        "host": {"cgroup_version": 2, "kernel_arguments": arguments},
        "network": {
            "interfaces": [link("eth0", "nic", mtu), link("vx0", "tunnel", 1400), link("cni0", "bridge", 1400)],
            "pods": [{"mtu": 1400, "count": 110}],
            "addresses": {"machine": ["192.0.2.1"], "overlay": ["198.18.0.1"]},
            "overhead": 50,
        },
        "pids": {"platform": 4096, "loaded": 4096, "pods": 110, "busiest": Vec::from_iter((0..5).map(pod))},
        "upgrade": {"booted": "rhcos"},
    }))?)
}

fn carry_out(facts: &mut Facts, action: &Action, failure: Option<&String>) {
    match (action, failure) {
        (Action::Upgrade(action), _) => {
            let upgrade = &mut facts.upgrade;
            upgrade.state = match (action.verb, failure) {
                (Verb::Prep, None) => UpgradeState::Prepared,
                (Verb::Prep, Some(_)) => UpgradeState::PrepFailed,
                (Verb::Start, None) => UpgradeState::Upgraded,
                (Verb::Start, Some(_)) => UpgradeState::FellBack,
                (Verb::Rollback, None) => UpgradeState::RolledBack,
                (Verb::Finalize | Verb::Abort, None) => UpgradeState::Idle,
                (Verb::Withdraw, None) if upgrade.state == UpgradeState::Prepared => UpgradeState::Idle,
                _ => upgrade.state,
            };
            (upgrade.stage, upgrade.reason) = (upgrade.state.stage(), failure.cloned());
            upgrade.target = action.target.clone().or(upgrade.target.take());
            if upgrade.state == UpgradeState::Upgraded {
                upgrade.booted = upgrade.target.as_ref().map(|target| target.stateroot());
            }
        }
        (Action::Pids(action), None) => facts.pids.wanted = action.limit,
        (Action::Mtu(action), None) => {
            let network = &mut facts.network;
            match action.step {
                MtuStep::Clamp => network.clamp = action.clamp.clone(),
                MtuStep::Release => network.clamp.clear(),
                _ => (),
            }
            for link in &mut network.interfaces {
                let size = match action.step {
                    MtuStep::Resize => action.to.get(&link.layer.network()).map(|mtu| mtu.get()),
                    MtuStep::Restore => action.clamp.get(&link.layer.network()).copied(),
                    _ => None,
                };
                link.mtu = size.unwrap_or(link.mtu);
            }
        }
        _ => (),
    }
}

async fn enrol(shared: &Shared, number: usize) -> Result<Client> {
    let (spec, _turn) = (&shared.spec, shared.enrolling.acquire().await?);
    let endpoints = spec.coordinators.iter().cloned().map(Endpoint::try_from);
    let endpoints = endpoints.collect::<Result<Vec<_>, _>>().map_err(|error| anyhow!(error))?;
    let (key, (id, labels, _)) = (new_key()?, &spec.nodes[number]);
    let request = EnrolRequest {
        node: id.parse().map_err(|error: String| anyhow!(error))?,
        csr: CertificateParams::default().serialize_request(&key)?.pem()?,
        labels: labels.parse().map_err(|error: String| anyhow!(error))?,
        token: spec.tokens.get(labels).cloned(),
    };
    let (anonymous, mut backoff) = (
        Client::new(endpoints.clone(), &spec.ca, None, &Default::default())?.without_retries(),
        Backoff::default(),
    );
    loop {
        match anonymous.enrol(&request).await {
            Ok(EnrolReply::Enrolled { certificate }) => {
                let credentials = Credentials { certificate: &certificate, key: &key.serialize_pem() };
                return Client::new(endpoints, &spec.ca, Some(credentials), &Default::default())
                    .map(Client::without_retries);
            }
            Ok(EnrolReply::Pending { reason }) => bail!(reason),
            Err(error) if sluice_client::is_permanent(&error) => return Err(error),
            Err(_) => sleep(backoff.pause(false)).await,
        }
    }
}

/// As in the agent, the sync loop and the running step share only the node's report.
async fn run(shared: &Shared, number: usize) -> Result<()> {
    let (id, _, mtu) = &shared.spec.nodes[number];
    let client = enrol(shared, number).await?;
    let report = watch::Sender::new(Report {
        generation: 0,
        step: None,
        note: None,
        facts: first_facts(id, *mtu)?.into(),
    });
    let order = watch::Sender::new(None);
    tokio::select! {
        result = sync_loop(shared, number, &client, &report, &order) => result,
        result = work(shared, number, &report, order.subscribe()) => result,
    }
}

async fn work(
    shared: &Shared,
    node: usize,
    report: &watch::Sender<Report>,
    mut orders: watch::Receiver<Option<Order>>,
) -> Result<()> {
    let mut tried: Vec<String> = Vec::new();
    loop {
        orders.changed().await?;
        let Some(Order { rollout, step, action, disruptive, revert_after, .. }) = orders.borrow().clone()
        else {
            continue;
        };
        let (takes, failure) =
            (shared.spec.script)(node, &step, tried.iter().filter(|it| **it == step).count());
        let image = report.borrow().facts.upgrade.target.as_ref().map(|target| target.image.to_string());
        let is_bad = step == "start" && image.is_some() && image == shared.spec.bad_image;
        let failure = failure
            .or(is_bad
                .then(|| "its cluster did not become healthy, so it fell back to the old stateroot".into()));
        tried.push(step.clone());
        let (started, failed) = (Instant::now(), failure.is_some());
        let entry =
            StepRun { node, rollout, step, disruptive, action: json!(action), started, ended: None, failed };
        let at = {
            let mut ledger = shared.ledger();
            ledger.work.push(entry);
            ledger.work.len() - 1
        };
        sleep(takes).await;
        shared.until(|controls| !controls.holds_steps).await;
        shared.ledger().work[at].ended = Some(Instant::now());
        report.send_modify(|report| {
            carry_out(Arc::make_mut(&mut report.facts), &action, failure.as_ref());
            let done = if revert_after.is_some() { StepState::Armed } else { StepState::Done };
            report.step = Some(failure.map_or(done, |reason| StepState::Failed { reason }));
        });
    }
}

async fn sync_loop(
    shared: &Shared,
    number: usize,
    client: &Client,
    record: &watch::Sender<Report>,
    orders: &watch::Sender<Option<Order>>,
) -> Result<()> {
    let (mut changes, mut backoff, mut is_connected) = (record.subscribe(), Backoff::default(), false);
    let session = fastrand::u32(..);
    for sequence in 1.. {
        shared.until(|controls| !controls.silent.contains(&number)).await;
        let report = changes.borrow_and_update().clone();
        let (is_armed, is_running) =
            (report.step == Some(StepState::Armed), report.step == Some(StepState::Running));
        let request =
            SyncRequest { session, sequence, wait: is_connected && !is_armed, can_rest: true, report };
        let sent_at = Instant::now();
        let reply = tokio::select! {
            biased;
            reply = client.sync(&request) => reply,
            _ = changes.changed() => continue,
            () = shared.until(|controls| controls.silent.contains(&number)) => continue,
        };
        if reply.is_ok() != is_connected {
            is_connected = !is_connected;
            let mut ledger = shared.ledger();
            ledger.connected = if is_connected { ledger.connected + 1 } else { ledger.connected - 1 };
        }
        let Ok(reply) = reply else {
            sleep(backoff.pause(is_armed)).await;
            continue;
        };
        backoff.end();
        if is_armed && reply.acknowledged == Some(request.report.generation) {
            record.send_modify(|report| report.step = Some(StepState::Done));
        }
        match (reply.order, reply.come_back_in) {
            (Some(order), _) if order.generation <= request.report.generation || is_running || is_armed => {
                bail!("it was sent order {} after order {}", order.generation, request.report.generation)
            }
            (Some(order), _) if sent_at.elapsed() <= reply.start_within => {
                record.send_modify(|it| {
                    (it.generation, it.step) = (order.generation, Some(StepState::Running))
                });
                orders.send_replace(Some(order));
                drop(timeout(QUICK_STEP, changes.wait_for(|it| it.step != Some(StepState::Running))).await);
            }
            (_, Some(rest)) => {
                shared.ledger().rests += 1;
                drop(timeout(rest, changes.changed()).await);
            }
            _ => (),
        }
    }
    Ok(())
}
