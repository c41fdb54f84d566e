//! These tests install the MachineConfig on a node, with podman and a registry. As at a disconnected site, the image's
//! own registry does not exist, and its mirror wants the pull secret.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use sluice_test_kit::kube::ApiServer;
use sluice_test_kit::paths::{checkout, sluice_node, source};
use sluice_test_kit::prelude::*;
use sluice_test_kit::rootfs::AGENT;
use sluice_test_kit::systemd::{NSPAWN, SystemdCluster};

use crate::machineconfig::files;

const INSTALLER: &str = "sluice-install.service";
const MIRROR: &str = "127.0.0.1:5000";
const PULL_SECRET: &str = "/var/lib/kubelet/config.json";
/// This stand-in for the binary passes the installer's checks, and then fails to start as the agent.
const DOES_NOT_START: &str = "#!/bin/sh\n[ $1 = --version ]\n";

pub fn all() -> Vec<Test> {
    tests![NSPAWN;
        a_new_digest_upgrades_the_agent_and_one_that_will_not_start_is_replaced,
        it_waits_for_the_registry_then_needs_it_no_more_and_uninstalls,
        a_wrong_image_or_checksum_installs_nothing,
    ]
    .into_iter()
    .chain(tests![&["systemd-nspawn", "nsenter", "kube-apiserver", "etcd", "kubectl"]; a_node_gets_its_settings_in_its_first_boot])
    .collect()
}

