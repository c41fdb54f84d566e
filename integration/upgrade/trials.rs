//! These tests cover the ways in which a trial boot ends.

use sluice_test_kit::ostree::openshift::{self, SECRET};
use sluice_test_kit::ostree::seed::{STATEROOT, Seed};
use sluice_test_kit::ostree::{Kind, PROGRAMS, Sno, USER_CFG, sh};
use sluice_test_kit::prelude::*;

use crate::SHORT_TRIAL;

/// A first-boot hook runs this script to hold its fault back until the trial's units are running.
const AWAIT_SUPERVISOR: &str = "until grep -qf /proc/sys/kernel/random/boot_id /ostree/sluice/upgrade.json &&
    systemctl is-active sluice-trial-again; do sleep 0.1; done";

/// In its shutdown a container can lose its own boot id, and the command would take that for a later boot.
fn shows(words: &str) -> String {
    let has_own_id = "grep -q ' /proc/sys/kernel/random/boot_id ' /proc/mounts";
    format!("({has_own_id} && sluice upgrade status --local) | grep -q '{words}'")
}

pub fn all() -> Vec<Test> {
    tests![PROGRAMS;
        a_failed_trial_rolls_back_once_and_is_kept_until_it_is_retried,
        a_trial_that_fills_the_disk_can_be_aborted,
        every_kind_of_failure_ends_in_the_old_stateroot,
        a_trial_may_reboot_and_if_allowed_pass_offline,
        a_healthy_trial_outlasts_an_outage_of_the_coordinator,
    ]
}

fn a_failed_trial_rolls_back_once_and_is_kept_until_it_is_retried() {
    let mut sno = Sno::start(Kind::Container);
    let seed = Seed::new(&sno, "good");
    let hook = format!(
        "[ -e /var/lib/containers/mended ] || {{ echo '<3>recert failed with token={SECRET}'; touch /var/dirty; false; }}"
    );
    let image = seed.write("/etc/first-boot-hook", &hook).pack().push(&sno, "seed");
    sno.succeeds(&format!("prep --pools a {image}"));
    let start = sno.start_upgrade(&format!("start --pools a {SHORT_TRIAL}"));
    assert_says(&sno.outcome(start).to_string(), "rolled back: the first boot's configuration failed");
    sno.assert_at("fell_back", "rhcos");
    let shown = sno.ok("node show n1");
    assert!(shown.contains("recert failed with token=<masked>") && !shown.contains(SECRET), "{shown}");
    assert_says(&sno.run("cat /ostree/sluice/failed-boot.log"), "upgrade: supervising the trial");
    assert_eq!(sno.run("cat /boot/grub2/user.cfg"), USER_CFG);

    // Neither a reboot nor a stage for the whole pool touches the failed stateroot.
    sno.reboot_after("true");
    sno.until_node("sluice status | grep -q 'Coordinator: connected'");
    for stage in ["finalize", "start", "prep"] {
        let error = sno.lab.run(&format!("upgrade {stage} --pools a --yes")).unwrap_err();
        assert_says(&error.to_string(), "kept for analysis");
    }
    sno.run(&format!("test -e /ostree/deploy/{STATEROOT}/var/dirty; touch /var/lib/containers/mended"));

    // The failed stateroot is not deleted while someone has booted it to have a look.
    sno.reboot_after("ostree admin set-default 1");
    sno.until_node("test -e /var/dirty; systemctl is-active systemd-logind");
    assert_says(&sno.try_run("sluice upgrade abort --local --yes").unwrap_err(), "booted by hand");
    sno.reboot_after("ostree admin set-default 1");

    sno.ok(&format!("rollout retry {start}"));
    assert_eq!(sno.outcome(start)["state"], "succeeded");
    sno.assert_at("upgraded", STATEROOT);
    sno.run("test ! -e /var/dirty");
    assert_eq!(sno.reboots, 6);
}

fn every_kind_of_failure_ends_in_the_old_stateroot() {
    let mut sno = Sno::start(Kind::Container);
    let drop_in = |unit: &str| format!("/etc/systemd/system/{unit}.d/fault.conf");
    let (hook, agent) = ("/etc/first-boot-hook".to_owned(), drop_in("sluice-agent.service"));
    let never_began = "never got as far as Sluice's supervisor";
    let stall = "[Service]\nExecStartPre=sleep infinity\nTimeoutStartSec=infinity";
    for (path, text, timeout, words, boots) in [
        (&agent, "[Service]\nExecStart=\nExecStart=false\nRestartSec=0.2", 60, "the agent keeps crashing", 1),
        (
            &agent,
            "[Unit]\nConditionPathExists=/missing",
            20,
            "the deadline of 20s passed: the agent is not running",
            1,
        ),
        (&agent, "[Service]\nPrivateNetwork=yes", 25, "has not reached the coordinator, which answers", 1),
        (&hook, "sleep infinity", 15, "passed: the first boot's configuration has not finished", 1),
        (
            &hook,
            &format!("{AWAIT_SUPERVISOR}; systemctl reboot; sleep infinity"),
            60,
            "more often than the 1 times",
            2,
        ),
        // A supervisor that is killed ends the trial, even if it had been waiting for a coordinator.
        (
            &hook,
            &format!(
                "{AWAIT_SUPERVISOR}; touch /run/sluice-trial/waiting; systemctl kill --signal KILL sluice-trial; sleep infinity"
            ),
            600,
            "a crash or a power cut",
            1,
        ),
        (&"/etc/tmpfiles.d/fault.conf".into(), "r /var/usrlocal/bin/sluice*", 600, never_began, 1),
        (&drop_in("local-fs.target"), "[Unit]\nRequires=disk.mount\nAfter=disk.mount", 600, never_began, 1),
        (&drop_in("systemd-tmpfiles-setup.service"), stall, 2, never_began, 1),
    ] {
        let seed = Seed::new(&sno, "good");
        seed.write(path, text)
            .write("/etc/systemd/system/disk.mount", "[Mount]\nWhat=none\nWhere=/disk\nType=unheard-of");
        let (image, before) = (seed.pack().push(&sno, "seed"), sno.reboots);
        sno.fails(
            &format!("run --nodes n1 {image} --healthy-for 1s --timeout {timeout}s --reboots 1"),
            words,
        );
        sno.assert_at("fell_back", "rhcos");
        assert_eq!(sno.reboots - before, boots + 1, "{text}");
    }
}

