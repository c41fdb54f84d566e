//! This rig is a lab whose nodes are wired as OpenShift's are, with eth0 under br-ex and pods on br-int.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::Value;
use sluice_test_kit::cluster::{Cluster, assert_unclamped, link_mtu};
use sluice_test_kit::lab::{Lab, Mtus, Process, Traffic, exec, send_signal};
use sluice_test_kit::ovn::{self, Operators};
use sluice_test_kit::paths::checkout;
use sluice_test_kit::prelude::*;
use sluice_test_kit::rootfs::put;

pub const PROGRAMS: &[&str] = &["ip", "curl", "ovs-vswitchd", "python3", "setpriv"];
pub const WITH_API: &[&str] =
    &["ip", "ovs-vswitchd", "python3", "setpriv", "etcd", "kube-apiserver", "kubectl", "crds/"];

pub struct OvnCluster {
    _switches: Vec<Process>,
    cluster: Cluster,
}

sluice_test_kit::deref_to!(OvnCluster, cluster: Cluster);

impl OvnCluster {
    /// Builds the network and starts Open vSwitch, but neither a coordinator nor agents.
    pub fn build(nodes: u8, mtus: Mtus) -> Self {
        let mut cluster = Self { _switches: Vec::new(), cluster: Cluster::build(nodes, mtus, "") };
        for (at, number) in (1..=nodes).enumerate() {
            exec(cluster.host(at), "ip link delete vx0");
            exec(cluster.host(at), "ip address flush cni0");
            fs::create_dir_all(cluster.root(at)).unwrap();
            fs::write(cluster.root(at).join("ovnkube.conf"), ovn::ovnkube_conf(mtus.overlay)).unwrap();
            let mut command = Lab::command(cluster.host(at), checkout("integration/kit/ovn/switch")).unwrap();
            command.arg(cluster.root(at)).args([
                "netdev",
                "eth0",
                &mtus.machine.to_string(),
                &number.to_string(),
            ]);
            command.arg(format!("192.0.2.{number}/24 2001:db8::{number}/64"));
            command.args((1..=nodes).filter(|peer| *peer != number).map(|peer| format!("192.0.2.{peer}")));
            let log = fs::File::create(cluster.root(at).join("switch.log")).unwrap();
            cluster._switches.push(Process(command.stderr(log).spawn().unwrap()));
        }
        for at in 0..nodes.into() {
            (0..2).for_each(|pod| cluster.plug(at, pod));
            exec(cluster.host(at), "ip route add default via 192.0.2.254");
        }
        cluster
    }

    pub fn start(nodes: u8, mtus: Mtus) -> Self {
        let mut cluster = Self::build(nodes, mtus);
        Lab::start(&mut cluster).unwrap();
        cluster
    }

    /// Starts three nodes, each in a pool and a MachineConfigPool of its own, and the stand-ins for the operators.
    pub fn with_operators(mtus: Mtus) -> (Self, Operators) {
        let cluster = Self::start(3, mtus);
        let operators = Operators::start(&cluster, &["worker", "infra", "master"], mtus.overlay);
        (cluster, operators)
    }

    pub fn root(&self, node: usize) -> PathBuf {
        self.dir.join(&self.nodes[node].name).join("root")
    }

    pub fn write(&self, node: usize, path: &str, text: &str) {
        put(&self.root(node).join(path), text, 0o644);
    }

    pub fn vsctl(&self, node: usize, arguments: &str) -> String {
        let database = self.root(node).join("run/openvswitch/db.sock");
        exec(self.host(node), &format!("ovs-vsctl --db=unix:{} {arguments}", database.display()))
            .trim()
            .into()
    }

