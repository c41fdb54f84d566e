//! Upgrades under real GRUB, with real kernels and real power cuts. The coordinator is outside the guest.

use crate::harness::Test;
use crate::ostree::openshift;
use crate::ostree::seed::{STATEROOT, Seed};
use crate::ostree::{Edge, FAIL_POINTS, Kind, USER_CFG, assert_says};
use crate::tests;

const PROGRAMS: &[&str] = &["qemu-system-x86_64", "mkfs.ext4", "sfdisk", "ostree", "kube-apiserver"];
const TERMS: &str = "--healthy-for 5s --timeout 15m";
const NEVER_BEGAN: &str = "never got as far as Sluice's supervisor";

pub fn all() -> Vec<Test> {
    tests![PROGRAMS;
        a_panicking_image_falls_back_and_a_good_one_commits,
        a_staged_reboot_is_a_further_trial_and_rollback_works_until_finalize,
        a_boot_that_hangs_falls_back,
        an_unhealthy_system_falls_back,
        an_update_that_takes_the_default_during_a_trial_does_not_take_the_fallback,
        a_power_cut_in_prep_resumes_and_one_after_the_switch_falls_back,
    ]
}

/// The stateroot of each entry that GRUB has booted.
fn boots(edge: &Edge) -> Vec<&'static str> {
    let console = edge.console();
    let lines = console.lines().filter(|line| line.contains("GRUB boots Debian"));
    lines.map(|line| if line.contains(STATEROOT) { "new" } else { "old" }).collect()
}

fn a_panicking_image_falls_back_and_a_good_one_commits() {
    let mut edge = Edge::start(Kind::Guest);
    let [bad, good] = ["panics", "good"].map(|kind| Seed::new(&edge, kind).pack().push(&edge, kind));
    edge.fails(&format!("run --pools a {bad} {TERMS}"), NEVER_BEGAN);
    edge.assert_at("fell_back", "rhcos");
    assert_eq!(edge.console().matches("Kernel panic - not syncing").count(), 1);

    edge.succeeds(&format!("run --failed {good} {TERMS} --soak 1s"));
    edge.assert_at("idle", STATEROOT);
    assert_eq!(boots(&edge), ["old", "new", "old", "new"]);
    assert_eq!(edge.run("ls /ostree/deploy; cat /boot/grub2/user.cfg"), format!("{STATEROOT}\n{USER_CFG}"));
}

fn a_staged_reboot_is_a_further_trial_and_rollback_works_until_finalize() {
    let mut edge = Edge::start(Kind::Guest);
    let (before, seed) = (edge.footprint(), Seed::new(&edge, "good"));
    // As the Machine Config Operator does. At shutdown, ostree makes what is staged the default.
    let hook = format!(
        "grep -q staged=1 /proc/cmdline || {{ ostree admin deploy --stage --karg-append=staged=1 {}; systemctl reboot; sleep infinity; }}",
        seed.commit
    );
    edge.succeeds(&format!(
        "prep --pools a {}",
        seed.write("/etc/first-boot-hook", &hook).pack().push(&edge, "seed")
    ));
    edge.succeeds(&format!("start --pools a {TERMS}"));
    assert_says(&edge.run("cat /proc/cmdline"), "sluice.trial");
    assert_says(&edge.run("cat /proc/cmdline"), "dyndbg=");

    // It is the default now, and no longer on trial.
    edge.machine.try_run("systemctl --no-block reboot").ok();
    edge.until_node("grep -q staged=1 /proc/cmdline; if grep -q sluice /proc/cmdline; then false; fi; sluice status | grep -q ': connected'");
    edge.succeeds("rollback --pools a");
    edge.assert_at("rolled_back", "rhcos");
    edge.succeeds("finalize --pools a");
    assert_eq!((boots(&edge), edge.footprint()), (vec!["old", "new", "new", "new", "old"], before));
}

fn a_boot_that_hangs_falls_back() {
    let mut edge = Edge::start(Kind::Guest);
    let in_initramfs = Seed::new(&edge, "stalls");
    let in_real_root = Seed::new(&edge, "good");
    let stall = "[Service]\nExecStartPre=sleep infinity\nTimeoutStartSec=infinity";
    in_real_root.write("/etc/systemd/system/systemd-tmpfiles-setup.service.d/fault.conf", stall);
    for seed in [in_initramfs, in_real_root] {
        let image = seed.pack().push(&edge, "seed");
        edge.fails(&format!("run --nodes n1 {image} --healthy-for 1s --timeout 40s"), NEVER_BEGAN);
    }
    assert_eq!(boots(&edge), ["old", "new", "old", "new", "old"]);
}

fn an_unhealthy_system_falls_back() {
    let mut edge = Edge::start(Kind::Guest);
    let image = Seed::new(&edge, "good").pack().push(&edge, "seed");
    edge.succeeds(&format!("prep --pools a {image}"));
    openshift::set_degraded(&edge.api, true);
    edge.fails(
        "start --pools a --force --healthy-for 5s --timeout 3m",
        "cluster operators are not settled: dns",
    );
    edge.assert_at("fell_back", "rhcos");
    assert_eq!(boots(&edge), ["old", "new", "old"]);
}

fn a_power_cut_in_prep_resumes_and_one_after_the_switch_falls_back() {
    let mut edge = Edge::start(Kind::Guest);
    let cut_at = |edge: &mut Edge, step: &str, arguments: &str| {
        edge.arm(step);
        let id = edge.order(arguments);
        // Only the rig's own marks are made durable, on a file system apart from the stateroots.
        edge.until_node(&format!("cd {FAIL_POINTS}; test -e stopped; sync --file-system ."));
        edge.machine.cut_power();
        edge.machine.power_on(&edge.dir);
        id
    };
    let image = Seed::new(&edge, "good").pack().push(&edge, "seed");
    let prep = cut_at(&mut edge, "filling-the-stateroot", &format!("prep --pools a {image}"));
    assert_eq!(edge.outcome(prep)["state"], "succeeded");

    // Armed, and not yet rebooted: the cut itself begins the trial, and a second one ends it.
    edge.resume();
    edge.arm("supervising-the-trial");
    let start = cut_at(&mut edge, "rebooting", &format!("start --pools a {TERMS}"));
    edge.until_node(&format!(
        "test -e {FAIL_POINTS}/supervising-the-trial.hit; sync --file-system {FAIL_POINTS}"
    ));
    edge.machine.cut_power();
    edge.machine.power_on(&edge.dir);
    assert_says(&edge.outcome(start).to_string(), "a power cut");
    edge.assert_at("fell_back", "rhcos");
    assert_eq!(boots(&edge), ["old", "old", "new", "old"]);
    edge.run("ostree fsck --quiet");
}

fn an_update_that_takes_the_default_during_a_trial_does_not_take_the_fallback() {
    let mut edge = Edge::start(Kind::Guest);
    let seed = Seed::new(&edge, "good");
    let hook = format!(
        "ostree admin deploy --karg-append=updated {}; sync; systemctl reboot --force --force",
        seed.commit
    );
    let image = seed.write("/etc/first-boot-hook", &hook).pack().push(&edge, "seed");
    edge.fails(&format!("run --pools a {image} {TERMS}"), "a crash or a power cut");
    assert_eq!(boots(&edge), ["old", "new", "old"]);
    assert!(edge.run("ostree admin status").starts_with("* rhcos "));
}
