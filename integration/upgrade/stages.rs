//! These tests check which upgrade stage may follow which, with a coordinator and without.

use serde_json::json;
use sluice_test_kit::ostree::openshift;
use sluice_test_kit::ostree::seed::{STATEROOT, Seed};
use sluice_test_kit::ostree::{Kind, PROGRAMS, Sno, sh};
use sluice_test_kit::prelude::*;

use crate::SHORT_TRIAL;

pub fn all() -> Vec<Test> {
    tests![PROGRAMS;
        a_rollback_takes_later_settings_back_and_expires,
        an_abort_and_a_rollback_take_over_a_stage_at_work,
        root_upgrades_a_node_with_no_coordinator_and_no_agent,
        without_a_fallback_prep_says_so_and_the_supervisor_still_rolls_back,
    ]
}

#[track_caller]
fn refuses(sno: &Sno, arguments: &str, words: &str) {
    sno.refuses(&format!("upgrade {arguments} --yes"), words);
}

/// Asserts that `upgrade start` is refused. It runs on the node itself, since a coordinator's retry would build the
/// stateroot again.
#[track_caller]
fn refuses_to_start(sno: &Sno, words: &str) {
    assert_says(&sno.try_run("sluice upgrade start --local --yes").unwrap_err(), words);
}

fn a_rollback_takes_later_settings_back_and_expires() {
    let mut sno = Sno::start(Kind::Container);
    let image = Seed::new(&sno, "good").pack().push(&sno, "seed");
    sno.run(&format!(
        "echo '{}' >/var/lib/kubelet/pki/kubelet-server-current.pem",
        openshift::certificate("n1", 2020)
    ));
    let checks = |sno: &Sno| sno.try_run("sluice doctor --only upgrade");
    assert_says(&checks(&sno).unwrap(), "GRUB can boot a trial once");
    refuses(&sno, "start --pools a", "`upgrade prep` has to succeed first");
    refuses(&sno, "start --pools a --healthy-for 1h", "not shorter than --timeout");
    sno.succeeds(&format!("prep --pools a {image}"));
    refuses(&sno, "rollback --pools a", "has not left the old stateroot");
    refuses(&sno, &format!("prep --pools a {image} --allow-no-fallback"), "run `upgrade abort` first");

    openshift::set_degraded(&sno.api, true);
    sno.fails(&format!("start --pools a {SHORT_TRIAL}"), "cluster operators are not settled: dns");
    assert_says(
        &checks(&sno).unwrap_err(),
        "FAIL  upgrade.health        cluster operators are not settled: dns",
    );
    // An operator that leaves out some of its conditions does not count as healthy.
    let available = json!({"status": {"conditions": [{"type": "Available", "status": "True"}]}});
    sno.api.patch("clusteroperator dns", available);
    refuses_to_start(&sno, "cluster operators are not settled: dns");
    openshift::set_degraded(&sno.api, false);
    for patch in [json!({"spec": {"paused": false}}), json!({"status": null})] {
        sno.api.patch("machineconfigpool master", patch);
        refuses_to_start(&sno, "MachineConfigPools are not ready: master");
    }
    sno.api.kubectl("delete machineconfigpool master", "");
    refuses_to_start(&sno, "there are no MachineConfigPools");
    openshift::create(&sno.api, [openshift::ready_pool()]);
    sno.succeeds(&format!("start --failed {SHORT_TRIAL}"));
    refuses(&sno, "abort --pools a", "`upgrade finalize` or `upgrade rollback`");
    sno.ok("kubeletconfig create --cluster lab --pools a --pod-pids-limit 9000 --yes --wait");
    openshift::set_degraded(&sno.api, true);
    sno.fails("finalize --pools a", "Finalizing deletes the way back");

    sno.fails("rollback --pools a", "expire at 2019-12-31T23:30:00Z");
    sno.succeeds("rollback --pools a --force");
    sno.assert_at("rolled_back", "rhcos");
    assert_says(&sno.run("cat /var/lib/sluice/journal.json"), "9000");
    refuses(&sno, &format!("run --pools a {image}"), "only --nodes upgrades it again");

    sno.run("ostree admin pin 1");
    sno.succeeds("finalize --pools a");
    assert_says(&sno.ok("upgrade status"), "is pinned");
    sno.run(&format!(
        "test -d /ostree/deploy/{STATEROOT}/var/handed-over; ostree admin status | grep -q {STATEROOT}"
    ));
    sno.fails(&format!("prep --pools a {image}"), "is not Sluice's to replace");
    sno.run(&format!("test -d /ostree/deploy/{STATEROOT}/var/handed-over"));
}

