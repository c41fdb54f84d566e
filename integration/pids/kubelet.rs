//! These tests cover the kubelet's configuration: where it is written, how it survives a reboot, and a kubelet that
//! will not start with it.

use serde_json::Value;
use sluice_test_kit::pods::PodCluster;
use sluice_test_kit::prelude::*;
use sluice_test_kit::systemd::NSPAWN;

use crate::{change, reloads};

const CONFIG: &str = "--config=/etc/kubernetes/kubelet.conf";
const DROP_IN: &str = "/etc/openshift/kubelet.conf.d/zz-sluice-pids.conf";

pub fn all() -> Vec<Test> {
    tests![NSPAWN;
        a_config_directory_gets_a_drop_in_and_a_delete_finds_the_nodes_own_value,
        the_override_is_rebuilt_from_the_unit_that_a_reboot_brings,
        a_kubelet_that_the_ran_profile_wraps_gets_the_limit,
        a_kubelet_that_will_not_start_gets_its_old_configuration_back,
        a_kubelet_that_is_still_starting_is_not_taken_to_have_the_new_limit,
        an_override_that_is_outranked_is_shown_as_failed_and_tried_again,
        a_node_whose_systemd_is_stuck_still_reports,
        a_step_that_the_node_cannot_undo_is_not_reported_as_undone,
    ]
}

fn command_line(cluster: &PodCluster) -> String {
    let line =
        cluster.node.try_run("tr '\\0' '|' </proc/$(systemctl show --value -p MainPID kubelet)/cmdline");
    line.unwrap_or_default()
}

