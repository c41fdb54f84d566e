//! This rig is a lab whose nodes are also Nodes of an API server. Tests play the kubelets and the controllers.

use serde_json::json;
use sluice_test_kit::cluster::Cluster;
use sluice_test_kit::kube::ApiServer;
use sluice_test_kit::lab::SMALL;
use sluice_test_kit::paths::data;
use sluice_test_kit::prelude::*;

pub const PROGRAMS: &[&str] = &["ip", "etcd", "kube-apiserver", "kubectl"];
pub const WITH_DATA: &[&str] = &["ip", "etcd", "kube-apiserver", "kubectl", "crds/", "updated-clusters/"];

pub struct KubeCluster {
    pub api: ApiServer,
    cluster: Cluster,
}

sluice_test_kit::deref_to!(KubeCluster, cluster: Cluster);

impl KubeCluster {
    /// Starts the coordinator and the API server, but no agent. The cluster is not yet added to the coordinator.
    pub fn build(nodes: u8, coordinator_config: &str) -> Self {
        let mut cluster = Cluster::build(nodes, SMALL, coordinator_config);
        cluster.start_coordinator().unwrap();
        let cluster = Self { api: ApiServer::start(&cluster), cluster };
        cluster.nodes.iter().for_each(|node| cluster.api.register_node(&node.name));
        cluster
    }

    /// Starts a cluster in which every agent has enrolled through its Node, and the only pool is "all".
    pub fn start(nodes: u8, coordinator_config: &str) -> Self {
        let mut cluster = Self::build(nodes, coordinator_config);
        cluster.add();
        cluster.ok("pool set all --selector node-role.kubernetes.io/worker=");
        (0..cluster.nodes.len()).for_each(|node| cluster.start_with_kubelet(node));
        cluster.wait_until_online().unwrap();
        cluster
    }

    pub fn add(&self) {
        self.ok(&format!("cluster add lab --kubeconfig {}", self.api.kubeconfig("admin").display()));
    }

    pub fn start_with_kubelet(&mut self, node: usize) {
        self.write_kubelet_credentials(node, &self.nodes[node].name);
        self.start_agent(node).unwrap();
    }

    pub fn write_kubelet_credentials(&self, node: usize, identity: &str) {
        self.api.write_kubelet(identity, &self.dir.join(&self.nodes[node].name).join("root"));
    }

    pub fn install_operator_crds(&self) {
        let kinds = ["machineconfigpools", "kubeletconfigs"];
        self.api.install_crds(
            kinds.map(|kind| data(&format!("crds/{kind}.machineconfiguration.openshift.io.yaml"))),
        );
    }

    pub fn is_cordoned(&self, node: &str) -> bool {
        self.api.get(&format!("node {node}"))["spec"]["unschedulable"] == json!(true)
    }
}
