//! This rig is a lab whose nodes run the real ovnkube and OVN, under the real operators.

use std::fs;
use std::net::IpAddr;
use std::path::PathBuf;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use sluice_test_kit::cluster::{Cluster, assert_unclamped, link_mtu};
use sluice_test_kit::kube::object;
use sluice_test_kit::lab::{Lab, Mtus, Node, Process, append_to, exec, spawn};
use sluice_test_kit::ovn::{Operators, SMALL, peers};
use sluice_test_kit::paths::checkout;
use sluice_test_kit::prelude::*;
use sluice_test_kit::rootfs::RootFs;

pub struct OvnkubeCluster {
    cluster: Cluster,
    systems: Vec<(Process, RootFs)>,
    pub operators: Operators,
}

sluice_test_kit::deref_to!(OvnkubeCluster, cluster: Cluster);

impl OvnkubeCluster {
    /// Starts a worker and a control-plane node, each with two pods and an agent. A third node is only wired up.
    pub fn start() -> (Self, Node) {
        let mut cluster = Cluster::start(0, SMALL);
        // Pods that come later must reach ovnkube's own mount namespace.
        exec(&cluster.hub, &format!("mount --make-shared {}/netns", cluster.dir.display()));
        ["a", "b", "a"].iter().for_each(|pool| cluster.add_node(pool, 0, SMALL).unwrap());
        let late = cluster.nodes.pop().unwrap();
        let operators = Operators::start_real(&cluster, &["worker", "master"]);
        let mut cluster = Self { cluster, systems: Vec::new(), operators };
        (0..2).for_each(|at| cluster.boot(at));
        for at in 0..2 {
            (0..2).for_each(|_| cluster.add_pod(at));
            cluster.start_agent(at).unwrap();
        }
        cluster.wait_until_online().unwrap();
        (cluster, late)
    }

    pub fn root(&self, node: usize) -> PathBuf {
        self.dir.join(&self.nodes[node].name).join("root")
    }

    /// Starts Open vSwitch, OVN and ovnkube on a node, with a machine MTU of 1500.
    pub fn boot(&mut self, at: usize) {
        ["vx0", "cni0"].iter().for_each(|link| drop(exec(self.host(at), &format!("ip link delete {link}"))));
        let (system, mut command) = (RootFs::over("ovn"), Lab::command(self.host(at), "unshare").unwrap());
        command.args(["--mount", "--propagation", "unchanged", "--pid", "--kill-child"]);
        command.arg(checkout("integration/kit/ovn/peers/node")).args([&system.root, &self.dir]);
        command.args([&(at + 1).to_string(), "1500"]).arg(peers::program("SLUICE_OVNKUBE"));
        let log = append_to(&self.dir.join(format!("{}-switch.log", self.nodes[at].name)));
        self.systems.push((spawn(&mut command, log), system));
    }

    pub fn ovnkube_log(&self, node: usize) -> String {
        fs::read_to_string(self.root(node).join("ovnkube.log")).unwrap_or_default()
    }

    pub fn add_pod(&mut self, at: usize) {
        self.add_pod_on(at, &[]);
    }

