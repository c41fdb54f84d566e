//! Bad seeds, a registry that fails, a full disk, an agent that is killed, and a reply that is lost.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use crate::harness::Test;
use crate::ostree::openshift::{self, SECRET, object};
use crate::ostree::registry::HOST;
use crate::ostree::seed::{STATEROOT, Seed};
use crate::ostree::{Edge, FAIL_POINTS, Kind, PROGRAMS, assert_says, sh};
use crate::tree::AGENT;
use crate::{BRIEF, tests};

pub fn all() -> Vec<Test> {
    tests![PROGRAMS;
        an_unsuitable_seed_fails_prep_before_it_is_pulled,
        a_damaged_seed_fails_prep_and_leaves_nothing,
        a_registry_that_fails_or_a_full_disk_fails_prep_and_leaves_nothing,
        an_agent_killed_at_every_step_resumes,
        a_reboot_request_that_gets_no_reply_calls_nothing_off,
    ]
}

fn an_unsuitable_seed_fails_prep_before_it_is_pulled() {
    let mut edge = Edge::start(Kind::Container);
    let before = edge.footprint();
    type Change = fn(&mut Seed);
    let cases: [(Change, &str); 9] = [
        (|seed| seed.format = Some("3"), "has format \"3\""),
        (|seed| seed.format = None, "not a seed image"),
        (|seed| seed.architecture = "arm64", "is for \"arm64\""),
        (|seed| seed.info["seed_cluster_ocp_version"] = "4.18.4".into(), "4.18.4 is no upgrade"),
        (|seed| seed.info["has_fips"] = true.into(), "the seed has FIPS mode"),
        (|seed| seed.info["has_proxy"] = true.into(), "the seed has a proxy"),
        (|seed| seed.info["additionalTrustBundle"]["hasUserCaBundle"] = true.into(), "user CA bundle"),
        (
            |seed| seed.info["node_ips"] = json!(["192.0.2.9", "2001:db8::9"]),
            "[IPv4, IPv6], and this node's are [IPv4]",
        ),
        (
            |seed| seed.info["container_storage_mountpoint_target"] = "/dev/sdz".into(),
            "keeps its containers on",
        ),
    ];
    for (change, words) in cases {
        let mut seed = Seed::new(&edge, "good");
        change(&mut seed);
        edge.fails(&format!("prep --nodes n1 {}", seed.push(&edge, "seed")), words);
    }
    Seed::new(&edge, "good").push(&edge, "seed");
    let prep = format!("prep --failed --image {HOST}/seed:latest --version 4.20.1");
    edge.fails(&prep, "holds version \"4.19.0-0.nightly-7\", not 4.20.1");
    let refused = object("Subscription", "default/a", json!({})).to_string();
    openshift::create(&edge.api, [object("ConfigMap", "default/extra", json!({"data": {"a": refused}}))]);
    edge.fails(&format!("{prep} --extra-manifests default/extra"), "is a Subscription");
    openshift::create(&edge.api, [object("ConfigMap", "default/empty", json!({"data": {"a": ""}}))]);
    edge.fails(&format!("{prep} --oadp-content default/empty"), "holds no object");
    edge.api.register_node("n2");
    edge.fails(&prep, "the cluster has 2 nodes");

    assert!(!edge.registry.log().contains("x-tar") && edge.footprint() == before);
    edge.assert_at("prep_failed", "rhcos");
    edge.succeeds("abort --failed");
    edge.assert_at("idle", "rhcos");
    assert!(
        edge.json("rollout list").as_array().unwrap().iter().all(|rollout| rollout["ended_at"].is_string())
    );
}

