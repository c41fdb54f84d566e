//! This rig is a hub cluster that has the shipped kustomization, and a coordinator with only that account's rights.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use sluice_test_kit::fleet::{Fleet, instant_steps, snos};
use sluice_test_kit::kube::{ApiServer, object};
use sluice_test_kit::paths::checkout;

pub const PROGRAMS: &[&str] = &["ip", "etcd", "kube-apiserver", "kubectl", "oc", "lua5.1"];

pub struct Hub {
    pub api: ApiServer,
    fleet: Fleet,
}

sluice_test_kit::deref_to!(Hub, fleet: Fleet);

impl Hub {
    /// The fleet has four single-node clusters, two in each of the waves 1 and 2.
    pub fn start() -> Self {
        Self::start_with("")
    }

    pub fn start_with(config: &str) -> Self {
        let fleet = Fleet::build(config);
        let mut hub = Self { api: ApiServer::start(&fleet.lab), fleet };
        hub.oc(&format!("apply --warnings-as-errors -k {}", checkout("packaging/kubernetes").display()));
        hub.api.until_crds_are_served();
        let account = "system:serviceaccount:sluice:coordinator";
        let kubeconfig =
            hub.api.write_user("coordinator", account, "system:serviceaccounts", &hub.path("user.pem"));
        hub.flags = format!("--hub-kubeconfig {}", kubeconfig.display());
        hub.start_coordinator(0);
        hub.until_logged(0, "following the hub cluster");
        hub.enrol(snos(4, |node| format!("wave={}", 1 + node / 2)), instant_steps());
        hub
    }

    #[track_caller]
    pub fn oc(&self, arguments: &str) -> String {
        self.api.try_client("oc", arguments, "").unwrap_or_else(|error| panic!("oc {arguments}: {error}"))
    }

    /// `name` is `KIND/NAME`.
    pub fn try_apply(&self, name: &str, spec: Value) -> Result<String, String> {
        let (kind, name) = name.split_once('/').unwrap();
        self.api.try_client(
            "oc",
            "apply -f -",
            &object("sluice.io/v1", kind, name, json!({"spec": spec})).to_string(),
        )
    }

    #[track_caller]
    pub fn apply(&self, name: &str, spec: Value) {
        self.try_apply(name, spec).unwrap();
    }

    pub fn set_paused(&self, name: &str, is_paused: bool) {
        self.api.patch(name, json!({"spec": {"paused": is_paused}}));
    }

    /// Waits until the status describes the present spec, has this state, and holds these words.
    #[track_caller]
    pub fn until_state(&self, name: &str, state: &str, words: &str) {
        let mut object = Value::Null;
        let is_reached = sluice_test_kit::wait::eventually(sluice_test_kit::wait::TIMEOUT, || {
            object = self.api.get(name);
            let status = &object["status"];
            status["observedGeneration"] == object["metadata"]["generation"]
                && status["state"] == state
                && status.to_string().contains(words)
        });
        assert!(is_reached, "{name} never became {state} with {words:?}: {:#}", object["status"]);
    }

    pub fn hold_steps(&self, holds: bool) {
        self.nodes().control(|it| it.holds_steps = holds);
    }

    pub fn steps(&self) -> usize {
        self.nodes().ledger().work.len()
    }

    /// Runs Argo CD's health check on the live object.
    pub fn health(&self, name: &str) -> String {
        fn lua(value: &Value) -> String {
            match value {
                Value::Object(all) => format!(
                    "{{{}}}",
                    String::from_iter(all.iter().map(|(key, it)| format!("[{key:?}]={},", lua(it))))
                ),
                Value::Array(all) => format!("{{{}}}", String::from_iter(all.iter().map(|it| lua(it) + ","))),
                Value::Null => "nil".into(),
                scalar => scalar.to_string(),
            }
        }
        let script = format!(
            "obj = {}\nio.write(dofile({:?}).status)",
            lua(&self.api.get(name)),
            checkout("packaging/argocd/health.lua")
        );
        fs::write(self.path("health.lua"), script).unwrap();
        String::from_utf8(Command::new("lua5.1").arg(self.path("health.lua")).output().unwrap().stdout)
            .unwrap()
    }
}
