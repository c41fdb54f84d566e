//! This rig is a lab with real agents, and can step an MTU change through its phases. It reads the kernel's state with
//! `ip`, not with Sluice's own code.

use std::fs::File;

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::cli::{Cli, NodeCli};
use crate::lab::{self, Lab, Mtus, Traffic, exec, send_signal};
use crate::wait::until;

pub const PHASES: [&str; 5] = ["check", "clamp", "resize", "probe", "release"];

pub struct Cluster {
    lab: Lab,
    _dir: tempfile::TempDir,
}

crate::deref_to!(Cluster, lab: Lab);

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            for name in self.nodes.iter().map(|node| node.name.as_str()).chain(["coordinator"]) {
                eprintln!("--- {name}\n{}", self.log(name));
            }
            eprintln!("{}", self.run("rollout list -o yaml").unwrap_or_default());
        }
    }
}

pub fn link_mtu(namespace: &File, name: &str) -> u64 {
    let links: Value = serde_json::from_str(&exec(namespace, &format!("ip -j link show {name}"))).unwrap();
    links[0]["mtu"].as_u64().unwrap()
}

/// Returns the MTU of the route that a local sender would use, if that route has one.
pub fn route_mtu(namespace: &File, to: &str) -> Option<u64> {
    let route = exec(namespace, &format!("ip route get {to}"));
    route.split_whitespace().skip_while(|word| *word != "mtu").find_map(|word| word.parse().ok())
}

#[track_caller]
pub fn assert_unclamped(namespace: &File) {
    for family in ["-4", "-6"] {
        let state = exec(namespace, &format!("ip {family} rule"))
            + &exec(namespace, &format!("ip {family} route show table all"));
        // The table's number alone proves nothing, since a random link-local address may contain it.
        assert!(
            !["lookup 7443", "table 7443", "proto 74"].iter().any(|mark| state.contains(mark)),
            "something is left over:\n{state}"
        );
    }
}

#[track_caller]
pub fn assert_no_loss(traffic: Traffic) {
    let counts = traffic.stop().unwrap();
    assert!(counts.sent > 100 && counts.lost == 0, "{counts:?}");
}

impl Cluster {
    /// Builds the network, and starts no process.
    pub fn build(nodes: u8, mtus: Mtus, coordinator_config: &str) -> Self {
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join("coordinator.toml"), coordinator_config).unwrap();
        Self { lab: lab::build(dir.path(), nodes, 2, mtus), _dir: dir }
    }

    pub fn start_with(nodes: u8, mtus: Mtus, coordinator_config: &str) -> Self {
        let mut cluster = Self::build(nodes, mtus, coordinator_config);
        cluster.lab.start().unwrap();
        cluster
    }

    pub fn start(nodes: u8, mtus: Mtus) -> Self {
        Self::start_with(nodes, mtus, "")
    }

    pub fn on_node(&self, node: usize) -> NodeCli<'_> {
        NodeCli(self.host(node))
    }

    pub fn status(&self, node: usize) -> Value {
        let mut command = self.on_node(node).cli("status -o json --socket");
        let output = command.arg(self.socket(&self.nodes[node])).output().unwrap();
        if output.status.success() { serde_json::from_slice(&output.stdout).unwrap() } else { Value::Null }
    }

    /// Waits until the agent gives `words` as the reason that it is not connected.
    #[track_caller]
    pub fn until_connection_problem(&self, node: usize, words: &str) {
        until(&format!("the agent says {words:?}"), || {
            self.status(node)["connection_problem"].as_str().is_some_and(|problem| problem.contains(words))
        });
    }

    pub fn log(&self, name: &str) -> String {
        std::fs::read_to_string(self.dir.join(format!("{name}.log"))).unwrap_or_default()
    }

    pub fn host(&self, node: usize) -> &File {
        &self.nodes[node].host.namespace
    }

    pub fn signal(&self, node: usize, signal: Signal) {
        send_signal(self.nodes[node].agent.as_ref().unwrap().0.id(), signal);
    }

    pub fn traffic(&self) -> Traffic {
        Traffic::start(&self.flows()).unwrap()
    }

    pub fn latest(&self) -> Value {
        self.json("rollout list").as_array().unwrap().last().cloned().unwrap_or_default()
    }

    pub fn abort(&self) {
        self.ok(&format!("rollout abort {}", self.latest()["id"]));
    }

    pub fn resume_all(&self) {
        ["a", "b", "c"].iter().for_each(|pool| drop(self.ok(&format!("pool resume {pool}"))));
    }

    /// Starts an MTU change, and holds it before its first phase by pausing pool a.
    pub fn begin(&self, to: Mtus) {
        self.ok("pool pause a");
        self.ok(&to.command());
    }

    /// Lets pools a and b finish the phase, and keeps pool c paused.
    pub fn enter(&self, phase: &str) {
        self.ok("pool pause c");
        self.ok("pool resume a");
        self.until_finished(1, phase);
    }

    /// Lets pool c finish the phase, and pauses pool a before the next phase.
    pub fn leave(&self, phase: &str) {
        self.ok("pool pause a");
        self.ok("pool resume c");
        self.until_finished(2, phase);
    }

    pub fn until_finished(&self, pool: usize, phase: &str) {
        let at = PHASES.iter().position(|name| *name == phase).unwrap();
        until(&format!("pool {pool} has finished {phase}"), || {
            let pool = &self.latest()["pools"][pool];
            pool["finished"][at] == pool["nodes"]
        });
    }

    /// Starts a change, and holds it just before `phase`.
    pub fn run_up_to(&self, to: Mtus, phase: &str) {
        self.begin(to);
        for earlier in PHASES.iter().take_while(|name| **name != phase) {
            self.enter(earlier);
            self.leave(earlier);
        }
    }

    /// Waits for every rollout to end, checks the last one's state and every link's MTU, and returns that rollout.
    #[track_caller]
    pub fn ends(&self, state: &str, at: Mtus) -> Value {
        until("the rollouts have ended", || {
            self.json("rollout list").as_array().unwrap().iter().all(|rollout| !rollout["ended_at"].is_null())
        });
        let rollout = self.latest();
        assert_eq!(rollout["state"], state, "{rollout:#}");
        self.assert_clean(at);
        rollout
    }

    /// Asserts that every link has its MTU, and that no routing rule or table of the clamp is left.
    #[track_caller]
    pub fn assert_clean(&self, at: Mtus) {
        for node in &self.nodes {
            for (namespace, name, mtu) in node.links(at) {
                assert_eq!(link_mtu(namespace, name), u64::from(mtu), "{name} on {}", node.name);
            }
            node.pods
                .iter()
                .map(|pod| &pod.host)
                .chain([&node.host])
                .for_each(|host| assert_unclamped(&host.namespace));
        }
    }
}
