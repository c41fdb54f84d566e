//! This rig runs real coordinators, each in a network namespace of its own, with simulated nodes in the lab's hub.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::cli::Cli;
use crate::etcd::Etcd;
use crate::lab::simulated::{self, Script, Simulation, StepRun};
use crate::lab::{self, Lab, Process, SMALL, exec, send_signal, spawn, within};
use crate::paths::{sluice, tempdir_on_disk};
use crate::wait::until;
use crate::wait::until_within;

pub const ADDRESSES: [&str; 2] = ["192.0.2.1:7443", "192.0.2.2:7443"];
pub const PREP: &str = "upgrade prep --image registry.example.com/seed:1 --version 4.19.3 --yes";

/// Thousands of simulated nodes take longer to enrol, or to begin a step, than anything else that a test waits for.
const FLEET_TIMEOUT: Duration = Duration::from_mins(5);

pub struct Fleet {
    pub simulation: Option<Simulation>,
    pub coordinators: [Option<Process>; 2],
    pub etcd: Option<Etcd>,
    /// Coordinators are started with these further flags.
    pub flags: String,
    /// Simulated nodes connect from this node of the lab, or else from the hub.
    pub nodes_at: Option<usize>,
    pub lab: Lab,
    _dir: tempfile::TempDir,
}

/// Describes single-node clusters for `enrol`. `labels` is called with each node's number.
pub fn snos(count: usize, labels: impl Fn(usize) -> String) -> Vec<(String, String, u32)> {
    (0..count).map(|number| (format!("site-{number:05}/sno"), labels(number), 1500)).collect()
}

pub fn instant_steps() -> Script {
    Box::new(|_, _, _| (Duration::ZERO, None))
}

/// Returns the largest number of these steps that ran at the same time, by the nodes' own clocks.
pub fn most_at_once<'a>(work: impl IntoIterator<Item = &'a StepRun>) -> usize {
    let now = Instant::now();
    let mut edges: Vec<(Instant, isize)> =
        work.into_iter().flat_map(|it| [(it.started, 1), (it.ended.unwrap_or(now), -1)]).collect();
    edges.sort();
    let counts = edges.iter().scan(0, |count, (_, change)| {
        *count += change;
        Some(*count)
    });
    counts.max().unwrap_or(0).cast_unsigned()
}

impl Drop for Fleet {
    fn drop(&mut self) {
        for at in (0..2).filter(|_| std::thread::panicking()) {
            let log = self.log(at);
            let lines: Vec<&str> = log.lines().filter(|line| !line.contains(" node ")).collect();
            eprintln!("--- coordinator {at}\n{}", lines[lines.len().saturating_sub(30)..].join("\n"));
        }
    }
}

impl Cli for Fleet {
    fn cli(&self, arguments: &str) -> Command {
        self.command(sluice(), arguments)
    }
}

impl Fleet {
    /// Builds the network and writes the coordinators' configuration, and starts no process.
    pub fn build(config: &str) -> Self {
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
        setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
        let dir = tempdir_on_disk();
        let lab = lab::build(dir.path(), 3, 0, SMALL);
        fs::write(lab.dir.join("coordinator.toml"), config).unwrap();
        // Every simulated node connects from the hub's one address.
        let ports = "cd /proc/sys/net/ipv4; echo 4096 65535 >ip_local_port_range; echo 1 >tcp_tw_reuse";
        assert!(Lab::command(&lab.hub, "sh").unwrap().args(["-ec", ports]).status().unwrap().success());
        Self {
            simulation: None,
            coordinators: Default::default(),
            etcd: None,
            flags: String::new(),
            nodes_at: None,
            lab,
            _dir: dir,
        }
    }

    pub fn on_sqlite(config: &str) -> Self {
        let mut fleet = Self::build(config);
        fleet.start_coordinator(0);
        fleet.until_active(0);
        fleet
    }

    /// Starts etcd, and has coordinators use it from now on.
    pub fn add_etcd(&mut self, quota_mib: usize) {
        self.etcd = Some(Etcd::start(&self.lab, quota_mib));
        let path = self.path("coordinator.toml");
        let peers = json!(ADDRESSES.map(|address| format!("https://{address}")));
        fs::write(
            &path,
            format!("{}\npeers = {peers}\n{}", fs::read_to_string(&path).unwrap(), Etcd::config()),
        )
        .unwrap();
    }

    /// Starts etcd and two coordinators. Coordinator 0 is active, and coordinator 1 stands by.
    pub fn on_etcd(quota_mib: usize) -> Self {
        let mut fleet = Self::build("");
        fleet.add_etcd(quota_mib);
        fleet.start_coordinator(0);
        fleet.until_active(0);
        fleet.copy_secrets_key("c0", "c1");
        fleet.start_coordinator(1);
        fleet.until_logged(1, "standing by");
        fleet
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.lab.dir.join(name)
    }

    pub fn start_coordinator(&mut self, at: usize) {
        let log = File::create(self.path(&format!("c{at}.log"))).unwrap();
        let arguments = format!(
            "coordinator --listen {} --metrics-listen 192.0.2.{}:9443 --state-dir c{at} --config coordinator.toml",
            ADDRESSES[at],
            at + 1
        );
        let mut command = Lab::command(&self.lab.nodes[at].host.namespace, sluice()).unwrap();
        command.current_dir(&self.lab.dir).args(arguments.split(' ')).args(self.flags.split_whitespace());
        self.coordinators[at] = Some(spawn(&mut command, log));
    }

    /// Moves coordinator 0's state folder to `lost`, restores the backup in its place, and starts the coordinator
    /// again.
    pub fn restore(&mut self, backup: &str) {
        self.coordinators[0] = None;
        fs::rename(self.path("c0"), self.path("lost")).unwrap();
        self.copy_secrets_key("lost", "c0");
        self.ok(&format!("restore {backup} --state-dir c0"));
        self.start_coordinator(0);
        self.until_active(0);
    }

