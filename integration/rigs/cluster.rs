//! The lab with what tests need on top. The kernel's state is read with `ip`, not with Sluice's own code.

use std::fs::File;
use std::ops::{Deref, DerefMut};
use std::path::Path;
use std::process::Output;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use sluice_demo::lab::{Lab, Mtus, Spec, Traffic};

pub const SLUICE: &str = env!("CARGO_BIN_EXE_sluice");
pub const SMALL: Mtus = Mtus { machine: 1500, overlay: 1450 };
pub const LARGE: Mtus = Mtus { machine: 9000, overlay: 8950 };
pub const PHASES: [&str; 5] = ["check", "clamp", "resize", "probe", "release"];

pub struct Cluster {
    lab: Lab,
    _dir: tempfile::TempDir,
}

impl Deref for Cluster {
    type Target = Lab;

    fn deref(&self) -> &Lab {
        &self.lab
    }
}

impl DerefMut for Cluster {
    fn deref_mut(&mut self) -> &mut Lab {
        &mut self.lab
    }
}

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

#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < Duration::from_secs(90), "timed out waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[track_caller]
pub fn exec(namespace: &File, line: &str) -> String {
    let mut words = line.split_whitespace();
    let output = Lab::command(namespace, words.next().unwrap()).unwrap().args(words).output().unwrap();
    assert!(output.status.success(), "{line}: {}", stderr(&output));
    String::from_utf8(output.stdout).unwrap()
}

pub fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}

pub fn link_mtu(namespace: &File, name: &str) -> u64 {
    let links: Value = serde_json::from_str(&exec(namespace, &format!("ip -j link show {name}"))).unwrap();
    links[0]["mtu"].as_u64().unwrap()
}

/// The MTU on the route that a local sender would use.
pub fn route_mtu(namespace: &File, to: &str) -> Option<u64> {
    let route = exec(namespace, &format!("ip route get {to}"));
    route.split_whitespace().skip_while(|word| *word != "mtu").find_map(|word| word.parse().ok())
}

#[track_caller]
pub fn assert_unclamped(namespace: &File) {
    for family in ["-4", "-6"] {
        let state = exec(namespace, &format!("ip {family} rule"))
            + &exec(namespace, &format!("ip {family} route show table all"));
        // Never the number alone, which a random link-local address may hold.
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
    /// Wired, with nothing running.
    pub fn wire(nodes: u8, mtus: Mtus, coordinator_config: &str) -> Self {
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join("coordinator.toml"), coordinator_config).unwrap();
        Self {
            lab: Lab::build(&Spec { nodes, pods: 2, mtus }, dir.path(), Path::new(SLUICE)).unwrap(),
            _dir: dir,
        }
    }

    pub fn start_with(nodes: u8, mtus: Mtus, coordinator_config: &str) -> Self {
        let mut cluster = Self::wire(nodes, mtus, coordinator_config);
        cluster.lab.start().unwrap();
        cluster
    }

    pub fn start(nodes: u8, mtus: Mtus) -> Self {
        Self::start_with(nodes, mtus, "")
    }

    #[track_caller]
    pub fn ok(&self, arguments: &str) -> String {
        self.run(arguments).unwrap()
    }

    #[track_caller]
    pub fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.ok(&format!("{arguments} -o json"))).unwrap()
    }

    #[track_caller]
    pub fn exits(&self, code: i32, arguments: &str, says: &[&str]) {
        let output = self.sluice(arguments).unwrap().output().unwrap();
        let error = stderr(&output);
        assert_eq!(output.status.code(), Some(code), "{arguments}: {error}");
        assert!(says.iter().all(|words| error.contains(words)), "{arguments}: expected {says:?} in: {error}");
    }

    pub fn status(&self, node: usize) -> Value {
        let status =
            self.run(&format!("status -o json --socket {}", self.socket(&self.nodes[node]).display()));
        status.map_or(Value::Null, |text| serde_json::from_str(&text).unwrap())
    }

    pub fn log(&self, name: &str) -> String {
        std::fs::read_to_string(self.dir.join(format!("{name}.log"))).unwrap_or_default()
    }

    pub fn host(&self, node: usize) -> &File {
        &self.nodes[node].host.namespace
    }

    pub fn signal(&self, node: usize, signal: Signal) {
        kill(Pid::from_raw(self.nodes[node].agent.as_ref().unwrap().0.id().cast_signed()), signal).unwrap();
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

    /// Starts a change that is held before its first phase.
    pub fn begin(&self, to: Mtus) {
        self.ok("pool pause a");
        self.ok(&to.command());
    }

    /// Lets pools a and b through a phase, and holds c.
    pub fn enter(&self, phase: &str) {
        self.ok("pool pause c");
        self.ok("pool resume a");
        self.until_finished(1, phase);
    }

    /// Lets pool c finish the phase, and holds a before the next.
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

    /// Waits for every rollout to end, and returns the last.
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

    /// No rule, no table and no half-sized link.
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
