//! These tests make a seed from a running node, look at it, and upgrade from it.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use sluice_test_kit::ostree::openshift::{self, SECRET};
use sluice_test_kit::ostree::registry::HOST;
use sluice_test_kit::ostree::seed::{STATEROOT, VERSION};
use sluice_test_kit::ostree::seed_cluster::{self, LOGIN, SIGNATURE, SIGNER};
use sluice_test_kit::ostree::{FAIL_POINTS, Kind, PROGRAMS, Sno};
use sluice_test_kit::prelude::*;

use crate::SHORT_TRIAL;

pub fn all() -> Vec<Test> {
    tests![PROGRAMS; a_seed_is_made_without_touching_its_cluster_and_without_its_secrets]
}

/// Lists the kubelet's process, the files of the cluster, and what a run could leave behind.
fn node_state(sno: &Sno) -> String {
    sno.run(
        "systemctl is-enabled kubelet; systemctl is-active kubelet; podman ps --all --quiet; ls -d /var/tmp/sluice* || true
         find /etc/{kubernetes,mco,systemd} /var/lib/kubelet /var/usrlocal -type f | sort | xargs cksum",
    )
}

fn a_seed_is_made_without_touching_its_cluster_and_without_its_secrets() {
    let mut sno = Sno::start(Kind::Container);
    let seed = format!("{HOST}/made:latest");
    let refusal =
        sno.try_run(&format!("sluice seed create {seed} --lca-image a/b --recert-image a/c")).unwrap_err();
    ["dnsmasq_config.sh", "cluster-backup.sh", "exit status: 2"]
        .iter()
        .for_each(|it| assert_says(&refusal, it));
    sno.ok("kubeletconfig create --cluster lab --pools a --pod-pids-limit 8192 --yes --wait");
    let create =
        format!("SLUICE_FAIL_POINTS={FAIL_POINTS} sluice seed create {seed} {}", seed_cluster::prepare(&sno));
    let before = node_state(&sno);
    openshift::create(&sno.api, [openshift::volume("data", json!({"hostPath": {"path": "/mnt"}}))]);
    assert_says(&sno.try_run(&create).unwrap_err(), "it has persistentvolumes");
    sno.api.kubectl("delete pv data --wait=false", "");
    sno.api.patch("pv data", json!({"metadata": {"finalizers": null}}));

    sno.arm("removing-the-pull-secret-from-the-copy");
    sno.run(&format!("systemd-run --unit seed --setenv {create}"));
    sno.until_node(&format!("test -e {FAIL_POINTS}/stopped || ! systemctl is-active seed"));
    sno.run("systemctl is-active seed || { journalctl --unit seed; false; }");
    sno.machine.cut_power();
    sno.machine.power_on(&sno.dir);
    sno.until_node(&format!("systemctl is-active kubelet sluice-agent; rm {FAIL_POINTS}/stopped"));
    sno.run("touch /etc/recert-fails");
    let failure = sno.try_run(&create).unwrap_err();
    ["recert has failed", "exit status: 1"].iter().for_each(|it| assert_says(&failure, it));
    assert_eq!(node_state(&sno), before);

    let kubelet = sno.run("rm /etc/recert-fails; systemctl show -P MainPID kubelet");
    let made: Value = serde_json::from_str(&sno.run(&format!("{create} -o json"))).unwrap();
    assert_eq!((node_state(&sno), sno.run("systemctl show -P MainPID kubelet")), (before, kubelet));

    let inspect = |sno: &Sno| {
        let mut command = sno.cli(&format!("seed inspect {seed} --pools a -o json"));
        let output = command.env("PATH", sno.dir.join("bin")).output().unwrap();
        let found: Value = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
        assert_eq!(output.status.success(), found["nodes"][0]["fits"], "{output:?}");
        found
    };
    sno.add_skopeo(&sno.dir.join("bin"));
    sno.registry.start(false);
    sno.until("the node has reported its cluster", |sno| sno.status()["site"]["version"] == VERSION);
    let found = inspect(&sno);
    assert_eq!(
        [&found["image"], &found["version"], &found["cluster"]],
        [&made["image"], &VERSION.into(), &"edge-7.example.com".into()]
    );
    assert_says(&found["nodes"][0]["reasons"].to_string(), "is no upgrade");
    seed_cluster::set_version(&sno, "4.18.5");
    sno.run("systemctl restart sluice-agent");
    sno.until("the seed fits", |sno| inspect(sno)["nodes"][0]["fits"] == true);
    // The only blob that was fetched is the image's configuration.
    let log = sno.registry.log();
    let blobs = log.split("/blobs/").skip(1).map(|rest| &rest[..71]);
    assert_eq!(std::collections::BTreeSet::from_iter(blobs).len(), 1);

    sno.succeeds(&format!("prep --pools a --image {seed} --version {VERSION}"));
    let new = format!("cd /ostree/deploy/{STATEROOT}; set -- var deploy/*.0/etc");
    let found =
        sno.run(&format!("{new}; find $@ -name '*sluice*' -o -name 'ssh_host*' -o -path '*.wants/kubelet*'"));
    assert_eq!(found, "");
    let holders = |text: &str| sno.run(&format!("{new}; grep -rlaF '{text}' $@ || true"));
    let nested = (3..6).map(|from| BASE64_STANDARD.encode(&LOGIN[from..from + 15]));
    for secret in nested.chain([LOGIN.into(), SIGNATURE.into(), format!("{SECRET} of {SIGNER}")]) {
        assert_eq!(holders(&secret), "", "{secret}");
    }
    assert_eq!(holders("operators-copy"), "var/lib/etcd/member/snap/db");
    assert_eq!(sno.run(&format!("{new}; cat var/lib/kubelet/pki/*client*")), "expired");

    sno.succeeds(&format!("start --pools a {SHORT_TRIAL}"));
    sno.assert_at("upgraded", STATEROOT);
}
