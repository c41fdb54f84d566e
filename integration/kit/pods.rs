//! This rig makes pod cgroups as the kubelet's systemd driver does, in a container that has the pids controller.

use std::fs;
use std::path::PathBuf;

use tokio::runtime::Runtime;
use zbus::{Connection, Variant};

use crate::shell::Shell;
use crate::systemd::SystemdCluster;
use crate::wait::until;

pub struct PodCluster {
    cluster: SystemdCluster,
    hierarchy: &'static str,
}

pub struct Pod {
    pub slice: String,
    cgroup: PathBuf,
}

/// This stand-in for the kubelet holds a connection to systemd, which lasts for one boot.
pub struct Kubelet {
    bus: Connection,
    runtime: Runtime,
    all_pods: PathBuf,
    logs: PathBuf,
}

crate::deref_to!(PodCluster, cluster: SystemdCluster);

impl PodCluster {
    /// Prepares the node without booting it.
    pub fn prepare() -> Self {
        let mut cluster = SystemdCluster::with_agent();
        cluster.node.write("/usr/bin/greedy.pl", include_str!("greedy.pl"), 0o644);
        Self { hierarchy: cluster.node.enable_pids_controller(), cluster }
    }

    pub fn start() -> Self {
        let mut cluster = Self::prepare();
        cluster.node.boot();
        cluster.approve();
        cluster
    }

    pub fn kubelet(&self) -> Kubelet {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let socket = std::os::unix::net::UnixStream::connect(self.node.path("/run/dbus/system_bus_socket"));
        let socket = socket.and_then(|socket| socket.set_nonblocking(true).map(|()| socket)).unwrap();
        let bus = runtime.block_on(async { zbus::connection::Builder::unix_stream(socket).build().await });
        let all_pods = self.node.path(self.hierarchy).join("kubepods.slice");
        Kubelet { bus: bus.unwrap(), runtime, all_pods, logs: self.node.path("/var/log/pods") }
    }

    /// Starts a container in the pod. The container keeps trying to use `pids` PIDs.
    pub fn run_in(&self, pod: &Pod, pids: u32, tasks_max: &str) {
        let (slice, children) = (&pod.slice, pids - 1);
        self.node.run(&format!(
            "systemd-run --slice {slice} --property TasksMax={tasks_max} perl /usr/bin/greedy.pl {children}"
        ));
    }
}

impl Kubelet {
    /// Creates a pod's slice, and then sets its limit in a second call as the kubelet does. `qos` is "burstable",
    /// "besteffort" or empty.
    pub fn add_pod(&self, name: &str, qos: &str, limit: u64) -> Pod {
        let uid = format!("{}-0", hex::encode(name));
        let parent = if qos.is_empty() { "kubepods".into() } else { format!("kubepods-{qos}") };
        let slice = format!("{parent}-pod{}.slice", uid.replace('-', "_"));
        fs::create_dir_all(self.logs.join(format!("shop_{name}_{uid}"))).unwrap();
        let (systemd, path) = (Some("org.freedesktop.systemd1"), "/org/freedesktop/systemd1");
        let manager = Some("org.freedesktop.systemd1.Manager");
        let accounting = vec![("TasksAccounting", Variant::from(true))];
        let start = (&slice, "replace", accounting, Vec::<(&str, Vec<(&str, Variant)>)>::new());
        self.runtime
            .block_on(self.bus.call_method(systemd, path, manager, "StartTransientUnit", &start))
            .unwrap();
        let set = (&slice, true, vec![("TasksMax", Variant::from(limit))]);
        self.runtime
            .block_on(self.bus.call_method(systemd, path, manager, "SetUnitProperties", &set))
            .unwrap();
        // systemd writes the cgroup after it answers, and before it takes the next call.
        self.runtime.block_on(self.bus.call_method(systemd, path, manager, "GetUnit", &slice)).unwrap();
        let above =
            if qos.is_empty() { self.all_pods.clone() } else { self.all_pods.join(parent + ".slice") };
        Pod { cgroup: above.join(&slice), slice }
    }
}

impl Pod {
    fn read(&self, file: &str) -> Option<u64> {
        fs::read_to_string(self.cgroup.join(file)).ok()?.trim().parse().ok()
    }

    pub fn limit(&self) -> Option<u64> {
        self.read("pids.max")
    }

    #[track_caller]
    pub fn until_limit(&self, limit: u64) {
        until(&format!("{} has the limit {limit}", self.slice), || self.limit() == Some(limit));
    }

    #[track_caller]
    pub fn until_using(&self, pids: u64) {
        until(&format!("{} uses {pids} PIDs", self.slice), || self.read("pids.current") == Some(pids));
    }
}
