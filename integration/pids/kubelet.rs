//! The kubelet's configuration: where it is written, a reboot, and a kubelet that will not start with it.

use serde_json::Value;

use crate::harness::Test;
use crate::pods::PodSite;
use crate::site::{NSPAWN, assert_says, until};
use crate::{change, tests};

const CONFIG: &str = "--config=/etc/kubernetes/kubelet.conf";
const DROP_IN: &str = "/etc/openshift/kubelet.conf.d/zz-sluice-pids.conf";

pub fn all() -> Vec<Test> {
    tests![NSPAWN;
        a_config_directory_gets_a_drop_in_and_a_delete_finds_the_nodes_own_value,
        the_override_is_rebuilt_from_the_unit_that_a_reboot_brings,
        a_kubelet_that_will_not_start_gets_its_old_configuration_back,
        a_kubelet_that_is_still_starting_is_not_taken_to_have_the_new_limit,
        an_override_that_is_outranked_is_shown_as_failed_and_tried_again,
        a_node_whose_systemd_is_stuck_still_reports,
        a_step_that_the_node_cannot_undo_is_not_reported_as_undone,
    ]
}

fn command_line(site: &PodSite) -> String {
    let line = site.node.try_run("tr '\\0' '|' </proc/$(systemctl show --value -p MainPID kubelet)/cmdline");
    line.unwrap_or_default()
}

