//! This rig runs a real etcd and kube-apiserver in a lab's hub. No controller runs, so tests write each status
//! themselves.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use rcgen::{DnType, KeyPair};
use serde_json::{Value, json};

use crate::lab::{Lab, Process, append_to, spawn};
use crate::pki::Authority;
use crate::wait::{TIMEOUT, eventually};

/// The API server has this address both in the hub and on the lab's nodes.
pub const SERVER: &str = "https://192.0.2.254:6443";

pub struct ApiServer {
    /// A test may drop this kube-apiserver process, and bring it back with `restart`.
    pub process: Option<Process>,
    _etcd: Process,
    hub: File,
    dir: PathBuf,
    authority: Authority,
}

fn start_daemon(hub: &File, dir: &Path, program: &str, arguments: &str) -> Process {
    let mut command = Lab::command(hub, program).unwrap();
    // Collecting garbage less often saves these Go programs much of the CPU time that they take to start.
    command.current_dir(dir).env("GOGC", "400").args(arguments.split_whitespace());
    spawn(&mut command, append_to(&dir.join(format!("{program}.log"))))
}

/// Adds a type and a name to an object's other fields. `place` is `NAMESPACE/NAME` or `NAME`.
pub fn object(api_version: &str, kind: &str, place: &str, mut fields: Value) -> Value {
    fields["apiVersion"] = api_version.into();
    fields["kind"] = kind.into();
    fields["metadata"]["name"] = place.rsplit('/').next().into();
    if let Some((namespace, _)) = place.split_once('/') {
        fields["metadata"]["namespace"] = namespace.into();
    }
    fields
}

/// Builds a CustomResourceDefinition that allows any fields, status among them. `scope` is `Cluster` or `Namespaced`.
pub fn schemaless_crd(api_version: &str, kind: &str, plural: &str, scope: &str) -> Value {
    let (group, version) = api_version.split_once('/').unwrap();
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let spec = json!({
        "group": group, "scope": scope, "names": {"kind": kind, "plural": plural},
        "versions": [{"name": version, "served": true, "storage": true, "schema": schema}],
    });
    object(
        "apiextensions.k8s.io/v1",
        "CustomResourceDefinition",
        &format!("{plural}.{group}"),
        json!({"spec": spec}),
    )
}

/// Wraps objects in a List, as text for `kubectl create -f -`.
pub fn list(objects: impl IntoIterator<Item = Value>) -> String {
    json!({"apiVersion": "v1", "kind": "List", "items": Vec::from_iter(objects)}).to_string()
}

impl ApiServer {
    pub fn start(lab: &Lab) -> Self {
        let dir = lab.dir.join("kube");
        let authority = Authority::create(&dir, "test CA");
        let accounts = KeyPair::generate().unwrap();
        fs::write(dir.join("accounts.key"), accounts.serialize_pem()).unwrap();
        fs::write(dir.join("accounts.pub"), accounts.public_key_pem()).unwrap();
        let etcd = "--listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379";
        let mut server = Self {
            process: None,
            _etcd: start_daemon(&lab.hub, &dir, "etcd", etcd),
            hub: lab.hub.try_clone().unwrap(),
            authority,
            dir,
        };
        server.write_user("server", "server", "servers", &server.dir.join("server.pem"));
        server.write_user("admin", "admin", "system:masters", &server.dir.join("admin.pem"));
        server.restart();
        server
    }

    pub fn restart(&mut self) {
        self.process = None;
        let arguments = "--etcd-servers=http://127.0.0.1:2379 --advertise-address=192.0.2.254 --endpoint-reconciler-type=none \
            --tls-cert-file=server.pem --tls-private-key-file=server.pem --client-ca-file=ca.crt --cert-dir=. \
            --authorization-mode=Node,RBAC --enable-admission-plugins=NodeRestriction \
            --allow-privileged --disable-admission-plugins=ServiceAccount,ValidatingAdmissionWebhook \
            --service-cluster-ip-range=198.51.100.0/24,fd00:3::/112 \
            --service-account-key-file=accounts.pub --service-account-signing-key-file=accounts.key \
            --etcd-prefix=/kubernetes.io --service-account-issuer=https://192.0.2.254:6443";
        self.process = Some(start_daemon(&self.hub, &self.dir, "kube-apiserver", arguments));
        let is_ready = eventually(TIMEOUT, || {
            let has_exited = self.process.as_mut().unwrap().0.try_wait().unwrap().is_some();
            assert!(!has_exited, "kube-apiserver exited:\n{}", self.log());
            self.try_kubectl("get --raw /readyz", "").is_ok()
        });
        assert!(is_ready, "kube-apiserver never became ready:\n{}", self.log());
    }