    /// Has ovnkube attach the pod to br-int, with the MTUs that ovnkube read when it started.
    pub fn plug(&self, node: usize, pod: usize) {
        let socket = self.root(node).join("run/ovn-kubernetes/cni/ovn-cni-server.sock");
        let pin = self.dir.join(format!("netns/{}-pod{pod}", self.nodes[node].name));
        until("ovnkube has set the pod up", || {
            let Ok(mut stream) = UnixStream::connect(&socket) else { return false };
            let (request, mut answer) = (format!("veth{pod} {} {}", pin.display(), pod + 2), String::new());
            stream.write_all(request.as_bytes()).and_then(|()| stream.read_to_string(&mut answer)).is_ok()
                && answer == "done"
        });
    }

    pub fn add_pod(&mut self, node: usize) {
        let number = self.nodes[node].pods.len();
        let pod = self.new_pod(&self.nodes[node], number.try_into().unwrap(), 1500).unwrap();
        self.nodes[node].pods.push(pod);
        self.plug(node, number);
    }

    pub fn traffic(&self) -> Traffic {
        Traffic::start_with(&self.flows(), Duration::from_secs(3)).unwrap()
    }

    /// Returns one line for each time that the node's ovnkube has started or failed to start.
    pub fn ovnkube_log(&self, node: usize) -> Vec<String> {
        fs::read_to_string(self.root(node).join("ovnkube.log")).unwrap().lines().map(String::from).collect()
    }

    /// Stops the node's ovnkube, which the rig starts again, and waits until it has found br-ex too small.
    pub fn crash_ovnkube(&self, node: usize) {
        let pid = fs::read_to_string(self.root(node).join("ovnkube.pid")).unwrap();
        send_signal(pid.parse().unwrap(), Signal::SIGTERM);
        until("ovnkube has crashed", || self.ovnkube_log(node).contains(&"crashed".into()));
    }

    /// Takes the failed starts that a test has caused out of the node's log, so that `assert_at` sees only later ones.
    pub fn forget_crashes(&self, node: usize) {
        let starts = self.ovnkube_log(node).into_iter().filter(|line| line != "crashed");
        self.write(node, "ovnkube.log", &starts.map(|line| line + "\n").collect::<String>());
    }

    #[track_caller]
    pub fn until_it_waits_for(&self, words: &str) {
        until(&format!("it waits for {words}"), || self.latest()["waiting_for"].to_string().contains(words));
    }

    #[track_caller]
    pub fn until_ended(&self, state: &str) -> Value {
        until("the rollout has ended or halted", || {
            !["running", "undoing"].contains(&self.latest()["state"].as_str().unwrap())
        });
        let rollout = self.latest();
        assert_eq!(rollout["state"], state, "{rollout:#}");
        rollout
    }

    #[track_caller]
    pub fn assert_machine_at(&self, mtu: u32) {
        for (at, link) in (0..self.nodes.len()).flat_map(|at| [(at, "eth0"), (at, "br-ex")]) {
            assert_eq!(link_mtu(self.host(at), link), u64::from(mtu), "{link} on node {at}");
            assert_eq!(self.vsctl(at, &format!("get interface {link} mtu_request")), mtu.to_string());
        }
    }

    /// Asserts that every link has its MTU, no clamp or routable MTU is left, and ovnkube has never failed to start.
    #[track_caller]
    pub fn assert_at(&self, mtus: Mtus) {
        self.assert_machine_at(mtus.machine);
        for (at, node) in self.nodes.iter().enumerate() {
            let host = &node.host.namespace;
            let pods =
                node.pods.iter().flat_map(|pod| [(host, pod.port.as_str()), (&pod.host.namespace, "eth0")]);
            for (namespace, link) in pods.chain([(host, "ovn-k8s-mp0")]) {
                assert_eq!(link_mtu(namespace, link), u64::from(mtus.overlay), "{link} on {}", node.name);
                assert_unclamped(namespace);
                let routes =
                    ["-4", "-6"].map(|family| exec(namespace, &format!("ip {family} route show dev {link}")));
                assert!(!routes.concat().contains("mtu"), "{routes:?}");
            }
            let log = self.ovnkube_log(at);
            assert!(!log.contains(&"crashed".into()), "{log:?}");
            assert_eq!(log.last(), Some(&format!("started {} 0", mtus.overlay)));
        }
    }
}
