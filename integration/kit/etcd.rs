//! This rig runs three real etcd members in a lab's hub. They ask every client for a certificate.

use std::fs::{self, File};
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::lab::{Lab, Process, append_to, spawn};
use crate::pki::Authority;
use crate::wait::until;

pub struct Etcd {
    pub members: [Option<Process>; 3],
    hub: File,
    dir: PathBuf,
    quota_mib: usize,
}

fn client_url(member: usize) -> String {
    format!("https://192.0.2.254:{}", 2379 + 10 * member)
}

fn peer_url(member: usize) -> String {
    format!("http://127.0.0.1:{}", 2380 + 10 * member)
}

impl Etcd {
    pub fn start(lab: &Lab, quota_mib: usize) -> Self {
        let dir = lab.dir.join("etcd");
        let authority = Authority::create(&dir, "etcd CA");
        for name in ["server", "client"] {
            let [certificate, key] = authority.issue(&[]);
            fs::write(dir.join(format!("{name}.crt")), certificate).unwrap();
            fs::write(dir.join(format!("{name}.key")), key).unwrap();
        }
        let mut etcd =
            Self { members: Default::default(), hub: lab.hub.try_clone().unwrap(), dir, quota_mib };
        (0..3).for_each(|member| etcd.start_member(member));
        etcd.leader();
        etcd
    }

    pub fn start_member(&mut self, member: usize) {
        let all: Vec<String> = (0..3).map(|it| format!("e{it}={}", peer_url(it))).collect();
        let (client, peer) = (client_url(member), peer_url(member));
        let arguments = format!(
            "--name e{member} --data-dir e{member} --initial-cluster {} --listen-client-urls {client} \
             --advertise-client-urls {client} --listen-peer-urls {peer} --initial-advertise-peer-urls {peer} \
             --cert-file server.crt --key-file server.key --trusted-ca-file ca.crt --client-cert-auth \
             --quota-backend-bytes {}",
            all.join(","),
            self.quota_mib << 20
        );
        let log = append_to(&self.dir.join(format!("e{member}.log")));
        let mut command = Lab::command(&self.hub, "etcd").unwrap();
        command.env_clear().env("PATH", std::env::var_os("PATH").unwrap());
        command.current_dir(&self.dir).args(arguments.split_whitespace());
        self.members[member] = Some(spawn(&mut command, log));
    }

    /// Returns the `[etcd]` section for a coordinator whose configuration file is in the lab's folder.
    pub fn config() -> String {
        format!(
            "[etcd]\nendpoints = {}\nca_file = 'etcd/ca.crt'\ncertificate_file = 'etcd/client.crt'\nkey_file = 'etcd/client.key'\n",
            json!([0, 1, 2].map(client_url))
        )
    }

    /// Calls a member's JSON gateway. The result is null if the member does not answer.
    pub fn call(&self, member: usize, path: &str, request: &Value) -> Value {
        fs::write(self.dir.join("request.json"), request.to_string()).unwrap();
        let arguments =
            "-s -m 30 --noproxy * --cacert ca.crt --cert client.crt --key client.key -d @request.json";
        let mut curl = Lab::command(&self.hub, "curl").unwrap();
        curl.current_dir(&self.dir)
            .args(arguments.split(' '))
            .arg(format!("{}/v3/{path}", client_url(member)));
        serde_json::from_slice(&curl.output().unwrap().stdout).unwrap_or_default()
    }

    pub fn leader(&self) -> usize {
        let leads = |member: &usize| {
            let status = self.call(*member, "maintenance/status", &json!({}));
            status["leader"].is_string() && status["leader"] == status["header"]["member_id"]
        };
        let mut leader = None;
        until("etcd has a leader", || {
            leader = (0..3).find(leads);
            leader.is_some()
        });
        leader.unwrap()
    }
}
