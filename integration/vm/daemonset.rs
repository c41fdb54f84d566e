//! This scenario runs the DaemonSet's pod under a real kubelet, as a static pod, since the guest has no API server.

use std::fs;

use serde_json::json;
use sluice_test_kit::guest::{Guest, PROGRAMS};
use sluice_test_kit::lab::{self, COORDINATOR, SMALL};
use sluice_test_kit::paths::{sluice, sluice_node};
use sluice_test_kit::prelude::*;

pub fn all() -> Vec<Test> {
    tests![PROGRAMS; it_installs_and_removes_the_host_service_with_no_reboot]
}

/// The guest has no registry and no builder, so this lays the image out as `packaging/Containerfile` does.
const BUILD: &str = r#"cd /srv/image
    sha256sum usr/bin/sluice >usr/share/sluice/sluice.sha256
    tar -cf ../layer.tar usr
    cd ..
    ldd image/usr/local/bin/sluice | grep -o '/[^ ]*' | xargs tar -rhf layer.tar 2>/dev/null
    echo '{"os": "linux", "architecture": "amd64", "config": {"User": "65532", "Entrypoint": ["/usr/local/bin/sluice"]},
      "rootfs": {"type": "layers", "diff_ids": ["sha256:'$(sha256sum <layer.tar | head -c 64)'"]}}' >config.json
    echo '[{"RepoTags": ["localhost/sluice:1"], "Config": "config.json", "Layers": ["layer.tar"]}]' >manifest.json
    tar -c manifest.json config.json layer.tar | ctr -n k8s.io images import -
    digest=$(ctr -n k8s.io images ls name==localhost/sluice:1 | grep -o 'sha256:[0-9a-f]*')
    ctr -n k8s.io images tag localhost/sluice:1 localhost/sluice@$digest >name"#;

fn it_installs_and_removes_the_host_service_with_no_reboot() {
    let dir = tempfile::tempdir().unwrap();
    let mut lab = lab::build(dir.path(), 0, 0, SMALL);
    lab.start_coordinator().unwrap();
    let mut guest = Guest::with_kubelet("guest", &lab);
    guest.rootfs.write("/srv/image/usr/local/bin/sluice", fs::read(sluice()).unwrap(), 0o755);
    guest.rootfs.write("/srv/image/usr/bin/sluice", fs::read(sluice_node()).unwrap(), 0o755);
    guest.rootfs.write("/srv/image/usr/share/sluice/sluice.sha256", "", 0o644);
    guest.rootfs.write("/srv/build", BUILD, 0o644);
    guest.boot("");
    guest.run("systemd-run --unit build bash -e /srv/build");
    let image = guest.until("grep sha256 /srv/name");

    let token = lab.ok("token create --cluster hosted");
    let run_pod = |purpose: &str| {
        let ca = lab.dir.join("coordinator/ca.crt");
        let rest = format!(
            "--cluster hosted --image {image} --coordinator https://{COORDINATOR} --ca-file {}",
            ca.display()
        );
        let mut spec =
            lab.json(&format!("machineconfig --daemonset {purpose} {rest}"))["items"][3]["spec"]["template"]
                ["spec"]
                .take();
        // A static pod can name no account and no Secret, and this node has no role.
        (spec["serviceAccountName"], spec["nodeSelector"]) = (json!(null), json!(null));
        spec["initContainers"][0]["env"]
            .as_array_mut()
            .unwrap()
            .push(json!({"name": "SLUICE_JOIN_TOKEN", "value": token.trim()}));
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": purpose}, "spec": spec});
        guest.run(&format!(
            "cat >/tmp/pod.json <<'END'\n{pod}\nEND\nmv /tmp/pod.json /etc/kubernetes/manifests"
        ));
    };
    let until_done =
        |purpose: &str| guest.until(&format!("ls /var/log/pods/default_{purpose}-n1_*/done/*.log"));
    let untouched =
        || guest.run("cat /proc/sys/kernel/random/boot_id; systemctl show --value -p MainPID kubelet");
    let agent = || guest.run("systemctl show --value -p MainPID sluice-agent");
    let before = untouched();

    guest.run("mkdir /etc/sluice; echo IMAGE=theirs >/etc/sluice/install.env");
    run_pod("install");
    guest.until("grep 'has installed Sluice on this node' /var/log/pods/*/installer/*.log");
    guest.run("rm -r /etc/sluice");
    until_done("install");
    lab.until_shown("node list", "online");
    lab.ok("kubeletconfig create --cluster hosted --pod-pids-limit 8192 --yes --wait");
    guest.until("grep -x 8192 /sys/fs/cgroup/kubepods.slice/*/*-pod*.slice/pids.max");

    // A pod that goes and comes back leaves the agent running.
    let first = agent();
    guest.run("rm /etc/kubernetes/manifests/pod.json");
    guest.until("[ -z \"$(ctr -n k8s.io tasks ls -q)\" ]; rm -rf /var/log/pods/default_install*");
    run_pod("install");
    until_done("install");
    assert_eq!(agent(), first);

    run_pod("removal");
    until_done("removal");
    let left = guest.run("find /etc /usr/local/bin /var/lib /run/systemd/system -maxdepth 4 -name '*sluice*' -not -path '*/kubelet/*'");
    assert_eq!((left.as_str(), agent().as_str(), untouched()), ("", "0", before));
    assert_eq!(guest.run("cat /sys/fs/cgroup/kubepods.slice/*/*-pod*.slice/pids.max | sort -u"), "4096");
}