    /// Returns the flag that selects a second person, since whoever starts a rollout cannot approve it.
    pub fn as_approver(&self) -> &'static str {
        if !self.path("approver.toml").exists() {
            self.ok("context create approver --role approver");
        }
        "--context approver.toml"
    }

    pub fn copy_secrets_key(&self, from: &str, to: &str) {
        fs::create_dir_all(self.path(to)).unwrap();
        fs::copy(self.path(from).join("secrets.key"), self.path(to).join("secrets.key")).unwrap();
    }

    pub fn pid(&self, at: usize) -> u32 {
        self.coordinators[at].as_ref().unwrap().0.id()
    }

    pub fn signal(&self, at: usize, signal: Signal) {
        send_signal(self.pid(at), signal);
    }

    /// Takes a coordinator's link down. As in a power cut, none of its connections is closed.
    pub fn cut_off(&self, at: usize) {
        exec(&self.lab.nodes[at].host.namespace, "ip link set eth0 down");
    }

    pub fn log(&self, at: usize) -> String {
        fs::read_to_string(self.path(&format!("c{at}.log"))).unwrap_or_default()
    }

    #[track_caller]
    pub fn until_logged(&self, at: usize, words: &str) {
        until(&format!("coordinator {at} has logged {words:?}"), || self.log(at).contains(words));
    }

    #[track_caller]
    pub fn until_active(&self, at: usize) {
        self.until_logged(at, "listening on");
    }

    /// Builds a command that runs in the hub and the lab's folder, with coordinator 0's admin context. Arguments are
    /// split at spaces, and `~` stands for a space within one.
    pub fn command(&self, program: impl AsRef<OsStr>, arguments: &str) -> Command {
        let mut command = Lab::command(&self.lab.hub, program).unwrap();
        command.current_dir(&self.lab.dir).env("SLUICE_CONTEXT", "c0/admin.toml").env("no_proxy", "*");
        command.args(arguments.split_whitespace().map(|word| word.replace('~', " ")));
        command
    }

    /// Starts and enrols simulated nodes that know the addresses of the first `coordinators` coordinators.
    pub fn enrol_with(&mut self, coordinators: usize, nodes: Vec<(String, String, u32)>, script: Script) {
        let count = nodes.len();
        let token =
            |labels: &String| self.ok(&format!("token create --cluster * --label={labels}")).trim().into();
        let labels = BTreeSet::from_iter(nodes.iter().map(|(_, labels, _)| labels));
        let spec = simulated::SimulationSpec {
            coordinators: ADDRESSES[..coordinators]
                .iter()
                .map(|address| format!("https://{address}"))
                .collect(),
            ca: fs::read_to_string(self.path("c0/ca.crt")).unwrap(),
            tokens: labels.into_iter().map(|labels| (labels.clone(), token(labels))).collect(),
            nodes,
            script,
            bad_image: None,
        };
        let namespace = self.nodes_at.map_or(&self.lab.hub, |at| &self.lab.nodes[at].host.namespace);
        self.simulation = Some(Simulation::start(Some(namespace), spec).unwrap());
        self.until_connected(count);
    }

    pub fn enrol(&mut self, nodes: Vec<(String, String, u32)>, script: Script) {
        self.enrol_with(1 + usize::from(self.etcd.is_some()), nodes, script);
    }

    pub fn nodes(&self) -> &Simulation {
        self.simulation.as_ref().unwrap()
    }

    #[track_caller]
    pub fn until_connected(&self, count: usize) {
        until_within(FLEET_TIMEOUT, &format!("{count} nodes are in touch"), || {
            let ledger = self.nodes().ledger();
            assert_eq!(ledger.faults.first(), None);
            ledger.connected == count
        });
    }

    pub fn work(&self, step: &str) -> Vec<StepRun> {
        self.nodes().ledger().work.iter().filter(|work| work.step == step).cloned().collect()
    }

    #[track_caller]
    pub fn until_begun(&self, step: &str, count: usize) {
        let begun = || self.nodes().ledger().work.iter().filter(|work| work.step == step).count();
        until_within(FLEET_TIMEOUT, &format!("{count} nodes have begun {step}"), || begun() >= count);
    }

    /// Asserts, by the nodes' own records, that each node ran the step once, and that no more than `limit` ran it
    /// together.
    #[track_caller]
    pub fn assert_each_ran_once(&self, step: &str, nodes: usize, limit: usize) {
        let (work, mut runs) = (self.work(step), BTreeMap::<usize, usize>::new());
        work.iter().for_each(|work| *runs.entry(work.node).or_default() += 1);
        assert_eq!((runs.len(), work.len()), (nodes, nodes), "an order was lost or run twice");
        assert!(most_at_once(&work) <= limit, "{} nodes were disrupted together", most_at_once(&work));
        assert_eq!(self.nodes().ledger().faults.first(), None);
    }

    /// Runs the suite that every store must pass on the store that `coordinator.toml` names.
    pub fn check_store(&self) {
        let (dir, config) = (self.path("c0"), self.path("coordinator.toml"));
        within(&self.lab.hub, || sluice_coordinator::check_store(&dir, Some(&config)).unwrap());
    }

    pub fn metrics(&self, at: usize) -> String {
        let output =
            self.command("curl", &format!("-s http://192.0.2.{}:9443/metrics", at + 1)).output().unwrap();
        String::from_utf8(output.stdout).unwrap()
    }

    pub fn metric(&self, at: usize, name: &str) -> Option<f64> {
        self.metrics(at).lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
    }
}
