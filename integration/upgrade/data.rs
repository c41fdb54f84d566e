//! These tests follow users' data, in home folders and local volumes, through an upgrade.

use serde_json::json;
use sluice_test_kit::ostree::openshift::{self, volume};
use sluice_test_kit::ostree::seed::{STATEROOT, Seed};
use sluice_test_kit::ostree::{Kind, PROGRAMS, Sno, sh};
use sluice_test_kit::prelude::*;

use crate::SHORT_TRIAL;

const LABEL: &str = "system_u:object_r:user_home_t:s0";

pub fn all() -> Vec<Test> {
    tests![PROGRAMS; home_folders_follow_the_node_and_no_volume_is_left_behind]
}

/// Writes a file in a home folder of another stateroot, as someone would who had booted that stateroot by hand.
fn write_in(sno: &Sno, stateroot: &str, name: &str, text: &str) {
    sh(&sno.dir, &format!("echo {text} >sysroot/ostree/deploy/{stateroot}/var/home/ann/{name}"));
}

fn home_folders_follow_the_node_and_no_volume_is_left_behind() {
    let mut sno = Sno::start(Kind::Container);
    sno.run(&format!(
        "mkdir -p /home/ann/work /var/roothome /var/db /var/lib/containers/db /run/bound; cd /home/ann
         echo first | tee work/notes both dropped /root/history; ln -s /etc/shadow link
         chown -hR 1234:5678 .; chmod 2750 work; chmod 640 work/notes; touch -d 2020-01-01 work/notes
         for path in work work/notes; do
           setfacl -m u:4321:r $path; setfattr -n user.note -v kept $path; setfattr -n security.selinux -v {LABEL} $path
         done
         ln -s /var/db /var/lib/containers/link; ln -s /dev/absent /var/disk; mount --bind /var/db /run/bound"
    ));
    let attributes = |sno: &Sno| {
        sno.run("cd /home/ann; stat -c '%N %u:%g %a' . link work work/notes; stat -c %y work/notes; getfattr -dm- work work/notes")
    };
    let before = attributes(&sno);
    assert_says(&before, LABEL);
    let seed = Seed::new(&sno, "good");
    let image = seed.write("/var/home/core/of-the-seed", "").pack().push(&sno, "seed");

    let at = |name: &str, kind: &str, path: &str| volume(name, json!({kind: {"path": path}}));
    openshift::create(
        &sno.api,
        [
            at("apart", "local", "/var/lib/containers/db"),
            at("bound", "hostPath", "/run/bound"),
            at("device", "local", "/var/disk"),
            at("linked", "local", "/var/lib/containers/link"),
            at("plain", "hostPath", "/var/db"),
        ],
    );
    sno.fails(
        &format!("prep --pools a {image}"),
        ": bound (/run/bound), linked (/var/lib/containers/link), plain (/var/db)\n",
    );
    for name in ["bound", "linked", "plain"] {
        sno.api.patch(&format!("pv {name}"), json!({"metadata": {"finalizers": null}}));
        sno.api.kubectl(&format!("delete pv {name}"), "");
    }
    sno.succeeds(&format!("prep --failed {image}"));
    openshift::create(&sno.api, [at("late", "hostPath", "/opt/late")]);
    assert_says(&sno.try_run("sluice upgrade start --local --yes --force").unwrap_err(), "late (/opt/late)");
    sno.run("mkdir /opt/late; mount -t tmpfs none /opt/late");

    // A file that is written after the home folders were copied still reaches the new stateroot.
    sno.arm("rebooting");
    let start = sno.start_upgrade(&format!("start --failed {SHORT_TRIAL}"));
    sno.until_stopped();
    sno.run("echo late >/home/ann/late");
    sno.resume();
    assert_eq!(sno.outcome(start)["state"], "succeeded");
    assert_eq!(attributes(&sno), before);
    assert_eq!(sno.run("cat /home/ann/{work/notes,late} /root/history"), "first\nlate\nfirst");

    sno.run("echo second | tee /home/ann/{late,new}");
    sno.succeeds("rollback --pools a");
    assert_eq!(sno.run("cat /home/ann/{late,new}; ls /home/core"), "second\nsecond");

    // Another prep deletes the new stateroot, as an abort does.
    write_in(&sno, STATEROOT, "new", "third");
    sno.run("mount -t tmpfs none /opt/late");
    sno.succeeds(&format!("prep --nodes n1 {image}"));
    sno.succeeds(&format!("start --pools a {SHORT_TRIAL}"));
    sno.run("rm /home/ann/dropped; echo ours >/home/ann/both");
    write_in(&sno, "rhcos", "both", "theirs");
    sno.succeeds("finalize --pools a");
    assert_eq!(attributes(&sno), before);
    assert_eq!(
        sno.run("ls /ostree/deploy; cd /home/ann; test ! -e dropped; cat new both both.rhcos"),
        format!("{STATEROOT}\nthird\nours\ntheirs")
    );
}
