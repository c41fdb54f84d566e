//! Which stage may follow which, with a coordinator and without.

use serde_json::json;

use crate::harness::Test;
use crate::ostree::openshift;
use crate::ostree::seed::{STATEROOT, Seed};
use crate::ostree::{Edge, Kind, PROGRAMS, assert_says, sh};
use crate::{BRIEF, tests};

pub fn all() -> Vec<Test> {
    tests![PROGRAMS;
        a_rollback_takes_later_settings_back_and_expires,
        an_abort_and_a_rollback_take_over_a_stage_at_work,
        root_upgrades_a_node_with_no_coordinator_and_no_agent,
        without_a_fallback_prep_says_so_and_the_supervisor_still_rolls_back,
    ]
}

#[track_caller]
fn refuses(edge: &Edge, arguments: &str, words: &str) {
    let output = edge.lab.sluice(&format!("upgrade {arguments} --yes")).unwrap().output().unwrap();
    assert_says(&String::from_utf8_lossy(&output.stderr), words);
    assert_eq!(output.status.code(), Some(2), "{arguments}");
}

/// On the node itself, since a coordinator's retry would build the stateroot again.
#[track_caller]
fn refuses_to_start(edge: &Edge, words: &str) {
    assert_says(&edge.machine.try_run("sluice upgrade start --local --yes").unwrap_err(), words);
}

fn a_rollback_takes_later_settings_back_and_expires() {
    let mut edge = Edge::start(Kind::Container);
    let image = Seed::new(&edge, "good").pack().push(&edge, "seed");
    edge.run(&format!(
        "echo '{}' >/var/lib/kubelet/pki/kubelet-server-current.pem",
        openshift::certificate("n1", 2020)
    ));
    refuses(&edge, "start --pools a", "`upgrade prep` has to succeed first");
    refuses(&edge, "start --pools a --healthy-for 1h", "not shorter than --timeout");
    edge.succeeds(&format!("prep --pools a {image}"));
    refuses(&edge, "rollback --pools a", "has not left the old stateroot");
    refuses(&edge, &format!("prep --pools a {image} --allow-no-fallback"), "run `upgrade abort` first");

    openshift::set_degraded(&edge.api, true);
    edge.fails(&format!("start --pools a {BRIEF}"), "cluster operators are not settled: dns");
    // What says nothing of its health is not healthy either.
    let available = json!({"status": {"conditions": [{"type": "Available", "status": "True"}]}});
    edge.api.kubectl(&format!("patch clusteroperator dns --type merge -p {available}"), "");
    refuses_to_start(&edge, "cluster operators are not settled: dns");
    openshift::set_degraded(&edge.api, false);
    for patch in [json!({"spec": {"paused": false}}), json!({"status": null})] {
        edge.api.kubectl(&format!("patch machineconfigpool master --type merge -p {patch}"), "");
        refuses_to_start(&edge, "MachineConfigPools are not ready: master");
    }
    edge.api.kubectl("delete machineconfigpool master", "");
    refuses_to_start(&edge, "there are no MachineConfigPools");
    openshift::create(&edge.api, [openshift::ready_pool()]);
    edge.succeeds(&format!("start --failed {BRIEF}"));
    refuses(&edge, "abort --pools a", "`upgrade finalize` or `upgrade rollback`");
    edge.sluice("kubeletconfig create --cluster lab --pools a --pod-pids-limit 9000 --yes --wait");
    openshift::set_degraded(&edge.api, true);
    edge.fails("finalize --pools a", "Finalizing deletes the way back");

    edge.fails("rollback --pools a", "expire at 2019-12-31T23:30:00Z");
    edge.succeeds("rollback --pools a --force");
    edge.assert_at("rolled_back", "rhcos");
    assert_says(&edge.run("cat /var/lib/sluice/journal.json"), "9000");
    refuses(&edge, &format!("run --pools a {image}"), "only --nodes upgrades it again");

    edge.run("ostree admin pin 1");
    edge.succeeds("finalize --pools a");
    assert_says(&edge.sluice("upgrade status"), "is pinned");
    edge.run(&format!(
        "test -d /ostree/deploy/{STATEROOT}/var/handed-over; ostree admin status | grep -q {STATEROOT}"
    ));
    edge.fails(&format!("prep --pools a {image}"), "is not Sluice's to replace");
    edge.run(&format!("test -d /ostree/deploy/{STATEROOT}/var/handed-over"));
}

