//! This rig is a single node that is set up as the telco RAN profile sets one up. A real kubelet and containerd run in a
//! hidden mount namespace, the kubelet inside `bash -c`. The host has a policy-routing table, and each pod has two
//! secondary networks on OVN.

use std::process::Command;

use serde_json::json;

use crate::cli::Cli;
use crate::guest::Guest;
use crate::kube::object;
use crate::lab::{self, Lab};
use crate::overlay_guest::WITH_OVN;
use crate::ovn::{self, Operators, SMALL};
use crate::paths::source;
use crate::shell::Shell;

const ENTER: &str = "nsenter --mount=/run/container-mount-namespace/mnt";
/// Mounts of the host still reach the hidden namespace, and none of its own come out.
const HIDE: &str = "[Service]\nType=oneshot\nRemainAfterExit=yes\nRuntimeDirectory=container-mount-namespace\n\
    ExecStart=sh -ec 'cd /run/container-mount-namespace; mount --make-unbindable --bind $PWD $PWD; touch $PWD/mnt; \
    unshare --mount=$PWD/mnt --propagation slave mount --make-rshared /'";
const SWITCH: &str = "[Unit]\nAfter=ovn-central.service systemd-networkd-wait-online.service\n[Service]\nExecStartPre=modprobe -a openvswitch geneve\n\
    ExecStartPre=outside eth2\nExecStartPre=ip link set eth1 up\n\
    ExecStart=switch / system eth1 1500 1 '203.0.113.1/24 2001:db8:1::1/64'";
const POLICY: &str =
    "ip route add 192.168.7.0/24 via 203.0.113.254 table 100; ip rule add to 192.168.7.0/24 lookup 100
    ip route add fd00:7::/64 via 2001:db8:1::fe table 100; ip -6 rule add to fd00:7::/64 lookup 100";

pub struct RanNode {
    pub guest: Guest,
    pub operators: Operators,
    pub lab: Lab,
    _dir: tempfile::TempDir,
}

impl Cli for RanNode {
    fn cli(&self, arguments: &str) -> Command {
        self.lab.cli(arguments)
    }
}

impl RanNode {
    /// Boots the node with the small MTUs, and returns when its agent is connected.
    pub fn start() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let mut lab = lab::build(dir.path(), 0, 0, SMALL);
        lab.start_coordinator().unwrap();
        let mut guest = Guest::with_kubelet("ovn", &lab);
        guest.devices = Vec::from_iter(
            ["-nic", "hubport,hubid=0,model=virtio-net-pci"].repeat(2).into_iter().map(String::from),
        );
        guest.install_ovn();
        let rootfs = &guest.rootfs;
        rootfs.add_unit("container-mount-namespace.service", HIDE, None);
        rootfs.add_unit("switch.service", format!("{SWITCH}\n{WITH_OVN}"), Some("multi-user.target"));
        for (unit, command) in [
            ("containerd", "/usr/bin/containerd"),
            ("kubelet", "/usr/bin/kubelet --config=/etc/kubernetes/kubelet.conf"),
        ] {
            let text = format!(
                "[Unit]\nRequires=container-mount-namespace.service\nAfter=container-mount-namespace.service\n\
                 [Service]\nExecStart=\nExecStart=bash -c \"{ENTER} {command}\"\n"
            );
            rootfs.add_unit(&format!("{unit}.service.d/90-container-mount-namespace.conf"), text, None);
        }
        // Debian's containerd looks for plugins in one folder, and upstream's in the other.
        for folder in ["/opt/cni/bin", "/usr/lib/cni"] {
            rootfs.write(&format!("{folder}/ovn"), source("integration/kit/ran/cni"), 0o755);
            rootfs.write(
                &format!("{folder}/loopback"),
                "#!/bin/sh\necho '{\"cniVersion\": \"0.3.1\"}'\n",
                0o755,
            );
        }
        rootfs.install_agent(&lab);
        let plugins = json!({"cniVersion": "1.0.0", "name": "ovn", "plugins": [{"type": "ovn"}]});
        for (path, text) in [
            ("/etc/cni/net.d/ovn.conflist", plugins.to_string()),
            ("/ovnkube.conf", ovn::ovnkube_conf(SMALL.overlay)),
            ("/etc/sluice/token", lab.run("token create --cluster lab --label pool=a").unwrap()),
            (
                "/etc/sluice/agent.toml.d/join.toml",
                "cluster = 'lab'\njoin_token_file = '/etc/sluice/token'".into(),
            ),
        ] {
            rootfs.write(path, text, 0o600);
        }
        guest.boot("");
        guest.until("grep started /ovnkube.log");
        guest.run(POLICY);
        guest.until("sluice status -o json | grep 'connected\": true'");
        let operators = Operators::start(&lab, &["master"], SMALL.overlay);
        operators.define_secondary_networks();
        Self { guest, operators, lab, _dir: dir }
    }

    /// Has the kubelet start a pod, whose addresses end in `host`. Its namespace is then `/run/podHOST`.
    pub fn add_pod(&self, host: u8) {
        let container = json!({"name": "main", "image": "localhost/perl:1", "imagePullPolicy": "Never"});
        let pod = object("v1", "Pod", &format!("{host}-pod"), json!({"spec": {"containers": [container]}}));
        self.guest
            .run(&format!("echo '{pod}' >/tmp/{host}.json; mv /tmp/{host}.json /etc/kubernetes/manifests"));
        self.guest.until(&format!("ls /var/log/pods/default_{host}-pod-*/main/0.log"));
    }
}
