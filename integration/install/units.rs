//! These tests run the shipped systemd units, with their sandboxing.

use sluice_test_kit::lab::LARGE;
use sluice_test_kit::paths::sluice;
use sluice_test_kit::prelude::*;
use sluice_test_kit::rootfs::AGENT;
use sluice_test_kit::systemd::{NSPAWN, SystemdCluster};

pub fn all() -> Vec<Test> {
    tests![NSPAWN;
        the_agent_reports_to_systemd_and_is_restarted_when_it_hangs,
        the_agent_may_do_what_an_upgrade_needs_and_early_boot_may_not,
        the_first_kubelet_of_a_boot_gets_the_pid_limit,
        a_change_is_restored_before_the_kubelet_and_then_finishes,
        a_broken_sluice_never_keeps_the_kubelet_from_starting,
        the_coordinator_runs_as_its_own_user_and_keeps_its_state,
    ]
}

fn the_agent_reports_to_systemd_and_is_restarted_when_it_hangs() {
    let mut cluster = SystemdCluster::with_agent();
    cluster.add_drop_in(AGENT, "WatchdogSec=15");
    cluster.node.boot();
    let node = &cluster.node;
    assert_eq!(
        node.run("systemd-analyze verify --man=no /etc/systemd/system/sluice-*.{service,socket} 2>&1"),
        ""
    );
    assert_eq!(node.run("systemctl is-active sluice-agent.service sluice-boot.service"), "active\nactive");
    cluster.approve();
    cluster.until_logged(AGENT, "connected to the coordinator");
    let warnings = node.run("journalctl --unit sluice-agent --priority warning --output cat");
    assert!(warnings.contains("waiting for approval") && !warnings.contains("this is node"), "{warnings}");

    node.run("systemctl stop sluice-agent.service");
    assert_eq!(node.run("stat -c %a /run/sluice/agent.sock"), "660");
    assert_says(&node.run("sluice status"), "lab/n1");
    cluster.until_status("lab/n1: connected");

    let (pid, fed) = (node.property(AGENT, "MainPID"), node.property(AGENT, "WatchdogTimestampMonotonic"));
    until("the idle agent feeds the watchdog", || node.property(AGENT, "WatchdogTimestampMonotonic") != fed);
    assert_eq!(node.property(AGENT, "MainPID"), pid);
    node.run(&format!("kill -STOP {pid}"));
    cluster.until_logged(AGENT, "Watchdog timeout");
    until("it is replaced", || ![pid.as_str(), "0"].contains(&node.property(AGENT, "MainPID").as_str()));
    cluster.until_status("lab/n1: connected");
}

/// Each check runs as an `ExecStartPre` command of its unit, and so under all of the unit's restrictions.
fn the_agent_may_do_what_an_upgrade_needs_and_early_boot_may_not() {
    let mut cluster = SystemdCluster::with_agent();
    let upgrade = "#!/bin/bash -e
        mkdir -p /sysroot /srv/image
        mount -t tmpfs -o ro none /sysroot
        mount -o remount,rw /sysroot
        for folder in /sysroot /boot /etc /var/lib; do touch $folder/probe; chown 1:1 $folder/probe; done
        podman='podman --storage-driver vfs --cgroup-manager cgroupfs --events-backend none'
        echo seed >/srv/image/name
        tar -C /srv/image -c . | $podman import --quiet - seed
        cp $($podman image mount seed)/name /sysroot";
    cluster.node.write("/usr/bin/upgrade", upgrade, 0o755);
    cluster.add_drop_in(AGENT, "ExecStartPre=/usr/bin/upgrade\nTimeoutStartSec=180");
    let folders =
        "/etc /etc/kubernetes /etc/sluice /run /run/systemd/system /usr/bin /var/lib/kubelet /var/lib/sluice";
    let writable = format!(
        "#!/bin/sh\nfor it in {folders}; do [ ! -w $it ] || echo $it; done >/var/lib/sluice/writable"
    );
    cluster.node.write("/usr/bin/writable", writable, 0o755);
    cluster.add_drop_in("sluice-boot.service", "ExecStartPre=/usr/bin/writable");
    cluster.node.boot();

    assert_eq!(cluster.node.run("cat /sysroot/name"), "seed");
    assert_eq!(
        cluster.node.run("xargs </var/lib/sluice/writable"),
        "/etc/kubernetes /run/systemd/system /var/lib/sluice"
    );
    let status = cluster.node.run(&format!("cat /proc/{}/status", cluster.node.property(AGENT, "MainPID")));
    assert_says(&status, "NoNewPrivs:\t0");
    let may_reboot = |status: &str| {
        const CAP_SYS_BOOT: u64 = 1 << 22;
        let set = status.lines().find_map(|line| line.strip_prefix("CapBnd:\t")).unwrap();
        u64::from_str_radix(set, 16).unwrap() & CAP_SYS_BOOT != 0
    };
    assert!(may_reboot(&cluster.node.run("cat /proc/1/status")) && !may_reboot(&status));
}

fn the_first_kubelet_of_a_boot_gets_the_pid_limit() {
    let mut cluster = SystemdCluster::with_agent();
    cluster.node.boot();
    cluster.raise_pid_limit();
    cluster.node.run("systemctl disable sluice-agent.service; systemctl enable sluice-boot.service");
    cluster.node.power_off();
    cluster.node.boot();
    assert_eq!(cluster.node.property(AGENT, "ActiveState"), "inactive");
    until("the kubelet runs with the limit", || {
        let pid = cluster.node.property("kubelet", "MainPID");
        cluster.node.run(&format!("cat /proc/{pid}/cmdline")).contains("--pod-max-pids=8192")
    });

    assert_says(&cluster.node.run("sluice uninstall --yes"), "until the kubelet restarts");
    assert!(!cluster.node.property("kubelet", "ExecStart").contains("--pod-max-pids"));
    assert_eq!(cluster.node.run("find /run/systemd/system -name '*sluice*'"), "");
}

