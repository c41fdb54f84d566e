//! Each test runs once for each version of Cluster API, in a namespace of its own.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use axum::http::Method;
use serde_json::json;
use sluice_test_kit::prelude::*;

use crate::management::{Management, yaml};
use crate::proxy;

type Test = (&'static str, fn(&Management));

macro_rules! named {
    ($($test:ident),* $(,)?) => { &[$((stringify!($test), $test)),*] };
}

pub const ALL: &[Test] = named![
    list_shows_topology_names_and_pools_with_no_deployment,
    a_pool_is_created_updated_and_deleted_and_nothing_else_changes,
    refusals_and_dry_runs_leave_the_cluster_unchanged,
    an_edit_between_the_read_and_the_write_is_kept,
    a_write_whose_answer_is_lost_is_not_called_a_refusal,
    requests_do_not_grow_with_the_pools,
    wait_follows_the_replicas,
    a_machine_pool_is_created_listed_followed_and_deleted,
    the_kubeconfig_is_found_as_kubectl_finds_it,
];

fn list_shows_topology_names_and_pools_with_no_deployment(it: &Management) {
    it.write("pool.yml", "name: md-1");
    it.exits(0, "set shop -f pool.yml --base-machine-deployment md-0", &[]);
    it.create([it.deployment("shop", "md-0", 4), it.deployment("other", "md-1", 9)]);
    let mut status =
        yaml(it.version.pick(
            "{updatedReplicas: 2, unavailableReplicas: 1}",
            "{upToDateReplicas: 2, availableReplicas: 3}",
        ));
    (status["phase"], status["replicas"], status["readyReplicas"]) = (json!("ScalingUp"), json!(4), json!(3));
    it.set_status("machinedeployment shop-md-0-x7k2p", status);
    let (table, namespace) = (it.exits(0, &format!("list shop -n {}", it.namespace), &[]), &it.namespace);
    let expected = format!(
        "NAME NAMESPACE PHASE REPLICAS READY UPDATED UNAVAILABLE KIND \
         md-0 {namespace} ScalingUp 4 3 2 1 MachineDeployment md-1 {namespace} Pending 0 0 0 0 MachineDeployment"
    );
    assert_eq!(Vec::from_iter(table.split_whitespace()).join(" "), expected);
    assert_eq!(yaml(&it.exits(0, "list shop -o json", &[]))[1]["desired"], 2);
}

fn a_pool_is_created_updated_and_deleted_and_nothing_else_changes(it: &Management) {
    let before = it.get("cluster shop");
    it.write(
        "pool.yml",
        &format!("\u{feff}{}", include_str!("../../examples/node-pool.yml").replace('\n', "\r\n")),
    );
    let create = "set shop -f pool.yml --base-machine-deployment md-0";
    assert!(it.exits(0, create, &[]).contains("created"));
    let created = it.get("cluster shop");
    let mut pool = created["spec"]["topology"]["workers"]["machineDeployments"][1].clone();
    assert_eq!(
        json!([pool["replicas"], pool["minReadySeconds"], pool["failureDomain"]]),
        json!([3, 7, "rack-2"])
    );
    assert_eq!(
        pool["variables"]["overrides"][2]["value"],
        yaml("{server: vc, datastore: /dc0/datastore/fast}")
    );
    assert!(it.exits(0, create, &[]).contains("unchanged"));
    assert_eq!(it.get("cluster shop"), created);

    it.write("pool.yml", "name: md-1\nreplicas: 0\naz: rack-9");
    it.exits(0, "set shop -f pool.yml --remove-label team,example.com/tier", &["warning: az is ignored"]);
    pool["replicas"] = json!(0);
    pool["variables"]["overrides"].as_array_mut().unwrap().remove(0);
    assert_eq!(it.pools()[1], pool);

    // Removing the last label removes the last override, and v1beta2 refuses an empty list of overrides.
    it.write("pool.yml", "name: md-0\nlabels: {a: b}");
    it.exits(0, "set shop -f pool.yml", &[]);
    it.write("pool.yml", "name: md-0");
    assert!(it.exits(0, "set shop -f pool.yml --remove-label a", &[]).contains("updated"));
    it.exits(0, "delete shop -n md-1", &[]);
    assert_eq!(it.get("cluster shop")["spec"], before["spec"]);
}

fn refusals_and_dry_runs_leave_the_cluster_unchanged(it: &Management) {
    let mut owned = it.cluster("owned", "tkg");
    owned["metadata"]["ownerReferences"] =
        yaml("[{apiVersion: a/v1, kind: TanzuKubernetesCluster, name: o, uid: u}]");
    it.create([owned, it.cluster("orphan", "gone"), it.object("Cluster", "plain", json!({"paused": true}))]);
    let before = it.get("clusters");
    let copy = "set shop -f pool.yml --base-machine-deployment md-0";
    for (arguments, file, says) in [
        (copy, "name: a\nreplica: 1", "replica"),
        (copy, "name: a\nvmClass: big", "variable vmClass"),
        (copy, &format!("name: a\naz: {}", "z".repeat(300)), "refused the change"),
        ("set shop -f absent.yml", "", "cannot read absent.yml"),
        ("set orphan -f pool.yml", "name: md-0", "no ClusterClass \"gone\""),
        ("set owned -f pool.yml", "name: md-0", "TanzuKubernetesCluster"),
        ("delete shop -n md-0", "", "last node pool"),
        ("delete shop -n md-9", "", "no node pool \"md-9\""),
        ("list plain", "", "has no topology"),
        ("list absent", "", "no Cluster \"absent\""),
        ("list shop,a=b", "", "not a valid cluster name"),
        ("list shop -n a/b", "", "not a valid namespace"),
    ] {
        it.write("pool.yml", file);
        it.exits(2, arguments, &[says]);
    }
    it.write("pool.yml", "name: md-0\nreplicas: 5");
    let diff = it.exits(0, "set shop -f pool.yml --dry-run", &[]).replace(' ', "");
    assert!(diff.contains("\n-replicas:2\n+replicas:5"), "{diff}");
    assert_eq!(it.get("clusters"), before);
}

fn an_edit_between_the_read_and_the_write_is_kept(it: &Management) {
    it.write("mine.yml", "name: md-0\nreplicas: 5");
    it.write("theirs.yml", "name: theirs");
    let (colleague, is_first) = (it.clone(), AtomicBool::new(true));
    let _proxy = proxy::start(it, move |method| {
        if method == Method::PATCH && is_first.swap(false, SeqCst) {
            colleague.exits(0, "set shop -f theirs.yml --base-machine-deployment md-0", &[]);
        }
        true
    });
    it.exits(0, "set shop -f mine.yml --kubeconfig proxy.kubeconfig", &[]);
    let pools = it.pools();
    assert_eq!(
        json!([pools[0]["replicas"], pools[1]["name"], pools[1]["replicas"]]),
        json!([5, "theirs", 2])
    );
}

fn a_write_whose_answer_is_lost_is_not_called_a_refusal(it: &Management) {
    it.write("pool.yml", "name: md-0\nreplicas: 5");
    let _proxy = proxy::start(it, |method| method != Method::PATCH);
    it.exits(1, "set shop -f pool.yml --kubeconfig proxy.kubeconfig", &["may have been stored"]);
    assert_eq!(it.pools()[0]["replicas"], 5);
}

fn requests_do_not_grow_with_the_pools(it: &Management) {
    let names = || (0..40).map(|at| format!("md-{at}"));
    let mut large = it.cluster("large", "tkg");
    large["spec"]["topology"]["workers"]["machineDeployments"] =
        names().map(|name| json!({"name": name, "class": "tkg-worker"})).collect();
    it.create(names().map(|name| it.deployment("large", &name, 1)).chain([large]));
    it.write("pool.yml", "name: new");
    let requests = Arc::new(AtomicUsize::new(0));
    let counter = requests.clone();
    let _proxy = proxy::start(it, move |_| {
        counter.fetch_add(1, SeqCst);
        true
    });
    for (command, expected) in
        [("list", 3), ("set -f pool.yml --base-machine-deployment md-0", 4), ("delete -n new", 3)]
    {
        for cluster in ["shop", "large"] {
            it.exits(0, &format!("{command} {cluster} --kubeconfig proxy.kubeconfig"), &[]);
            assert_eq!(requests.swap(0, SeqCst), expected, "{command} {cluster}");
        }
    }
}

fn wait_follows_the_replicas(it: &Management) {
    let follow = |arguments: &str, steps: &[(&str, &dyn Fn())]| {
        let mut command = it.cli(&format!("{arguments} --wait --timeout 2m"));
        let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
        for (says, then) in steps {
            assert!(lines.any(|line| line.contains(says)), "{arguments} never said {says:?}");
            then();
        }
        assert!(lines.any(|line| line.ends_with("done")) && child.wait().unwrap().success());
    };
    let reconciled = |generation: u32| {
        let status = json!({"conditions": [{"type": "TopologyReconciled", "status": "True", "reason": "Done",
            "message": "", "lastTransitionTime": "2025-01-01T00:00:00Z", "observedGeneration": generation}]});
        it.set_status("cluster shop", it.version.pick(json!({"v1beta2": status}), status));
    };
    let ready = |count: u32| {
        let updated = it.version.pick("updatedReplicas", "upToDateReplicas");
        let status = json!({"observedGeneration": 1, "replicas": 2, updated: 2, "readyReplicas": count});
        it.set_status("machinedeployment shop-md-1-x7k2p", status);
        let status = json!({"conditions": [{"type": "MachinesReady", "status": "False", "reason": "NotReady",
            "message": "* Machine m:\n  * out of quota", "lastTransitionTime": "2025-01-01T00:00:00Z"}]});
        it.set_status(
            "machinedeployment shop-md-1-x7k2p",
            it.version.pick(json!({"v1beta2": status}), status),
        );
    };
    let deploy = || {
        it.create([it.deployment("shop", "md-1", 2)]);
        ready(1);
        reconciled(2);
    };
    it.write("pool.yml", "name: md-1");
    let create = "set shop -f pool.yml --base-machine-deployment md-0";
    it.exits(1, &format!("{create} --wait --timeout 1ms"), &["not done after 1ms"]);
    follow(
        create,
        &[
            ("has not reported", &|| reconciled(1)),
            ("has not seen the change", &deploy),
            ("MachinesReady: * Machine m: * out of quota", &|| ready(2)),
        ],
    );
    follow("delete shop -n md-1", &[("2 left", &|| it.kubectl("delete machinedeployment shop-md-1-x7k2p"))]);
}

fn a_machine_pool_is_created_listed_followed_and_deleted(it: &Management) {
    let workers = || it.get("cluster shop")["spec"]["topology"]["workers"].take();
    let before = workers();
    it.write("pool.yml", "name: mp-0\nworkerClass: managed\ntkrResolver: os-name=ubuntu\naz: b\nreplicas: 2");
    assert_eq!(yaml(&it.exits(0, "set shop -f pool.yml -o json", &[]))["kind"], "MachinePool");
    let pool = &workers()["machinePools"][0];
    assert_eq!(
        json!([pool["class"], pool["failureDomains"], pool["replicas"]]),
        json!(["managed", ["b"], 2])
    );

    let mut object = it.object("MachinePool", "shop-mp-0-x7k2p", json!({"replicas": 2}));
    object["metadata"]["labels"] =
        json!({"cluster.x-k8s.io/cluster-name": "shop", "topology.cluster.x-k8s.io/pool-name": "mp-0"});
    object["status"] =
        json!({"phase": "Running", "observedGeneration": 1, "replicas": 2, "readyReplicas": 2});
    if it.version.pick(false, true) {
        object["status"]["upToDateReplicas"] = json!(2);
    }
    it.create([object]);
    let status = json!({"conditions": [{"type": "TopologyReconciled", "status": "True", "reason": "Done",
        "message": "", "lastTransitionTime": "2025-01-01T00:00:00Z", "observedGeneration": 2}]});
    it.set_status("cluster shop", it.version.pick(json!({"v1beta2": status}), status));
    it.exits(0, "set shop -f pool.yml --wait --timeout 2m", &["done"]);
    let listed = &yaml(&it.exits(0, "list shop -o json", &[]))[1];
    assert_eq!(json!([listed["name"], listed["kind"], listed["updated"]]), json!(["mp-0", "MachinePool", 2]));

    // The two lists may each have a pool of one name.
    it.write("twin.yml", "name: md-0");
    it.exits(0, "set shop -f twin.yml --base-machine-deployment mp-0 --machine-pool", &[]);
    it.exits(0, "delete shop -n md-0 --machine-pool", &[]);
    it.exits(0, "delete shop -n mp-0", &[]);
    assert_eq!(workers(), before);
}

fn the_kubeconfig_is_found_as_kubectl_finds_it(it: &Management) {
    std::fs::rename(it.home.join(".kube/config"), it.home.join("real")).unwrap();
    it.exits(2, "list shop", &["no kubeconfig"]);
    it.write("first", "current-context: gone");
    let listed = |arguments| it.cli(arguments).env("KUBECONFIG", "absent:first:real").output().unwrap();
    assert!(listed("list shop --kube-context c").status.success());
    assert!(String::from_utf8_lossy(&listed("list shop").stderr).contains("gone"));
    it.exits(2, "list shop --kubeconfig absent", &["absent"]);
    it.exits(2, "list shop --kubeconfig real --context c", &["use --kube-context"]);

    let mut config = yaml(&std::fs::read_to_string(it.home.join("real")).unwrap());
    config["users"][0]["user"] = json!({"exec": {"apiVersion": "client.authentication.k8s.io/v1",
        "command": "sh", "args": ["-c", "echo hush; exit 3"]}});
    it.write("plugin", &config.to_string());
    let said = String::from_utf8(listed("list shop --kubeconfig plugin").stderr).unwrap();
    assert!(said.contains("exit status: 3") && !said.contains("hush"), "{said}");
}
