//! This suite runs the provider under the real OpenTofu, from a local mirror, against a real coordinator and simulated
//! nodes.

#![allow(clippy::unwrap_used, clippy::expect_used)]

use std::fs;
use std::process::Command;

use serde_json::json;
use sluice_test_kit::fleet::{Fleet, instant_steps};
use sluice_test_kit::paths::{built, source};
use sluice_test_kit::prelude::*;
use sluice_test_kit::{harness, lab};

fn main() -> std::process::ExitCode {
    let tests = tests![&["ip", "tofu"];
        the_example_applies_and_drift_is_found_and_mended,
        what_exists_is_imported_and_refusals_come_with_the_plan,
        an_apply_that_times_out_is_taken_up_by_the_next,
    ];
    harness::run(tests, lab::sandbox())
}

const PLAN: &str = "plan -detailed-exitcode";
const APPLY: &str = "apply -auto-approve";

/// The CLI of this rig is `tofu`.
struct Workspace(Fleet);

impl Cli for Workspace {
    fn cli(&self, arguments: &str) -> Command {
        let mut command = self.0.command("tofu", arguments);
        command.env("TF_CLI_CONFIG_FILE", self.0.path("tofurc")).env("TF_CLI_ARGS", "-no-color");
        command.env("TF_INPUT", "0").env("HOME", &self.0.lab.dir);
        command
    }
}

impl Workspace {
    /// The fleet is the example's cluster, with two nodes that have the label `role=app` and one that has not.
    fn start() -> Self {
        let mut fleet = Fleet::on_sqlite("");
        let node = |(name, role)| (format!("edge-7.example.com/{name}"), format!("role={role}"), 1500);
        fleet.enrol([("a", "app"), ("b", "app"), ("c", "db")].map(node).into(), instant_steps());
        let platform = if cfg!(target_arch = "aarch64") { "linux_arm64" } else { "linux_amd64" };
        let folder = fleet
            .path(&format!("mirror/sluice.local/sluice/sluice/{}/{platform}", env!("CARGO_PKG_VERSION")));
        fs::create_dir_all(&folder).unwrap();
        fs::hard_link(built("terraform-provider-sluice"), folder.join("terraform-provider-sluice")).unwrap();
        let config = format!(
            "provider_installation {{\nfilesystem_mirror {{\npath = {:?}\n}}\n}}",
            fleet.path("mirror")
        );
        fs::write(fleet.path("tofurc"), config).unwrap();
        fs::write(fleet.path("main.tf"), source("examples/terraform/main.tf")).unwrap();
        let workspace = Self(fleet);
        workspace.ok("init");
        workspace
    }

    /// Replaces the example's resources.
    fn write(&self, resources: &str) {
        let example = String::from_utf8(source("examples/terraform/main.tf")).unwrap();
        fs::write(self.0.path("main.tf"), [example.split("resource ").next().unwrap(), resources].concat())
            .unwrap();
    }
}

fn limit(name: &str, more: &str) -> String {
    format!("resource \"sluice_kubeletconfig\" \"{name}\" {{\ncluster = var.cluster\n{more}\n}}\n")
}

fn the_example_applies_and_drift_is_found_and_mended() {
    let tofu = Workspace::start();
    let fleet = &tofu.0;
    tofu.ok(APPLY);
    fleet.assert_each_ran_once("apply", 2, 2);
    assert_eq!(
        tofu.ok("output -json machine_mtus").trim(),
        json!({"a": 9000, "b": 9000, "c": 9000}).to_string()
    );
    tofu.ok(PLAN);

    fs::write(fleet.path("nothing.yaml"), "version: 1").unwrap();
    assert_says(&fleet.ok("apply -f nothing.yaml --prune --dry-run"), "Nothing would change");
    fleet.ok("pool set apps --soak 1s");
    fleet.ok("kubeletconfig edit --cluster edge-7.example.com --pod-pids-limit 9000 --wait");
    fleet.ok("mtu set --cluster edge-7.example.com --machine 4000 --yes --wait");
    let plan = Vec::from_iter(tofu.exits(2, PLAN, &[]).split_whitespace()).join(" ");
    for change in ["soak = \"1s\" -> null", "pod_pids_limit = 9000 -> 8192", "machine = 4000 -> 9000"] {
        assert_says(&plan, change);
    }
    tofu.ok(APPLY);
    tofu.ok(PLAN);

    assert_says(&tofu.ok("destroy -auto-approve"), "keeps its MTU");
    let facts = &fleet.json("node show a")["facts"];
    assert_eq!(
        json!([facts["pids"]["wanted"], facts["network"]["interfaces"][0]["mtu"]]),
        json!([null, 9000])
    );
    assert_eq!(fleet.json("pool list").as_array().unwrap().len(), 1);
}

