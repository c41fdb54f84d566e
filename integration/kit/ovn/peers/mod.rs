//! This rig runs OpenShift's own network operator and Machine Config controllers, which the project does not build.
//! Each program's path comes from a variable. It must lie at the top of its source tree, for the templates and CRDs.

use std::fs;
use std::path::{Path, PathBuf};

use super::{Operators, nodes_and_pools};
use crate::kube::{ApiServer, list, schemaless_crd};
use crate::lab::{Lab, Process, append_to, spawn};
use crate::paths::checkout;
use crate::rootfs::put;
use crate::wait::until;

const IMAGES: &str = "KUBE_PROXY KUBE_RBAC_PROXY MULTUS MULTUS_ADMISSION_CONTROLLER CNI_PLUGINS BOND_CNI_PLUGIN \
    WHEREABOUTS_CNI ROUTE_OVERRRIDE_CNI OVN EGRESS_ROUTER_CNI NETWORK_METRICS_DAEMON NETWORK_OPERATOR CLI";

pub fn program(variable: &str) -> PathBuf {
    fs::canonicalize(std::env::var_os(variable).unwrap()).unwrap()
}

fn start(lab: &Lab, program: &Path, arguments: &str, log: &str) -> Process {
    // The network operator counts as degraded unless it finds a trust bundle where RHEL keeps one.
    let authority = fs::read(lab.dir.join("kube/ca.crt")).unwrap();
    put(&lab.dir.join("etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem"), authority, 0o644);
    let mut command = Lab::command(&lab.hub, "unshare").unwrap();
    command.args([
        "--mount",
        "sh",
        "-ec",
        r#"mount -t overlay -o "lowerdir=$0/etc:/etc" etc /etc; exec "$@""#,
    ]);
    command.args([&lab.dir, program]);
    command.env_clear().current_dir(program.parent().unwrap()).args(arguments.split_whitespace());
    command.envs([("RELEASE_VERSION", "4.20.0"), ("POD_NAME", log), ("GOGC", "400")]).env("TMPDIR", &lab.dir);
    command.envs(IMAGES.split_whitespace().map(|name| (format!("{name}_IMAGE"), "registry.example/image")));
    command.arg("--kubeconfig").arg(lab.dir.join("kube/admin.kubeconfig"));
    spawn(&mut command, append_to(&lab.dir.join(format!("{log}.log"))))
}

/// Lists the CRDs in a folder that a self-managed cluster with no preview features has.
fn crds_in(folder: &Path, is_wanted: fn(&str) -> bool) -> Vec<PathBuf> {
    let is_usual =
        |name: &str| !["Preview", "CustomNoUpgrade", "Hypershift"].iter().any(|it| name.contains(it));
    let files = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap());
    let files = files.map(|file| (file.file_name().into_string().unwrap(), file.path()));
    files
        .filter(|(name, _)| name.ends_with("crd.yaml") && is_usual(name) && is_wanted(name))
        .map(|it| it.1)
        .collect()
}

impl Operators {
    /// Does what [`Operators::start`] does, with the real programs. The overlay MTU is the operator's default of 1400.
    pub fn start_real(lab: &Lab, pools: &[&str]) -> Self {
        let [network, machines] =
            ["SLUICE_NETWORK_OPERATOR", "SLUICE_MACHINE_CONFIG_CONTROLLER"].map(program);
        let api = ApiServer::start(lab);
        let vendored = |group: &str| {
            machines
                .with_file_name(format!("vendor/github.com/openshift/api/{group}/zz_generated.crd-manifests"))
        };
        let crds = [
            crds_in(&network.with_file_name("manifests"), |_| true),
            crds_in(&vendored("config/v1"), |_| true),
            crds_in(&vendored("machineconfiguration/v1"), |_| true),
            crds_in(&vendored("operator/v1"), |name| {
                name.contains("machineconfig") || name.contains("ingress")
            }),
            crds_in(&vendored("operator/v1alpha1"), |name| name.contains("imagecontent")),
        ];
        for (kind, plural) in [("ServiceMonitor", "servicemonitors"), ("PrometheusRule", "prometheusrules")] {
            api.create(schemaless_crd("monitoring.coreos.com/v1", kind, plural, "Namespaced"));
        }
        api.install_crds(crds.concat());
        let installed = fs::read_to_string(checkout("integration/kit/ovn/peers/cluster.yaml")).unwrap();
        api.kubectl("create -f -", &installed);
        let statuses = Vec::from_iter(installed.split("---\n").filter(|object| object.contains("\nstatus:")));
        api.kubectl("apply --server-side --subresource status -f -", &statuses.join("---\n"));
        api.kubectl("create -f -", &list(nodes_and_pools(pools)));

        let mut surroundings =
            Lab::command(&lab.hub, checkout("integration/kit/ovn/peers/surroundings")).unwrap();
        let processes = vec![
            start(
                lab,
                &network,
                "start --namespace openshift-network-operator --listen 127.0.0.1:9104",
                "network-operator",
            ),
            start(lab, &machines, "start --templates templates", "machine-config-controller"),
            Process(surroundings.arg(&lab.dir).spawn().unwrap()),
        ];
        let operators = Self { _processes: processes, api, log: lab.dir.join("operators.log") };
        until("the network operator has applied its objects", || {
            operators.api.get("network.config cluster")["status"]["clusterNetworkMTU"] == 1400
        });
        until("the network operator is available", || {
            let wait = "wait network.operator cluster --timeout 1s --for condition=";
            ["Available", "Degraded=False"]
                .iter()
                .all(|it| operators.api.try_kubectl(&format!("{wait}{it}"), "").is_ok())
        });
        operators.add_cluster(lab);
        fs::write(&operators.log, "").unwrap();
        operators
    }
}
