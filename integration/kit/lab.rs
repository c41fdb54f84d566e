//! The lab is the demo's cluster of network namespaces, and every rig is built on one. Its "hub" is the namespace that
//! holds the switch and the coordinator. Tests reach the lab only through this module.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;

use nix::sched::{CloneFlags, setns};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
pub use sluice_demo::lab::*;

use crate::paths;

pub const SMALL: Mtus = Mtus { machine: 1500, overlay: 1450 };
pub const LARGE: Mtus = Mtus { machine: 9000, overlay: 8950 };

/// Builds the network of a lab that keeps its files in `dir`, and starts no process. `pods` is the number on each node.
pub fn build(dir: &Path, nodes: u8, pods: u8, mtus: Mtus) -> Lab {
    let mut lab = Lab::build(&LabSpec { nodes, pods, mtus }, dir, &paths::sluice()).unwrap();
    lab.agent_program = paths::sluice_node();
    lab
}

/// Moves the process into network and mount namespaces of its own. The result is meant for `harness::run`.
pub fn sandbox() -> Result<(), String> {
    enter_sandbox().map_err(|error| error.to_string())
}

/// Does the work on a thread that has entered the network namespace. Sockets that it opens stay in that namespace.
pub fn within<T: Send>(namespace: &File, work: impl FnOnce() -> T + Send) -> T {
    let enter = || setns(namespace, CloneFlags::CLONE_NEWNET).map(|()| work());
    std::thread::scope(|scope| scope.spawn(enter).join().unwrap().unwrap())
}

/// Runs a command line, split at spaces, in the network namespace. It must succeed, and its output is returned.
#[track_caller]
pub fn exec(namespace: &File, line: &str) -> String {
    let mut words = line.split_whitespace();
    let output = Lab::command(namespace, words.next().unwrap()).unwrap().args(words).output().unwrap();
    assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Opens a log that keeps what earlier runs of its program wrote.
pub fn append_to(path: &Path) -> File {
    File::options().create(true).append(true).open(path).unwrap()
}

/// Starts the command with all of its output going to `log`.
pub fn spawn(command: &mut Command, log: File) -> Process {
    Process(command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap())
}

/// Runs the node's OCI hook, if it has one, as CRI-O does before it starts a container. Says whether it had one.
pub fn run_container_hook(lab: &Lab, node: &Node) -> bool {
    let path = lab.dir.join(&node.name).join("root/run/containers/oci/hooks.d/sluice.json");
    let Ok(text) = std::fs::read(path) else { return false };
    let hook = serde_json::from_slice::<serde_json::Value>(&text).unwrap()["hook"].take();
    let arguments = hook["args"].as_array().unwrap().iter().skip(1).map(|it| it.as_str().unwrap());
    assert!(Command::new(hook["path"].as_str().unwrap()).args(arguments).status().unwrap().success());
    true
}

pub fn send_signal(pid: u32, signal: Signal) {
    kill(Pid::from_raw(pid.cast_signed()), signal).unwrap();
}

/// Sends a request such as `GET /metrics` to an agent's status socket, and returns the whole HTTP response.
pub fn ask_agent(socket: &Path, request: &str) -> String {
    let (mut stream, mut response) = (UnixStream::connect(socket).unwrap(), String::new());
    write!(stream, "{request} HTTP/1.1\r\nHost: agent\r\nConnection: close\r\n\r\n").unwrap();
    stream.read_to_string(&mut response).unwrap();
    response
}