fn what_exists_is_imported_and_refusals_come_with_the_plan() {
    let tofu = Workspace::start();
    let fleet = &tofu.0;
    let mtu =
        |size| format!("resource \"sluice_mtu\" \"it\" {{\ncluster = var.cluster\nmachine = {size}\n}}\n");
    for (resources, says) in [
        (limit("it", "pod_pids_limit = 100"), "out of range"),
        (limit("it", "pod_pids_limit = 20000"), "above the usual maximum"),
        (limit("it", "pod_pids_limit = 8192\npools = [\"absent\"]"), "no pool"),
        (mtu(20_000), "9702"),
    ] {
        tofu.write(&resources);
        tofu.exits(1, PLAN, &[says]);
    }
    assert_eq!(fleet.json("rollout list"), json!([]));

    fleet.ok("pool set apps --selector role=app --max-unavailable 2");
    fleet.ok("kubeletconfig create --cluster edge-7.example.com --pod-pids-limit 8192 --wait");
    fleet.ok("mtu set --cluster edge-7.example.com --machine 9000 --yes --wait");
    fleet.ok("pool set apps --soak 1h");
    let pool = "resource \"sluice_pool\" \"it\" {\nname = \"apps\"\nselector = { role = \"app\" }\nmax_unavailable = 2\nsoak = \"1h\"\n}\n";
    tofu.write(&limit("it", "pod_pids_limit = 9000"));
    tofu.exits(1, APPLY, &["exists already"]);
    let data = "data \"sluice_kubeletconfig\" \"it\" { cluster = var.cluster }\noutput \"limit\" { value = data.sluice_kubeletconfig.it.pod_pids_limit }";
    let all = [pool, &limit("it", "pod_pids_limit = 8192"), &mtu(9000), data].concat();
    tofu.write(&all);
    for (resource, id) in
        [("pool", "apps"), ("kubeletconfig", "edge-7.example.com"), ("mtu", "edge-7.example.com")]
    {
        tofu.ok(&format!("import sluice_{resource}.it {id}"));
    }
    assert_says(&tofu.ok(APPLY), "0 added, 0 changed, 0 destroyed");
    assert_eq!(tofu.ok("output limit").trim(), "8192");

    // Another spelling of the same value is written once, and is no drift afterwards.
    tofu.write(&all.replace("1h", "60m"));
    tofu.ok(APPLY);
    tofu.ok(PLAN);
}

fn an_apply_that_times_out_is_taken_up_by_the_next() {
    let tofu = Workspace::start();
    let fleet = &tofu.0;
    fleet.ok("pool set apps --selector role=app");
    fleet.ok("pool pause apps");
    tofu.write(&limit("it", "pod_pids_limit = 8192\ntimeout = \"1s\""));
    tofu.exits(1, APPLY, &["rollout 1 has not ended yet", "is paused"]);
    tofu.exits(1, APPLY, &["rollout 1 has not ended yet"]);
    fleet.ok("pool resume apps");
    tofu.write(&limit("it", "pod_pids_limit = 8192"));
    tofu.ok(APPLY);
    fleet.assert_each_ran_once("apply", 3, 3);

    // An edit that has not reached the nodes stays in the plan.
    fleet.ok("pool pause apps");
    tofu.write(&limit("it", "pod_pids_limit = 9000\ntimeout = \"1s\""));
    tofu.exits(1, APPLY, &["rollout 2 has not ended yet"]);
    tofu.exits(2, PLAN, &[]);
    fleet.ok("pool resume apps");

    // Two configs of one cluster take turns, and a renamed one does not clash with itself.
    fleet.ok("rollout watch 2");
    tofu.write(
        &[
            limit("it", "pod_pids_limit = 9000\nname = \"new\""),
            limit("apps", "pod_pids_limit = 5000\npools = [\"apps\"]"),
        ]
        .concat(),
    );
    tofu.ok(APPLY);
    tofu.ok(PLAN);

    // A destroy that has not reached the nodes is not forgotten either.
    let text = fs::read_to_string(fleet.path("main.tf")).unwrap();
    fs::write(fleet.path("main.tf"), text.replace("= 5000", "= 5000\ntimeout = \"1s\"")).unwrap();
    tofu.ok(APPLY);
    fleet.ok("pool pause apps");
    for _ in 0..2 {
        tofu.exits(1, "destroy -auto-approve -target sluice_kubeletconfig.apps", &["has not ended yet"]);
    }
}
