//! These tests cover the file, the edit and the progress rules.

use serde_json::{Value, json};
use sluice_openshift::capi::ReplicaCounts;
use sluice_openshift::resources::cluster_api::PoolKind::MachineDeployment;
use sluice_openshift::resources::cluster_api::Topology;
use sluice_openshift::resources::parse;

use crate::class::Class;
use crate::file::PoolFile;
use crate::status::{NodePoolProgress, TopologyStatus};
use crate::topology::{Edit, EditOutcome, NodePoolRequest, delete, set};

const AWS: &str =
    "{worker: {instanceType: m5.large, rootVolume: 80}, nodePoolLabels: [{key: env, value: prod}]}";
const AZURE: &str = "{worker: {vmSize: D2}}";
const VSPHERE: &str =
    "{worker: {machine: {numCPUs: 2, diskGiB: 40}, network: {mtu: 9000}}, vcenter: {server: a, template: t}}";
const SUPERVISOR: &str = "{vmClass: small, storageClass: slow, nodePoolVolumes: [], nodePoolTaints: []}";
const CUSTOM: &str = "{}";
const NEW: &str = "name: new\nworkerClass: worker\ntkrResolver: os-name=ubuntu\n";

fn yaml(text: &str) -> Value {
    serde_saphyr::from_str(text).unwrap()
}

/// Builds a cluster that has one pool and sets these variables, and a class that defines them.
fn cluster(variables: &str) -> (Topology, Class) {
    let variables = yaml(variables);
    let variables = variables.as_object().unwrap();
    let values: Vec<_> =
        variables.iter().map(|(name, value)| json!({"name": name, "value": value})).collect();
    let defined: Vec<_> = variables.keys().map(|name| json!({"name": name})).collect();
    let pool = yaml("{name: md-0, class: worker, replicas: 2, failureDomain: a, future: {field: 1}}");
    let spec = json!({"variables": defined, "workers": {"machineDeployments": [{"class": "worker"}]}});
    let class = Class(parse(&json!({"metadata": {"name": "test"}, "spec": spec})));
    let topology = json!({"variables": values, "workers": {"machineDeployments": [pool]}});
    (serde_json::from_value(topology).unwrap(), class)
}

fn edit(topology: &Topology, class: &Class, file: &str, base: Option<&str>) -> Result<Edit, String> {
    let file = file.parse().map_err(|error| format!("{error:#}"))?;
    let wanted = NodePoolRequest {
        file,
        base: base.map(String::from),
        remove_labels: Vec::new(),
        machine_pool: false,
    };
    set(topology, class, &wanted).map_err(|refusal| refusal.to_string())
}

fn overrides(topology: &Topology, pool: &str) -> Value {
    let all = topology.pool(MachineDeployment, pool).unwrap().overrides().iter().cloned();
    Value::Object(all.map(|it| (it.name.unwrap(), it.value.unwrap())).collect())
}

