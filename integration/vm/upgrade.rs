//! These scenarios upgrade under real GRUB, with real kernels and real power cuts. The coordinator is outside the
//! guest.

use sluice_test_kit::ostree::registry::HOST;
use sluice_test_kit::ostree::seed::{STATEROOT, Seed, VERSION};
use sluice_test_kit::ostree::{FAIL_POINTS, Kind, Sno, USER_CFG, openshift, seed_cluster};
use sluice_test_kit::prelude::*;

const PROGRAMS: &[&str] = &["qemu-system-x86_64", "mkfs.ext4", "sfdisk", "ostree", "kube-apiserver"];
const TRIAL_FLAGS: &str = "--healthy-for 5s --timeout 15m";
const NEVER_BEGAN: &str = "never got as far as Sluice's supervisor";

pub fn all() -> Vec<Test> {
    tests![PROGRAMS;
        a_panicking_image_falls_back_and_a_good_one_commits,
        under_bios_a_panicking_image_falls_back,
        kexec_keeps_the_fallback_and_a_refusal_reboots_as_usual,
        a_seed_that_sluice_made_upgrades_a_node,
        a_staged_reboot_is_a_further_trial_and_rollback_works_until_finalize,
        a_boot_that_hangs_falls_back,
        an_unhealthy_system_falls_back,
        an_update_that_takes_the_default_during_a_trial_does_not_take_the_fallback,
        a_power_cut_in_prep_resumes_and_one_after_the_switch_falls_back,
    ]
}

/// Returns the stateroot, "old" or "new", of each entry that GRUB has booted.
fn boots(sno: &Sno) -> Vec<&'static str> {
    let console = sno.console();
    let lines = console.lines().filter(|line| line.contains("Booting") && line.contains("Debian"));
    lines.map(|line| if line.contains(STATEROOT) { "new" } else { "old" }).collect()
}

/// Asserts that SELinux has been enforcing and has denied nothing. It then provokes a denial, to show that one would
/// have been seen, and that a service cannot set the labels that a prep does.
fn assert_no_denial(sno: &mut Sno) {
    let denials =
        |sno: &Sno| Vec::from_iter(sno.console().lines().filter(|it| it.contains("avc:")).map(String::from));
    assert_eq!(
        sno.run("getenforce; findmnt -no OPTIONS /boot | cut -c-2; ls -d /sys/firmware/efi"),
        "Enforcing\nro\n/sys/firmware/efi"
    );
    sno.try_run(
        "touch /var/probe; setfattr -n security.selinux -v system_u:object_r:unheard_of_t:s0 /var/probe",
    )
    .unwrap_err();
    sno.until("the denial is logged", |sno| denials(sno).iter().any(|it| it.contains("setfattr")));
    let others = Vec::from_iter(denials(sno).into_iter().filter(|it| !it.contains("setfattr")));
    assert!(others.is_empty(), "{}", others.join("\n"));
}

fn under_bios_a_panicking_image_falls_back() {
    panic_and_then_commit(&mut Sno::start(Kind::BiosGuest));
}

fn a_panicking_image_falls_back_and_a_good_one_commits() {
    let mut sno = Sno::start(Kind::Guest);
    panic_and_then_commit(&mut sno);
    assert_no_denial(&mut sno);
}

fn panic_and_then_commit(sno: &mut Sno) {
    let [bad, good] = ["panics", "good"].map(|kind| Seed::new(sno, kind).pack().push(sno, kind));
    sno.fails(&format!("run --pools a {bad} {TRIAL_FLAGS}"), NEVER_BEGAN);
    sno.assert_at("fell_back", "rhcos");
    assert_eq!(sno.console().matches("Kernel panic - not syncing").count(), 1);

    sno.succeeds(&format!("run --failed {good} {TRIAL_FLAGS} --soak 1s"));
    sno.assert_at("idle", STATEROOT);
    assert_eq!(boots(sno), ["old", "new", "old", "new"]);
    assert_eq!(sno.run("ls /ostree/deploy; cat /boot/grub2/user.cfg"), format!("{STATEROOT}\n{USER_CFG}"));
}

