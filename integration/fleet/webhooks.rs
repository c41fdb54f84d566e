//! These tests cover webhooks.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;

use base64::prelude::{BASE64_STANDARD, Engine};
use ring::hmac;
use serde_json::Value;
use sluice_test_kit::fleet::{Fleet, PREP, snos};
use sluice_test_kit::lab::within;
use sluice_test_kit::prelude::*;

pub fn all() -> Vec<Test> {
    tests![&[]; each_event_arrives_signed_and_a_receiver_that_fails_holds_up_nothing]
}

const SECRET: &[u8] = b"thirty-two bytes that sign tests";

/// Takes one delivery, checks its signature, and answers with the status. Returns its id and its body.
fn receive(listener: &TcpListener, status: u16) -> (String, Value) {
    let mut stream = None;
    until("a delivery comes", || {
        stream = listener.accept().ok().map(|(stream, _)| stream);
        stream.is_some()
    });
    let mut reader = BufReader::new(stream.unwrap());
    let head =
        Vec::from_iter(reader.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty()));
    let headers = BTreeMap::from_iter(head.iter().filter_map(|line| line.split_once(": ")));
    let mut body = vec![0; headers["content-length"].parse().unwrap()];
    reader.read_exact(&mut body).unwrap();
    write!(reader.get_mut(), "HTTP/1.1 {status} X\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
        .unwrap();
    let signed =
        [format!("{}.{}.", headers["webhook-id"], headers["webhook-timestamp"]).as_bytes(), &body].concat();
    let signature =
        BASE64_STANDARD.decode(headers["webhook-signature"].strip_prefix("v1,").unwrap()).unwrap();
    hmac::verify(&hmac::Key::new(hmac::HMAC_SHA256, SECRET), &signed, &signature).unwrap();
    (headers["webhook-id"].into(), serde_json::from_slice(&body).unwrap())
}

fn each_event_arrives_signed_and_a_receiver_that_fails_holds_up_nothing() {
    let hook = |port| {
        format!("[[webhooks]]\nurl = \"http://192.0.2.254:{port}/in-the-url\"\nsecret_file = \"hook\"\n")
    };
    let mut fleet = Fleet::build(&(hook(8080) + &hook(8081)));
    let start = "coordinator --listen 192.0.2.254:7443 --state-dir c0 --config coordinator.toml";
    fs::write(fleet.path("hook"), "short").unwrap();
    fleet.refuses(start, "does not hold 24 bytes");
    fs::write(fleet.path("hook"), format!("\u{feff}whsec_{}\r\n", BASE64_STANDARD.encode(SECRET))).unwrap();
    // The second receiver takes connections, and never answers.
    let [listener, _silent] =
        within(&fleet.lab.hub, || [8080, 8081].map(|port| TcpListener::bind(("192.0.2.254", port)).unwrap()));
    listener.set_nonblocking(true).unwrap();
    fleet.start_coordinator(0);
    fleet.until_active(0);
    fleet.enrol(
        snos(2, |_| String::new()),
        Box::new(|node, _, _| (Default::default(), (node == 1).then(|| "no".into()))),
    );

    fleet.exits(1, &format!("{PREP} --pools default --wait"), &["halted"]);
    let (id, refused) = receive(&listener, 503);
    assert_eq!((&refused["type"], &refused["data"]["rollout"]["id"]), (&"rollout.halted".into(), &1.into()));
    fleet.until_logged(0, "it answered 503");
    assert!(!fleet.log(0).contains("in-the-url"));
    fleet.coordinators[0] = None;
    fleet.start_coordinator(0);
    assert_eq!(receive(&listener, 200).0, id);

    fleet.ok("rollout retry 1");
    let (next, again) = receive(&listener, 200);
    assert!(next != id && again["type"] == "rollout.halted");

    fleet.ok("rollout skip 1 site-00001/sno");
    assert_eq!(receive(&listener, 200).1["type"], "rollout.ended");
    fleet.ok("pool set default --require-approval");
    fleet.ok("upgrade start --nodes site-00000/sno --yes");
    let (_, waiting) = receive(&listener, 204);
    assert_eq!(
        (&waiting["type"], &waiting["data"]["pool"]),
        (&"rollout.awaiting_approval".into(), &"default".into())
    );
    fleet.ok(&format!("rollout approve 2 {}", fleet.as_approver()));
    assert_eq!(receive(&listener, 200).1["data"]["rollout"]["state"], "succeeded");
}