#[test]
fn a_new_pool_overrides_copies_of_the_clusters_variables_and_a_repeat_changes_nothing() {
    for (variables, file, expected) in [
        (CUSTOM, "az: b\nreplicas: 0", "{}"),
        (CUSTOM, "labels:\ntaints: []\nvmClass: ''\nvsphere: {numCPUs: 0, folder: }", "{}"),
        (AWS, "nodeMachineType: c5.xlarge", "{worker: {instanceType: c5.xlarge, rootVolume: 80}}"),
        (AWS, "labels: {a: 1.10}", "{nodePoolLabels: [{key: env, value: prod}, {key: a, value: '1.10'}]}"),
        (AWS, "labels: {env: }", "{nodePoolLabels: [{key: env, value: ''}]}"),
        (AWS, "labels: {env: prod}", "{}"),
        (AZURE, "nodeMachineType: D8", "{worker: {vmSize: D8}}"),
        (
            VSPHERE,
            "vsphere: {numCPUs: 8, diskGiB: 9, memoryMiB: 10, nameservers: [192.0.2.1]}",
            "{worker: {machine: {numCPUs: 8, diskGiB: 9, memoryMiB: 10}, network: {mtu: 9000, nameservers: [192.0.2.1]}}}",
        ),
        (
            VSPHERE,
            "vsphere: {vcIP: b, cloneMode: c, datacenter: d, datastore: e, folder: f, network: g, resourcePool: h, storagePolicyName: i}",
            "{vcenter: {server: b, cloneMode: c, datacenter: d, datastore: e, folder: f, network: g, resourcePool: h, storagePolicyName: i, template: t}}",
        ),
        (SUPERVISOR, "vmClass: big\nstorageClass: fast", "{vmClass: big, storageClass: fast}"),
        (
            SUPERVISOR,
            "taints: [{key: a, effect: NoExecute}]",
            "{nodePoolTaints: [{key: a, effect: NoExecute}]}",
        ),
        (
            SUPERVISOR,
            "volumes: [{name: v, mountpath: /v, capacity: {storage: 4Gi}}]",
            "{nodePoolVolumes: [{name: v, mountPath: /v, capacity: {storage: 4Gi}}]}",
        ),
    ] {
        let ((before, class), file) = (cluster(variables), format!("{NEW}{file}"));
        let first = edit(&before, &class, &file, None).unwrap();
        assert_eq!(
            (first.action, overrides(&first.topology, "new")),
            (EditOutcome::Created, yaml(expected)),
            "{file}"
        );
        assert_eq!(delete(&first.topology, "new", false).unwrap().topology, before, "{file}");
        let second = edit(&first.topology, &class, &file, None).unwrap();
        assert_eq!((second.action, second.topology), (EditOutcome::Unchanged, first.topology), "{file}");
    }
}

#[test]
fn a_copy_has_all_of_its_base_with_the_file_on_top() {
    let (before, class) = cluster(VSPHERE);
    let big = edit(&before, &class, "name: big\nvsphere: {numCPUs: 8}", Some("md-0")).unwrap().topology;
    let file = "name: copy\naz: 2\ntkrResolver: r\nvsphere: {diskGiB: 99, template: x}";
    let copy = edit(&big, &class, file, Some("big")).unwrap();
    let expected = "{name: copy, class: worker, replicas: 2, failureDomain: '2', future: {field: 1}, \
        metadata: {annotations: {run.tanzu.vmware.com/resolve-os-image: r}}, variables: {overrides: \
        [{name: worker, value: {machine: {numCPUs: 8, diskGiB: 99}, network: {mtu: 9000}}}]}}";
    assert_eq!(
        json!(copy.topology.pools(MachineDeployment)),
        json!([big.pools(MachineDeployment)[0], big.pools(MachineDeployment)[1], yaml(expected)])
    );
    assert_eq!(copy.warnings, ["vsphere.template is ignored: tkrResolver chooses the image"]);
}

#[test]
fn an_update_changes_only_replicas_and_labels_and_names_the_rest() {
    let (before, class) = cluster(AWS);
    let file = "name: md-0\nreplicas: 5\nlabels: {env: test}\naz: b\ntaints: []\nnodeMachineType: x";
    let update = edit(&before, &class, file, None).unwrap();
    let mut expected = json!(before);
    let pool = &mut expected["workers"]["machineDeployments"][0];
    pool["replicas"] = json!(5);
    pool["variables"] = yaml("overrides: [{name: nodePoolLabels, value: [{key: env, value: test}]}]");
    assert_eq!((update.action, json!(update.topology)), (EditOutcome::Updated, expected));
    let ignored: Vec<_> = update.warnings.iter().map(|line| line.split(' ').next().unwrap()).collect();
    assert_eq!(ignored, ["az", "taints", "nodeMachineType"]);
}

