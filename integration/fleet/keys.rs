//! These tests cover the coordinator's own keys: the CA across coordinators and backups, the key of the stored
//! secrets, and a certificate from the organisation's PKI.

use std::fs;

use nix::sys::signal::Signal;
use sluice_test_kit::fleet::{Fleet, instant_steps, snos};
use sluice_test_kit::pki::Authority;
use sluice_test_kit::prelude::*;

pub fn all() -> Vec<Test> {
    let plain = tests![&["curl"]; an_agent_that_cannot_learn_is_named_and_not_cut_off, the_organisations_certificate_is_served_for_its_name_and_renews];
    plain
        .into_iter()
        .chain(tests![&["etcd", "curl"]; a_standby_and_a_backup_have_the_new_ca_under_a_new_key])
        .collect()
}

fn a_standby_and_a_backup_have_the_new_ca_under_a_new_key() {
    let mut fleet = Fleet::on_etcd(64);
    let ca = fleet.json("ca rotate --yes");
    fleet.ok("ca rotate --finish --yes");
    fleet.signal(0, Signal::SIGTERM);
    fleet.until_active(1);
    assert_eq!(fleet.json("ca status --context c1/admin.toml")["fingerprint"], ca["fingerprint"]);
    assert_eq!(fs::read_to_string(fleet.path("c1/ca.crt")).unwrap(), ca["certificate"]);
    assert!(!fleet.path("c1/ca.key").exists());

    let (old, new) = (fs::read_to_string(fleet.path("c0/secrets.key")).unwrap(), "ab".repeat(32));
    for keys in [format!("{new}\r\n{old}"), new] {
        fleet.coordinators = Default::default();
        fs::write(fleet.path("c0/secrets.key"), keys).unwrap();
        fleet.start_coordinator(0);
        fleet.until_active(0);
    }
    fleet.refuses("backup x --state-dir c1 --config coordinator.toml", "does not decrypt");
    fleet.ok("backup fleet.backup --state-dir c0 --config coordinator.toml");
    assert!(!fs::read_to_string(fleet.path("fleet.backup")).unwrap().contains("PRIVATE KEY"));

    fs::write(fleet.path("coordinator.toml"), "").unwrap();
    fleet.restore("fleet.backup");
    assert_eq!(fleet.json("ca status")["fingerprint"], ca["fingerprint"]);
    assert_eq!(fs::read_to_string(fleet.path("c0/ca.crt")).unwrap(), ca["certificate"]);
}

/// A simulated node lists no CA that it trusts, just as a released agent does.
fn an_agent_that_cannot_learn_is_named_and_not_cut_off() {
    let mut fleet = Fleet::on_sqlite("");
    fleet.enrol(snos(1, |_| String::new()), instant_steps());
    for _ in 0..3 {
        assert_eq!(fleet.json("ca rotate --yes")["nodes"][0]["why"], "agent_too_old");
        fleet.ok("ca rotate --finish --force --yes");
    }
    fleet.refuses("ca rotate --yes", "would cut them off: site-00000/sno");
    fleet.ok("ca rotate --force --yes");
}

fn the_organisations_certificate_is_served_for_its_name_and_renews() {
    let mut fleet = Fleet::build("[tls]\ncertificate_file = \"tls.crt\"\nkey_file = \"tls.key\"");
    let issue = |fleet: &Fleet, ca: &str| {
        let [certificate, key] = Authority::create(&fleet.path(ca), ca).issue_for("*.example.com", &[]);
        fs::write(fleet.path("tls.crt"), certificate).unwrap();
        fs::write(fleet.path("tls.key"), key).unwrap();
    };
    issue(&fleet, "first");
    fs::write(fleet.path("tls.key"), rcgen::KeyPair::generate().unwrap().serialize_pem()).unwrap();
    fleet.refuses("coordinator --state-dir c0 --config coordinator.toml", "does not suit the certificate");
    issue(&fleet, "first");
    fleet.flags = "--advertise 192.0.2.1 --advertise own.example.com".into();
    fleet.start_coordinator(0);
    fleet.until_active(0);
    let vouches = |ca: &str, name: &str| {
        let arguments =
            format!("-s --cacert {ca}/ca.crt --resolve {name}:7443:192.0.2.1 https://{name}:7443/v1/pools");
        fleet.command("curl", &arguments).output().unwrap().status.success()
    };
    assert!(vouches("first", "sluice.example.com") && vouches("c0", "own.example.com"));
    fleet.ok("pool list");
    issue(&fleet, "second");
    until("the new certificate is served", || vouches("second", "sluice.example.com"));
}
