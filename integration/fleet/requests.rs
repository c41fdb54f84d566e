//! These tests call the HTTP API with curl, as a client other than the CLI would.

use std::fs;
use std::io::Read;
use std::net::TcpStream;
use std::time::Duration;

use serde_json::Value;
use sluice_test_kit::fleet::{ADDRESSES, Fleet, PREP, instant_steps, snos};
use sluice_test_kit::lab::within;
use sluice_test_kit::prelude::*;

pub fn all() -> Vec<Test> {
    tests![&["curl"];
        oversized_slow_and_malformed_requests_are_refused_and_others_served,
        lists_come_in_pages_that_miss_nothing,
    ]
}

/// Sends a request as the admin. Returns the status, the next page's cursor and the body.
fn curl(fleet: &Fleet, path: &str, arguments: &str) -> (u16, String, Value) {
    let context: toml::Table = fs::read_to_string(fleet.path("c0/admin.toml")).unwrap().parse().unwrap();
    let pem = ["certificate", "key"].map(|part| context[part].as_str().unwrap()).concat();
    fs::write(fleet.path("admin.pem"), pem).unwrap();
    let common = "-s --cacert c0/ca.crt --cert admin.pem -H content-type:application/json -w \\n%{http_code}~%header{sluice-next}";
    let output =
        fleet.command("curl", &format!("{common} {arguments} https://{}{path}", ADDRESSES[0])).output();
    let output = String::from_utf8(output.unwrap().stdout).unwrap();
    let (body, last) = output.rsplit_once('\n').unwrap();
    let (status, next) = last.split_once(' ').unwrap();
    (status.parse().unwrap(), next.into(), serde_json::from_str(body).unwrap_or_default())
}

fn oversized_slow_and_malformed_requests_are_refused_and_others_served() {
    let mut fleet = Fleet::on_sqlite("");
    fleet.enrol(snos(5, |_| String::new()), instant_steps());
    let mute = within(&fleet.lab.hub, || {
        Vec::from_iter((0..300).map(|_| TcpStream::connect(ADDRESSES[0]).unwrap()))
    });
    fleet.ok(&format!("{PREP} --pools default --wait"));

    fs::write(fleet.path("large"), format!("\"{}\"", "x".repeat(300 << 10))).unwrap();
    fs::write(fleet.path("deep"), "[".repeat(100_000)).unwrap();
    fs::write(fleet.path("headers"), format!("x-large: {}\n", "x".repeat(70 << 10)).repeat(2)).unwrap();
    for (path, arguments, status, says) in [
        ("/v1/agent/enrol", "-d @large", 413, "256 KiB"),
        ("/v1/agent/enrol", "-d @large -H transfer-encoding:chunked", 413, "256 KiB"),
        ("/v1/apply", "-d {} -H content-length:99000000000", 413, "16384 KiB"),
        ("/v1/agent/enrol", "-d {} -H content-length:100", 408, "within 10 s"),
        ("/v1/agent/enrol", "-d {", 400, "EOF"),
        ("/v1/apply", "-d @deep", 422, "invalid type"),
        ("/v1/pools/a", r#"-d {"canarys":1}"#, 422, "unknown field"),
        ("/v1/mtu", r#"-d {"machine":9000,"dryrun":true}"#, 422, "unknown field `dryrun`"),
        ("/v1/pools/a", r#"-d {"windows":["never"]}"#, 422, "is not a window"),
        ("/v1/pools/a%20b", "-d {}", 400, "not a valid pool name"),
        ("/v1/nodes?limit=0", "", 400, "limit"),
        ("/v1/nodes?after=nonsense", "", 400, "not a cursor"),
        ("/v1/nodes", "-X PUT", 405, "no such route"),
        ("/v1/nodes", "-H @headers", 431, ""),
    ] {
        // A refusal that closes the connection in mid-upload may reach curl as a reset.
        let mut answers = (0..3).map(|_| curl(&fleet, path, arguments));
        let (found, _, refusal) = answers.find(|(found, ..)| *found != 0).unwrap_or_default();
        assert!(
            found == status && refusal.to_string().contains(says),
            "{path} {arguments}: {found} {refusal}"
        );
    }
    for mut stream in mute {
        stream.set_read_timeout(Some(Duration::from_mins(1))).unwrap();
        assert_eq!(stream.read(&mut [0]).unwrap(), 0, "a connection that says nothing is closed");
    }
    fleet.ok("upgrade start --pools default --yes --wait");
    let flood = format!("-s --cacert c0/ca.crt https://{}/v1/nodes/n[1-100]", ADDRESSES[0]);
    assert!(fleet.command("curl", &flood).output().unwrap().status.success());
    let audit = fleet.ok("audit");
    let anonymous = audit.lines().filter(|line| line.contains("(192.0.2.254)")).count();
    assert!((60..100).contains(&anonymous) && audit.contains("422 Unprocessable"), "{audit}");
    assert_eq!(curl(&fleet, "/v1/openapi.json", "").2["openapi"], "3.1.0");
}

fn lists_come_in_pages_that_miss_nothing() {
    let mut fleet = Fleet::on_sqlite("");
    fleet.enrol(snos(7, |node| format!("odd={}", node % 2)), instant_steps());
    fleet.ok("pool set odd --selector odd=1");
    for node in 0..3 {
        fleet.ok(&format!("node approve a-site/n{node} --fingerprint {}", node.to_string().repeat(64)));
    }
    for (list, count) in
        [("nodes?", 10), ("nodes?pool=odd&", 3), ("audit?", 6), ("pools?", 2), ("rollouts?", 0)]
    {
        let (mut all, mut after) = (Vec::new(), String::new());
        loop {
            let (_, next, page) = curl(&fleet, &format!("/v1/{list}limit=2{after}"), "");
            assert!(page.as_array().unwrap().len() <= 2);
            all.extend(page.as_array().unwrap().clone());
            after = format!("&after={next}");
            if next.is_empty() {
                break;
            }
        }
        assert_eq!(
            (all.len(), Value::from(all)),
            (count, curl(&fleet, &format!("/v1/{list}"), "").2),
            "{list}"
        );
    }
}
