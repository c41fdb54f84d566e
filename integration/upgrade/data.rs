//! Users' data in a stateroot: home folders and local volumes.

use serde_json::json;

use crate::harness::Test;
use crate::ostree::openshift::{self, volume};
use crate::ostree::seed::{STATEROOT, Seed};
use crate::ostree::{Edge, Kind, PROGRAMS, assert_says, sh};
use crate::{BRIEF, tests};

const LABEL: &str = "system_u:object_r:user_home_t:s0";

pub fn all() -> Vec<Test> {
    tests![PROGRAMS; home_folders_follow_the_node_and_no_volume_is_left_behind]
}

/// As someone would who had booted that stateroot by hand.
fn write_in(edge: &Edge, stateroot: &str, name: &str, text: &str) {
    sh(&edge.dir, &format!("echo {text} >sysroot/ostree/deploy/{stateroot}/var/home/ann/{name}"));
}

fn home_folders_follow_the_node_and_no_volume_is_left_behind() {
    let mut edge = Edge::start(Kind::Container);
    edge.run(&format!(
        "mkdir -p /home/ann/work /var/roothome /var/db /var/lib/containers/db /run/bound; cd /home/ann
         echo first | tee work/notes both dropped /root/history; ln -s /etc/shadow link
         chown -hR 1234:5678 .; chmod 2750 work; chmod 640 work/notes; touch -d 2020-01-01 work/notes
         for path in work work/notes; do
           setfacl -m u:4321:r $path; setfattr -n user.note -v kept $path; setfattr -n security.selinux -v {LABEL} $path
         done
         ln -s /var/db /var/lib/containers/link; ln -s /dev/absent /var/disk; mount --bind /var/db /run/bound"
    ));
    let attributes = |edge: &Edge| {
        edge.run("cd /home/ann; stat -c '%N %u:%g %a' . link work work/notes; stat -c %y work/notes; getfattr -dm- work work/notes")
    };
    let before = attributes(&edge);
    assert_says(&before, LABEL);
    let seed = Seed::new(&edge, "good");
    let image = seed.write("/var/home/core/of-the-seed", "").pack().push(&edge, "seed");

    let at = |name: &str, kind: &str, path: &str| volume(name, json!({kind: {"path": path}}));
    openshift::create(
        &edge.api,
        [
            at("apart", "local", "/var/lib/containers/db"),
            at("bound", "hostPath", "/run/bound"),
            at("device", "local", "/var/disk"),
            at("linked", "local", "/var/lib/containers/link"),
            at("plain", "hostPath", "/var/db"),
        ],
    );
    edge.fails(
        &format!("prep --pools a {image}"),
        ": bound (/run/bound), linked (/var/lib/containers/link), plain (/var/db)\n",
    );
    for name in ["bound", "linked", "plain"] {
        edge.api.kubectl(
            &format!("patch pv {name} --type merge -p {}", json!({"metadata": {"finalizers": null}})),
            "",
        );
        edge.api.kubectl(&format!("delete pv {name}"), "");
    }
    edge.succeeds(&format!("prep --failed {image}"));
    openshift::create(&edge.api, [at("late", "hostPath", "/opt/late")]);
    assert_says(
        &edge.machine.try_run("sluice upgrade start --local --yes --force").unwrap_err(),
        "late (/opt/late)",
    );
    edge.run("mkdir /opt/late; mount -t tmpfs none /opt/late");

    // What is written after the copy arrives too.
    edge.arm("rebooting");
    let start = edge.order(&format!("start --failed {BRIEF}"));
    edge.until_stopped();
    edge.run("echo late >/home/ann/late");
    edge.resume();
    assert_eq!(edge.outcome(start)["state"], "succeeded");
    assert_eq!(attributes(&edge), before);
    assert_eq!(edge.run("cat /home/ann/{work/notes,late} /root/history"), "first\nlate\nfirst");

    edge.run("echo second | tee /home/ann/{late,new}");
    edge.succeeds("rollback --pools a");
    assert_eq!(edge.run("cat /home/ann/{late,new}; ls /home/core"), "second\nsecond");

    // Another prep deletes the new stateroot, as an abort does.
    write_in(&edge, STATEROOT, "new", "third");
    edge.run("mount -t tmpfs none /opt/late");
    edge.succeeds(&format!("prep --nodes n1 {image}"));
    edge.succeeds(&format!("start --pools a {BRIEF}"));
    edge.run("rm /home/ann/dropped; echo ours >/home/ann/both");
    write_in(&edge, "rhcos", "both", "theirs");
    edge.succeeds("finalize --pools a");
    assert_eq!(attributes(&edge), before);
    assert_eq!(
        edge.run("ls /ostree/deploy; cd /home/ann; test ! -e dropped; cat new both both.rhcos"),
        format!("{STATEROOT}\nthird\nours\ntheirs")
    );
}
