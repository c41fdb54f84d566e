//! These scenarios change the MTU on NetworkManager, a bond, VLANs and the kernel's Open vSwitch under OVN.

use std::time::Duration;

use sluice_test_kit::lab::Mtus;
use sluice_test_kit::network_manager::NetworkManagerCluster;
use sluice_test_kit::ovn::{LARGE, Operators, SMALL};
use sluice_test_kit::paths::source;
use sluice_test_kit::prelude::*;

const LARGER: Mtus = Mtus { machine: 9100, overlay: 8900 };
const LARGEST: Mtus = Mtus { machine: 9126, overlay: 9026 };

pub fn all() -> Vec<Test> {
    tests![&["qemu-system-x86_64", "mkfs.ext4", "python3", "kube-apiserver", "crds/"];
        every_change_loses_nothing_and_reactivates_nothing,
        with_br_ex_from_configure_ovs_the_mtu_outlasts_reapplies_reboots_and_restarts,
        with_br_ex_from_nmstate_the_mtu_outlasts_reapplies_reboots_and_restarts,
    ]
}

#[track_caller]
fn assert_at(cluster: &NetworkManagerCluster, mtus: Mtus, storage: u32) {
    let found = cluster.guest.mtus("eth1 eth2 bond0 bond0.10 br-ex ovn-k8s-mp0 veth0 bond0.20");
    assert_eq!(found, [&[mtus.machine; 5][..], &[mtus.overlay; 2], &[storage]].concat());
    cluster.guest.run("! ip rule | grep 7443 && ! grep crashed /ovnkube.log /n2/ovnkube.log");
}

fn every_change_loses_nothing_and_reactivates_nothing() {
    let mut cluster = NetworkManagerCluster::new(SMALL);
    cluster.guest.boot("");
    let operators = Operators::start(&cluster.lab, &["worker", "infra"], SMALL.overlay);
    cluster.until_ready();
    cluster.guest.run("systemd-run -p StandardOutput=file:/run/moves ip -o monitor link");

    let mut from = SMALL;
    for to in [LARGE, LARGER, LARGEST, LARGER, LARGE, SMALL] {
        eprintln!("{from:?} to {to:?}");
        cluster.under_traffic(from.machine.max(to.machine), || {
            cluster.guest.change_through_the_operator(&cluster.lab, to, "/ /n2");
        });
        assert_at(&cluster, to, 1500);
        let options =
            cluster.guest.run("ovn-nbctl --db=unix:/run/ovn/nb.sock get logical_router_port rtoj-n1 options");
        assert_says(&options, &format!("gateway_mtu=\"{}\"", to.overlay));
        assert_ne!(cluster.guest.run("ovs-appctl dpctl/dump-flows | wc -l"), "0", "the kernel caches flows");
        operators.assert_settled(to.overlay, &[]);
        from = to;
    }
    let moves =
        cluster.guest.run("grep 'mtu 9126' /run/moves | cut -d' ' -f2 | awk '!seen[$0]++' | head -n5");
    assert_eq!(Vec::from_iter(moves.lines()), ["eth2:", "eth1:", "bond0:", "bond0.10@bond0:", "br-ex:"]);
    assert_eq!(operators.logged("rebooted"), [""; 0]);
}

fn with_br_ex_from_configure_ovs_the_mtu_outlasts_reapplies_reboots_and_restarts() {
    outlasts(&mut NetworkManagerCluster::new(LARGE));
}