pub fn start() -> SystemdCluster {
    let mut cluster = SystemdCluster::without_agent();
    let node = &cluster.node;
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
    cluster.add_drop_in(INSTALLER, "RestartSec=2");
    cluster.node.boot();
    cluster.node.run(r#"perl -e 'print "node:", crypt("test", q($2b$04$) . "." x 22), "\n"' >/srv/users"#);
    start_registry(&cluster);
    cluster
}

fn start_registry(cluster: &SystemdCluster) {
    cluster.node.run("systemd-run --unit mirror docker-registry serve /srv/registry.yml");
    until("the registry listens", || cluster.node.run("ss -ltn").contains(MIRROR));
}

/// Builds the shipped Containerfile, after `tamper` has run in its context, and returns the image's name.
pub fn publish(cluster: &SystemdCluster, binary: impl AsRef<[u8]>, tamper: &str) -> String {
    cluster.node.write("/srv/dist/amd64/sluice-node", binary, 0o755);
    let digest = cluster.node.run(&format!(
        "cd /srv/dist/amd64
         echo 'the full program' >sluice
         sha256sum sluice-node >sluice-node.sha256
         {tamper}
         cd ..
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

/// Plays the Machine Config Operator: writes the files, enables the units, and runs the node disruption policy of each
/// one that changed.
pub fn apply(cluster: &SystemdCluster, image: &str, options: &str) {
    let machineconfig = cluster.json(&format!("{} {options}", cluster.machineconfig(image)));
    let policy = &cluster.json("machineconfig --node-disruption-policy")["spec"]["nodeDisruptionPolicy"];
    let mut actions = Vec::new();
    let mut write = |path: &str, text: &str, mode, list: &str, key: &str, name: &str| {
        if fs::read_to_string(cluster.node.path(path)).ok().as_deref() != Some(text) {
            cluster.node.write(path, text, mode);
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
    cluster.node.run(&format!(
        "systemctl enable {}",
        units(&machineconfig).map(|unit| unit.0).collect::<Vec<_>>().join(" ")
    ));
    for action in actions {
        cluster.node.run(&match action["restart"]["serviceName"].as_str() {
            Some(unit) => format!("systemctl restart {unit}"),
            None => "systemctl daemon-reload".into(),
        });
    }
}

pub fn until_installer(cluster: &SystemdCluster, state: &str, says: &str) {
    cluster.until_logged(INSTALLER, says);
    until(&format!("the installer has {state}"), || cluster.node.property(INSTALLER, "SubState") == state);
}

pub fn running_binary(cluster: &SystemdCluster) -> Vec<u8> {
    fs::read(cluster.node.path(&format!("/proc/{}/exe", cluster.node.property(AGENT, "MainPID")))).unwrap()
}

fn a_new_digest_upgrades_the_agent_and_one_that_will_not_start_is_replaced() {
    let mut cluster = start();
    let first = fs::read(sluice_node()).unwrap();
    let second = [first.as_slice(), b"a later build"].concat();
    let old = publish(&cluster, &first, "");
    apply(&cluster, &old, "");
    until_installer(&cluster, "exited", &format!("installed {old}"));
    cluster.approve();

    let new = publish(&cluster, &second, "");
    apply(&cluster, &new, "");
    until_installer(&cluster, "exited", &format!("installed {new}"));
    assert!(running_binary(&cluster) == second);

    apply(&cluster, &publish(&cluster, DOES_NOT_START, ""), "");
    until_installer(&cluster, "failed", "did not start, so the previous one is back");
    assert!(running_binary(&cluster) == second);
    cluster.until_status("lab/n1: connected");
    let pid = cluster.node.property(AGENT, "MainPID");
    cluster.node.run("systemctl restart sluice-install");
    until_installer(&cluster, "failed", "To try again, delete");
    assert_eq!(cluster.node.property(AGENT, "MainPID"), pid);

    // The power is cut while the installer is trying a new binary, and the node comes back with no registry.
    let hangs = "#!/bin/sh\n[ $1 != agent ] || [ -e /var/lib/sluice/tried ] || { touch /var/lib/sluice/tried; sleep 600; }\n";
    apply(&cluster, &publish(&cluster, hangs, ""), "");
    until("the trial has begun", || cluster.node.path("/var/lib/sluice/tried").exists());
    cluster.node.power_off();
    cluster.node.boot();
    cluster.until_logged(INSTALLER, "an upgrade was interrupted");
    cluster.until_status("lab/n1: connected");
    assert!(running_binary(&cluster) == second);
}

fn it_waits_for_the_registry_then_needs_it_no_more_and_uninstalls() {
    let mut cluster = start();
    let image = publish(&cluster, fs::read(sluice_node()).unwrap(), "");
    let sha256 = format!("--sha256 {}", cluster.node.run("head -c 64 /srv/dist/amd64/sluice-node.sha256"));
    cluster.node.run("systemctl stop mirror");
    apply(&cluster, &image, &sha256);
    assert_eq!(cluster.node.run("systemd-analyze verify --man=no /etc/systemd/system/sluice-install.service 2>&1 | grep -v 'bin/sluice is not' || :"), "");
    cluster.node.power_off();
    cluster.node.boot();
    cluster.until_logged(INSTALLER, "cannot pull");
    assert_eq!(cluster.node.property("kubelet", "ActiveState"), "active");

    cluster.node.run(&format!("mv {PULL_SECRET} /srv/secret"));
    start_registry(&cluster);
    cluster.until_logged(INSTALLER, "authentication required");
    cluster.node.run(&format!("mv /srv/secret {PULL_SECRET}"));
    until_installer(&cluster, "exited", &format!("installed {image}"));
    cluster.approve();

    cluster.node.power_off();
    cluster.node.boot();
    until_installer(&cluster, "exited", "is already installed");
    cluster.until_status("lab/n1: connected");
    let pid = cluster.node.property(AGENT, "MainPID");
    cluster.add_drop_in(AGENT, "Environment=SLUICE_LOG=debug");
    apply(&cluster, &image, &format!("{sha256} --labels site=a"));
    until("the agent has read its new configuration", || {
        ![pid.as_str(), "0"].contains(&cluster.node.property(AGENT, "MainPID").as_str())
    });
    cluster.until_status("lab/n1: connected");
    assert_says(&cluster.node.run("sluice status"), "lab/n1");

    let refusal = cluster.node.try_run("sluice uninstall --yes").unwrap_err();
    ["Delete the MachineConfig first", "exit status: 2"]
        .iter()
        .for_each(|words| assert_says(&refusal, words));
    let machineconfig = cluster.json(&cluster.machineconfig(&image));
    for (name, _) in units(&machineconfig) {
        cluster.node.run(&format!("systemctl disable {name}; rm /etc/systemd/system/{name}"));
    }
    files(&machineconfig).for_each(|(path, ..)| fs::remove_file(cluster.node.path(&path)).unwrap());
    cluster.node.run("rm -r /etc/systemd/system/sluice-{agent,install}.service.d; systemctl daemon-reload");
    assert_says(&cluster.node.run("sluice uninstall --yes"), "/usr/local/bin/sluice");
    assert_eq!(cluster.node.property(AGENT, "MainPID"), "0");
    assert_eq!(cluster.node.run("find /etc /run /usr/local /var/lib -xdev -name '*sluice*'"), "");
}

fn a_wrong_image_or_checksum_installs_nothing() {
    let cluster = start();
    let zeros = "0".repeat(64);
    for (binary, tamper, options, says) in [
        (DOES_NOT_START, "", format!("--sha256 {zeros}"), format!("not {zeros}")),
        (DOES_NOT_START, "echo 1234 >sluice-node.sha256", String::new(), "not 1234".into()),
        ("\x7fELF for another machine", "", String::new(), "does not run on this node".into()),
        (
            "",
            "rm sluice-node; mkdir sluice-node; touch sluice-node/other",
            String::new(),
            "is not an image of Sluice".into(),
        ),
    ] {
        apply(&cluster, &publish(&cluster, binary, tamper), &options);
        until_installer(&cluster, "failed", &says);
        assert_eq!(cluster.node.run("ls -A /usr/local/bin"), "sluice-install");
        assert_eq!(cluster.node.run("ls -A /var/lib/sluice-install"), "");
    }
}

/// The hub has its objects, and the disk has Ignition's files, before the node has ever run an agent.
fn a_node_gets_its_settings_in_its_first_boot() {
    let mut cluster = start();
    let image = publish(&cluster, fs::read(sluice_node()).unwrap(), "");
    let hub = ApiServer::start(&cluster.lab);
    hub.install_crds([checkout("packaging/kubernetes/crds.yaml")]);
    cluster
        .lab
        .start_coordinator_with(&format!("--hub-kubeconfig {}", hub.kubeconfig("admin").display()))
        .unwrap();
    hub.kubectl("apply -f -", &String::from_utf8(source("examples/day-1/hub.yaml")).unwrap());
    hub.kubectl("wait --timeout 3m --for jsonpath={.status.state}=Waiting mtuchange/edge-7", "");

    let token = cluster.lab.dir.join("token");
    fs::write(
        &token,
        format!("\u{feff}{}\r\n", cluster.ok("token create --cluster edge-7.example.com --label node-role.kubernetes.io/master= --uses 1").trim()),
    )
    .unwrap();
    let options = format!("--cluster edge-7.example.com --join-token-file {}", token.display());
    let machineconfig =
        cluster.json(&format!("{} {options}", cluster.machineconfig(&image).replace("worker", "master")));
    files(&machineconfig).for_each(|(path, mode, text)| cluster.node.write(&path, text, mode));
    for (name, text) in units(&machineconfig) {
        let target = text.lines().find_map(|line| line.strip_prefix("WantedBy="));
        cluster.node.rootfs.add_unit(name, text, target);
    }
    cluster.node.power_off();
    cluster.node.boot();
    start_registry(&cluster);

    hub.kubectl("wait --timeout 3m --for condition=Complete mtuchange/edge-7 podpidslimit/edge-7", "");
    cluster.until_shown("kubeletconfig describe --cluster edge-7.example.com -o json", r#""wanted": 8192"#);
    assert_eq!(
        cluster.node.run("cat /sys/class/net/eth0/mtu; stat -c %a /etc/sluice/join-token"),
        "9000\n600"
    );
}
