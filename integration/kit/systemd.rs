//! This rig has a coordinator and two nodes. n1 is a container with systemd, and n2 is a plain agent for n1 to probe.

use std::process::Command;

use crate::cli::Cli;
use crate::lab::{self, COORDINATOR, LARGE, Lab, SMALL};
use crate::nspawn::Container;
use crate::rootfs::AGENT;
use crate::shell::Shell;
use crate::wait::until;

pub const NSPAWN: &[&str] = &["systemd-nspawn", "nsenter"];

const KUBECONFIG: &str = "clusters:\n- name: default\n  cluster:\n    server: https://api-int.lab:6443\n";
/// This unit stands in for the kubelet, and records the state of the network when it starts.
const KUBELET: &str = "[Service]\nExecStartPre=sh -c '(ip rule; ip link show eth0) >/run/kubelet-saw'\n\
    ExecStart=/usr/bin/kubelet --config=/etc/kubernetes/kubelet.conf\n";

pub struct SystemdCluster {
    pub node: Container,
    pub lab: Lab,
    _dir: tempfile::TempDir,
}

impl Cli for SystemdCluster {
    fn cli(&self, arguments: &str) -> Command {
        self.lab.cli(arguments)
    }
}

impl SystemdCluster {
    /// Starts the coordinator, and prepares n1 with the kubelet's files and no Sluice, without booting it.
    pub fn without_agent() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let mut lab = lab::build(dir.path(), 2, 0, SMALL);
        lab.start_coordinator().unwrap();
        let cluster = Self { node: Container::new(&lab.nodes[0].host.namespace), lab, _dir: dir };
        cluster.node.write("/var/lib/kubelet/kubeconfig", KUBECONFIG, 0o600);
        cluster.node.write("/etc/kubernetes/kubelet.conf", "podPidsLimit: 4096\n", 0o644);
        cluster.node.write("/usr/bin/kubelet", "#!/bin/sh\nwhile sleep 600; do :; done\n", 0o755);
        cluster.node.rootfs.add_unit("kubelet.service", KUBELET, Some("multi-user.target"));
        cluster
    }

    pub fn with_agent() -> Self {
        let cluster = Self::without_agent();
        cluster.node.rootfs.install_agent(&cluster.lab);
        cluster
    }

    /// Adds `text` to the unit's `[Service]` section.
    pub fn add_drop_in(&self, unit: &str, text: &str) {
        self.node.write(
            &format!("/etc/systemd/system/{unit}.d/test.conf"),
            format!("[Service]\n{text}\n"),
            0o644,
        );
    }

    /// Returns the arguments that make `sluice` print this cluster's MachineConfig.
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
        self.ok("node approve lab/n1");
        self.until_status("lab/n1: connected");
    }

    pub fn raise_pid_limit(&self) {
        self.approve();
        self.ok("kubeletconfig create --cluster lab --pod-pids-limit 8192 --yes --wait");
    }

    /// Creates a pod on n1 after its agent has started, and runs an MTU change until n1 has resized and n2 has not.
    pub fn begin_mtu_change(&mut self) {
        self.approve();
        self.node.run(
            "ip netns add pod
             ip link add pod0 mtu 1450 master cni0 up type veth peer name eth0 mtu 1450 netns pod
             ip -n pod address add 198.18.1.2/24 dev eth0
             ip -n pod link set eth0 up",
        );
        self.ok("pool set a --selector pool=a");
        self.ok("pool set b --selector pool=b");
        self.lab.issue_tokens().unwrap();
        self.lab.start_agent(1).unwrap();
        self.lab.wait_until_online().unwrap();
        self.ok(&format!("{} --pools a,b --pause-before b", LARGE.command()));
        until("n1 has resized", || self.json("rollout show 1")["pools"][0]["finished"][2] == 1);
    }
}