fn with_br_ex_from_nmstate_the_mtu_outlasts_reapplies_reboots_and_restarts() {
    let mut cluster = NetworkManagerCluster::new(LARGE);
    cluster.guest.rootfs.write("/etc/nmstate/openshift/applied", "", 0o644);
    let script = source("src/planners/mtu/jobs/sluice-nmstate-mtu");
    cluster.guest.rootfs.write("/usr/local/bin/sluice-nmstate-mtu", script, 0o755);
    outlasts(&mut cluster);

    // This is a boot under `--strategy mco`, where the profiles have nmstate's names and state another MTU.
    let guest = &cluster.guest;
    guest.run(
        "systemctl stop sluice-agent.socket sluice-agent.service
         nmcli connection modify ovs-if-br-ex connection.id br-ex-if
         nmcli connection modify ovs-if-phys0 connection.id uplink
         touch /usr/local/bin/mtu-migration.sh",
    );
    for mtu in [9126, 9000] {
        let links = [("bond0", mtu.max(9126)), ("bond0.10", mtu), ("bond0.20", 9000)];
        let defaults = links
            .map(|(link, mtu)| format!("match-device=interface-name:={link}\nethernet.mtu={mtu}"))
            .join("\n");
        guest.run(&format!(
            "echo '{defaults}' >/etc/NetworkManager/conf.d/99-sluice-mtu.conf; sluice-nmstate-mtu"
        ));
        guest.run(&format!("ovs-vsctl set Open_vSwitch . external_ids:reapplied={mtu}"));
        assert_eq!(guest.mtus("eth1 bond0 bond0.10 br-ex bond0.20"), [9126, 9126, mtu, mtu, 9000]);
        let profiles = guest.run(
            "nmcli -g connection.interface-name,802-3-ethernet.mtu connection show ovs-if-br-ex ovs-if-phys0",
        );
        assert_eq!(
            Vec::from_iter(profiles.split_whitespace()).join(" "),
            format!("br-ex {mtu} bond0.10 {mtu}")
        );
    }
    guest.run("grep -rx mtu=9000 /run/NetworkManager/system-connections; ! grep -r ovs-if- /etc/NetworkManager/system-connections");
}

fn outlasts(cluster: &mut NetworkManagerCluster) {
    cluster.guest.boot("");
    cluster.until_ready();
    let guest = &cluster.guest;
    cluster.under_traffic(9100, || drop(cluster.ok("mtu set --cluster lab --machine 9100 --yes --wait")));
    // NetworkManager may refuse to reapply a profile, and a refusal must not change an MTU either.
    guest
        .run("for link in eth1 eth2 bond0 bond0.10 bond0.20 br-ex; do nmcli device reapply $link || :; done");
    guest.until("! nmcli -g device,state device | grep -E '^(eth[12]|bond0|br-ex).*:connecting'");
    // This command returns only when Open vSwitch has acted on all earlier changes.
    guest.run("ovs-vsctl set Open_vSwitch . external_ids:reapplied=true");
    assert_at(cluster, LARGER, 9000);

    // With Sluice hidden, only NetworkManager's profiles can bring the MTU back after the reboot.
    guest.run("mv /usr/bin/sluice /usr/bin/hidden");
    guest.reboot();
    cluster.until_pods_run();
    assert_at(cluster, LARGER, 9000);
    guest.run("mv /usr/bin/hidden /usr/bin/sluice; systemctl restart sluice-agent neighbour-agent");
    cluster.until_ready();

    cluster.ok("mtu set --cluster lab --machine 9200 --pools a,b --pause-before b --yes");
    guest.until("ip link show br-ex | grep 'mtu 9200'");
    let waits = || cluster.json("rollout show 2")["waiting_for"].take();
    while !waits().to_string().contains("sluice pool resume b") {
        assert!(!cluster.ok("rollout show 2").contains("halted"));
        std::thread::sleep(Duration::from_secs(1));
    }
    guest.reboot();
    let saw = guest.run("cat /run/kubelet-saw");
    for words in ["lookup 7443", "src 203.0.113.1 metric 800 mtu 9100", "mtu 9200 qdisc"] {
        assert_says(&saw, words);
    }
    cluster.until_ready();

    // A restart makes br-ex anew, and the clamp's routes go with the old one.
    let index = guest.run("cat /sys/class/net/br-ex/ifindex");
    guest.run("systemctl restart NetworkManager ovs-configuration");
    assert_ne!(guest.run("cat /sys/class/net/br-ex/ifindex"), index);
    guest.until("ip route get 203.0.113.2 | grep 'mtu 9100'");

    cluster.ok("rollout abort 2");
    cluster.ok("pool resume b");
    guest.until("! ip rule | grep 7443");
    assert_at(cluster, LARGER, 9000);
    // The profile named br-ex is the bridge's. It has no link, so the MTU that configure-ovs gives it does nothing.
    guest
        .run("! grep -rx mtu=9200 /{etc,run}/NetworkManager/system-connections --exclude br-ex.nmconnection");
}
