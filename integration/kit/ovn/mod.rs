//! This rig is an API server with OpenShift's CRDs and the objects of an OVN-Kubernetes cluster. The `operators` script
//! plays the controllers, and the coordinator has only the rights of the shipped manifests.

pub mod peers;

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::kube::{ApiServer, list, object, schemaless_crd};
use crate::lab::{Lab, Mtus, Process};
use crate::paths::{checkout, data};
use crate::wait::until;

/// Geneve needs 100 bytes, where the lab's own VXLAN needs 50.
pub const SMALL: Mtus = Mtus { machine: 1500, overlay: 1400 };
pub const LARGE: Mtus = Mtus { machine: 9000, overlay: 8900 };

pub fn ovnkube_conf(mtu: u32) -> String {
    format!("[default]\nmtu=\"{mtu}\"\n")
}

pub struct Operators {
    _processes: Vec<Process>,
    pub api: ApiServer,
    log: PathBuf,
}

impl Operators {
    /// Starts the API server and the operators, and adds the cluster as "lab". `pools` has the MachineConfigPool of
    /// each node, from n1 on.
    pub fn start(lab: &Lab, pools: &[&str], overlay: u32) -> Self {
        let api = ApiServer::start(lab);
        let crds = [
            "networks.operator",
            "machineconfigurations.operator",
            "machineconfigpools.machineconfiguration",
            "machineconfigs.machineconfiguration",
        ];
        api.install_crds(crds.map(|name| data(&format!("crds/{name}.openshift.io.yaml"))));
        api.kubectl("create -f -", &list(objects(pools, overlay)));
        let mut command = Lab::command(&lab.hub, checkout("integration/kit/ovn/operators")).unwrap();
        let process = Process(command.arg(&lab.dir).spawn().unwrap());
        let operators = Self { _processes: vec![process], api, log: lab.dir.join("operators.log") };
        operators.set_network_health(Some("False"));
        operators.add_cluster(lab);
        operators
    }

    fn add_cluster(&self, lab: &Lab) {
        let manifests = checkout("packaging/kubernetes");
        self.api.kubectl(&format!("create -f {0}/rbac.yaml -f {0}/rbac-mtu.yaml", manifests.display()), "");
        self.until_updated();
        let account = "system:serviceaccount:sluice:coordinator";
        let config = self.api.write_user("own", account, "own", &lab.dir.join("own.pem"));
        lab.run(&format!("cluster add lab --kubeconfig {}", config.display())).unwrap();
    }

    /// Defines the layer 3 networks "follows", which states no MTU, and "own", which states 1300.
    pub fn define_secondary_networks(&self) -> [Value; 2] {
        let (group, kind) = ("k8s.cni.cncf.io/v1", "NetworkAttachmentDefinition");
        if self.api.try_kubectl("get network-attachment-definitions", "").is_err() {
            self.api.create(schemaless_crd(group, kind, "network-attachment-definitions", "Namespaced"));
            self.api.until_crds_are_served();
        }
        [("follows", 1, None), ("own", 2, Some(1300))].map(|(name, subnet, mtu)| {
            let mut definition = json!({
                "cniVersion": "0.4.0", "name": name, "type": "ovn-k8s-cni-overlay", "topology": "layer3",
                "subnets": format!("10.{subnet}.0.0/16/24"), "netAttachDefName": format!("default/{name}"),
            });
            definition.as_object_mut().unwrap().extend(mtu.map(|mtu| ("mtu".into(), mtu.into())));
            let spec = json!({"spec": {"config": definition.to_string()}});
            self.api.create(object(group, kind, &format!("default/{name}"), spec));
            definition
        })
    }

    pub fn until_updated(&self) {
        let is_updated = |pool: &Value| {
            let name = &pool["spec"]["configuration"]["name"];
            name.is_string() && pool["status"]["configuration"]["name"] == *name
        };
        until("the MachineConfigPools are updated", || {
            self.api.get("mcp")["items"].as_array().unwrap().iter().all(is_updated)
        });
    }

    /// Keeps the network operator from applying anything while `meanwhile` runs. The other controllers keep working.
    pub fn with_network_operator_stalled(&self, meanwhile: impl FnOnce()) {
        let flag = self.log.with_file_name("network-operator.stalled");
        fs::write(&flag, "").unwrap();
        meanwhile();
        fs::remove_file(flag).unwrap();
    }

    /// Sets the status of the network operator's Degraded condition, or with `None` removes the condition.
    pub fn set_network_health(&self, degraded: Option<&str>) {
        let condition = |status| json!([{"type": "Degraded", "status": status, "lastTransitionTime": "2025-01-01T00:00:00Z"}]);
        let status = json!({"status": {"conditions": degraded.map(condition)}});
        self.api.patch("network.operator cluster --subresource status", status);
    }

