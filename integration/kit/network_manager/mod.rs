//! This rig puts two nodes in one guest. n1 is the guest itself: NetworkManager owns two NICs, their bond, two VLANs
//! and br-ex, on the kernel's Open vSwitch with OVN. n2 is a namespace on the same wire. Both reach the coordinator by other
//! NICs.

use std::os::unix::fs::symlink;
use std::process::Command;

use crate::cli::Cli;
use crate::guest::Guest;
use crate::lab::{self, COORDINATOR, Lab, Mtus};
use crate::overlay_guest::{Endpoint, Flows, WITH_OVN};
use crate::ovn;
use crate::paths::source;
use crate::shell::Shell;

const NO_ADDRESS: &str = "[ipv4]\nmethod=disabled\n[ipv6]\nmethod=disabled";
const CONFIGURE: &str = "[Unit]\nWants=openvswitch-switch.service\n\
    After=NetworkManager.service openvswitch-switch.service\n\
    [Service]\nType=oneshot\nRemainAfterExit=yes\nExecStart=configure-ovs";
/// This unit stands in for the kubelet, and records the state of the network when it starts.
const KUBELET: &str = "[Unit]\nAfter=ovs-configuration.service ovn-central.service\nStartLimitIntervalSec=0\n[Service]\nRestart=always\n\
    ExecStartPre=sh -c '(ip rule; ip route show table 7443; ip link show br-ex; :) >>/run/kubelet-saw 2>&1'\n\
    ExecStart=ovnkube --init-node 1 --config-file=/ovnkube.conf / 203.0.113.2";
const PODS: &str = "[Unit]\nAfter=kubelet.service neighbour-agent.service\n\
    [Service]\nType=oneshot\nRemainAfterExit=yes\nExecStart=outside eth5 10\n\
    ExecStart=ip netns add pod1\nExecStart=attach / 1 /run/netns/pod1 2\n\
    ExecStart=ip netns add pod2\nExecStart=nsenter --net=/run/netns/n2 attach /n2 2 /run/netns/pod2 2";
const CONTROLLER: &str = "[Unit]\nAfter=ovs-configuration.service ovn-central.service\n[Service]\nExecStart=ovn-controller -vconsole:warn";
const NEIGHBOUR: &str = "[Unit]\nAfter=ovs-configuration.service ovn-central.service\n[Service]\nExecStart=neighbour\n\
    ExecStartPost=sh -c 'until grep -qs br-ex /proc/$MAINPID/net/route; do sleep 3; done'\n\
    ExecStop=sh -c 'ip netns exec n2 cat /sys/class/net/br-ex/mtu >/n2/mtu'";
const NEIGHBOUR_AGENT: &str = "[Unit]\nAfter=neighbour.service\n[Service]\n\
    ExecStart=nsenter --net=/run/netns/n2 sluice agent --config /n2/agent.toml";

pub struct NetworkManagerCluster {
    pub guest: Guest,
    pub lab: Lab,
    _dir: tempfile::TempDir,
}

impl Cli for NetworkManagerCluster {
    fn cli(&self, arguments: &str) -> Command {
        self.lab.cli(arguments)
    }
}

impl NetworkManagerCluster {
    /// Prepares the guest without booting it. The bond's members and the storage VLAN state no MTU of their own.
    pub fn new(mtus: Mtus) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let mut lab = lab::build(dir.path(), 0, 0, mtus);
        lab.start_coordinator().unwrap();
        ["a", "b"]
            .iter()
            .for_each(|it| drop(lab.run(&format!("pool set {it} --selector pool={it}")).unwrap()));

