//! These tests prep over a link that is slow, and that drops.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use serde_json::json;
use sluice_test_kit::lab::within;
use sluice_test_kit::ostree::registry::HOST;
use sluice_test_kit::ostree::seed::Seed;
use sluice_test_kit::ostree::{Kind, PROGRAMS, Sno, sh};
use sluice_test_kit::prelude::*;
use sluice_test_kit::rootfs::{AGENT, put};

pub fn all() -> Vec<Test> {
    tests![PROGRAMS; a_download_that_is_cut_off_resumes_at_its_rate_and_shows_its_bytes]
}

/// The cluster's proxy is at this address.
const PROXY: &str = "192.0.2.254:3128";
const MIB: u64 = 1 << 20;

#[derive(Default)]
struct Link {
    /// Each request for a layer is listed with its first byte, and how many bytes it got.
    requests: Vec<(String, u64, u64)>,
    /// Each of the next requests for a layer is cut off after this many bytes. The last is the next.
    cuts: Vec<u64>,
}

fn forward(client: &TcpStream, mut registry: &TcpStream, link: &Mutex<Link>) -> io::Result<()> {
    let head: Vec<String> =
        BufReader::new(client).lines().map_while(Result::ok).take_while(|it| !it.is_empty()).collect();
    let Some(target) = head.first().and_then(|line| line.strip_prefix(&format!("GET http://{HOST}"))) else {
        return { client }.write_all(b"HTTP/1.1 403 Forbidden\r\n\r\n");
    };
    registry.write_all(format!("GET {target}\r\n{}\r\n\r\n", head[1..].join("\r\n")).as_bytes())?;
    let (mut answer, mut length) = (BufReader::new(registry), 0);
    for line in (&mut answer).lines().map_while(Result::ok).take_while(|it| !it.is_empty()) {
        length = line.strip_prefix("Content-Length: ").map_or(length, |it| it.parse().unwrap());
        write!({ client }, "{line}\r\n")?;
    }
    write!({ client }, "\r\n")?;
    let from =
        head.iter().find_map(|line| line.strip_prefix("Range: bytes=")?.trim_end_matches('-').parse().ok());
    if length > MIB {
        let mut link = link.lock().unwrap();
        length = link.cuts.pop().unwrap_or(length).min(length);
        link.requests.push((target.into(), from.unwrap_or(0), length));
    }
    io::copy(&mut answer.take(length), &mut { client })?;
    client.shutdown(Shutdown::Both)
}

fn start_proxy(sno: &Sno) -> Arc<Mutex<Link>> {
    let (hub, link) = (sno.lab.hub.try_clone().unwrap(), Arc::<Mutex<Link>>::default());
    let (listener, shared) = (within(&hub, || TcpListener::bind(PROXY)).unwrap(), link.clone());
    std::thread::spawn(move || {
        for client in listener.incoming().map_while(Result::ok) {
            let (registry, link) = (within(&hub, || TcpStream::connect(HOST)).unwrap(), shared.clone());
            std::thread::spawn(move || forward(&client, &registry, &link));
        }
    });
    sno.run(&format!(
        "mkdir /etc/mco; printf 'HTTP_PROXY=http://{PROXY}\\nNO_PROXY=.local\\n' >/etc/mco/proxy.env"
    ));
    link
}

fn a_download_that_is_cut_off_resumes_at_its_rate_and_shows_its_bytes() {
    let mut sno = Sno::start(Kind::Container);
    let link = start_proxy(&sno);
    sh(&sno.dir, "for layer in a b c; do mkdir $layer; head -c 8M /dev/urandom >$layer/$layer; done");
    let layers = ["a", "b", "c"].map(|name| sno.dir.join(name));
    let digest = sno.registry.push_layers("tool", &layers.each_ref().map(|it| &**it), "amd64", &json!({}));
    let seed = Seed::new(&sno, "good");
    put(&seed.image.join("containers.list"), format!("{HOST}/tool@{digest}"), 0o644);
    let image = seed.pack().push(&sno, "seed");

    sno.arm("precaching-images");
    let prep = sno.start_upgrade(&format!("prep --pools a {image} --download-rate 24Mbit"));
    sno.until_stopped();
    // podman goes on from the middle of the first layer. It gives up when the link stays down in the second.
    *link.lock().unwrap() = Link { requests: Vec::new(), cuts: vec![0, 0, 0, 2 * MIB, u64::MAX, 3 * MIB] };
    sno.resume();
    // At this rate the image takes eight seconds, and its progress is shown after five.
    sno.until_node("sluice upgrade status --local | grep 'precached 0 of 1 images: .* MiB of 24.0. MiB'");
    sno.until("the second try is in the third layer", |_| link.lock().unwrap().requests.len() >= 8);
    sno.run(&format!("systemctl restart {AGENT}"));
    assert_eq!(sno.outcome(prep)["state"], "succeeded");
    sno.run(&format!("podman image exists {HOST}/tool@{digest}"));

    let requests = std::mem::take(&mut link.lock().unwrap().requests);
    let starts =
        |of: usize| Vec::from_iter(requests.iter().filter(|it| it.0 == requests[of].0).map(|it| it.1 / MIB));
    assert_eq!([starts(0), starts(2)], [vec![0, 3], vec![0, 2, 0]], "{requests:?}");
}
