//! These tests inject bad seeds, a failing registry, a full disk, a killed agent and a lost reply.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;
use sluice_test_kit::ostree::openshift::{self, SECRET, object};
use sluice_test_kit::ostree::registry::HOST;
use sluice_test_kit::ostree::seed::{STATEROOT, Seed, VERSION};
use sluice_test_kit::ostree::{FAIL_POINTS, Kind, PROGRAMS, Sno, sh};
use sluice_test_kit::prelude::*;
use sluice_test_kit::rootfs::AGENT;

use crate::SHORT_TRIAL;

pub fn all() -> Vec<Test> {
    tests![PROGRAMS;
        an_unsuitable_seed_fails_prep_before_it_is_pulled,
        a_damaged_seed_fails_prep_and_leaves_nothing,
        a_registry_that_fails_or_a_full_disk_fails_prep_and_leaves_nothing,
        a_seed_comes_through_a_tag_mirror_and_a_deleted_stateroot_is_never_rebooted_into,
        an_agent_killed_at_every_step_resumes,
        a_reboot_request_that_gets_no_reply_calls_nothing_off,
    ]
}

fn an_unsuitable_seed_fails_prep_before_it_is_pulled() {
    let mut sno = Sno::start(Kind::Container);
    let before = sno.disk_state();
    type Change = fn(&mut Seed);
    let cases: [(Change, &str); 10] = [
        (|seed| seed.format = Some("3"), "has format \"3\""),
        (|seed| seed.format = None, "not a seed image"),
        (|seed| seed.architecture = "arm64", "is for \"arm64\""),
        (|seed| seed.info["seed_cluster_ocp_version"] = "4.18.4".into(), "4.18.4 is no upgrade"),
        (|seed| seed.info["has_fips"] = true.into(), "the seed has FIPS mode"),
        (|seed| seed.info["sluice_cpu_layout"] = json!({"isolated": "0-8191"}), "which this node lacks"),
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
        let mut seed = Seed::new(&sno, "good");
        change(&mut seed);
        sno.fails(&format!("prep --nodes n1 {}", seed.push(&sno, "seed")), words);
    }
    Seed::new(&sno, "good").push(&sno, "seed");
    let prep = format!("prep --failed --image {HOST}/seed:latest --version 4.20.1");
    sno.fails(&prep, "holds version \"4.19.0-0.nightly-7\", not 4.20.1");
    let refused = object("Subscription", "default/a", json!({})).to_string();
    openshift::create(&sno.api, [object("ConfigMap", "default/extra", json!({"data": {"a": refused}}))]);
    sno.fails(&format!("{prep} --extra-manifests default/extra"), "is a Subscription");
    openshift::create(&sno.api, [object("ConfigMap", "default/empty", json!({"data": {"a": ""}}))]);
    sno.fails(&format!("{prep} --oadp-content default/empty"), "holds no object");
    let invalid = object("Service", "default/a", json!({"spec": {"type": "Odd"}})).to_string();
    sno.api.patch("configmap extra", json!({"data": {"a": invalid}}));
    sno.fails(&format!("{prep} --extra-manifests default/extra"), "rejects the extra manifest Service a");
    openshift::set_degraded(&sno.api, true);
    sno.fails(&prep, "cluster operators are not settled: dns");
    sno.fails(&format!("{prep} --extra-manifests default/extra --force"), "holds version");
    assert_says(&sno.status()["warnings"].to_string(), "1 of the extra manifests did not pass a dry run");
    openshift::set_degraded(&sno.api, false);
    sno.run(r#"cp /etc/containers/policy.json /run
        echo '{"default": [{"type": "signedBy", "keyType": "GPGKeys", "keyPath": "/dev/null"}]}' >/etc/containers/policy.json"#);
    sno.fails(&prep.replace("4.20.1", VERSION), "A signature was required, but no signature exists");
    sno.run("cp /run/policy.json /etc/containers");
    sno.api.patch(
        "node n1 --subresource status",
        json!({"status": {"addresses": [{"type": "InternalIP", "address": "198.51.100.1"}]}}),
    );
    sno.fails(&prep, "no machine network of the install-config holds");
    sno.api.register_node("n2");
    sno.fails(&prep, "the cluster has 2 nodes");

    assert!(!sno.registry.log().contains("x-tar") && sno.disk_state() == before);
    sno.assert_at("prep_failed", "rhcos");
    sno.succeeds("abort --failed");
    sno.assert_at("idle", "rhcos");
    assert!(
        sno.json("rollout list").as_array().unwrap().iter().all(|rollout| rollout["ended_at"].is_string())
    );
}

fn a_damaged_seed_fails_prep_and_leaves_nothing() {
    let mut sno = Sno::start(Kind::Container);
    sno.run("mkdir /var/victim; touch /var/victim/file");
    let before = sno.disk_state();
    let repack =
        |part: &str, change: &str| format!("mkdir x; tar -C x -xf {part}.tgz; (cd x; {change}); rm -r x");
    for (damage, words) in [
        ("rm var.tgz".into(), "the seed image has no var.tgz"),
        ("echo '{' >rpm-ostree.json".into(), "rpm-ostree.json is damaged"),
        ("sed -i s/4.19.0/4.19.1/ manifest.json".into(), "the seed holds version"),
        (
            r#"echo '{"spec": {"kernelArguments": ["nohz_full=2-8191"]}}' >mco-currentconfig.json"#.into(),
            "which this node lacks",
        ),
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
        let seed = Seed::new(&sno, "good");
        sh(&seed.pack().image, &damage);
        sno.fails(&format!("prep --nodes n1 {}", seed.push(&sno, "seed")), words);
        assert_eq!(sno.disk_state(), before, "{damage}");
    }
    // The first of these layers is whole, and is stored before the second turns out not to be.
    let seed = Seed::new(&sno, "good");
    let labels = json!({"Labels": {"com.openshift.lifecycle-agent.seed_format_version": "4"}});
    sh(&seed.pack().system, "echo rotten-layer >etc/marker");
    sno.registry.push_layers("seed", &[&seed.image, &seed.system], "amd64", &labels);
    sh(&sno.dir, "sed -i s/rotten-layer/ROTTEN-LAYER/ $(grep -rla rotten-layer ../registry/docker)");
    sno.fails(
        &format!("prep --failed --image {HOST}/seed:latest --version {VERSION}"),
        "Digest did not match",
    );
    assert_eq!(sno.disk_state(), before);
    assert_eq!(sno.run("ls /var/victim; ostree fsck -q >/dev/null"), "file");
}

fn a_registry_that_fails_or_a_full_disk_fails_prep_and_leaves_nothing() {
    let mut sno = Sno::start(Kind::Container);
    let before = sno.disk_state();
    let seed = Seed::new(&sno, "good");
    sh(&seed.system, "head -c 200M /dev/zero >var/large");
    fs::write(seed.image.join("containers.list"), format!("{HOST}/tool:latest")).unwrap();
    let prep = format!("prep --nodes n1 {}", seed.pack().push(&sno, "seed"));
    let fails = |sno: &mut Sno, arguments: &str, words: &str| {
        sno.fails(arguments, words);
        assert_eq!(sno.disk_state(), before, "{words}");
    };

    sno.registry.process = None;
    fails(&mut sno, &prep, "connection refused");
    sno.registry.start(true);
    fails(&mut sno, &prep, "authentication required");
    let auth = json!({"auths": {HOST: {"auth": BASE64_STANDARD.encode(format!("lab:{SECRET}"))}}});
    openshift::create(
        &sno.api,
        [object("Secret", "default/seeds", json!({"stringData": {".dockerconfigjson": auth.to_string()}}))],
    );
    // The seed's pull secret is not used for the images that are precached.
    sno.fails(&format!("{prep} --pull-secret default/seeds"), "1 of 1 images could not be precached");
    // The stateroot is kept for a retry, which so asks for no seed.
    sno.registry.start(false);
    sno.fails("prep --failed", "cannot pull 192.0.2.254:5000/tool:latest");
    assert!(!sno.registry.log().contains("/seed/"));
    sno.succeeds("abort --failed");
    assert_eq!(sno.disk_state(), before);
    sno.run("echo 'imageGCHighThresholdPercent: 100' >>/etc/kubernetes/kubelet.conf");

    let leave = |sno: &Sno, mib: u32| {
        sh(&sno.dir, &format!("mount -o remount,size=$(($(df -m --output=used . | tail -1) + {mib}))m ."))
    };
    leave(&sno, 5);
    fails(&mut sno, &prep, "/sysroot has");
    // The compressed seed seems to fit in this much space, but its unpacked files do not.
    leave(&sno, 120);
    fails(&mut sno, &prep, "var.tgz: tar: var/large");
    leave(&sno, 2000);
    sno.run("mkdir /run/b; cp -a /boot/. /run/b; mount -t tmpfs -o size=$(($(du -sm /boot | cut -f1) + 2))m none /boot; cp -a /run/b/. /boot");
    sno.fails(&prep, "/boot has");
    sno.run("umount /boot");

    // The image would fit, but only above the mark at which the kubelet deletes it again.
    sno.run("sed -i '/imageGC/s/100/60/' /etc/kubernetes/kubelet.conf");
    sno.registry.push("tool", &seed.system.join("var"), "amd64", &json!({}));
    sh(&sno.dir, "mount -o remount,size=$((($(df -m --output=used . | tail -1) + 300) * 100 / 60))m .");
    sno.fails(&prep, "the images to download need at least 200");
    leave(&sno, 2000);
    sno.run(&format!(
        "unshare -m sh -c 'mount -o remount,rw /sysroot; rm -r /ostree/deploy/{STATEROOT}/var'"
    ));

    // A retry takes the digest that was pinned, wherever the tag has gone since.
    sno.registry.push("tool", &seed.system.join("etc/kubernetes"), "amd64", &json!({}));
    sno.registry.push("seed", &seed.system.join("etc/kubernetes"), "amd64", &json!({}));
    sno.succeeds("prep --failed");
    sno.assert_at("prepared", "rhcos");
}

/// Kills the agent at every fail point until the rollout ends, and returns the names of those fail points.
fn kill_throughout(sno: &mut Sno, arguments: &str) -> Vec<String> {
    let (points, mut steps) = (sno.dir.join("sysroot/containers/fail-points"), Vec::new());
    sh(&points, "rm -f *; touch all");
    let id = sno.start_upgrade(arguments);
    sno.until("the rollout ends", |sno| {
        if let Some(step) = fs::read_to_string(points.join("stopped")).ok().filter(|step| !step.is_empty()) {
            // In the new stateroot the process at the fail point may be the trial's supervisor, which then simply
            // continues.
            sno.run(&format!("systemctl kill --signal KILL {AGENT} || true; rm {FAIL_POINTS}/stopped; systemctl --no-block restart {AGENT}"));
            steps.push(step);
        }
        sno.json(&format!("rollout show {id}"))["state"] != "running"
    });
    assert_eq!(sno.outcome(id)["state"], "succeeded", "{steps:?}: {:#}", sno.outcome(id));
    steps
}

fn an_agent_killed_at_every_step_resumes() {
    let mut sno = Sno::start(Kind::Container);
    let (before, image) = (sno.disk_state(), Seed::new(&sno, "good").pack().push(&sno, "seed"));
    let mut steps = kill_throughout(&mut sno, &format!("prep --pools a {image}"));
    steps.extend(kill_throughout(&mut sno, &format!("start --pools a {SHORT_TRIAL}")));
    steps.extend(kill_throughout(&mut sno, "rollback --pools a"));
    steps.extend(kill_throughout(&mut sno, "finalize --pools a"));
    assert_eq!((sno.disk_state(), sno.reboots), (before, 2));

    sh(&sno.dir, "rm sysroot/containers/fail-points/*");
    sno.succeeds(&format!("prep --pools a {image}"));
    sno.succeeds(&format!("start --pools a {SHORT_TRIAL}"));
    steps.extend(kill_throughout(&mut sno, "finalize --pools a"));
    sno.assert_at("idle", STATEROOT);
    assert_eq!(sno.run("ls /ostree/deploy; ostree fsck -q >/dev/null"), STATEROOT);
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
    let mut sno = Sno::start(Kind::Container);
    let image = Seed::new(&sno, "good").pack().push(&sno, "seed");
    sno.succeeds(&format!("prep --pools a {image}"));
    let stages = [
        (format!("start --pools a {SHORT_TRIAL}"), "dbus", "upgraded", STATEROOT),
        ("rollback --pools a".into(), "systemd-logind", "rolled_back", "rhcos"),
    ];
    for (stage, lost, state, booted) in stages {
        sno.until_node("systemctl is-active systemd-logind");
        sno.run("systemd-run -p StandardOutput=truncate:/run/calls busctl monitor --match member=Reboot");
        sno.until_node("grep -q Monitoring /run/calls");
        sno.run("kill -STOP $(systemctl show --value -p MainPID systemd-logind)");
        let rollout = sno.start_upgrade(&stage);
        let logged = |words| format!("journalctl --boot --unit {AGENT} | grep -q '{words}'");
        sno.until_node("grep -q Member=Reboot /run/calls");
        sno.run(&format!("systemctl kill --signal KILL {lost}"));
        sno.until_node(&logged("did not confirm the reboot"));

        let before = sno.reboots;
        sno.try_run("systemctl kill --signal KILL systemd-logind; systemctl --no-block start reboot.target")
            .ok();
        sno.until("it has rebooted", |sno| sno.reboots > before);
        assert_eq!(sno.outcome(rollout)["state"], "succeeded", "{stage}");
        sno.assert_at(state, booted);
    }
}

fn a_seed_comes_through_a_tag_mirror_and_a_deleted_stateroot_is_never_rebooted_into() {
    let mut sno = Sno::start(Kind::Container);
    let delete = |stateroot: &str| {
        format!(
            "unshare -m sh -ec 'mount -o remount,rw /sysroot; ostree admin pin --unpin 1; ostree admin undeploy 1 \
             ; rm -rf /sysroot/ostree/deploy/{stateroot}'"
        )
    };
    let seed = Seed::new(&sno, "good");
    let hook = format!("ostree admin set-default 1; {}; false", delete("rhcos"));
    let hook = format!("[ -e /var/deleted ] || {{ touch /var/deleted; {hook}; }}; false");
    let image =
        seed.write("/etc/first-boot-hook", &hook).pack().push(&sno, "seed").replace(HOST, "seeds.invalid");
    let mirror = format!(
        "[[registry]]\nlocation = 'seeds.invalid'\n\
         [[registry.mirror]]\nlocation = '{HOST}'\ninsecure = true\npull-from-mirror = 'tag-only'"
    );
    sno.run(&format!("echo \"{mirror}\" >/etc/containers/registries.conf.d/tags.conf"));
    sno.succeeds(&format!("prep --pools a {image}"));
    assert!(!sno.run("podman images").contains("seeds.invalid"));

    sno.run(&delete(STATEROOT));
    assert_says(&sno.run("sluice upgrade status --local"), "so the node cannot boot it");
    assert_says(&sno.try_run("sluice upgrade start --local --yes").unwrap_err(), "prepare it again");
    sno.run("sluice upgrade abort --local --yes");
    assert_eq!(sno.reboots, 0);

    sno.until_shown("upgrade status", "idle");
    sno.succeeds(&format!("prep --pools a {image}"));
    sno.fails(&format!("start --pools a {SHORT_TRIAL}"), "it was not rolled back, since the old deployment");
    sno.assert_at("upgraded", STATEROOT);
    assert_eq!(sno.reboots, 1);
}
