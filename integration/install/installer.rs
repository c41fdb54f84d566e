//! The MachineConfig on a node, with podman and a registry. As at a disconnected site, the image's own registry
//! does not exist, and its mirror wants the pull secret.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::harness::Test;
use crate::machineconfig::files;
use crate::site::{NSPAWN, Site, assert_says, until};
use crate::tests;
use crate::tree::{AGENT, SLUICE, source};

const INSTALLER: &str = "sluice-install.service";
const MIRROR: &str = "127.0.0.1:5000";
const PULL_SECRET: &str = "/var/lib/kubelet/config.json";
/// Passes every check but the trial.
const DOES_NOT_START: &str = "#!/bin/sh\n[ $1 = --version ]\n";

pub fn all() -> Vec<Test> {
    tests![NSPAWN;
        a_new_digest_upgrades_the_agent_and_one_that_will_not_start_is_replaced,
        it_waits_for_the_registry_then_needs_it_no_more_and_uninstalls,
        a_wrong_image_or_checksum_installs_nothing,
    ]
}

fn start() -> Site {
    let mut site = Site::new();
    let node = &site.node;
    let mirror = format!(
        "[[registry]]\nlocation = \"registry.invalid/sluice\"\nmirror-by-digest-only = true\n\
         [[registry.mirror]]\nlocation = \"{MIRROR}/sluice\"\ninsecure = true\n"
    );
    node.write("/etc/containers/registries.conf", mirror, 0o644);
    let secret = json!({"auths": {MIRROR: {"auth": BASE64_STANDARD.encode("node:test")}}});
    node.write(PULL_SECRET, secret.to_string(), 0o600);
    let registry = json!({
        "version": "0.1",
        "log": {"level": "error", "accesslog": {"disabled": true}},
        "storage": {"filesystem": {"rootdirectory": "/srv/registry"}},
        "http": {"addr": MIRROR},
        "auth": {"htpasswd": {"realm": "mirror", "path": "/srv/users"}},
    });
    node.write("/srv/registry.yml", registry.to_string(), 0o644);
    node.write("/srv/Containerfile", source("packaging/Containerfile"), 0o644);
    site.amend(INSTALLER, "RestartSec=2");
    site.node.boot();
    site.node.run(r#"perl -e 'print "node:", crypt("test", q($2b$04$) . "." x 22), "\n"' >/srv/users"#);
    start_registry(&site);
    site
}

fn start_registry(site: &Site) {
    site.node.run("systemd-run --unit mirror docker-registry serve /srv/registry.yml");
    until("the registry listens", || site.node.run("ss -ltn").contains(MIRROR));
}

/// Builds the shipped Containerfile, after `tamper` has run in its context, and returns the image's name.
fn publish(site: &Site, binary: impl AsRef<[u8]>, tamper: &str) -> String {
    site.node.write("/srv/dist/sluice", binary, 0o755);
    let digest = site.node.run(&format!(
        "cd /srv/dist
         sha256sum sluice >sluice.sha256
         {tamper}
         podman='podman --root /srv/build --runroot /run/build --storage-driver vfs --cgroup-manager cgroupfs'
         $podman build --quiet --isolation chroot --layers=false --build-arg BASE=scratch -f ../Containerfile -t built . >&2
         $podman push --quiet --tls-verify=false --authfile {PULL_SECRET} --digestfile ../digest built {MIRROR}/sluice
         cat ../digest"
    ));
    format!("registry.invalid/sluice@{digest}")
}

fn units(machineconfig: &Value) -> impl Iterator<Item = (&str, &str)> {
    let units = machineconfig["spec"]["config"]["systemd"]["units"].as_array().unwrap();
    units.iter().map(|unit| (unit["name"].as_str().unwrap(), unit["contents"].as_str().unwrap()))
}

/// What the Machine Config Operator does: it writes and enables, then runs the policy of each thing that changed.
fn apply(site: &Site, image: &str, options: &str) {
    let machineconfig = site.json(&format!("{} {options}", site.machineconfig(image)));
    let policy = &site.json("machineconfig --node-disruption-policy")["spec"]["nodeDisruptionPolicy"];
    let mut actions = Vec::new();
    let mut write = |path: &str, text: &str, mode, list: &str, key: &str, name: &str| {
        if fs::read_to_string(site.node.path(path)).ok().as_deref() != Some(text) {
            site.node.write(path, text, mode);
            let entry = policy[list].as_array().unwrap().iter().find(|entry| entry[key] == name);
            actions.extend(entry.expect("no policy, so a reboot")["actions"].as_array().unwrap());
        }
    };
    for (path, mode, text) in files(&machineconfig) {
        write(&path, &text, mode, "files", "path", &path);
    }
    for (name, text) in units(&machineconfig) {
        write(&format!("/etc/systemd/system/{name}"), text, 0o644, "units", "name", name);
    }
    site.node.run(&format!(
        "systemctl enable {}",
        units(&machineconfig).map(|unit| unit.0).collect::<Vec<_>>().join(" ")
    ));
    for action in actions {
        site.node.run(&match action["restart"]["serviceName"].as_str() {
            Some(unit) => format!("systemctl restart {unit}"),
            None => "systemctl daemon-reload".into(),
        });
    }
}

fn until_installer(site: &Site, state: &str, says: &str) {
    site.until_logged(INSTALLER, says);
    until(&format!("the installer has {state}"), || site.node.property(INSTALLER, "SubState") == state);
}

fn running_binary(site: &Site) -> Vec<u8> {
    fs::read(site.node.path(&format!("/proc/{}/exe", site.node.property(AGENT, "MainPID")))).unwrap()
}

fn a_new_digest_upgrades_the_agent_and_one_that_will_not_start_is_replaced() {
    let mut site = start();
    let first = fs::read(SLUICE).unwrap();
    let second = [first.as_slice(), b"a later build"].concat();
    let old = publish(&site, &first, "");
    apply(&site, &old, "");
    until_installer(&site, "exited", &format!("installed {old}"));
    site.approve();

    let new = publish(&site, &second, "");
    apply(&site, &new, "");
    until_installer(&site, "exited", &format!("installed {new}"));
    assert!(running_binary(&site) == second);

    apply(&site, &publish(&site, DOES_NOT_START, ""), "");
    until_installer(&site, "failed", "did not start, so the previous one is back");
    assert!(running_binary(&site) == second);
    site.until_status("lab/n1: connected");
    let pid = site.node.property(AGENT, "MainPID");
    site.node.run("systemctl restart sluice-install");
    until_installer(&site, "failed", "To try again, delete");
    assert_eq!(site.node.property(AGENT, "MainPID"), pid);

    // The power goes in the middle of a trial, and the node comes back with no registry.
    let hangs = "#!/bin/sh\n[ $1 != agent ] || [ -e /var/lib/sluice/tried ] || { touch /var/lib/sluice/tried; sleep 600; }\n";
    apply(&site, &publish(&site, hangs, ""), "");
    until("the trial has begun", || site.node.path("/var/lib/sluice/tried").exists());
    site.node.power_off();
    site.node.boot();
    site.until_logged(INSTALLER, "an upgrade was interrupted");
    site.until_status("lab/n1: connected");
    assert!(running_binary(&site) == second);
}

fn it_waits_for_the_registry_then_needs_it_no_more_and_uninstalls() {
    let mut site = start();
    let image = publish(&site, fs::read(SLUICE).unwrap(), "");
    let sha256 = format!("--sha256 {}", site.node.run("head -c 64 /srv/dist/sluice.sha256"));
    site.node.run("systemctl stop mirror");
    apply(&site, &image, &sha256);
    assert_eq!(site.node.run("systemd-analyze verify --man=no /etc/systemd/system/sluice-install.service 2>&1 | grep -v 'bin/sluice is not' || :"), "");
    site.node.power_off();
    site.node.boot();
    site.until_logged(INSTALLER, "cannot pull");
    assert_eq!(site.node.property("kubelet", "ActiveState"), "active");

    site.node.run(&format!("mv {PULL_SECRET} /srv/secret"));
    start_registry(&site);
    site.until_logged(INSTALLER, "authentication required");
    site.node.run(&format!("mv /srv/secret {PULL_SECRET}"));
    until_installer(&site, "exited", &format!("installed {image}"));
    site.approve();

    site.node.power_off();
    site.node.boot();
    until_installer(&site, "exited", "is already installed");
    site.until_status("lab/n1: connected");
    let pid = site.node.property(AGENT, "MainPID");
    site.amend(AGENT, "Environment=SLUICE_LOG=debug");
    apply(&site, &image, &format!("{sha256} --labels site=a"));
    until("the agent has read its new configuration", || {
        ![pid.as_str(), "0"].contains(&site.node.property(AGENT, "MainPID").as_str())
    });
    site.until_status("lab/n1: connected");
    assert_says(&site.node.run("sluice status"), "lab/n1");

    let refusal = site.node.try_run("sluice uninstall --yes").unwrap_err();
    ["Delete the MachineConfig first", "exit status: 2"]
        .iter()
        .for_each(|words| assert_says(&refusal, words));
    let machineconfig = site.json(&site.machineconfig(&image));
    for (name, _) in units(&machineconfig) {
        site.node.run(&format!("systemctl disable {name}; rm /etc/systemd/system/{name}"));
    }
    files(&machineconfig).for_each(|(path, ..)| fs::remove_file(site.node.path(&path)).unwrap());
    site.node.run("rm -r /etc/systemd/system/sluice-{agent,install}.service.d; systemctl daemon-reload");
    assert_says(&site.node.run("sluice uninstall --yes"), "/usr/local/bin/sluice");
    assert_eq!(site.node.property(AGENT, "MainPID"), "0");
    assert_eq!(site.node.run("find /etc /run /usr/local /var/lib -xdev -name '*sluice*'"), "");
}

fn a_wrong_image_or_checksum_installs_nothing() {
    let site = start();
    let zeros = "0".repeat(64);
    for (binary, tamper, options, says) in [
        (DOES_NOT_START, "", format!("--sha256 {zeros}"), format!("not {zeros}")),
        (DOES_NOT_START, "echo 1234 >sluice.sha256", String::new(), "not 1234".into()),
        ("\x7fELF for another machine", "", String::new(), "does not run on this node".into()),
        (
            "",
            "rm sluice; mkdir sluice; touch sluice/other",
            String::new(),
            "is not an image of Sluice".into(),
        ),
    ] {
        apply(&site, &publish(&site, binary, tamper), &options);
        until_installer(&site, "failed", &says);
        assert_eq!(site.node.run("ls -A /usr/local/bin"), "sluice-install");
        assert_eq!(site.node.run("ls -A /var/lib/sluice-install"), "");
    }
}
