//! This test rolls agents out with `sluice agent-update`, on a node that a MachineConfig has set up.

use std::fs;

use sluice_test_kit::paths::sluice_node;
use sluice_test_kit::prelude::*;
use sluice_test_kit::systemd::NSPAWN;

use crate::installer::{apply, publish, running_binary, start, until_installer};

pub fn all() -> Vec<Test> {
    tests![NSPAWN; an_update_stays_until_the_pin_changes_and_one_that_never_reports_is_replaced]
}

/// This stand-in starts as a healthy agent would, and looks for its coordinator in the wrong place.
const NEVER_REPORTS: &str = "#!/bin/sh
    [ $1 = agent ] || exec /srv/real \"$@\"
    sed s/:7443/:1/ /etc/sluice/agent.toml >/run/astray.toml
    exec /srv/real agent --config /run/astray.toml
";

fn an_update_stays_until_the_pin_changes_and_one_that_never_reports_is_replaced() {
    let cluster = start();
    let first = fs::read(sluice_node()).unwrap();
    let second = [first.as_slice(), b"a later build"].concat();
    let (pinned, new) = (publish(&cluster, &first, ""), publish(&cluster, &second, ""));
    apply(&cluster, &pinned, "");
    until_installer(&cluster, "exited", &format!("installed {pinned}"));
    cluster.approve();
    cluster.ok("pool set default --drain");
    let update = |image: &str| format!("agent-update --image {image} --nodes n1 --yes");
    let image_on_node = || cluster.json("node show n1")["facts"]["agent_update"]["image"].clone();

    cluster.node.run("cp /etc/containers/policy.json /srv");
    cluster.node.write("/etc/containers/policy.json", r#"{"default": [{"type": "reject"}]}"#, 0o644);
    assert_says(&cluster.exits(1, &format!("{} --wait", update(&new)), &[]), "signature policy");
    cluster.node.run("cp /srv/policy.json /etc/containers");
    cluster.ok("rollout retry 1");
    cluster.ok("rollout watch 1");
    assert!(running_binary(&cluster) == second && image_on_node() == new);
    assert_says(&cluster.ok(&update(&new)), "nothing to do");
    cluster.node.run("systemctl restart sluice-install");
    until_installer(&cluster, "exited", "is already installed");

    cluster.node.write("/srv/real", &first, 0o755);
    cluster.node.run("echo REPORT_SECONDS=3 >>/etc/sluice/install.env");
    let astray = publish(&cluster, NEVER_REPORTS, "");
    assert_says(
        &cluster.exits(1, &format!("{} --wait", update(&astray)), &[]),
        "did not come back and report",
    );
    cluster.ok("rollout abort 2 --wait");
    assert!(running_binary(&cluster) == second);

    // An abort takes the node back to what it had before the rollout, which need not be the pin.
    cluster.node.run("sed -i /REPORT_SECONDS/d /etc/sluice/install.env");
    cluster.ok(&update(&pinned));
    until("the trial has begun", || cluster.node.path("/usr/local/bin/.sluice.previous").exists());
    cluster.ok("rollout abort 3 --wait");
    assert!(running_binary(&cluster) == second);

    let sum = cluster.node.run("sha256sum /srv/real | head -c 64");
    apply(&cluster, &pinned, &format!("--sha256 {} --sha256 {sum}", "0".repeat(64)));
    until("the changed pin has won", || cluster.node.run("sluice status -o json || :").contains(&pinned));
    assert!(running_binary(&cluster) == first);
}