fn an_abort_and_a_rollback_take_over_a_stage_at_work() {
    let mut sno = Sno::start(Kind::Container);
    let (before, image) = (sno.disk_state(), Seed::new(&sno, "good").pack().push(&sno, "seed"));
    sno.arm("filling-the-stateroot");
    let run = sno.start_upgrade(&format!("run --pools a {image}"));
    sno.until_stopped();
    refuses(&sno, "finalize --pools a", &format!("rollout {run} is still at work"));
    sno.succeeds("abort --pools a");
    assert_eq!((sno.disk_state(), &sno.outcome(run)["skipped"][0]), (before.clone(), &"lab/n1".into()));

    // Aborting the rollout lets the prep stage end, and then undoes it.
    sno.resume();
    sno.arm("precaching-images");
    let run = sno.start_upgrade(&format!("run --pools a {image}"));
    sno.until_stopped();
    sno.ok(&format!("rollout abort {run}"));
    sno.resume();
    assert_eq!((&sno.outcome(run)["state"], sno.disk_state()), (&"aborted".into(), before));

    sno.start_upgrade(&format!("run --pools a {image} --healthy-for 30m"));
    sno.until_node(&format!(
        "sluice status | grep -q 'Stateroot: *{STATEROOT}'; sluice status | grep -q 'Coordinator: connected'"
    ));
    sno.succeeds("rollback --nodes lab/n1");
    sno.assert_at("rolled_back", "rhcos");
    assert_eq!(sno.reboots, 2);
}

fn root_upgrades_a_node_with_no_coordinator_and_no_agent() {
    let mut sno = Sno::new(Kind::Container);
    sno.lab.coordinator = None;
    sh(
        &sno.dir,
        "cd sysroot/ostree/deploy/rhcos/deploy/*.0/etc; rm -r sluice; find systemd -name 'sluice-*' -delete",
    );
    sno.machine.power_on(&sno.dir);
    sno.until_node("systemctl is-active kubelet dbus.socket");
    let image = Seed::new(&sno, "good").pack().push(&sno, "seed");
    let local = |arguments: &str| format!("sluice upgrade {arguments} --local");
    assert_says(&sno.try_run(&local("start --yes")).unwrap_err(), "exit status: 2");
    assert_says(&sno.try_run(&local(&format!("prep {image}"))).unwrap_err(), "Add --yes");
    sno.run(&local(&format!("prep {image} --dry-run")));
    sno.run("test ! -e /ostree/sluice");

    // A user's own health check fails the first trial.
    sno.run("mkdir -p /etc/sluice/upgrade-checks.d; cd /etc/sluice/upgrade-checks.d; printf '#!/bin/sh\\r\\necho no lock; exit 1' >ptp; chmod +x ptp");
    assert_says(&sno.run(&local(&format!("prep {image} --yes"))), "prepared");
    let error = sno.try_run(&local("start --yes")).unwrap_err();
    ["Unix line ends", "exit status: 1"].iter().for_each(|words| assert_says(&error, words));
    sno.run("sed -i 's/\\r//' /etc/sluice/upgrade-checks.d/ptp");
    sno.try_run(&local("start --yes --healthy-for 1s --timeout 15s")).ok();
    sno.until_node(&format!(
        "{} | grep -q 'the check ptp failed: no lock'; test ! -e /usr/share/new-release",
        local("status")
    ));

    sno.run("sed -i 's/exit 1/test -f $KUBECONFIG/' /etc/sluice/upgrade-checks.d/ptp");
    sno.try_run(&local(&format!("run {image} {SHORT_TRIAL} --soak 2s --yes"))).ok();
    sno.until_node(&format!(
        "test $(ls /ostree/deploy) = {STATEROOT}; grep -q '\"idle\"' /ostree/sluice/upgrade.json"
    ));
    assert_eq!(sno.reboots, 3);
}

fn without_a_fallback_prep_says_so_and_the_supervisor_still_rolls_back() {
    let mut sno = Sno::start(Kind::Container);
    let owner = Seed::new(&sno, "good");
    let config = r#"{"spec": {"config": {"storage": {"files": [{"path": "/boot/grub2/user.cfg"}]}}}}"#;
    let image = owner.write("/etc/machine-config-daemon/currentconfig", config).pack().push(&sno, "seed");
    sno.fails(&format!("prep --pools a {image}"), "a MachineConfig owns /boot/grub2/user.cfg");
    sh(&sno.dir, "echo blscfg >sysroot/boot/grub2/grub.cfg");
    let seed = Seed::new(&sno, "good");
    let image = seed.write("/etc/first-boot-hook", "false").pack().push(&sno, "seed");
    sno.fails(
        &format!("prep --failed {image}"),
        "no fallback can be armed, since /boot/grub2/grub.cfg does not source",
    );
    sno.succeeds(&format!("prep --failed {image} --allow-no-fallback"));
    assert_says(&sno.ok("node show n1"), "will strand the node");
    sno.fails(&format!("start --pools a {SHORT_TRIAL}"), "first boot's configuration failed");
    sno.assert_at("fell_back", "rhcos");
    assert_eq!(sno.reboots, 2);
}