fn a_config_directory_gets_a_drop_in_and_a_delete_finds_the_nodes_own_value() {
    let mut cluster = PodCluster::prepare();
    let directory = "--config-dir /etc/openshift/kubelet.conf.d";
    cluster.add_drop_in(
        "kubelet.service",
        &format!("ExecStart=\nExecStart=/usr/bin/kubelet {CONFIG} {directory}"),
    );
    cluster.node.write("/etc/kubernetes/kubelet.conf", r#"{"podPidsLimit": 4500}"#, 0o644);
    cluster.node.write("/etc/openshift/kubelet.conf.d/20-site.conf", "podPidsLimit: 5000\n", 0o644);
    cluster.node.boot();
    let pod = cluster.kubelet().add_pod("db", "burstable", 5000);
    cluster.raise_pid_limit();
    assert_says(
        &cluster.node.run(&format!("cat {DROP_IN}")),
        "kind: KubeletConfiguration\npodPidsLimit: 8192",
    );
    assert!(!cluster.node.property("kubelet", "ExecStart").contains("--pod-max-pids"));

    cluster.ok(&change("delete", ""));
    assert_eq!(pod.limit(), Some(5000));
    assert_eq!(cluster.node.run("ls /etc/openshift/kubelet.conf.d"), "20-site.conf");
}

fn the_override_is_rebuilt_from_the_unit_that_a_reboot_brings() {
    let mut cluster = PodCluster::start();
    cluster.ok(&change("create", "--pod-pids-limit 6000"));
    let upgraded = r#"--node-ip=${IP} $MORE "--note=100%% \"sure\"""#;
    cluster.add_drop_in(
        "kubelet.service",
        &format!("Environment=IP=192.0.2.1 \"MORE=-a -b\"\nExecStart=\nExecStart=/usr/bin/kubelet {CONFIG} {upgraded}"),
    );
    cluster.ok("kubeletconfig edit --cluster lab --pod-pids-limit 8192 --reboot --yes");
    cluster.node.finish_reboot();
    cluster.ok("rollout watch 2");
    assert_says(
        &command_line(&cluster),
        r#"|--node-ip=192.0.2.1|-a|-b|--note=100% "sure"|--pod-max-pids=8192|"#,
    );
    assert_eq!(cluster.json("kubeletconfig describe --cluster lab")["nodes"][0]["loaded"], 8192);
}

fn a_kubelet_that_the_ran_profile_wraps_gets_the_limit() {
    let mut cluster = PodCluster::prepare();
    let wrapper = r#"
        ExecStartPre=sh -c 'sed -n s/^ExecStart=/ORIG_EXECSTART=/p /etc/systemd/system/kubelet.service >/run/kubelet.env'
        EnvironmentFile=-/run/kubelet.env
        ExecStart=
        ExecStart=bash -c "unshare --mount \
            ${ORIG_EXECSTART} --housekeeping-interval=30s""#;
    cluster.add_drop_in("kubelet.service", wrapper);
    cluster.node.boot();
    cluster.approve();
    let pod = cluster.kubelet().add_pod("du", "", 4096);
    cluster.ok(&change("create", "--pod-pids-limit 6000"));
    assert_eq!(pod.limit(), Some(6000));

    cluster.ok("kubeletconfig edit --cluster lab --pod-pids-limit 8192 --reboot --yes");
    cluster.node.finish_reboot();
    cluster.ok("rollout watch 2");
    let flags = format!("|{CONFIG}|--housekeeping-interval=30s|--pod-max-pids=8192|");
    assert!(command_line(&cluster).ends_with(&flags), "{}", command_line(&cluster));

    let pod = cluster.kubelet().add_pod("du", "", 8192);
    cluster.ok(&change("delete", ""));
    assert_eq!(pod.limit(), Some(4096));
}

fn a_kubelet_that_will_not_start_gets_its_old_configuration_back() {
    let mut cluster = PodCluster::prepare();
    let picky = "#!/bin/sh\ncase $* in *--pod-max-pids*) exit 1; esac\nwhile sleep 600; do :; done\n";
    cluster.node.write("/usr/bin/kubelet", picky, 0o755);
    cluster.add_drop_in("kubelet.service", "Restart=always\nRestartSec=3");
    cluster.node.boot();
    cluster.approve();
    cluster.ok("kubeletconfig create --cluster lab --pod-pids-limit 8192 --reboot --yes");
    cluster.node.finish_reboot();
    until("the rollout halts", || cluster.json("rollout show 1")["state"] == "halted");
    assert_says(&cluster.ok("rollout show 1"), "has its old configuration back");
    assert!(command_line(&cluster).ends_with(&format!("{CONFIG}|")));

    cluster.node.power_off();
    cluster.node.boot();
    until("the kubelet runs as it did", || command_line(&cluster).ends_with(&format!("{CONFIG}|")));
    assert_eq!(cluster.node.property("kubelet", "NRestarts"), "0");
}

fn a_kubelet_that_is_still_starting_is_not_taken_to_have_the_new_limit() {
    let cluster = PodCluster::start();
    let slow = "#!/bin/sh\nuntil [ -e /run/ready ]; do sleep 0.1; done\nsystemd-notify --ready\nwhile sleep 600; do :; done\n";
    cluster.node.write("/usr/bin/kubelet", slow, 0o755);
    let start = format!("ExecStart=/usr/bin/kubelet {CONFIG} --config-dir=/etc/openshift/kubelet.conf.d");
    cluster.add_drop_in("kubelet.service", &format!("Type=notify\nNotifyAccess=all\nExecStart=\n{start}"));
    cluster.node.run("systemctl daemon-reload; systemctl restart --no-block kubelet");
    until("the kubelet has begun", || command_line(&cluster).contains("--config-dir"));
    cluster.ok(&change("create", "--pod-pids-limit 8192"));
    cluster.node.run("touch /run/ready; systemctl start kubelet");
    assert_eq!(cluster.json("kubeletconfig describe --cluster lab")["nodes"][0]["loaded"], 4096);
}

fn an_override_that_is_outranked_is_shown_as_failed_and_tried_again() {
    let mut cluster = PodCluster::prepare();
    let start = format!("[Service]\nExecStart=\nExecStart=/usr/bin/kubelet {CONFIG}\n");
    cluster.node.rootfs.add_unit("kubelet.service.d/zzz.conf", start, None);
    cluster.node.boot();
    cluster.approve();
    cluster.ok("kubeletconfig create --cluster lab --pod-pids-limit 8192");
    until("the rollout halts", || cluster.ok("rollout show 1").contains("another drop-in"));
    let kubelet = cluster.kubelet();
    ["a", "b", "c"].iter().for_each(|name| kubelet.add_pod(name, "", 4096).until_limit(8192));
    assert_eq!(reloads(&cluster), "1");

    cluster.ok("rollout skip 1 lab/n1");
    for command in ["kubeletconfig describe --cluster lab", "node show n1"] {
        assert_says(&cluster.ok(command), "another drop-in");
    }
    assert_eq!(cluster.json("kubeletconfig describe --cluster lab")["nodes"][0]["wanted"], Value::Null);
    until("a catch-up has tried too", || {
        cluster.lab.run("rollout show 2").is_ok_and(|shown| shown.contains("another drop-in"))
    });
    cluster.ok("rollout abort 2 --wait");
    let plan = cluster.json("kubeletconfig edit --cluster lab --pod-pids-limit 8192 --dry-run");
    assert_eq!(plan["nodes"][0]["node"], "n1");

    cluster.node.run("rm /etc/systemd/system/kubelet.service.d/zzz.conf; systemctl daemon-reload");
    cluster.ok(&change("edit", "--pod-pids-limit 8192"));
    let node = &cluster.json("kubeletconfig describe --cluster lab")["nodes"][0];
    assert_eq!([&node["wanted"], &node["failure"]], [&8192.into(), &Value::Null]);
}

fn a_node_whose_systemd_is_stuck_still_reports() {
    let cluster = PodCluster::start();
    cluster.node.run("systemctl kill --signal STOP dbus.service");
    assert_says(&cluster.node.run("sluice status"), "the kubelet has 4096");
}

fn a_step_that_the_node_cannot_undo_is_not_reported_as_undone() {
    let mut cluster = PodCluster::start();
    cluster.ok(&change("create", "--pod-pids-limit 8192"));
    cluster.lab.coordinator = None;
    cluster.node.run("systemctl stop sluice-agent.socket sluice-agent.service");
    // The journal is edited to look as if the order had come with an undo timer, which has run out.
    let path = "/var/lib/sluice/journal.json";
    let mut journal: Value = serde_json::from_str(&cluster.node.run(&format!("cat {path}"))).unwrap();
    journal["step"]["state"]["state"] = "armed".into();
    journal["step"]["order"]["revert_after"] = "1s".into();
    journal["step"]["revert_at"] = "2020-01-01T00:00:00Z".into();
    std::fs::write(cluster.node.path(path), journal.to_string()).unwrap();
    cluster.node.run("systemctl start sluice-agent.service");
    until("the timer has fired", || cluster.node.run("sluice status").contains("lost the coordinator"));
    assert_says(&cluster.node.run("sluice status"), "could not undo the step");
}