fn a_staged_reboot_is_a_further_trial_and_rollback_works_until_finalize() {
    let mut sno = Sno::start(Kind::Guest);
    let (before, seed) = (sno.disk_state(), Seed::new(&sno, "good"));
    // The hook stages a deployment as the Machine Config Operator does. At shutdown, ostree makes it the default.
    let hook = format!(
        "grep -q staged=1 /proc/cmdline || {{ ostree admin deploy --stage --karg-append=staged=1 {}; systemctl reboot; sleep infinity; }}",
        seed.commit
    );
    sno.succeeds(&format!(
        "prep --pools a {}",
        seed.write("/etc/first-boot-hook", &hook).pack().push(&sno, "seed")
    ));
    sno.succeeds(&format!("start --pools a {TRIAL_FLAGS}"));
    assert_says(&sno.run("cat /proc/cmdline"), "sluice.trial");
    assert_says(&sno.run("cat /proc/cmdline"), "dyndbg=");

    // The new stateroot is now the default, and is no longer on trial.
    sno.try_run("systemctl --no-block reboot").ok();
    sno.until_node("grep -q staged=1 /proc/cmdline; if grep -q sluice /proc/cmdline; then false; fi; sluice status | grep -q ': connected'");
    sno.succeeds("rollback --pools a");
    sno.assert_at("rolled_back", "rhcos");
    sno.succeeds("finalize --pools a");
    assert_eq!((boots(&sno), sno.disk_state()), (vec!["old", "new", "new", "new", "old"], before));
    assert_no_denial(&mut sno);
}

fn a_boot_that_hangs_falls_back() {
    let mut sno = Sno::start(Kind::Guest);
    let in_initramfs = Seed::new(&sno, "stalls");
    let in_real_root = Seed::new(&sno, "good");
    let stall = "[Service]\nExecStartPre=sleep infinity\nTimeoutStartSec=infinity";
    in_real_root.write("/etc/systemd/system/systemd-tmpfiles-setup.service.d/fault.conf", stall);
    for seed in [in_initramfs, in_real_root] {
        let image = seed.pack().push(&sno, "seed");
        sno.fails(&format!("run --nodes n1 {image} --healthy-for 1s --timeout 40s"), NEVER_BEGAN);
    }
    assert_eq!(boots(&sno), ["old", "new", "old", "new", "old"]);
    assert_no_denial(&mut sno);
}

fn an_unhealthy_system_falls_back() {
    let mut sno = Sno::start(Kind::Guest);
    let image = Seed::new(&sno, "good").pack().push(&sno, "seed");
    sno.succeeds(&format!("prep --pools a {image}"));
    openshift::set_degraded(&sno.api, true);
    sno.fails(
        "start --pools a --force --healthy-for 5s --timeout 3m",
        "cluster operators are not settled: dns",
    );
    sno.assert_at("fell_back", "rhcos");
    assert_eq!(boots(&sno), ["old", "new", "old"]);
    assert_no_denial(&mut sno);
}

fn a_power_cut_in_prep_resumes_and_one_after_the_switch_falls_back() {
    let mut sno = Sno::start(Kind::Guest);
    let cut_at = |sno: &mut Sno, step: &str, arguments: &str| {
        sno.arm(step);
        let id = sno.start_upgrade(arguments);
        // Only the fail points' own files are synced, and they are on a different file system from the stateroots.
        sno.until_node(&format!("cd {FAIL_POINTS}; test -e stopped; sync --file-system ."));
        sno.machine.cut_power();
        sno.machine.power_on(&sno.dir);
        id
    };
    let image = Seed::new(&sno, "good").pack().push(&sno, "seed");
    let prep = cut_at(&mut sno, "filling-the-stateroot", &format!("prep --pools a {image}"));
    assert_eq!(sno.outcome(prep)["state"], "succeeded");

    // The trial is armed but the node has not rebooted, so the first power cut begins the trial and a second one ends
    // it.
    sno.resume();
    sno.arm("supervising-the-trial");
    let start = cut_at(&mut sno, "rebooting", &format!("start --pools a {TRIAL_FLAGS}"));
    sno.until_node(&format!(
        "test -e {FAIL_POINTS}/supervising-the-trial.hit; sync --file-system {FAIL_POINTS}"
    ));
    sno.machine.cut_power();
    sno.machine.power_on(&sno.dir);
    assert_says(&sno.outcome(start).to_string(), "a power cut");
    sno.assert_at("fell_back", "rhcos");
    assert_eq!(boots(&sno), ["old", "old", "new", "old"]);
    sno.run("systemd-run --wait --quiet --unit fsck ostree fsck --quiet || ! journalctl -u fsck -n 5");
    assert_no_denial(&mut sno);
}