#[test]
fn labels_merge_and_one_can_be_removed() {
    let (before, class) = cluster("nodePoolLabels: [{key: a, value: old}, {key: a, value: new}]");
    assert_eq!(
        edit(&before, &class, "name: md-0\nlabels: {a: new}", None).unwrap().action,
        EditOutcome::Unchanged
    );
    let one = edit(&before, &class, "name: md-0\nlabels: {b: x}", None).unwrap();
    let two = edit(&one.topology, &class, "name: md-0\nlabels: {c: x}", None).unwrap();
    assert!(two.warnings[0].contains("stay: b."), "{:?}", two.warnings);
    let wanted = NodePoolRequest {
        file: "name: md-0".parse().unwrap(),
        base: None,
        remove_labels: vec!["b".into()],
        machine_pool: false,
    };
    let left = overrides(&set(&two.topology, &class, &wanted).unwrap().topology, "md-0");
    assert_eq!(left, yaml("nodePoolLabels: [{key: a, value: new}, {key: c, value: x}]"));
}

#[test]
fn a_variable_that_the_cluster_leaves_unset_starts_from_the_class() {
    let (before, mut class) = cluster(CUSTOM);
    class.0.status = parse(&yaml(
        "variables: [{name: nodePoolLabels}, {name: worker, definitions: \
         [{schema: {openAPIV3Schema: {default: {disk: 1}, properties: {vmSize: {}, disk: {}}}}}]}]",
    ));
    let after = edit(&before, &class, &format!("{NEW}labels: {{a: b}}\nnodeMachineType: D8"), None).unwrap();
    let expected = "{nodePoolLabels: [{key: a, value: b}], worker: {disk: 1, vmSize: D8}}";
    assert_eq!(overrides(&after.topology, "new"), yaml(expected));
    assert_eq!(json!(after.topology.variables), yaml("[{name: nodePoolLabels, value: []}]"));
    assert_eq!(after.topology.pools(MachineDeployment)[1].replicas, Some(1));
}

#[test]
fn a_topology_is_written_back_as_it_came() {
    let topology = yaml(
        "{version: v1, classRef: {name: c, future: 1}, variables: [{name: a, definitionFrom: x, value: {b: null}}], \
         workers: {machinePools: [{name: p}], machineDeployments: [{name: a, metadata: {}, variables: {overrides: []}}]}}",
    );
    assert_eq!(json!(serde_json::from_value::<Topology>(topology.clone()).unwrap()), topology);
}

#[test]
fn bad_input_is_refused_with_its_cause() {
    let base = Some("md-0");
    for (variables, file, base, says) in [
        (AWS, "# nothing", base, "0 YAML documents"),
        (AWS, "name: a\n---\nname: b", base, "2 YAML documents"),
        (AWS, "name: a\nreplica: 1", base, "replica"),
        (AWS, "name: a\nvsphere: {cpus: 1}", base, "cpus"),
        (AWS, "name: a\nname: b", base, "duplicate"),
        (AWS, "name: ''", base, "no name"),
        (AWS, "name: a/b", base, "not a valid pool name"),
        (AWS, "name: Big_1", base, "not a valid name for a new pool"),
        (AWS, "name: a\nreplicas: -1", base, "negative"),
        (AWS, "name: a\nreplicas: 1.5", base, "line 2"),
        (AWS, "name: a\nlabels: {a: 'b,c=d'}", base, "invalid value"),
        (AWS, "name: a\nlabels: {node-role.kubernetes.io/gpu: ''}", base, "kubelet will not start"),
        (AWS, "name: a\nlabels: {a/b/c: d}", base, "not a valid label key"),
        (AWS, "name: a\ntaints: [{key: a, effect: Never}]", base, "unknown effect"),
        (AWS, "name: a\nvolumes: [{name: v, mountPath: /v, capacity: {storage: 4GB}}]", base, "not a size"),
        (AWS, "name: a", Some("md-O"), "no node pool \"md-O\" to use as a base"),
        (AWS, "name: a\nworkerClass: worker", None, "needs workerClass and tkrResolver"),
        (AWS, "name: a\ntkrResolver: r", None, "needs workerClass and tkrResolver"),
        (AWS, "name: a\nworkerClass: gpu", base, "no worker class \"gpu\""),
        (AWS, "name: a\nvsphere: {numCPUs: 2}", base, "variable worker.machine.numCPUs"),
        (VSPHERE, "name: a\nnodeMachineType: x", base, "worker.instanceType or worker.vmSize"),
        (CUSTOM, "name: md-0\nlabels: {a: b}", None, "variable nodePoolLabels"),
        (CUSTOM, "name: a\nvmClass: x", base, "variable vmClass"),
        ("vcenter: text", "name: a\nvsphere: {folder: f}", base, "not an object"),
        ("nodePoolLabels: {a: b}", "name: a\nlabels: {a: b}", base, "not a list"),
    ] {
        let (before, class) = cluster(variables);
        let error = edit(&before, &class, file, base).expect_err(file);
        assert!(error.contains(says), "{file}: {error}");
    }
}

