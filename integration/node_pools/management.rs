//! Each test gets a namespace of a management cluster, which holds the Cluster "shop". Tests play the controllers.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Mutex, mpsc};

use kube::config::{KubeConfigOptions, Kubeconfig};
use nix::sched::{CloneFlags, setns};
use serde_json::{Value, json};
use sluice_test_kit::kube::{ApiServer, list, schemaless_crd};
use sluice_test_kit::lab::{self, Lab, SMALL};
use sluice_test_kit::paths::{data, sluice};
use sluice_test_kit::prelude::*;

/// Tests share one API server for each version of Cluster API, since starting one takes longer than all of the tests.
static SERVERS: [Mutex<Option<Arc<Server>>>; 2] = [const { Mutex::new(None) }; 2];

#[derive(Clone, Copy, PartialEq)]
pub enum Version {
    V1beta1,
    V1beta2,
}

impl Version {
    pub fn name(self) -> &'static str {
        self.pick("v1beta1", "v1beta2")
    }

    pub fn pick<T>(self, old: T, new: T) -> T {
        if self == Self::V1beta1 { old } else { new }
    }
}

struct Server {
    api: ApiServer,
    lab: Lab,
    _dir: tempfile::TempDir,
}

impl Server {
    fn start(version: Version) -> Arc<Self> {
        let (sender, started) = mpsc::channel();
        // The server's processes die with the thread that starts them, so that thread must outlive every test.
        std::thread::spawn(move || {
            let dir = tempfile::tempdir().unwrap();
            let lab = lab::build(dir.path(), 0, 0, SMALL);
            let api = ApiServer::start(&lab);

            let folder = data(version.pick("crds", "crds-v1beta2"));
            let kinds = ["clusters", "clusterclasses", "machinedeployments"];
            api.install_crds(kinds.map(|kind| folder.join(format!("{kind}.cluster.x-k8s.io.yaml"))));
            api.create(schemaless_crd(
                &format!("cluster.x-k8s.io/{}", version.name()),
                "MachinePool",
                "machinepools",
                "Namespaced",
            ));
            api.until_crds_are_served();
            sender.send(Arc::new(Self { api, lab, _dir: dir })).unwrap();
            loop {
                std::thread::park();
            }
        });
        started.recv().expect("the API server did not start")
    }
}

pub fn stop_servers() {
    SERVERS.iter().filter_map(|server| server.lock().ok()).for_each(|mut server| *server = None);
}

pub fn yaml(text: &str) -> Value {
    serde_saphyr::from_str(text).unwrap()
}

#[derive(Clone)]
pub struct Management {
    server: Arc<Server>,
    pub version: Version,
    pub namespace: String,
    /// Commands use this as both their home and their working folder.
    pub home: PathBuf,
}

impl Management {
    pub fn namespace(version: Version, namespace: String) -> Self {
        let server =
            SERVERS[version as usize].lock().unwrap().get_or_insert_with(|| Server::start(version)).clone();
        let this = Self { home: server.lab.dir.join(&namespace), server, version, namespace };
        fs::create_dir_all(this.home.join(".kube")).unwrap();
        let mut config = yaml(&fs::read_to_string(this.server.api.kubeconfig("admin")).unwrap());
        config["contexts"][0]["context"]["namespace"] = json!(this.namespace);
        fs::write(this.home.join(".kube/config"), config.to_string()).unwrap();

        let template = json!({"apiVersion": "example.com/v1", "kind": "Template", "name": "t"});
        let reference = json!({version.pick("ref", "templateRef"): template});
        let mut worker = json!({"bootstrap": reference, "infrastructure": reference});
        worker = version.pick(json!({"template": worker}), worker);
        let mut managed = worker.clone();
        (worker["class"], managed["class"]) = (json!("tkg-worker"), json!("managed"));
        let variables = [("worker", "object"), ("vcenter", "object"), ("nodePoolLabels", "array")].map(
            |(name, kind)| json!({"name": name, "required": false, "schema": {"openAPIV3Schema": {"type": kind}}}),
        );
        let class = json!({"controlPlane": reference, "infrastructure": reference, "variables": variables,
            "workers": {"machineDeployments": [worker], "machinePools": [managed]}});
        this.create([
            json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": this.namespace}}),
            this.object("ClusterClass", "tkg", class),
            this.cluster("shop", "tkg"),
        ]);
        this
    }