    fn log(&self) -> String {
        fs::read_to_string(self.dir.join("kube-apiserver.log")).unwrap()
    }

    /// Writes a new certificate and key to `pem`, and returns a kubeconfig called `name` that points there.
    pub fn write_user(&self, name: &str, user: &str, group: &str, pem: &Path) -> PathBuf {
        let subject = [(DnType::CommonName, user), (DnType::OrganizationName, group)];
        fs::write(pem, self.authority.issue(&subject).concat()).unwrap();
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": {"server": SERVER, "certificate-authority": self.dir.join("ca.crt")}}],
            "users": [{"name": "u", "user": {"client-certificate": pem, "client-key": pem}}],
        });
        fs::write(self.kubeconfig(name), config.to_string()).unwrap();
        self.kubeconfig(name)
    }

    /// Writes the kubeconfig and certificate of the kubelet of `node` under `root`, at the paths that OpenShift uses.
    pub fn write_kubelet(&self, node: &str, root: &Path) {
        let pem = root.join("var/lib/kubelet/pki/kubelet-client-current.pem");
        fs::create_dir_all(pem.parent().unwrap()).unwrap();
        fs::copy(self.dir.join("ca.crt"), pem.with_file_name("ca.crt")).unwrap();
        let config = self.write_user("kubelet", &format!("system:node:{node}"), "system:nodes", &pem);
        let config = fs::read_to_string(config).unwrap().replace(root.to_str().unwrap(), "");
        let config = config.replace(self.dir.to_str().unwrap(), "pki");
        fs::write(root.join("var/lib/kubelet/kubeconfig"), config).unwrap();
    }

    /// Creates a worker Node that is Ready.
    pub fn register_node(&self, name: &str) {
        let metadata = json!({"name": name, "labels": {"node-role.kubernetes.io/worker": ""}});
        self.create(json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata}));
        self.set_ready(name, true);
    }

    pub fn set_ready(&self, node: &str, is_ready: bool) {
        let status =
            json!({"conditions": [{"type": "Ready", "status": if is_ready { "True" } else { "False" }}]});
        self.kubectl(&format!("patch node {node} --subresource status -p {}", json!({"status": status})), "");
    }

    /// Returns the path of a user's kubeconfig. The one for "admin" exists from the start.
    pub fn kubeconfig(&self, name: &str) -> PathBuf {
        self.dir.join(format!("{name}.kubeconfig"))
    }

    /// Runs kubectl as the admin. Arguments are split at spaces.
    pub fn try_kubectl(&self, arguments: &str, input: &str) -> Result<String, String> {
        self.try_client("kubectl", arguments, input)
    }

    /// Runs `kubectl` or `oc` in that way.
    pub fn try_client(&self, program: &str, arguments: &str, input: &str) -> Result<String, String> {
        let mut command = Lab::command(&self.hub, program).unwrap();
        command.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("HOME", &self.dir);
        command.env("KUBECONFIG", self.kubeconfig("admin")).args(arguments.split_whitespace());
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
        let output = child.wait_with_output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
    }

    #[track_caller]
    pub fn kubectl(&self, arguments: &str, input: &str) -> String {
        self.try_kubectl(arguments, input).unwrap_or_else(|error| panic!("kubectl {arguments}: {error}"))
    }

    #[track_caller]
    pub fn get(&self, what: &str) -> Value {
        serde_json::from_str(&self.kubectl(&format!("get {what} -o json"), "")).unwrap()
    }

    #[track_caller]
    pub fn create(&self, object: Value) {
        self.kubectl("create -f -", &object.to_string());
    }

    /// Applies a JSON merge patch. `what` names the object as kubectl does, and may add flags.
    #[track_caller]
    pub fn patch(&self, what: &str, patch: Value) {
        self.kubectl(&format!("patch {what} --type merge --patch-file /dev/stdin"), &patch.to_string());
    }

    pub fn install_crds(&self, files: impl IntoIterator<Item = PathBuf>) {
        let files: String = files
            .into_iter()
            .map(|file| format!(" -f {}", std::path::absolute(file).unwrap().display()))
            .collect();
        self.kubectl(&format!("create{files}"), "");
        self.until_crds_are_served();
    }

    pub fn until_crds_are_served(&self) {
        self.kubectl("wait crd --all --for condition=established --timeout 120s", "");
    }
}