    /// Makes a pod as the kubelet and Multus would. Its further links are net1 and so on, one for each definition.
    pub fn add_pod_on(&mut self, at: usize, secondary: &[Value]) {
        let number = self.nodes[at].pods.len();
        // The lab attaches a pod to its own bridge, which is only needed for that moment.
        exec(self.host(at), "ip link add cni0 type bridge");
        let mut pod = self.new_pod(&self.nodes[at], number.try_into().unwrap(), 1500).unwrap();
        [pod.port.as_str(), "cni0"]
            .iter()
            .for_each(|link| drop(exec(self.host(at), &format!("ip link delete {link}"))));

        let name = format!("{}-pod{number}", self.nodes[at].name);
        let networks = Vec::from_iter(secondary.iter().map(|it| it["name"].as_str().unwrap())).join(",");
        let spec = json!({"nodeName": self.nodes[at].name, "containers": [{"name": "c", "image": "c"}]});
        let metadata = json!({"annotations": {"k8s.v1.cni.cncf.io/networks": networks}});
        self.operators.api.create(object(
            "v1",
            "Pod",
            &format!("default/{name}"),
            json!({"metadata": metadata, "spec": spec}),
        ));
        let default = json!({"cniVersion": "0.4.0", "name": "ovn-kubernetes", "type": "ovn-k8s-cni-overlay"});
        let result = self.attach(at, &name, "eth0", &default);
        let address = |at: usize| {
            result["ips"][at]["address"].as_str().unwrap().split('/').next().unwrap().parse::<IpAddr>()
        };
        pod.host.addresses = [0, 1].map(|at| address(at).unwrap());
        pod.port = result["interfaces"][0]["name"].as_str().unwrap().into();
        // Open vSwitch in user space neither finishes checksums nor splits aggregated packets.
        exec(&pod.host.namespace, "ethtool -K eth0 tx off");
        exec(self.host(at), &format!("ethtool -K {} gro off", pod.port));
        for (number, definition) in (1..).zip(secondary) {
            self.attach(at, &name, &format!("net{number}"), definition);
        }
        self.nodes[at].pods.push(pod);
    }

    /// Sends ovnkube the request that its CNI plugin would, and returns the result.
    fn attach(&self, at: usize, pod: &str, link: &str, definition: &Value) -> Value {
        let environment = json!({
            "CNI_COMMAND": "ADD", "CNI_CONTAINERID": format!("{pod}-{:032}", 0), "CNI_IFNAME": link,
            "CNI_NETNS": self.dir.join("netns").join(pod), "CNI_ARGS": format!("K8S_POD_NAMESPACE=default;K8S_POD_NAME={pod}"),
        });
        let request = json!({"env": environment, "config": BASE64_STANDARD.encode(definition.to_string())});
        let socket = self.root(at).join("run/ovn-kubernetes/cni/ovn-cni-server.sock");
        let mut answer = Value::Null;
        until("ovnkube has set the pod up", || {
            let mut curl = Lab::command(self.host(at), "curl").unwrap();
            curl.args([
                "-q",
                "--noproxy",
                "*",
                "-d",
                &request.to_string(),
                "http://ovnkube/",
                "--unix-socket",
            ])
            .arg(&socket);
            answer = serde_json::from_slice(&curl.output().unwrap().stdout).unwrap_or_default();
            answer["Result"].is_object()
        });
        answer["Result"].take()
    }

    /// Asserts that every link and router port has its MTU, and that no route of a pod has one.
    #[track_caller]
    pub fn assert_at(&self, mtus: Mtus) {
        for (at, node) in self.nodes.iter().enumerate() {
            let host = &node.host.namespace;
            assert_eq!(["eth0", "br-ex"].map(|link| link_mtu(host, link)), [u64::from(mtus.machine); 2]);
            let pods =
                node.pods.iter().flat_map(|pod| [(host, pod.port.as_str()), (&pod.host.namespace, "eth0")]);
            for (namespace, link) in pods.chain([(host, "ovn-k8s-mp0")]) {
                assert_eq!(link_mtu(namespace, link), u64::from(mtus.overlay), "{link} on {}", node.name);
                assert_unclamped(namespace);
            }
            for namespace in node.pods.iter().map(|pod| &pod.host.namespace).chain([host]) {
                let routes = ["-4", "-6"]
                    .map(|family| exec(namespace, &format!("ip {family} route show table all")))
                    .concat();
                let mut sizes =
                    routes.split(" mtu ").skip(1).map(|rest| rest.split_whitespace().next().unwrap());
                assert!(sizes.all(|size| size == mtus.overlay.to_string()), "on {}: {routes}", node.name);
            }
            let database = fs::read_to_string(self.root(at).join("run/ovn/ovnnb_db.db")).unwrap();
            let last = database.rsplit("\"gateway_mtu\",\"").next().unwrap().split('"').next().unwrap();
            assert_eq!(last, mtus.overlay.to_string(), "gateway_mtu on {}", node.name);
        }
    }
}