#[test]
fn a_file_means_the_same_however_it_is_typed() {
    let plain: PoolFile = "name: a\nreplicas: 3\naz: '1'".parse().unwrap();
    for text in [
        "---\r\nname: a # new\r\nreplicas: 3\r\naz: 1\r\n---\r\n",
        r#"{"name": "a", "replicas": "3", "az": "1"}"#,
    ] {
        assert_eq!(text.parse::<PoolFile>().unwrap(), plain, "{text}");
    }
}

#[test]
fn a_pool_is_done_only_when_its_present_spec_is_fully_ready() {
    let done = ReplicaCounts {
        is_observed: true,
        desired: 2,
        replicas: 2,
        ready: 2,
        updated: 2,
        ..Default::default()
    };
    let progress = |deployment: ReplicaCounts| {
        let counts = [((MachineDeployment, "md-0".into()), deployment)].into();
        TopologyStatus { topology: cluster(CUSTOM).0, unreconciled: None, counts }
            .progress_of_set(MachineDeployment, "md-0")
    };
    assert_eq!(progress(done.clone()), NodePoolProgress::Done);
    for behind in [
        ReplicaCounts { is_observed: false, ..done.clone() },
        ReplicaCounts { desired: 1, replicas: 1, ready: 1, updated: 1, ..done.clone() },
        ReplicaCounts { replicas: 3, ..done.clone() },
        ReplicaCounts { ready: 1, ..done.clone() },
        ReplicaCounts { updated: 1, ..done.clone() },
    ] {
        assert!(matches!(progress(behind.clone()), NodePoolProgress::Waiting(_)), "{behind:?}");
    }
    assert!(matches!(
        progress(ReplicaCounts { phase: Some("Failed".into()), ready: 0, ..done }),
        NodePoolProgress::Failed(_)
    ));
}

#[test]
fn a_new_pool_of_a_class_that_is_autoscaled_gets_no_replicas() {
    let metadata =
        json!({"annotations": {"cluster.x-k8s.io/cluster-api-autoscaler-node-group-max-size": "9"}});
    for mut worker in [json!({"metadata": metadata}), json!({"template": {"metadata": metadata}})] {
        worker["class"] = json!("elastic");
        let class = Class(parse(
            &json!({"spec": {"workers": {"machineDeployments": [worker, {"class": "worker"}]}}}),
        ));
        let replicas = |file: &str, base| {
            edit(&cluster(CUSTOM).0, &class, file, base).unwrap().topology.pools(MachineDeployment)[1]
                .replicas
        };
        let elastic = NEW.replace(": worker", ": elastic");
        assert_eq!(
            [replicas(&elastic, None), replicas(&elastic, Some("md-0")), replicas(NEW, None)],
            [None, None, Some(1)]
        );
    }
}