fn a_damaged_seed_fails_prep_and_leaves_nothing() {
    let mut edge = Edge::start(Kind::Container);
    edge.run("mkdir /var/victim; touch /var/victim/file");
    let before = edge.footprint();
    let repack =
        |part: &str, change: &str| format!("mkdir x; tar -C x -xf {part}.tgz; (cd x; {change}); rm -r x");
    for (damage, words) in [
        ("rm var.tgz".into(), "the seed image has no var.tgz"),
        ("echo '{' >rpm-ostree.json".into(), "rpm-ostree.json is damaged"),
        ("sed -i s/4.19.0/4.19.1/ manifest.json".into(), "the seed holds version"),
        ("echo /etc/../../../../../var/victim/file >etc.deletions".into(), "escapes the stateroot"),
        ("truncate --size -2000 ostree.tgz".into(), "ostree.tgz: it is truncated"),
        ("truncate --size -4 var.tgz".into(), "var.tgz: it is truncated"),
        (
            repack("var", "touch f; tar -Pzcf ../var.tgz var f --transform 's|^f$|var/../../../../f|'"),
            "escapes the stateroot",
        ),
        (
            repack(
                "etc",
                "ln -s /var/victim etc/l; touch f; tar -zcf ../etc.tgz etc f --transform 's|^f$|etc/l/f|'",
            ),
            "through the link",
        ),
        (
            repack(
                "etc",
                "ln -s /var/victim etc/l; tar -zcf ../etc.tgz etc; echo /etc/l/file >../etc.deletions",
            ),
            "through the link",
        ),
        (
            repack("ostree", "echo >>$(find . -name '*.file'); tar -zcf ../ostree.tgz ."),
            "cannot be imported: ostree: error",
        ),
    ] {
        let seed = Seed::new(&edge, "good");
        sh(&seed.pack().image, &damage);
        edge.fails(&format!("prep --nodes n1 {}", seed.push(&edge, "seed")), words);
        assert_eq!(edge.footprint(), before, "{damage}");
    }
    assert_eq!(edge.run("ls /var/victim; ostree fsck -q >/dev/null"), "file");
}

fn a_registry_that_fails_or_a_full_disk_fails_prep_and_leaves_nothing() {
    let mut edge = Edge::start(Kind::Container);
    let before = edge.footprint();
    let seed = Seed::new(&edge, "good");
    sh(&seed.system, "head -c 200M /dev/zero >var/large");
    fs::write(seed.image.join("containers.list"), format!("{HOST}/tool:latest")).unwrap();
    let prep = format!("prep --nodes n1 {}", seed.pack().push(&edge, "seed"));
    let fails = |edge: &mut Edge, arguments: &str, words: &str| {
        edge.fails(arguments, words);
        assert_eq!(edge.footprint(), before, "{words}");
    };

    edge.registry.process = None;
    fails(&mut edge, &prep, "connection refused");
    edge.registry.start(true);
    fails(&mut edge, &prep, "authentication required");
    let auth = json!({"auths": {HOST: {"auth": BASE64_STANDARD.encode(format!("lab:{SECRET}"))}}});
    openshift::create(
        &edge.api,
        [object("Secret", "default/seeds", json!({"stringData": {".dockerconfigjson": auth.to_string()}}))],
    );
    // The seed's own secret is not for the other images.
    fails(&mut edge, &format!("{prep} --pull-secret default/seeds"), "1 of 1 images could not be precached");
    edge.registry.start(false);
    fails(&mut edge, &prep, "cannot pull 192.0.2.254:5000/tool:latest");

    let leave = |edge: &Edge, mib: u32| {
        sh(&edge.dir, &format!("mount -o remount,size=$(($(df -m --output=used . | tail -1) + {mib}))m ."))
    };
    leave(&edge, 5);
    fails(&mut edge, &prep, "/sysroot has");
    // It seems to fit, and does not.
    leave(&edge, 120);
    fails(&mut edge, &prep, "var.tgz: tar: var/large");
    leave(&edge, 2000);
    edge.run("mkdir /run/b; cp -a /boot/. /run/b; mount -t tmpfs -o size=$(($(du -sm /boot | cut -f1) + 2))m none /boot; cp -a /run/b/. /boot");
    edge.fails(&prep, "/boot has");
    edge.run("umount /boot");

    // A retry takes the digest that was pinned, wherever the tag has gone since.
    edge.registry.push("tool", &seed.system.join("etc/kubernetes"), "amd64", &json!({}));
    edge.registry.push("seed", &seed.system.join("etc/kubernetes"), "amd64", &json!({}));
    edge.succeeds("prep --failed");
    edge.assert_at("prepared", "rhcos");
}

