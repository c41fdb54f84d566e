//! This module runs the lab's coordinator, agents and CLI, each as a real process in its own namespace.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sched::{CloneFlags, setns};
use nix::sys::prctl;
use nix::sys::signal::Signal;
use sluice_api::admin::{NodeState, NodeView};

use super::cluster::{CLUSTER, COORDINATOR, Lab, Node, POOLS, Process};

const START_TIMEOUT: Duration = Duration::from_secs(60);

/// The process dies with the thread that starts it, however that ends.
#[allow(unsafe_code)]
pub fn tethered(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.stdin(Stdio::null()).process_group(0);
    // SAFETY: The closure makes one plain system call, which neither allocates nor takes a lock.
    unsafe { command.pre_exec(|| Ok(prctl::set_pdeathsig(Signal::SIGKILL)?)) };
    command
}

/// Runs a command that must succeed, and returns its output.
pub fn output_of(mut command: Command) -> Result<String> {
    let output = command.output()?;
    let arguments = Vec::from_iter(command.get_args()).join(" ".as_ref());
    ensure!(
        output.status.success(),
        "`sluice {}` failed: {}",
        arguments.display(),
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8(output.stdout)?)
}

impl Lab {
    #[allow(unsafe_code)]
    pub fn command(namespace: &File, program: impl AsRef<OsStr>) -> Result<Command> {
        let (namespace, mut command) = (namespace.try_clone()?, tethered(program));
        let enter = move || Ok(setns(&namespace, CloneFlags::CLONE_NEWNET)?);
        // SAFETY: The closure makes one plain system call, which neither allocates nor takes a lock.
        unsafe { command.pre_exec(enter) };
        Ok(command)
    }

    /// Returns a command that runs the CLI with the admin context. Arguments are split at spaces.
    pub fn sluice(&self, arguments: &str) -> Result<Command> {
        let mut command = Self::command(&self.hub, &self.program)?;
        command.env("SLUICE_CONTEXT", self.context()).args(arguments.split_whitespace());
        Ok(command)
    }

    /// Runs a CLI command that must succeed, and returns its output.
    pub fn run(&self, arguments: &str) -> Result<String> {
        output_of(self.sluice(arguments)?)
    }

    pub fn context(&self) -> PathBuf {
        self.dir.join("coordinator/admin.toml")
    }

    pub fn socket(&self, node: &Node) -> PathBuf {
        self.dir.join(&node.name).join("agent.sock")
    }

    /// Starts everything, and returns when every node is online in its pool.
    pub fn start(&mut self) -> Result<()> {
        self.start_coordinator()?;
        for pool in POOLS {
            self.run(&format!("pool set {pool} --selector pool={pool}"))?;
        }
        self.issue_tokens()?;
        (0..self.nodes.len()).try_for_each(|node| self.start_agent(node))?;
        self.wait_until_online()
    }

    /// A token gives its nodes their labels, so each pool has its own.
    pub fn token_file(&self, pool: &str) -> PathBuf {
        self.dir.join(format!("token-{pool}"))
    }

    pub fn issue_tokens(&self) -> Result<()> {
        for pool in POOLS {
            let token = self.run(&format!("token create --cluster {CLUSTER} --label pool={pool}"))?;
            fs::write(self.token_file(pool), token)?;
        }
        Ok(())
    }

    pub fn wait_until_online(&self) -> Result<()> {
        eventually(|| {
            let nodes: Vec<NodeView> = serde_json::from_str(&self.run("node list -o json")?)?;
            let online = nodes.iter().filter(|node| node.state == NodeState::Online).count();
            ensure!(online == self.nodes.len(), "only {online} of {} agents came online", self.nodes.len());
            Ok(())
        })
    }

    /// The coordinator reads `coordinator.toml` in the lab's folder.
    pub fn start_coordinator(&mut self) -> Result<()> {
        self.start_coordinator_with("")
    }

    /// A coordinator that is running is stopped first.
    pub fn start_coordinator_with(&mut self, flags: &str) -> Result<()> {
        self.coordinator = None;
        let config = self.dir.join("coordinator.toml");
        File::options().append(true).create(true).open(&config)?;
        let mut command = self.sluice(&format!("coordinator --listen {COORDINATOR} {flags}"))?;
        command.arg("--state-dir").arg(self.dir.join("coordinator")).arg("--config").arg(config);
        self.coordinator = Some(self.spawn(command, "coordinator")?);
        eventually(|| self.run("pool list").map(drop))
    }

    /// The agent detects its own interfaces. Its files are in the folder named after the node.
    pub fn start_agent(&mut self, at: usize) -> Result<()> {
        let node = &self.nodes[at];
        let dir = self.dir.join(&node.name);
        let config = serde_json::json!({
            "coordinators": [format!("https://{COORDINATOR}")],
            "ca_file": self.dir.join("coordinator/ca.crt"),
            "join_token_file": self.token_file(node.pool),
            "cluster": node.cluster,
            "node": node.name,
            "state_dir": dir.join("state"),
            "socket": self.socket(node),
            "root": dir.join("root"),
            "labels": { "pool": node.pool },
            "network": { "pod_namespace_dirs": [self.pins.path()] },
        });
        fs::create_dir_all(dir.join("root"))?;
        fs::write(dir.join("agent.toml"), toml::to_string(&config)?)?;
        let mut command = Self::command(&node.host.namespace, &self.agent_program)?;
        command.args(["agent", "--config"]).arg(dir.join("agent.toml"));
        self.nodes[at].agent = Some(self.spawn(command, &node.name)?);
        Ok(())
    }

    fn spawn(&self, mut command: Command, name: &str) -> Result<Process> {
        let log = File::options().append(true).create(true).open(self.dir.join(format!("{name}.log")))?;
        command
            .stdout(log.try_clone()?)
            .stderr(log)
            .spawn()
            .map(Process)
            .with_context(|| format!("cannot start {name}"))
    }
}

pub fn eventually(check: impl Fn() -> Result<()>) -> Result<()> {
    let started = Instant::now();
    loop {
        match check() {
            Err(_) if started.elapsed() < START_TIMEOUT => std::thread::sleep(Duration::from_millis(50)),
            result => return result,
        }
    }
}