    pub fn cluster(&self, name: &str, class: &str) -> Value {
        let mut topology = yaml(
            "{version: v1.33.1, controlPlane: {replicas: 3}, variables: [{name: vcenter, value: {server: vc}}, \
             {name: worker, value: {machine: {numCPUs: 2}}}, {name: nodePoolLabels, value: []}], \
             workers: {machineDeployments: [{name: md-0, class: tkg-worker, replicas: 2, minReadySeconds: 7}]}}",
        );
        topology[self.version.pick("class", "classRef")] =
            self.version.pick(json!(class), json!({"name": class}));
        self.object("Cluster", name, json!({"topology": topology}))
    }

    pub fn object(&self, kind: &str, name: &str, spec: Value) -> Value {
        let api_version = format!("cluster.x-k8s.io/{}", self.version.name());
        json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "spec": spec})
    }

    /// Builds a MachineDeployment that is named and labelled as the topology controller would do it.
    pub fn deployment(&self, cluster: &str, pool: &str, replicas: u32) -> Value {
        let labels = labels(cluster, pool);
        let group = self.version.pick("apiVersion", "apiGroup");
        let machine = json!({"clusterName": cluster, "bootstrap": {"dataSecretName": "s"},
            "infrastructureRef": {group: "example.com", "kind": "Template", "name": "t"}});
        let spec = json!({"clusterName": cluster, "replicas": replicas, "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": machine}});
        let mut object = self.object("MachineDeployment", &format!("{cluster}-{pool}-x7k2p"), spec);
        object["metadata"]["labels"] = labels;
        object
    }

    pub fn create(&self, objects: impl IntoIterator<Item = Value>) {
        self.server.api.kubectl(&format!("create -n {} -f -", self.namespace), &list(objects));
    }

    pub fn kubectl(&self, arguments: &str) {
        self.server.api.kubectl(&format!("{arguments} -n {}", self.namespace), "");
    }

    pub fn set_status(&self, what: &str, status: Value) {
        self.server
            .api
            .patch(&format!("{what} --subresource status -n {}", self.namespace), json!({"status": status}));
    }

    pub fn get(&self, what: &str) -> Value {
        self.server.api.get(&format!("{what} -n {}", self.namespace))
    }

    pub fn pools(&self) -> Value {
        self.get("cluster shop")["spec"]["topology"]["workers"]["machineDeployments"].take()
    }

    pub fn write(&self, name: &str, text: &str) {
        fs::write(self.home.join(name), text).unwrap();
    }

    /// Does the work with a Kubernetes client. The calling thread moves into the API server's network namespace for
    /// good.
    pub fn with_client<T>(&self, work: impl AsyncFnOnce(kube::Client) -> T) -> T {
        setns(&self.server.lab.hub, CloneFlags::CLONE_NEWNET).unwrap();
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
            let file = Kubeconfig::read_from(self.home.join(".kube/config")).unwrap();
            let mut config =
                kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await.unwrap();
            config.proxy_url = None;
            work(config.try_into().unwrap()).await
        })
    }
}

impl Cli for Management {
    /// The arguments follow `sluice cluster node-pool`.
    fn cli(&self, arguments: &str) -> Command {
        let mut command = Lab::command(&self.server.lab.hub, sluice()).unwrap();
        command.env_clear().env("HOME", &self.home).current_dir(&self.home);
        command.args(["cluster", "node-pool"]).args(arguments.split_whitespace());
        command
    }
}

pub fn labels(cluster: &str, pool: &str) -> Value {
    json!({"cluster.x-k8s.io/cluster-name": cluster, "topology.cluster.x-k8s.io/deployment-name": pool})
}