fn an_update_that_takes_the_default_during_a_trial_does_not_take_the_fallback() {
    let mut sno = Sno::start(Kind::Guest);
    let seed = Seed::new(&sno, "good");
    let hook = format!(
        "ostree admin deploy --karg-append=updated {}; sync; systemctl reboot --force --force",
        seed.commit
    );
    let image = seed.write("/etc/first-boot-hook", &hook).pack().push(&sno, "seed");
    sno.fails(&format!("run --pools a {image} {TRIAL_FLAGS}"), "a crash or a power cut");
    assert_eq!(boots(&sno), ["old", "new", "old"]);
    assert!(sno.run("ostree admin status").starts_with("* rhcos "));
    assert_no_denial(&mut sno);
}

/// Returns the seconds from the old kubelet's end to the new system's first unit, by the guest's clock.
fn downtime(sno: &Sno) -> f64 {
    let seconds = |options: &str, end: &str| -> f64 {
        sno.run(&format!("journalctl {options} --output short-unix | {end} -1 | cut -d ' ' -f 1"))
            .parse()
            .unwrap()
    };
    let stopped = seconds("--directory /ostree/deploy/rhcos/var/log/journal UNIT=kubelet.service", "tail");
    seconds("--boot _PID=1 JOB_RESULT=done", "head") - stopped
}

fn kexec_keeps_the_fallback_and_a_refusal_reboots_as_usual() {
    let mut sno = Sno::start(Kind::Guest);
    let [bad, good] = ["panics", "good"].map(|kind| Seed::new(&sno, kind).pack().push(&sno, kind));
    sno.fails(&format!("run --pools a {bad} {TRIAL_FLAGS} --kexec"), NEVER_BEGAN);
    assert_eq!(
        (boots(&sno), sno.console().matches("Kernel panic - not syncing").count()),
        (vec!["old", "old"], 1)
    );

    let upgrade = |sno: &mut Sno| {
        sno.succeeds(&format!("prep --nodes n1 {good}"));
        sno.succeeds(&format!("start --pools a {TRIAL_FLAGS} --kexec"));
        sno.assert_at("upgraded", STATEROOT);
        ["sluice.trial", "dyndbg="].iter().for_each(|it| assert_says(&sno.run("cat /proc/cmdline"), it));
        (downtime(sno), sno.status()["warnings"].to_string())
    };
    let (with_kexec, warnings) = upgrade(&mut sno);
    assert_eq!((boots(&sno), warnings.as_str()), (vec!["old", "old"], "[]"));

    sno.succeeds("rollback --pools a");
    sno.run("echo 1 >/proc/sys/kernel/kexec_load_disabled");
    let (with_firmware, warnings) = upgrade(&mut sno);
    assert_eq!(boots(&sno), ["old", "old", "old", "new"]);
    assert_says(&warnings, "kexec was refused");
    eprintln!("{}", serde_json::json!({"kexec_s": with_kexec, "firmware_s": with_firmware}));
    assert_no_denial(&mut sno);
}

fn a_seed_that_sluice_made_upgrades_a_node() {
    let mut sno = Sno::start(Kind::Guest);
    let flags = seed_cluster::prepare(&sno);
    sno.run(&format!(
        "systemd-run --unit seed --remain-after-exit sluice seed create {HOST}/made:latest {flags}"
    ));
    sno.until_node("test $(systemctl show -P SubState seed) != running");
    sno.run("systemctl is-active seed || { journalctl --unit seed; false; }");
    seed_cluster::set_version(&sno, "4.18.5");
    sno.succeeds(&format!(
        "run --pools a --image {HOST}/made:latest --version {VERSION} {TRIAL_FLAGS} --soak 1s"
    ));
    sno.assert_at("idle", STATEROOT);
    assert_eq!(sno.run("restorecon -Rnv /etc/kubernetes /usr/local/bin/ /var/lib/kubelet 2>&1 | cat"), "");
    assert_no_denial(&mut sno);
}