fn a_trial_may_reboot_and_if_allowed_pass_offline() {
    let mut sno = Sno::start(Kind::Container);
    let seed = Seed::new(&sno, "good");
    // The first boot reboots once, and then fails many times after recert, as it does while webhooks are down.
    let hook = "[ -e /var/rebooted ] || { touch /var/rebooted; systemctl reboot; sleep infinity; }
        touch /opt/openshift/recert.done; echo >>/var/tries; [ $(wc -l </var/tries) -gt 5 ]";
    sno.succeeds(&format!(
        "prep --pools a {}",
        seed.write("/etc/first-boot-hook", hook).pack().push(&sno, "seed")
    ));
    sno.arm("rebooting");
    let start = sno.start_upgrade("start --pools a --healthy-for 8s --timeout 3m --allow-offline");
    sno.until_stopped();
    sno.lab.coordinator = None;
    sno.resume();

    // The cluster must stay healthy for the whole period, so a lapse starts the period again.
    sno.until_node(&shows("healthy, but not yet for 8s"));
    openshift::set_degraded(&sno.api, true);
    sno.until_node(&shows("not settled: dns"));
    openshift::set_degraded(&sno.api, false);
    sno.until_node(&shows("healthy, but not yet for 8s"));
    assert_says(&sno.run("ostree admin status | head -1"), "rhcos ");
    sno.until_node(&format!("{}; test -e /run/sluice-trial-passed", shows("upgraded since")));
    let logged_at = |words: &str| -> f64 {
        let script =
            format!("journalctl --boot --unit sluice-trial --output short-unix | grep '{words}' | tail -1");
        sno.run(&script).split(' ').next().unwrap().parse().unwrap()
    };
    assert!(logged_at("making the new stateroot the default") - logged_at("not settled: dns") >= 8.0);
    assert_says(&sno.run("systemctl start sluice-trial-reboot; ostree admin status | head -1"), STATEROOT);

    sno.lab.start_coordinator().unwrap();
    assert_eq!((&sno.outcome(start)["state"], sno.reboots), (&"succeeded".into(), 2));
}

fn a_healthy_trial_outlasts_an_outage_of_the_coordinator() {
    let mut sno = Sno::start(Kind::Container);
    sno.succeeds(&format!("prep --pools a {}", Seed::new(&sno, "good").pack().push(&sno, "seed")));
    sno.arm("rebooting");
    let start = sno.start_upgrade("start --pools a --healthy-for 1s --timeout 25s --reboots 0");
    sno.until_stopped();
    sno.lab.coordinator = None;
    sno.resume();
    sno.until("it has rebooted", |sno| sno.reboots > 0);

    let waits = shows("waiting for the coordinator");
    sno.until_node(&format!("{waits} || {}", shows("fell back")));
    // The deadline timer fires after the supervisor's own deadline, so both have passed once it has elapsed.
    sno.until_node("systemctl show -P SubState 'sluice-trial-deadline@*.timer' | grep -q elapsed || test ! -e /usr/share/new-release");
    assert_says(&sno.run("sluice status"), "waiting for the coordinator");
    assert_says(&sno.run("ostree admin status | head -1"), "rhcos ");

    // A missing route to the coordinator counts as a fault of the new system, not as an outage.
    sno.run("ip rule add dport 7443 unreachable");
    sno.until_node(&shows("has no route to the coordinator"));
    sno.run("ip rule del dport 7443 unreachable");

    // A reboot during the outage does not count against the trial's limit on reboots.
    sno.reboot_after("true");
    sno.until_node(&format!("{waits}; test -e /run/sluice-trial/waiting"));
    sno.lab.start_coordinator().unwrap();
    assert_eq!((&sno.outcome(start)["state"], sno.reboots), (&"succeeded".into(), 2));
    assert_says(&sno.run("ostree admin status | head -1"), STATEROOT);
}

fn a_trial_that_fills_the_disk_can_be_aborted() {
    let mut sno = Sno::start(Kind::Container);
    let (before, seed) = (sno.disk_state(), Seed::new(&sno, "good"));
    seed.write(
        "/etc/first-boot-hook",
        &format!("{AWAIT_SUPERVISOR}; cat /dev/zero >/var/large || systemctl reboot --force"),
    );
    sno.succeeds(&format!("prep --pools a {}", seed.pack().push(&sno, "seed")));
    sh(&sno.dir, "mount -o remount,size=$(($(df -m --output=used . | tail -1) + 400))m .");
    sno.fails("start --pools a", "rolled back");
    sno.succeeds("abort --failed");
    assert_eq!(sno.disk_state(), before);
}
