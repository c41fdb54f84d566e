//! A real etcd and kube-apiserver in a lab's hub namespace. No controller runs, so tests write status themselves.

#![allow(dead_code, reason = "each suite uses a part of the rig")]

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};
use serde_json::{Value, json};
use sluice_demo::lab::{Lab, Process};

/// Nodes of the lab reach it here too.
pub const SERVER: &str = "https://192.0.2.254:6443";

pub struct ApiServer {
    /// The API server, which a test may drop and start again.
    pub process: Option<Process>,
    _etcd: Process,
    hub: File,
    dir: PathBuf,
    issuer: Issuer<'static, KeyPair>,
}

fn spawn(hub: &File, dir: &Path, program: &str, arguments: &str) -> Process {
    let log = File::options().create(true).append(true).open(dir.join(format!("{program}.log"))).unwrap();
    let mut command = Lab::command(hub, program).unwrap();
    command.current_dir(dir).args(arguments.split_whitespace()).stdout(log.try_clone().unwrap()).stderr(log);
    Process(command.spawn().unwrap())
}

impl ApiServer {
    pub fn start(lab: &Lab) -> Self {
        let dir = lab.dir.join("kube");
        fs::create_dir_all(&dir).unwrap();
        let (key, mut params) = (KeyPair::generate().unwrap(), CertificateParams::default());
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, "test CA");
        fs::write(dir.join("ca.crt"), params.self_signed(&key).unwrap().pem()).unwrap();
        let accounts = KeyPair::generate().unwrap();
        fs::write(dir.join("accounts.key"), accounts.serialize_pem()).unwrap();
        fs::write(dir.join("accounts.pub"), accounts.public_key_pem()).unwrap();
        let etcd = "--listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379";
        let mut server = Self {
            process: None,
            _etcd: spawn(&lab.hub, &dir, "etcd", etcd),
            hub: lab.hub.try_clone().unwrap(),
            issuer: Issuer::new(params, key),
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
            --allow-privileged --disable-admission-plugins=ServiceAccount --service-cluster-ip-range=198.51.100.0/24 \
            --service-account-key-file=accounts.pub --service-account-signing-key-file=accounts.key \
            --service-account-issuer=https://192.0.2.254:6443";
        self.process = Some(spawn(&self.hub, &self.dir, "kube-apiserver", arguments));
        let started = Instant::now();
        while self.try_kubectl("get --raw /readyz", "").is_err() {
            let log = || fs::read_to_string(self.dir.join("kube-apiserver.log")).unwrap();
            let is_running = self.process.as_mut().unwrap().0.try_wait().unwrap().is_none();
            assert!(
                is_running && started.elapsed() < Duration::from_secs(180),
                "kube-apiserver never became ready:\n{}",
                log()
            );
            std::thread::sleep(Duration::from_millis(500));
        }
    }

    /// Writes a new certificate and key to `pem`, and returns a kubeconfig called `name` that points there.
    pub fn write_user(&self, name: &str, user: &str, group: &str, pem: &Path) -> PathBuf {
        let (key, mut params) =
            (KeyPair::generate().unwrap(), CertificateParams::new(["192.0.2.254".into()]).unwrap());
        params.distinguished_name.push(DnType::CommonName, user);
        params.distinguished_name.push(DnType::OrganizationName, group);
        fs::write(pem, params.signed_by(&key, &self.issuer).unwrap().pem() + &key.serialize_pem()).unwrap();
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": {"server": SERVER, "certificate-authority": self.dir.join("ca.crt")}}],
            "users": [{"name": "u", "user": {"client-certificate": pem, "client-key": pem}}],
        });
        fs::write(self.kubeconfig(name), config.to_string()).unwrap();
        self.kubeconfig(name)
    }

    /// The kubeconfig and the certificate of the kubelet of `node`, where OpenShift keeps them under `root`.
    pub fn write_kubelet(&self, node: &str, root: &Path) {
        let pem = root.join("var/lib/kubelet/pki/kubelet-client-current.pem");
        fs::create_dir_all(pem.parent().unwrap()).unwrap();
        fs::copy(self.dir.join("ca.crt"), pem.with_file_name("ca.crt")).unwrap();
        let config = self.write_user("kubelet", &format!("system:node:{node}"), "system:nodes", &pem);
        let config = fs::read_to_string(config).unwrap().replace(root.to_str().unwrap(), "");
        let config = config.replace(self.dir.to_str().unwrap(), "pki");
        fs::write(root.join("var/lib/kubelet/kubeconfig"), config).unwrap();
    }

    /// A worker that is Ready.
    pub fn register_node(&self, name: &str) {
        let metadata = json!({"name": name, "labels": {"node-role.kubernetes.io/worker": ""}});
        self.kubectl(
            "create -f -",
            &json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata}).to_string(),
        );
        self.set_ready(name, true);
    }

    pub fn set_ready(&self, node: &str, is_ready: bool) {
        let status =
            json!({"conditions": [{"type": "Ready", "status": if is_ready { "True" } else { "False" }}]});
        self.kubectl(&format!("patch node {node} --subresource status -p {}", json!({"status": status})), "");
    }

    /// That of "admin" exists from the start.
    pub fn kubeconfig(&self, name: &str) -> PathBuf {
        self.dir.join(format!("{name}.kubeconfig"))
    }

    /// As the admin. Arguments are split at spaces.
    pub fn try_kubectl(&self, arguments: &str, input: &str) -> Result<String, String> {
        let mut command = Lab::command(&self.hub, "kubectl").unwrap();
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

    pub fn install_crds(&self, files: impl IntoIterator<Item = PathBuf>) {
        let files: String = files
            .into_iter()
            .map(|file| format!(" -f {}", std::path::absolute(file).unwrap().display()))
            .collect();
        self.kubectl(&format!("create{files}"), "");
        self.kubectl("wait crd --all --for condition=established --timeout 120s", "");
    }
}
