//! A coordinator and two nodes. n1 is a container with systemd, and n2 is a plain agent for it to probe.

#![allow(dead_code, reason = "each suite uses a part of the rig")]

use std::path::Path;
use std::time::{Duration, Instant};

use serde_json::Value;
use sluice_demo::lab::{COORDINATOR, Lab, Mtus, Spec};

use crate::nspawn::Container;
use crate::tree::{AGENT, SLUICE};

pub const NSPAWN: &[&str] = &["systemd-nspawn", "nsenter"];
pub const LARGE: Mtus = Mtus { machine: 9000, overlay: 8950 };

const KUBECONFIG: &str = "clusters:\n- name: default\n  cluster:\n    server: https://api-int.lab:6443\n";
/// Stands in for the kubelet, and notes the network that it started on.
const KUBELET: &str = "[Service]\nExecStartPre=sh -c '(ip rule; ip link show eth0) >/run/kubelet-saw'\n\
    ExecStart=/usr/bin/kubelet --config=/etc/kubernetes/kubelet.conf\n";

pub struct Site {
    pub node: Container,
    pub lab: Lab,
    _dir: tempfile::TempDir,
}

#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < Duration::from_secs(180), "timed out waiting until {what}");
        std::thread::sleep(Duration::from_millis(100));
    }
}

#[track_caller]
pub fn assert_says(text: &str, words: &str) {
    assert!(text.contains(words), "expected {words:?} in:\n{text}");
}

impl Site {
    /// The coordinator runs. n1 has the kubelet's files, no Sluice, and has not booted.
    pub fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let spec = Spec { nodes: 2, pods: 0, mtus: Mtus { machine: 1500, overlay: 1450 } };
        let mut lab = Lab::build(&spec, dir.path(), Path::new(SLUICE)).unwrap();
        lab.start_coordinator().unwrap();
        let site = Self { node: Container::new(&lab.nodes[0].host.namespace), lab, _dir: dir };
        site.node.write("/var/lib/kubelet/kubeconfig", KUBECONFIG, 0o600);
        site.node.write("/etc/kubernetes/kubelet.conf", "podPidsLimit: 4096\n", 0o644);
        site.node.write("/usr/bin/kubelet", "#!/bin/sh\nwhile sleep 600; do :; done\n", 0o755);
        site.node.tree.add_unit("kubelet.service", KUBELET, Some("multi-user.target"));
        site
    }

    pub fn with_agent() -> Self {
        let site = Self::new();
        site.node.tree.install_agent(&site.lab);
        site
    }

    /// Adds `text` to the unit's `[Service]` section.
    pub fn amend(&self, unit: &str, text: &str) {
        self.node.write(
            &format!("/etc/systemd/system/{unit}.d/test.conf"),
            format!("[Service]\n{text}\n"),
            0o644,
        );
    }

    /// The CLI, beside the coordinator.
    #[track_caller]
    pub fn sluice(&self, arguments: &str) -> String {
        self.lab.run(arguments).unwrap()
    }

    #[track_caller]
    pub fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.sluice(&format!("{arguments} -o json"))).unwrap()
    }

    #[track_caller]
    pub fn refuses(&self, arguments: &str, words: &str) {
        let output = self.lab.sluice(arguments).unwrap().output().unwrap();
        assert_says(&String::from_utf8_lossy(&output.stderr), words);
        assert_eq!(output.status.code(), Some(2), "{arguments}");
    }

    /// The arguments that print this site's MachineConfig.
    pub fn machineconfig(&self, image: &str) -> String {
        let ca = self.lab.dir.join("coordinator/ca.crt");
        let rest = format!("--coordinator https://{COORDINATOR} --ca-file {}", ca.display());
        format!("machineconfig --role worker --image {image} {rest}")
    }

    #[track_caller]
    pub fn until_logged(&self, unit: &str, words: &str) {
        until(&format!("{unit} has logged {words:?}"), || {
            self.node.run(&format!("journalctl --boot --unit {unit} --output cat")).contains(words)
        });
    }

    #[track_caller]
    pub fn until_status(&self, words: &str) {
        until(&format!("the agent's status says {words:?}"), || {
            self.node.property(AGENT, "StatusText").contains(words)
        });
    }

    pub fn approve(&self) {
        self.until_status("lab/n1: waiting for approval");
        self.sluice("node approve lab/n1");
        self.until_status("lab/n1: connected");
    }

    pub fn raise_pid_limit(&self) {
        self.approve();
        self.sluice("kubeletconfig create --cluster lab --pod-pids-limit 8192 --yes --wait");
    }

    /// Gives n1 a pod, born after its agent, and takes an MTU change up to where n1 has resized and n2 has not.
    pub fn begin_mtu_change(&mut self) {
        self.approve();
        self.node.run(
            "ip netns add pod
             ip link add pod0 mtu 1450 master cni0 up type veth peer name eth0 mtu 1450 netns pod
             ip -n pod address add 198.18.1.2/24 dev eth0
             ip -n pod link set eth0 up",
        );
        self.sluice("pool set a --selector pool=a");
        self.sluice("pool set b --selector pool=b");
        self.lab.issue_tokens().unwrap();
        self.lab.start_agent(1).unwrap();
        self.lab.wait_until_online().unwrap();
        self.sluice(&format!("{} --pools a,b --pause-before b", LARGE.command()));
        until("n1 has resized", || self.json("rollout show 1")["pools"][0]["finished"][2] == 1);
    }
}