fn an_abort_and_a_rollback_take_over_a_stage_at_work() {
    let mut edge = Edge::start(Kind::Container);
    let (before, image) = (edge.footprint(), Seed::new(&edge, "good").pack().push(&edge, "seed"));
    edge.arm("filling-the-stateroot");
    let run = edge.order(&format!("run --pools a {image}"));
    edge.until_stopped();
    refuses(&edge, "finalize --pools a", &format!("rollout {run} is still at work"));
    edge.succeeds("abort --pools a");
    assert_eq!((edge.footprint(), &edge.outcome(run)["skipped"][0]), (before.clone(), &"lab/n1".into()));

    // Aborting the rollout lets its prep end, and then takes it back.
    edge.resume();
    edge.arm("precaching-images");
    let run = edge.order(&format!("run --pools a {image}"));
    edge.until_stopped();
    edge.sluice(&format!("rollout abort {run}"));
    edge.resume();
    assert_eq!((&edge.outcome(run)["state"], edge.footprint()), (&"aborted".into(), before));

    edge.order(&format!("run --pools a {image} --healthy-for 30m"));
    edge.until_node(&format!(
        "sluice status | grep -q 'Stateroot: *{STATEROOT}'; sluice status | grep -q 'Coordinator: connected'"
    ));
    edge.succeeds("rollback --nodes lab/n1");
    edge.assert_at("rolled_back", "rhcos");
    assert_eq!(edge.reboots, 2);
}

fn root_upgrades_a_node_with_no_coordinator_and_no_agent() {
    let mut edge = Edge::new(Kind::Container);
    edge.lab.coordinator = None;
    sh(
        &edge.dir,
        "cd sysroot/ostree/deploy/rhcos/deploy/*.0/etc; rm -r sluice; find systemd -name 'sluice-*' -delete",
    );
    edge.machine.power_on(&edge.dir);
    edge.until_node("systemctl is-active kubelet dbus.socket");
    let image = Seed::new(&edge, "good").pack().push(&edge, "seed");
    let local = |arguments: &str| format!("sluice upgrade {arguments} --local");
    assert_says(&edge.machine.try_run(&local("start --yes")).unwrap_err(), "exit status: 2");
    assert_says(&edge.machine.try_run(&local(&format!("prep {image}"))).unwrap_err(), "Add --yes");
    edge.run(&local(&format!("prep {image} --dry-run")));
    edge.run("test ! -e /ostree/sluice");

    // A check of the user's fails the first trial.
    edge.run("mkdir -p /etc/sluice/upgrade-checks.d; cd /etc/sluice/upgrade-checks.d; printf '#!/bin/sh\\r\\necho no lock; exit 1' >ptp; chmod +x ptp");
    assert_says(&edge.run(&local(&format!("prep {image} --yes"))), "prepared");
    let error = edge.machine.try_run(&local("start --yes")).unwrap_err();
    ["Unix line ends", "exit status: 1"].iter().for_each(|words| assert_says(&error, words));
    edge.run("sed -i 's/\\r//' /etc/sluice/upgrade-checks.d/ptp");
    edge.machine.try_run(&local("start --yes --healthy-for 1s --timeout 15s")).ok();
    edge.until_node(&format!(
        "{} | grep -q 'the check ptp failed: no lock'; test ! -e /usr/share/new-release",
        local("status")
    ));

    edge.run("sed -i 's/exit 1/test -f $KUBECONFIG/' /etc/sluice/upgrade-checks.d/ptp");
    edge.machine.try_run(&local(&format!("run {image} {BRIEF} --soak 2s --yes"))).ok();
    edge.until_node(&format!(
        "test $(ls /ostree/deploy) = {STATEROOT}; grep -q '\"idle\"' /ostree/sluice/upgrade.json"
    ));
    assert_eq!(edge.reboots, 3);
}

fn without_a_fallback_prep_says_so_and_the_supervisor_still_rolls_back() {
    let mut edge = Edge::start(Kind::Container);
    let owner = Seed::new(&edge, "good");
    let config = r#"{"spec": {"config": {"storage": {"files": [{"path": "/boot/grub2/user.cfg"}]}}}}"#;
    let image = owner.write("/etc/machine-config-daemon/currentconfig", config).pack().push(&edge, "seed");
    edge.fails(&format!("prep --pools a {image}"), "a MachineConfig owns /boot/grub2/user.cfg");
    sh(&edge.dir, "echo blscfg >sysroot/boot/grub2/grub.cfg");
    let seed = Seed::new(&edge, "good");
    let image = seed.write("/etc/first-boot-hook", "false").pack().push(&edge, "seed");
    edge.fails(
        &format!("prep --failed {image}"),
        "no fallback can be armed, since /boot/grub2/grub.cfg does not source",
    );
    edge.succeeds(&format!("prep --failed {image} --allow-no-fallback"));
    assert_says(&edge.sluice("node show n1"), "will strand the node");
    edge.fails(&format!("start --pools a {BRIEF}"), "first boot's configuration failed");
    edge.assert_at("fell_back", "rhcos");
    assert_eq!(edge.reboots, 2);
}