    /// Makes the cluster support node disruption policies, as OpenShift 4.17 and later do.
    pub fn enable_node_disruption_policies(&self) {
        let status = json!({"status": {"nodeDisruptionPolicyStatus": {"clusterPolicies": {}}}});
        self.api.patch("machineconfiguration cluster --subresource status", status);
    }

    /// Returns the rest of each line in the operators' log that begins with `what`.
    pub fn logged(&self, what: &str) -> Vec<String> {
        let log = fs::read_to_string(&self.log).unwrap_or_default();
        log.lines().filter_map(|line| Some(line.strip_prefix(what)?.trim().into())).collect()
    }

    /// Asserts that a change has left nothing in the cluster but its MTU, and that only the given pools are paused.
    #[track_caller]
    pub fn assert_settled(&self, overlay: u32, paused: &[&str]) {
        let all = self.api.get("network.operator,machineconfiguration,mcp");
        let [network, configuration, pools @ ..] = &all["items"].as_array().unwrap()[..] else {
            panic!("{all}")
        };
        assert_eq!(network["spec"]["defaultNetwork"]["ovnKubernetesConfig"]["mtu"], overlay);
        assert_eq!(network["spec"]["migration"], Value::Null);
        assert!(!configuration["spec"].to_string().contains("mtu-migration"), "{configuration:#}");
        for pool in pools {
            let name = pool["metadata"]["name"].as_str().unwrap();
            assert_eq!(pool["spec"]["paused"] == true, paused.contains(&name), "{name}");
            assert!(!pool["metadata"]["annotations"].to_string().contains("sluice"), "{pool:#}");
            assert_eq!(pool["status"]["updatedMachineCount"], pool["status"]["machineCount"], "{name}");
        }
        assert_eq!(self.logged("degraded"), [""; 0]);
    }
}

fn objects(pools: &[&str], overlay: u32) -> Vec<Value> {
    let (ovn, operator) = ("openshift-ovn-kubernetes", "openshift-network-operator");

    let network =
        json!({"defaultNetwork": {"type": "OVNKubernetes", "ovnKubernetesConfig": {"mtu": overlay}}});
    let mut applied = network.clone();
    applied["managementState"] = "Managed".into();
    let app = json!({"app": "ovnkube-node"});
    let template =
        json!({"metadata": {"labels": app}, "spec": {"containers": [{"name": "c", "image": "ovn"}]}});
    let mut objects = vec![
        object("v1", "Namespace", ovn, json!({})),
        object("v1", "Namespace", operator, json!({})),
        object(
            "v1",
            "ConfigMap",
            &format!("{ovn}/ovnkube-config"),
            json!({"data": {"ovnkube.conf": ovnkube_conf(overlay)}}),
        ),
        object(
            "v1",
            "ConfigMap",
            &format!("{operator}/applied-cluster"),
            json!({"data": {"applied": network.to_string()}}),
        ),
        object(
            "apps/v1",
            "DaemonSet",
            &format!("{ovn}/ovnkube-node"),
            json!({"spec": {"selector": {"matchLabels": app}, "template": template}}),
        ),
        object("operator.openshift.io/v1", "Network", "cluster", json!({"spec": applied})),
        object(
            "operator.openshift.io/v1",
            "MachineConfiguration",
            "cluster",
            json!({"spec": {"managementState": "Managed"}}),
        ),
    ];
    objects.extend(nodes_and_pools(pools));
    objects
}

/// Builds the Node of the lab's node with this number.
pub fn node(number: u8, pool: &str) -> Value {
    let status = json!({
        "conditions": [{"type": "Ready", "status": "True"}],
        "addresses": [
            {"type": "InternalIP", "address": format!("192.0.2.{number}")},
            {"type": "InternalIP", "address": format!("2001:db8::{number}")},
        ],
    });
    object(
        "v1",
        "Node",
        &format!("n{number}"),
        json!({"metadata": {"labels": {"pool": pool}}, "status": status}),
    )
}

fn nodes_and_pools(pools: &[&str]) -> Vec<Value> {
    let mut objects = Vec::from_iter((1..).zip(pools).map(|(number, pool)| node(number, pool)));
    for pool in std::collections::BTreeSet::from_iter(pools) {
        let roles = if *pool == "master" { vec!["master"] } else { vec!["worker", pool] };
        let role =
            json!({"key": "machineconfiguration.openshift.io/role", "operator": "In", "values": roles});
        let spec = json!({"nodeSelector": {"matchLabels": {"pool": pool}}, "machineConfigSelector": {"matchExpressions": [role]}});
        objects.push(object(
            "machineconfiguration.openshift.io/v1",
            "MachineConfigPool",
            pool,
            json!({"spec": spec}),
        ));
    }
    objects
}
