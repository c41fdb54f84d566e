//! These tests cover `sluice uninstall`. `installer.rs` covers removing what a MachineConfig installed.

use sluice_test_kit::prelude::*;
use sluice_test_kit::rootfs::AGENT;
use sluice_test_kit::systemd::{NSPAWN, SystemdCluster};

pub fn all() -> Vec<Test> {
    tests![NSPAWN;
        in_a_rollout_it_refuses_until_forced_and_then_leaves_no_clamp,
        pods_return_to_the_platforms_pid_limit_unless_they_use_more,
        it_removes_only_its_own_files_and_only_when_told,
    ]
}

#[track_caller]
fn assert_refused(cluster: &SystemdCluster, arguments: &str, words: &str) {
    let refusal = cluster.node.try_run(&format!("sluice uninstall {arguments}")).unwrap_err();
    assert_says(&refusal, words);
    assert_says(&refusal, "exit status: 2");
    assert_eq!(cluster.node.property(AGENT, "ActiveState"), "active");
    assert!(cluster.node.path("/var/lib/sluice/identity.json").exists());
}

fn in_a_rollout_it_refuses_until_forced_and_then_leaves_no_clamp() {
    let mut cluster = SystemdCluster::with_agent();
    cluster.node.boot();
    cluster.begin_mtu_change();
    assert_refused(&cluster, "--yes", "in the middle of a rollout");

    let routing = "for at in '' '-n pod'; do for v in -4 -6; do ip $at $v rule; ip $at $v route show table all; done; done";
    // An address may contain the routing table's number by chance, and must not be taken for a leftover.
    cluster.node.run("ip address add fe80::7443/64 dev eth0 nodad");
    let shown = || ["lookup 7443", "table 7443"].map(|mark| cluster.node.run(routing).contains(mark));
    assert_eq!(shown(), [true; 2]);
    cluster.node.run("sluice uninstall --yes --force");
    assert_eq!(shown(), [false; 2]);
    assert_says(&cluster.node.run("ip link show eth0"), "mtu 9000");
}

/// The container may have no pids controller. So the agent is given a root in which a pod's cgroup is plain
/// files, and a loop copies the slice's TasksMax there as systemd would.
fn pods_return_to_the_platforms_pid_limit_unless_they_use_more() {
    const POD: &str = "/srv/host/sys/fs/cgroup/pids/kubepods.slice/kubepods-pod1.slice";
    const DROP_IN: &str = "/etc/openshift/kubelet.conf.d/zz-sluice-pids.conf";
    let mut cluster = SystemdCluster::with_agent();
    cluster.node.write("/etc/sluice/agent.toml.d/root.toml", "root = \"/srv/host\"", 0o644);
    cluster.node.write(&format!("{POD}/pids.max"), "4096", 0o644);
    cluster.node.write(&format!("{POD}/pids.current"), "5000", 0o644);
    for folder in ["/etc", "/proc", "/run", "/var"] {
        std::os::unix::fs::symlink(folder, cluster.node.path(&format!("/srv/host{folder}"))).unwrap();
    }
    let kubelet =
        "/usr/bin/kubelet --config=/etc/kubernetes/kubelet.conf --config-dir=/etc/openshift/kubelet.conf.d";
    cluster.add_drop_in("kubelet.service", &format!("ExecStart=\nExecStart={kubelet}"));
    let copy = format!(
        "#!/bin/sh\ncd {POD}
         while sleep 0.1; do systemctl show --value -p TasksMax kubepods-pod1.slice >new && mv new pids.max; done"
    );
    cluster.node.write("/usr/bin/pod", copy, 0o755);
    cluster.node.boot();
    let node = &cluster.node;
    node.run("systemctl set-property --runtime kubepods-pod1.slice TasksMax=4096");
    node.run("systemd-run --slice kubepods-pod1.slice /usr/bin/pod");
    cluster.raise_pid_limit();
    assert_eq!(node.property("kubepods-pod1.slice", "TasksMax"), "8192");
    assert_refused(&cluster, "--yes", "pods use more PIDs than the platform's limit");
    node.write(&format!("{POD}/pids.current"), "100", 0o644);

    // An undo that fails keeps the journal, so that the next try can finish it.
    node.run(&format!("mount --bind {DROP_IN} {DROP_IN}"));
    let failure = node.try_run("sluice uninstall --yes").unwrap_err();
    ["cannot undo the pod PID limit", "exit status: 1"].iter().for_each(|words| assert_says(&failure, words));
    node.run(&format!("umount {DROP_IN}"));

    assert_says(&node.run("sluice uninstall --yes"), "Undone:\n  The pod PID limit");
    assert_eq!(node.property("kubepods-pod1.slice", "TasksMax"), "4096");
    assert!(!node.path(DROP_IN).exists() && !node.path("/var/lib/sluice").exists());
}

fn it_removes_only_its_own_files_and_only_when_told() {
    let mut cluster = SystemdCluster::with_agent();
    cluster.node.write("/usr/local/bin/sluice", "#!/bin/sh\nexec /usr/bin/sluice \"$@\"\n", 0o755);
    cluster.node.write("/var/lib/sluice/notes", "someone else's", 0o600);
    cluster.node.boot();
    cluster.node.run("cp /etc/sluice/agent.toml /etc/sluice/other.toml");
    assert_refused(&cluster, "", "Add --yes");
    assert_refused(&cluster, "--yes --config /etc/sluice/typo.toml", "cannot read");
    assert_refused(&cluster, "--yes --config /etc/sluice/other.toml", "another sluice process");
    assert_says(
        &cluster.node.run("sluice uninstall --dry-run"),
        "Would remove:\n  /var/lib/sluice/identity.json",
    );
    assert_eq!(cluster.node.property(AGENT, "ActiveState"), "active");

    let summary = cluster.node.run("sluice uninstall --yes");
    for words in
        ["sluice node remove", "/usr/bin/sluice and its units", "/var/lib/sluice: Directory not empty"]
    {
        assert_says(&summary, words);
    }
    assert_eq!(cluster.node.run("ls /var/lib/sluice; ls /usr/local/bin"), "notes\nsluice");
    assert!(!cluster.node.run("sluice uninstall --yes").contains("Removed"));

    cluster.node.power_off();
    cluster.node.boot();
    assert_eq!(cluster.node.property(AGENT, "ActiveState"), "inactive");
}