fn a_config_directory_gets_a_drop_in_and_a_delete_finds_the_nodes_own_value() {
    let mut site = PodSite::new();
    let directory = "--config-dir /etc/openshift/kubelet.conf.d";
    site.amend("kubelet.service", &format!("ExecStart=\nExecStart=/usr/bin/kubelet {CONFIG} {directory}"));
    site.node.write("/etc/kubernetes/kubelet.conf", r#"{"podPidsLimit": 4500}"#, 0o644);
    site.node.write("/etc/openshift/kubelet.conf.d/20-site.conf", "podPidsLimit: 5000\n", 0o644);
    site.node.boot();
    let pod = site.kubelet().add_pod("db", "burstable", 5000);
    site.raise_pid_limit();
    assert_says(&site.node.run(&format!("cat {DROP_IN}")), "kind: KubeletConfiguration\npodPidsLimit: 8192");
    assert!(!site.node.property("kubelet", "ExecStart").contains("--pod-max-pids"));

    site.sluice(&change("delete", ""));
    assert_eq!(pod.limit(), Some(5000));
    assert_eq!(site.node.run("ls /etc/openshift/kubelet.conf.d"), "20-site.conf");
}

fn the_override_is_rebuilt_from_the_unit_that_a_reboot_brings() {
    let mut site = PodSite::start();
    site.sluice(&change("create", "--pod-pids-limit 6000"));
    let upgraded = r#"--node-ip=${IP} $MORE "--note=100%% \"sure\"""#;
    site.amend(
        "kubelet.service",
        &format!("Environment=IP=192.0.2.1 \"MORE=-a -b\"\nExecStart=\nExecStart=/usr/bin/kubelet {CONFIG} {upgraded}"),
    );
    site.sluice("kubeletconfig edit --cluster lab --pod-pids-limit 8192 --reboot --yes");
    site.node.finish_reboot();
    site.sluice("rollout watch 2");
    assert_says(
        &command_line(&site),
        r#"|--node-ip=192.0.2.1|-a|-b|--note=100% "sure"|--pod-max-pids=8192|"#,
    );
    assert_eq!(site.json("kubeletconfig describe --cluster lab")["nodes"][0]["loaded"], 8192);
}

fn a_kubelet_that_will_not_start_gets_its_old_configuration_back() {
    let mut site = PodSite::new();
    let picky = "#!/bin/sh\ncase $* in *--pod-max-pids*) exit 1; esac\nwhile sleep 600; do :; done\n";
    site.node.write("/usr/bin/kubelet", picky, 0o755);
    site.amend("kubelet.service", "Restart=always\nRestartSec=3");
    site.node.boot();
    site.approve();
    site.sluice("kubeletconfig create --cluster lab --pod-pids-limit 8192 --reboot --yes");
    site.node.finish_reboot();
    until("the rollout halts", || site.json("rollout show 1")["state"] == "halted");
    assert_says(&site.sluice("rollout show 1"), "has its old configuration back");
    assert!(command_line(&site).ends_with(&format!("{CONFIG}|")));

    site.node.power_off();
    site.node.boot();
    until("the kubelet runs as it did", || command_line(&site).ends_with(&format!("{CONFIG}|")));
    assert_eq!(site.node.property("kubelet", "NRestarts"), "0");
}

fn a_kubelet_that_is_still_starting_is_not_taken_to_have_the_new_limit() {
    let site = PodSite::start();
    let slow = "#!/bin/sh\nuntil [ -e /run/ready ]; do sleep 0.1; done\nsystemd-notify --ready\nwhile sleep 600; do :; done\n";
    site.node.write("/usr/bin/kubelet", slow, 0o755);
    let start = format!("ExecStart=/usr/bin/kubelet {CONFIG} --config-dir=/etc/openshift/kubelet.conf.d");
    site.amend("kubelet.service", &format!("Type=notify\nNotifyAccess=all\nExecStart=\n{start}"));
    site.node.run("systemctl daemon-reload; systemctl restart --no-block kubelet");
    until("the kubelet has begun", || command_line(&site).contains("--config-dir"));
    site.sluice(&change("create", "--pod-pids-limit 8192"));
    site.node.run("touch /run/ready; systemctl start kubelet");
    assert_eq!(site.json("kubeletconfig describe --cluster lab")["nodes"][0]["loaded"], 4096);
}

fn an_override_that_is_outranked_is_shown_as_failed_and_tried_again() {
    let mut site = PodSite::new();
    let start = format!("[Service]\nExecStart=\nExecStart=/usr/bin/kubelet {CONFIG}\n");
    site.node.tree.add_unit("kubelet.service.d/zzz.conf", start, None);
    site.node.boot();
    site.approve();
    site.sluice("kubeletconfig create --cluster lab --pod-pids-limit 8192");
    until("the rollout halts", || site.sluice("rollout show 1").contains("another drop-in"));
    let kubelet = site.kubelet();
    ["a", "b", "c"].iter().for_each(|name| kubelet.add_pod(name, "", 4096).until_limit(8192));
    assert_eq!(site.node.run("journalctl --output cat _PID=1 | grep -c '^Reloading\\.'"), "1");

    site.sluice("rollout skip 1 lab/n1");
    for command in ["kubeletconfig describe --cluster lab", "node show n1"] {
        assert_says(&site.sluice(command), "another drop-in");
    }
    assert_eq!(site.json("kubeletconfig describe --cluster lab")["nodes"][0]["wanted"], Value::Null);
    until("a catch-up has tried too", || {
        site.lab.run("rollout show 2").is_ok_and(|shown| shown.contains("another drop-in"))
    });
    site.sluice("rollout abort 2 --wait");
    let plan = site.json("kubeletconfig edit --cluster lab --pod-pids-limit 8192 --dry-run");
    assert_eq!(plan["nodes"][0]["node"], "n1");

    site.node.run("rm /etc/systemd/system/kubelet.service.d/zzz.conf; systemctl daemon-reload");
    site.sluice(&change("edit", "--pod-pids-limit 8192"));
    let node = &site.json("kubeletconfig describe --cluster lab")["nodes"][0];
    assert_eq!([&node["wanted"], &node["failure"]], [&8192.into(), &Value::Null]);
}

fn a_node_whose_systemd_is_stuck_still_reports() {
    let site = PodSite::start();
    site.node.run("systemctl kill --signal STOP dbus.service");
    assert_says(&site.node.run("sluice status"), "the kubelet has 4096");
}

fn a_step_that_the_node_cannot_undo_is_not_reported_as_undone() {
    let mut site = PodSite::start();
    site.sluice(&change("create", "--pod-pids-limit 8192"));
    site.lab.coordinator = None;
    site.node.run("systemctl stop sluice-agent.socket sluice-agent.service");
    // As if the order had come with an undo timer, which has run out.
    let path = "/var/lib/sluice/journal.json";
    let mut journal: Value = serde_json::from_str(&site.node.run(&format!("cat {path}"))).unwrap();
    journal["step"]["state"]["state"] = "armed".into();
    journal["step"]["order"]["revert_after"] = "1s".into();
    journal["step"]["revert_at"] = "2020-01-01T00:00:00Z".into();
    std::fs::write(site.node.path(path), journal.to_string()).unwrap();
    site.node.run("systemctl start sluice-agent.service");
    until("the timer has fired", || site.node.run("sluice status").contains("lost the coordinator"));
    assert_says(&site.node.run("sluice status"), "could not undo the step");
}
