//! A lab whose nodes are also Nodes of an API server. Tests play the kubelets and the controllers.

use std::ops::{Deref, DerefMut};

use serde_json::{Value, json};

use crate::cluster::{Cluster, SMALL, until};
use crate::harness::data;
use crate::kube_rig::ApiServer;

pub const PROGRAMS: &[&str] = &["ip", "etcd", "kube-apiserver", "kubectl"];
pub const WITH_DATA: &[&str] = &["ip", "etcd", "kube-apiserver", "kubectl", "crds/", "updated-clusters/"];

pub struct Site {
    pub api: ApiServer,
    cluster: Cluster,
}

impl Deref for Site {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

impl DerefMut for Site {
    fn deref_mut(&mut self) -> &mut Cluster {
        &mut self.cluster
    }
}

impl Site {
    /// The coordinator runs, and no agent. The cluster has not been added.
    pub fn wire(nodes: u8, coordinator_config: &str) -> Self {
        let mut cluster = Cluster::wire(nodes, SMALL, coordinator_config);
        cluster.start_coordinator().unwrap();
        let site = Self { api: ApiServer::start(&cluster), cluster };
        site.nodes.iter().for_each(|node| site.api.register_node(&node.name));
        site
    }

    /// Every agent has enrolled through its Node, and the one pool is "all".
    pub fn start(nodes: u8, coordinator_config: &str) -> Self {
        let mut site = Self::wire(nodes, coordinator_config);
        site.add();
        site.ok("pool set all --selector node-role.kubernetes.io/worker=");
        (0..site.nodes.len()).for_each(|node| site.start_with_kubelet(node));
        site.wait_until_online().unwrap();
        site
    }

    pub fn add(&self) {
        self.ok(&format!("cluster add lab --kubeconfig {}", self.api.kubeconfig("admin").display()));
    }

    pub fn start_with_kubelet(&mut self, node: usize) {
        self.give_kubelet(node, &self.nodes[node].name);
        self.start_agent(node).unwrap();
    }

    pub fn give_kubelet(&self, node: usize, identity: &str) {
        self.api.write_kubelet(identity, &self.dir.join(&self.nodes[node].name).join("root"));
    }

    pub fn install_operator_crds(&self) {
        let kinds = ["machineconfigpools", "kubeletconfigs"];
        self.api.install_crds(
            kinds.map(|kind| data(&format!("crds/{kind}.machineconfiguration.openshift.io.yaml"))),
        );
    }

    pub fn create(&self, object: Value) {
        self.api.kubectl("create -f -", &object.to_string());
    }

    pub fn patch(&self, what: &str, patch: Value) {
        self.api.kubectl(&format!("patch {what} --type merge -p {patch}"), "");
    }

    pub fn is_cordoned(&self, node: &str) -> bool {
        self.api.get(&format!("node {node}"))["spec"]["unschedulable"] == json!(true)
    }

    #[track_caller]
    pub fn until_shown(&self, arguments: &str, words: &str) {
        until(&format!("`{arguments}` shows {words:?}"), || self.ok(arguments).contains(words));
    }
}