fn a_change_is_restored_before_the_kubelet_and_then_finishes() {
    let mut cluster = SystemdCluster::with_agent();
    cluster.node.boot();
    cluster.begin_mtu_change();
    assert_says(&cluster.node.run("ip -n pod link show eth0"), "mtu 8950");
    assert_says(&cluster.node.run("ip -n pod rule"), "lookup 7443");

    // podman reads hooks with CRI-O's own library. The agent is stopped until the container has begun to wait for it.
    let in_new_container = cluster.node.run(
        "systemctl kill --signal STOP sluice-agent
         ip netns add late
         ip link add late0 mtu 1450 master cni0 up type veth peer name eth0 mtu 1450 netns late
         ip -n late address add 198.18.1.3/24 dev eth0
         ip -n late link set eth0 up
         mkdir -p /tmp/system; ln -s usr/lib usr/lib64 /tmp/system
         podman --hooks-dir /run/containers/oci/hooks.d run --rm --cgroups disabled --network ns:/run/netns/late \
           --privileged --volume /usr:/usr:ro --rootfs /tmp/system /usr/bin/ip route get 198.18.1.9 &
         until grep -qsx curl /proc/[0-9]*/comm || ! kill -0 $!; do sleep 0.02; done
         systemctl kill --signal CONT sluice-agent
         wait $!",
    );
    assert_says(&in_new_container, "mtu 1450");

    // The network namespace outlives the container, so the test removes what a real reboot would lose.
    cluster.node.run(
        "systemctl mask --runtime sluice-agent.service
         systemctl stop sluice-agent.socket sluice-agent.service
         systemctl disable sluice-agent.service
         systemctl enable sluice-boot.service
         ip netns delete pod
         ip netns delete late
         for family in -4 -6; do while ip $family rule delete priority 32765; do :; done; done
         for link in cni0 vx0; do ip link set $link mtu 1450; done
         ip link set eth0 mtu 1500",
    );
    assert!(!cluster.node.run("ip rule").contains("7443"));
    cluster.node.power_off();
    cluster.node.boot();
    assert_eq!(cluster.node.property("sluice-boot", "ActiveState"), "active");
    let checks = cluster.node.try_run("systemctl start sluice-agent.socket; sluice doctor").unwrap_err();
    assert_says(&checks, "sluice-agent.service is stopped");
    assert_eq!(cluster.node.property(AGENT, "ActiveState"), "inactive");
    let seen = cluster.node.run("cat /run/kubelet-saw");
    ["lookup 7443", "mtu 9000"].iter().for_each(|words| assert_says(&seen, words));

    cluster.node.run("systemctl start sluice-agent.service");
    cluster.ok("pool resume b");
    until("the rollout has ended", || !cluster.json("rollout show 1")["ended_at"].is_null());
    assert!(cluster.lab.is_at(LARGE).unwrap());
    assert!(!cluster.node.run("ip rule").contains("7443"));
}

fn a_broken_sluice_never_keeps_the_kubelet_from_starting() {
    let mut cluster = SystemdCluster::with_agent();
    cluster.node.write("/var/lib/sluice/journal.json", "{\"version\": 1, \"st", 0o600);
    cluster.node.boot();
    assert_eq!(cluster.node.property("kubelet", "ActiveState"), "active");
    cluster.until_logged("sluice-boot", "journal.json is damaged");

    assert_eq!(cluster.node.property("sluice-boot", "TimeoutStartUSec"), "30s");
    cluster.add_drop_in("sluice-boot.service", "TimeoutStartSec=1");
    let hangs = "#!/bin/sh\n[ $1 = early-boot ] || exit 1\ntrap '' TERM\nexec sleep infinity\n";
    cluster.node.write("/usr/bin/sluice", hangs, 0o755);
    cluster.node.power_off();
    cluster.node.boot();
    assert_eq!(cluster.node.property("sluice-boot", "Result"), "timeout");
    assert_eq!(cluster.node.property("kubelet", "ActiveState"), "active");
}

fn the_coordinator_runs_as_its_own_user_and_keeps_its_state() {
    let mut cluster = SystemdCluster::with_agent();
    // A coordinator's host has the full program in place of the node's.
    cluster.node.write("/usr/bin/sluice", std::fs::read(sluice()).unwrap(), 0o755);
    cluster.node.write("/etc/sluice/coordinator.env", "OPTIONS=--listen 192.0.2.1:7444\n", 0o644);
    cluster.node.boot();
    let node = &cluster.node;
    let cli = |arguments| {
        node.try_run(&format!("sluice --context /var/lib/sluice-coordinator/admin.toml {arguments}"))
    };
    node.run("systemctl start sluice-coordinator");
    until("it answers", || cli("pool set gateways --selector role=gateway").is_ok());
    let status = node.run(&format!("cat /proc/{}/status", node.property("sluice-coordinator", "MainPID")));
    assert!(!status.contains("Uid:\t0\t") && status.contains("CapBnd:\t0000000000000000"), "{status}");
    assert_says(&node.run("cat /var/lib/sluice-coordinator/admin.toml"), "https://192.0.2.1:7444");

    node.run("systemctl restart sluice-coordinator");
    until("it answers again", || cli("pool list").is_ok_and(|pools| pools.contains("gateways")));
}
