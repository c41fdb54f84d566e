//! This test takes an agent and the CLI through a real HTTP proxy.

use std::fs;

use sluice_test_kit::cluster::Cluster;
use sluice_test_kit::lab::{Lab, SMALL, append_to, exec, spawn};
use sluice_test_kit::paths::sluice;
use sluice_test_kit::prelude::*;

pub fn all() -> Vec<Test> {
    tests![&["ip", "tinyproxy"]; the_agent_and_the_cli_follow_the_proxy_settings]
}

const PROXY: &str = "http://node:hunter2@192.0.2.254:3128";

fn the_agent_and_the_cli_follow_the_proxy_settings() {
    let mut cluster = Cluster::build(1, SMALL, "");
    cluster.start_coordinator().unwrap();
    cluster.issue_tokens().unwrap();
    let dir = cluster.dir.clone();
    fs::write(dir.join("proxy.conf"), "Port 3128\nTimeout 600\nBasicAuth node hunter2\n").unwrap();
    let mut tinyproxy = Lab::command(&cluster.hub, "tinyproxy").unwrap();
    let proxy =
        spawn(tinyproxy.args(["-d", "-c"]).arg(dir.join("proxy.conf")), append_to(&dir.join("proxy.log")));
    let restart_with = |cluster: &mut Cluster, settings: &str| {
        fs::create_dir_all(dir.join("n1/root/etc/mco")).unwrap();
        fs::write(dir.join("n1/root/etc/mco/proxy.env"), settings).unwrap();
        cluster.nodes[0].agent = None;
        cluster.start_agent(0).unwrap();
    };
    let until_connected =
        |cluster: &Cluster| until("it is connected", || cluster.status(0)["connected"] == true);
    exec(&cluster.nodes[0].host.namespace, "ip rule add dport 7443 prohibit");

    restart_with(&mut cluster, &format!("HTTPS_PROXY={PROXY}\nNO_PROXY=.svc,192.0.2.0/24\n"));
    cluster.until_connection_problem(0, "Permission denied");
    restart_with(&mut cluster, &format!("HTTPS_PROXY={}\nNO_PROXY=\n", PROXY.replace("node", "wrong")));
    cluster.until_connection_problem(0, "through the proxy");
    assert!(!fs::read_to_string(dir.join("n1.log")).unwrap().contains("hunter2"));
    restart_with(&mut cluster, &format!("HTTPS_PROXY={PROXY}\nNO_PROXY=.svc\n"));
    until_connected(&cluster);

    let lists = |exceptions: &str| {
        let mut cli = Lab::command(&cluster.nodes[0].host.namespace, sluice()).unwrap();
        cli.args(["node", "list", "--context"]).arg(cluster.context());
        cli.env("HTTPS_PROXY", PROXY).env("NO_PROXY", exceptions).output().unwrap().status.success()
    };
    assert!(lists(".svc") && !lists("192.0.2.254"));

    // Neither a proxy that is down nor a mistyped one strands a node that has a way of its own.
    drop(proxy);
    exec(&cluster.nodes[0].host.namespace, "ip rule del dport 7443 prohibit");
    for address in [PROXY, "http://[no"] {
        restart_with(&mut cluster, &format!("HTTPS_PROXY={address}\nNO_PROXY=\n"));
        until_connected(&cluster);
    }
}
