//! These scenarios change the pod PID limit under a real kubelet.

use serde_json::json;
use sluice_test_kit::guest::{Guest, PROGRAMS};
use sluice_test_kit::lab::{self, SMALL};
use sluice_test_kit::prelude::*;

pub fn all() -> Vec<Test> {
    tests![PROGRAMS; with_cgroup_v2_and_a_config_directory, with_cgroup_v1_and_a_unit_override]
}

fn with_cgroup_v2_and_a_config_directory() {
    scenario("", "/sys/fs/cgroup", "--config-dir=/etc/openshift/kubelet.conf.d");
}

fn with_cgroup_v1_and_a_unit_override() {
    scenario("systemd.unified_cgroup_hierarchy=0", "/sys/fs/cgroup/pids", "");
}

struct Node {
    guest: Guest,
    hierarchy: &'static str,
}

impl Node {
    fn add_pod(&self, name: &str, children: u32) {
        let container = json!({"name": "main", "image": "localhost/perl:1", "imagePullPolicy": "Never",
            "args": ["/usr/bin/greedy.pl", children.to_string()]});
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name},
            "spec": {"hostNetwork": true, "terminationGracePeriodSeconds": 1, "containers": [container]}});
        self.guest
            .run(&format!("echo '{pod}' >/tmp/{name}.json; mv /tmp/{name}.json /etc/kubernetes/manifests"));
        self.until(name, "[ $(ls -d *.scope | wc -l) = 2 ]");
    }

    /// Repeats the script in the pod's cgroup folder until it succeeds.
    #[track_caller]
    fn until(&self, pod: &str, script: &str) -> String {
        let hierarchy = self.hierarchy;
        self.guest.until(&format!(
            "logs=$(echo /var/log/pods/default_{pod}-n1_*)
             cd {hierarchy}/kubepods.slice/*/*-pod${{logs##*_}}.slice
             {script}"
        ))
    }

    #[track_caller]
    fn limit(&self, pod: &str) -> String {
        self.until(pod, "cat pids.max")
    }

    /// Returns the limit that the kubelet itself has loaded, by creating a pod while no agent runs to correct it.
    fn kubelets_limit(&self, new_pod: &str) -> String {
        self.guest.run("systemctl stop sluice-agent.socket sluice-agent.service");
        self.add_pod(new_pod, 0);
        let limit = self.limit(new_pod);
        self.guest.run("systemctl start sluice-agent.service");
        self.guest.until("systemctl status sluice-agent | grep 'n1: connected'");
        limit
    }
}

fn scenario(kernel_arguments: &str, hierarchy: &'static str, kubelet_flag: &str) {
    let dir = tempfile::tempdir().unwrap();
    let mut lab = lab::build(dir.path(), 0, 0, SMALL);
    lab.start_coordinator().unwrap();

    let change = |arguments: &str| lab.ok(&format!("kubeletconfig {arguments} --cluster lab --yes --wait"));

    let mut guest = Guest::with_kubelet("guest", &lab);
    guest.rootfs.install_agent(&lab);
    guest.rootfs.write("/etc/sluice/agent.toml.d/name.toml", "cluster = 'lab'", 0o644);
    guest.rootfs.write("/etc/openshift/kubelet.conf.d/.keep", "", 0o644);
    let start = format!("ExecStart=/usr/bin/kubelet --config=/etc/kubernetes/kubelet.conf {kubelet_flag}");
    guest.rootfs.add_unit(
        "kubelet.service.d/10-flags.conf",
        format!("[Service]\nExecStart=\n{start}\n"),
        None,
    );
    guest.boot(kernel_arguments);
    let node = Node { guest, hierarchy };
    node.guest.until("systemctl status sluice-agent | grep 'waiting for approval'");
    lab.ok("node approve lab/n1");
    node.guest.until("systemctl status sluice-agent | grep 'n1: connected'");

    node.add_pod("greedy", 4200);
    node.until("greedy", "grep -x 4096 pids.current");
    node.guest.until("sluice status | grep 'default/greedy-n1 (4096 PIDs, [1-9]'");
    let containers = || node.until("greedy", "ls -d *.scope");
    let kubelet = || node.guest.run("systemctl show --value -p MainPID kubelet");
    let before = (containers(), kubelet());

    change("create --pod-pids-limit 8192");
    node.until("greedy", "[ $(cat pids.current) -gt 4200 ]");
    node.add_pod("newborn", 0);
    node.until("newborn", "grep -x 8192 pids.max");
    node.guest.run("systemctl daemon-reload");
    assert_eq!([node.limit("greedy"), node.limit("newborn")], ["8192"; 2]);
    assert_eq!((containers(), kubelet()), before);

    node.guest.run("systemctl restart kubelet");
    assert_eq!(node.kubelets_limit("after-restart"), "8192");
    assert_eq!((containers(), node.limit("greedy")), (before.0, "8192".into()));

    node.guest.run("rm /etc/kubernetes/manifests/{greedy,newborn}.json");
    // While it reaps all those zombies, an emulated node answers too slowly to count as online.
    node.guest.until(&format!("[ $(ls -d {hierarchy}/kubepods.slice/*/*-pod*.slice | wc -l) = 1 ]"));
    let boot = || node.guest.run("cat /proc/sys/kernel/random/boot_id");
    let first_boot = boot();
    change("edit --pod-pids-limit 9000 --reboot");
    assert_ne!(boot(), first_boot);
    assert_eq!(node.kubelets_limit("after-reboot"), "9000");
    let described = lab.json("kubeletconfig describe --cluster lab");
    assert_eq!(described["nodes"][0]["loaded"], 9000);

    change("delete");
    assert_eq!(node.limit("after-reboot"), "4096");
}