        let mut guest = Guest::over("network", &lab);
        let on_wire = ["hubport,hubid=0"; 3].into_iter().chain(["user", "hubport,hubid=0"]);
        guest.devices =
            on_wire.flat_map(|it| ["-nic".into(), format!("{it},model=virtio-net-pci")]).collect();
        let rootfs = &guest.rootfs;
        let mtu = format!("[ethernet]\nmtu={}\n{NO_ADDRESS}", mtus.machine);
        for (name, link, rest) in [
            ("management", "eth0", "type=ethernet\n[ipv6]\nmethod=disabled".into()),
            ("eth1", "eth1", "type=ethernet\nmaster=bond0\nslave-type=bond".into()),
            ("eth2", "eth2", "type=ethernet\nmaster=bond0\nslave-type=bond".into()),
            (
                "bond0",
                "bond0",
                format!("type=bond\n[bond]\nmode=active-backup\nprimary=eth1\nmiimon=100\n{mtu}"),
            ),
            ("vlan10", "bond0.10", format!("type=vlan\n[vlan]\nparent=bond0\nid=10\n{mtu}")),
            ("storage", "bond0.20", format!("type=vlan\n[vlan]\nparent=bond0\nid=20\n{NO_ADDRESS}")),
        ] {
            let text = format!("[connection]\nid={name}\ninterface-name={link}\n{rest}\n");
            rootfs.write(&format!("/etc/NetworkManager/system-connections/{name}.nmconnection"), text, 0o600);
        }
        rootfs.write("/etc/NetworkManager/conf.d/own.conf", "[main]\nno-auto-default=*\n", 0o644);
        guest.install_ovn();
        for name in ["configure-ovs", "neighbour"] {
            rootfs.write(
                &format!("/usr/bin/{name}"),
                source(&format!("integration/kit/network_manager/{name}")),
                0o755,
            );
        }
        for (name, text) in [
            ("ovs-configuration", CONFIGURE),
            ("kubelet", &format!("{KUBELET}\n{WITH_OVN}")),
            ("ovn-controller", CONTROLLER),
            ("pods", PODS),
            ("neighbour", &format!("{NEIGHBOUR}\n{WITH_OVN}")),
            ("neighbour-agent", NEIGHBOUR_AGENT),
        ] {
            rootfs.add_unit(&format!("{name}.service"), text, Some("multi-user.target"));
        }
        // These units are masked because they only slow the boot.
        for unit in ["ldconfig", "systemd-hwdb-update", "systemd-journal-catalog-update", "systemd-binfmt"] {
            symlink("/dev/null", rootfs.root.join(format!("etc/systemd/system/{unit}.service"))).unwrap();
        }
        let enabled = rootfs.root.join("etc/systemd/system/multi-user.target.wants/NetworkManager.service");
        symlink("/usr/lib/systemd/system/NetworkManager.service", enabled).unwrap();

        rootfs.install_agent(&lab);
        let joining = |pool: &str| format!("cluster = 'lab'\njoin_token_file = '/etc/sluice/token-{pool}'\n");
        let token = |pool: &str| lab.run(&format!("token create --cluster lab --label pool={pool}")).unwrap();
        let neighbour = format!(
            "{}coordinators = ['https://{COORDINATOR}']\nca_file = '/etc/sluice/ca.crt'\nnode = 'n2'\n\
             state_dir = '/n2/state'\nsocket = '/n2/agent.sock'\nroot = '/n2'\nlabels.pool = 'b'\n",
            joining("b")
        );
        for (path, text) in [
            ("/etc/sluice/token-a", token("a")),
            ("/etc/sluice/token-b", token("b")),
            ("/etc/sluice/agent.toml.d/join.toml", joining("a")),
            ("/ovnkube.conf", ovn::ovnkube_conf(mtus.overlay)),
            ("/n2/ovnkube.conf", ovn::ovnkube_conf(mtus.overlay)),
            ("/n2/agent.toml", neighbour),
            ("/n2/mtu", mtus.machine.to_string()),
        ] {
            rootfs.write(path, text, 0o600);
        }
        Self { guest, lab, _dir: dir }
    }

    pub fn until_pods_run(&self) {
        assert_eq!(self.guest.until("systemctl is-active pods || systemctl is-failed pods"), "active");
    }

    pub fn until_ready(&self) {
        self.until_pods_run();
        for socket in ["/run/sluice/agent.sock", "/n2/agent.sock"] {
            self.guest.until(&format!("sluice status -o json --socket {socket} | grep 'connected\": true'"));
        }
    }

    /// Runs the change under traffic. No packet may be lost, no connection reactivated and no link recreated.
    #[track_caller]
    pub fn under_traffic(&self, largest: u32, change: impl FnOnce()) {
        let host = |number, namespace| {
            Endpoint::new(namespace, &format!("203.0.113.{number}"), &format!("2001:db8:1::{number}"))
        };
        let pod = |n| {
            Endpoint::new(&format!("/run/netns/pod{n}"), &format!("198.18.{n}.2"), &format!("fd00:1:{n}::2"))
        };
        let (hosts, pods) = ([host(1, "/proc/1/ns/net"), host(2, "/run/netns/n2")], [pod(1), pod(2)]);
        let flows = Flows::default()
            .between(&hosts[0], &hosts[1])
            .between(&pods[0], &pods[1])
            .between(&hosts[0], &pods[1])
            .to_service(&pods[0], 2, &pods[1])
            .there_and_back(&pods[0], &Endpoint::outside())
            .there_and_back(&hosts[0], &Endpoint::outside());
        let connections = || {
            self.guest
                .run("nmcli -g name,active-path connection show --active | sort; ip -o link | cut -d: -f1,2")
        };
        let before = connections();
        self.guest.under_traffic(&flows, largest, change);
        assert_eq!(connections(), before);
    }
}