/// Kills the agent wherever it stops, until the rollout ends. Returns those steps.
fn kill_throughout(edge: &mut Edge, arguments: &str) -> Vec<String> {
    let (points, mut steps) = (edge.dir.join("sysroot/containers/fail-points"), Vec::new());
    sh(&points, "rm -f *; touch all");
    let id = edge.order(arguments);
    edge.until("the rollout ends", |edge| {
        if let Some(step) = fs::read_to_string(points.join("stopped")).ok().filter(|step| !step.is_empty()) {
            // In the new stateroot it may be the supervisor that has stopped, and that then goes on.
            edge.run(&format!("systemctl kill --signal KILL {AGENT} || true; rm {FAIL_POINTS}/stopped; systemctl --no-block restart {AGENT}"));
            steps.push(step);
        }
        edge.json(&format!("rollout show {id}"))["state"] != "running"
    });
    assert_eq!(edge.outcome(id)["state"], "succeeded", "{steps:?}: {:#}", edge.outcome(id));
    steps
}

fn an_agent_killed_at_every_step_resumes() {
    let mut edge = Edge::start(Kind::Container);
    let (before, image) = (edge.footprint(), Seed::new(&edge, "good").pack().push(&edge, "seed"));
    let mut steps = kill_throughout(&mut edge, &format!("prep --pools a {image}"));
    steps.extend(kill_throughout(&mut edge, &format!("start --pools a {BRIEF}")));
    steps.extend(kill_throughout(&mut edge, "rollback --pools a"));
    steps.extend(kill_throughout(&mut edge, "finalize --pools a"));
    assert_eq!((edge.footprint(), edge.reboots), (before, 2));

    sh(&edge.dir, "rm sysroot/containers/fail-points/*");
    edge.succeeds(&format!("prep --pools a {image}"));
    edge.succeeds(&format!("start --pools a {BRIEF}"));
    steps.extend(kill_throughout(&mut edge, "finalize --pools a"));
    edge.assert_at("idle", STATEROOT);
    assert_eq!(edge.run("ls /ostree/deploy; ostree fsck -q >/dev/null"), STATEROOT);
    for step in [
        "importing-the-commit",
        "handing-over",
        "arming-the-trial",
        "rebooting",
        "rolling-back",
        "deleting-the-old-stateroot",
    ] {
        assert_says(&steps.join(" "), step);
    }
}

fn a_reboot_request_that_gets_no_reply_calls_nothing_off() {
    let mut edge = Edge::start(Kind::Container);
    let image = Seed::new(&edge, "good").pack().push(&edge, "seed");
    edge.succeeds(&format!("prep --pools a {image}"));
    let stages = [
        (format!("start --pools a {BRIEF}"), "dbus", "upgraded", STATEROOT),
        ("rollback --pools a".into(), "systemd-logind", "rolled_back", "rhcos"),
    ];
    for (stage, lost, state, booted) in stages {
        edge.until_node("systemctl is-active systemd-logind");
        edge.run("systemd-run -p StandardOutput=truncate:/run/calls busctl monitor --match member=Reboot");
        edge.until_node("grep -q Monitoring /run/calls");
        edge.run("kill -STOP $(systemctl show --value -p MainPID systemd-logind)");
        let rollout = edge.order(&stage);
        let logged = |words| format!("journalctl --boot --unit {AGENT} | grep -q '{words}'");
        edge.until_node("grep -q Member=Reboot /run/calls");
        edge.run(&format!("systemctl kill --signal KILL {lost}"));
        edge.until_node(&logged("did not confirm the reboot"));

        let before = edge.reboots;
        edge.machine
            .try_run("systemctl kill --signal KILL systemd-logind; systemctl --no-block start reboot.target")
            .ok();
        edge.until("it has rebooted", |edge| edge.reboots > before);
        assert_eq!(edge.outcome(rollout)["state"], "succeeded", "{stage}");
        edge.assert_at(state, booted);
    }
}
