//! These tests check what `sluice machineconfig` prints, and what it refuses.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use sluice_test_kit::prelude::*;
use sluice_test_kit::systemd::{NSPAWN, SystemdCluster};

pub fn all() -> Vec<Test> {
    tests![NSPAWN; ignition_accepts_it_and_it_names_no_node_and_no_secret, bad_input_is_refused_with_a_way_out]
}

pub fn image() -> String {
    format!("registry.example.com/sluice@sha256:{}", "ab".repeat(32))
}

/// Returns the path, mode and text of each file in the MachineConfig.
pub fn files(machineconfig: &Value) -> impl Iterator<Item = (String, u32, String)> {
    machineconfig["spec"]["config"]["storage"]["files"].as_array().unwrap().iter().map(|file| {
        let (_, encoded) = file["contents"]["source"].as_str().unwrap().split_once(";base64,").unwrap();
        let text = String::from_utf8(BASE64_STANDARD.decode(encoded).unwrap()).unwrap();
        (file["path"].as_str().unwrap().into(), file["mode"].as_u64().unwrap().try_into().unwrap(), text)
    })
}

fn ignition_accepts_it_and_it_names_no_node_and_no_secret() {
    let mut cluster = SystemdCluster::without_agent();
    let ca_file = cluster.lab.dir.join("coordinator/ca.crt");
    let ca = fs::read_to_string(&ca_file).unwrap();
    fs::write(&ca_file, format!("password: hunter2\r\n{}", ca.replace('\n', "\r\n"))).unwrap();
    let tagged = image().replace('@', ":v1@");
    let arguments = format!(
        "{} --coordinator https://[2001:db8::1]:7443 --labels a.b/c=no",
        cluster.machineconfig(&tagged)
    );
    let mut command = cluster.lab.sluice(&arguments).unwrap();
    // The command needs no coordinator, so a missing context does not matter.
    let output = command.env("SLUICE_CONTEXT", "/missing").output().unwrap();
    assert!(output.status.success() && output.stdout.len() < 32 * 1024);
    assert_says(&String::from_utf8(output.stderr).unwrap(), "Before OpenShift 4.17");
    let machineconfig = cluster.json(&arguments);
    assert_eq!(serde_saphyr::from_slice::<Value>(&output.stdout).unwrap(), machineconfig);

    let text = |name: &str| files(&machineconfig).find(|file| file.0.ends_with(name)).unwrap().2;
    assert_eq!(text("coordinator-ca"), ca);
    assert!(files(&machineconfig).all(|file| !file.0.ends_with(".crt") && !file.0.ends_with(".pem")));
    assert_eq!(text("install.env"), format!("IMAGE={}\n", image()));
    let expected = json!({
        "coordinators": ["https://192.0.2.254:7443", "https://[2001:db8::1]:7443"],
        "ca_file": "/etc/sluice/coordinator-ca",
        "labels": {"a.b/c": "no"},
    });
    assert_eq!(toml::from_str::<Value>(&text("agent.toml")).unwrap(), expected);
    let for_masters = cluster.json(&arguments.replace("--role worker", "--role master"));
    let config = files(&for_masters).find(|file| file.0.ends_with("agent.toml")).unwrap().2;
    assert_says(&config, "\"node-role.kubernetes.io/master\" = \"\"");

    let ignition = machineconfig["spec"]["config"].to_string();
    assert_says(&ignition, r#""version":"3.2.0""#);
    cluster.node.write("/srv/good.ign", &ignition, 0o644);
    cluster.node.write("/srv/bad.ign", ignition.replace("base64,", "base64,%"), 0o644);
    cluster.node.boot();
    assert_eq!(cluster.node.run("ignition-validate /srv/good.ign 2>&1"), "");
    assert_says(&cluster.node.try_run("ignition-validate /srv/bad.ign").unwrap_err(), "contents.source");
}

fn bad_input_is_refused_with_a_way_out() {
    let cluster = SystemdCluster::without_agent();
    let dir = cluster.lab.dir.join("coordinator");
    let ca = fs::read_to_string(dir.join("ca.crt")).unwrap();
    let key = rcgen::KeyPair::generate().unwrap();
    let mut params = rcgen::CertificateParams::default();
    fs::write(dir.join("leaf.crt"), params.self_signed(&key).unwrap().pem()).unwrap();
    params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    params.not_after = rcgen::date_time_ymd(2001, 1, 1);
    fs::write(dir.join("expired.crt"), params.self_signed(&key).unwrap().pem()).unwrap();
    fs::write(dir.join("with-key.crt"), ca.clone() + &key.serialize_pem()).unwrap();
    fs::write(dir.join("bundle.crt"), ca.repeat(60)).unwrap();
    fs::write(dir.join("cut.crt"), &ca[..200]).unwrap();
    fs::write(dir.join("empty.crt"), "").unwrap();

    let image = image();
    let named = |name| image.replace("registry.example.com/sluice", name);
    let good = [
        ("role", "worker"),
        ("image", &image),
        ("coordinator", "https://192.0.2.254"),
        ("ca-file", "ca.crt"),
    ];
    for (flag, value, says) in [
        ("image", "registry.example.com/sluice:v1", "not pinned by digest"),
        ("image", &image[..60], "64 hexadecimal digits"),
        ("image", &named("sluice"), "names no registry"),
        ("image", &named("docker://example.com/sluice"), "has no scheme"),
        ("image", &named("example.com/a b$HOME"), "HOST[:PORT]/PATH"),
        ("image", &named("example.com/a\nPATH=b"), "HOST[:PORT]/PATH"),
        ("image", &named("-v.example.com/sluice"), "HOST[:PORT]/PATH"),
        ("role", "", "such as worker"),
        ("role", "Worker: x", "such as worker"),
        ("coordinator", "http://192.0.2.254", "such as https://"),
        ("coordinator", "https://admin:secret@192.0.2.254", "no user, password"),
        ("coordinator", "https://192.0.2.254/?token=a", "no user, password"),
        ("sha256", "abc", "64 hexadecimal digits"),
        ("labels", "a=\"b", "not a valid label value"),
        ("join-token-file", "admin.toml", "does not hold one token"),
        ("join-token-file", "empty.crt", "does not hold one token"),
        ("daemonset", "install", "--cluster"),
        ("ca-file", "missing.crt", "cannot read"),
        ("ca-file", "empty.crt", "no PEM certificate"),
        ("ca-file", "cut.crt", "damaged certificate"),
        ("ca-file", "leaf.crt", "is not a CA"),
        ("ca-file", "expired.crt", "expired on"),
        ("ca-file", "ca.key", "holds a private key"),
        ("ca-file", "admin.toml", "holds a private key"),
        ("ca-file", "with-key.crt", "holds a private key"),
        ("ca-file", "bundle.crt", "the limit is 32 KiB"),
    ] {
        let options = good.into_iter().filter(|(name, _)| *name != flag).chain([(flag, value)]);
        let mut command = cluster.lab.sluice("machineconfig").unwrap();
        command.current_dir(&dir).args(options.map(|(name, value)| format!("--{name}={value}")));
        let output = command.output().unwrap();
        assert_says(&String::from_utf8_lossy(&output.stderr), says);
        assert_eq!((output.status.code(), output.stdout.len()), (Some(2), 0), "--{flag} {value:?}");
    }
}
