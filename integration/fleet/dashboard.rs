//! These tests drive the dashboard in a real browser.

use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::json;
use sluice_test_kit::browser::{Browser, ENTER, ESCAPE, PROGRAMS, RIGHT, dashboard};
use sluice_test_kit::fleet::{Fleet, PREP, instant_steps, snos};
use sluice_test_kit::lab::send_signal;
use sluice_test_kit::prelude::*;

const HOSTILE: &str = "=1+1 <img src=x onerror=\"window.broken=1\"> & \u{1b}[2J";

pub fn all() -> Vec<Test> {
    let mut all = tests![PROGRAMS;
        a_rollout_is_followed_and_steered_by_keyboard_and_text_from_nodes_stays_text,
        a_pid_limit_gets_the_clis_checks_and_a_read_only_context_no_buttons,
    ];
    all.extend(tests![&["curl"]; only_the_first_holder_of_the_link_gets_in_and_only_from_the_page_itself]);
    all
}

fn a_rollout_is_followed_and_steered_by_keyboard_and_text_from_nodes_stays_text() {
    let mut fleet = Fleet::on_sqlite("");
    fleet.ok("pool set east --selector side=0 --max-unavailable 4 --max-failures 1");
    fleet.ok("pool set west --selector side=1 --require-approval");
    let script = |node: usize, _: &str, _| {
        (Duration::from_millis(20 * node as u64), (node == 2).then(|| HOSTILE.into()))
    };
    fleet.enrol(snos(12, |node| format!("side={}", node / 6)), Box::new(script));
    let ((_server, link), page) = (dashboard(&fleet, ""), Browser::start(&fleet));
    page.open(&link);
    page.until_shown("main", "No rollout is under way");
    assert_eq!((page.count(".map .well"), page.eval("location.hash")), (12, json!("#/")));

    fleet.exits(1, &format!("{PREP} --pools east,west --wait"), &["rollout 1 failed"]);
    page.until_shown("#ended", "upgrade prep to 4.19.3");
    fleet.ok("context create ops --role operator");
    fleet.ok("upgrade start --pools west --yes --context ops.toml");
    page.until_shown("#rollout-2", "pool \"west\" needs approval");
    assert_eq!([".problem", ".enlisted"].map(|it| page.count(&format!(".map {it}"))), [1, 6]);
    page.screenshot("overview");

    page.tab_to("[aria-label='Pause west']");
    page.press(ENTER);
    page.until_shown("dialog", "Pause pool west");
    page.press(&format!("<b>CHG-7</b>{ENTER}"));
    page.until_shown("#rollout-2", "paused by admin: <b>CHG-7</b>");
    // The keyboard focus stays on the pool's button after the dialog has closed and the page has updated.
    page.press(ENTER);
    page.until_shown("dialog", "Resume pool west");
    page.tab_to(".main");
    page.press(ENTER);

    fleet.nodes().control(|it| it.holds_steps = true);
    page.click("[aria-label='Approve west']");
    page.click("dialog .main");
    page.until_shown("#rollout-2", "1 busy");
    page.click("[aria-label='Abort rollout 2']");
    page.until_shown("dialog", "Abort rollout 2");
    page.press(ESCAPE);
    assert_eq!(fleet.json("rollout show 2")["state"], "running");
    page.click("[aria-label='Abort rollout 2']");
    page.click("dialog .main");
    page.until_shown("#rollout-2", "aborted by admin");
    fleet.nodes().control(|it| it.holds_steps = false);
    let audit = fleet.json("audit");
    let actions = Vec::from_iter(audit.as_array().unwrap().iter().rev().take(4).map(|it| &it["action"]));
    assert_eq!(actions, ["rollout abort", "rollout approve", "pool resume", "pool pause"]);

    page.tab_to(".map a");
    page.press(&[RIGHT, RIGHT, ENTER].concat());
    page.until_shown("h1", "site-00002/sno");
    for words in ["eth0", "400 of 4096", "rhcos", "Rollout 1", "<img src=x"] {
        page.until_shown("main", words);
    }
    page.screenshot("node");

    page.click("a[href='#/rollouts/1']");
    page.until_shown("#causes", "=1+1 <img src=x");
    assert_eq!(page.count("#durations svg"), 3);
    page.click("[data-csv]");
    until("the report is saved", || fleet.path("rollout-1.csv").exists());
    let saved = std::fs::read_to_string(fleet.path("rollout-1.csv")).unwrap();
    assert!(saved.contains("\"'=1+1 <img") && saved == fleet.ok("rollout report 1 -o csv"), "{saved}");
    assert_eq!((page.count("main img, main b"), page.eval("window.broken")), (0, json!(null)));

    page.eval("location.hash = '#/%2e%2e/csv/1'");
    page.until_shown("h1", "Overview");
    page.navigate("back");
    page.until_shown("#causes", "=1+1");

    let background = || page.eval("getComputedStyle(document.body).backgroundColor");
    let light = background();
    page.devtools(
        "Emulation.setEmulatedMedia",
        json!({"features": [{"name": "prefers-color-scheme", "value": "dark"}]}),
    );
    assert_ne!(background(), light);
    page.screenshot("rollout-dark");
    page.click("#theme");
    assert_eq!(background(), light);

    page.fill("[type=search]", &format!("WITH A problem{ENTER}"));
    page.until_shown("tbody", "site-00002/sno");
    page.click("nav [href='#/skew']");
    page.until_shown("h2", "Usual 12");
    page.screenshot("skew");

    page.click("nav [href='#/pools']");
    page.until_shown("#pool-east", "of 4 allowed");
    fleet.signal(0, Signal::SIGKILL);
    page.until_shown("#trouble", "no answer from the coordinator");
    page.until_shown("#pool-east", "of 4 allowed");
    assert_eq!(page.errors().first(), None);
}

fn a_pid_limit_gets_the_clis_checks_and_a_read_only_context_no_buttons() {
    let mut fleet = Fleet::on_sqlite("");
    fleet.enrol(snos(2, |_| String::new()), instant_steps());
    let ((_server, link), page) = (dashboard(&fleet, ""), Browser::start(&fleet));
    page.open(&link);
    page.click("nav [href='#/limits']");
    page.click("[aria-label='Set a new limit']");
    page.fill("dialog [name=cluster]", " site-00001 ");
    for (limit, says) in [("8,192", "digits alone"), ("100", "out of range"), ("20000", "--allow-high-limit")]
    {
        page.fill("dialog [name=limit]", &format!("{limit}{ENTER}"));
        page.until_shown("dialog [role=alert]", says);
    }
    page.click("dialog [name=high]");
    page.click("dialog [name=reboot]");
    page.click("dialog .main");
    page.until_shown("dialog", "Each of these nodes will reboot");
    page.until_shown("dialog", "will reboot without a drain");
    page.screenshot("limit");
    page.click("dialog [value=edit]");
    page.click("dialog [type=checkbox][name=reboot]");
    page.click("dialog [value=review]");
    page.until_shown("dialog", "for all workers in site-00001");
    page.until_shown("dialog", "No pod, kubelet or node restarts");
    assert_eq!(fleet.json("kubeletconfig list"), json!([]));
    page.click("dialog [value=apply]");
    page.until_shown("dialog", "Rollout 1 is bringing the nodes to it");
    page.press(ESCAPE);
    page.until_shown("main tbody", "20000");
    fleet.ok("rollout watch 1");

    page.click("[aria-label='Edit site-00001/workers']");
    page.fill("dialog [name=limit]", &format!("8192{ENTER}"));
    page.click("dialog [value=apply]");
    page.until_shown("main tbody", "8192");
    fleet.ok("rollout watch 2");
    assert_eq!(fleet.json("node show site-00001/sno")["facts"]["pids"]["wanted"], 8192);

    fleet.ok("context create noc --role read-only");
    let (_server, link) = dashboard(&fleet, "--context noc.toml");
    page.open(&link);
    page.until_shown("#context", "noc (read-only)");
    for (view, words) in [("limits", "8192"), ("pools", "default")] {
        page.click(&format!("nav [href='#/{view}']"));
        page.until_shown("main tbody", words);
        assert_eq!(page.count("main [data-act]"), 0);
    }
    let request = "{method: 'POST', headers: {Authorization: 'Bearer ' + localStorage.secret}, \
        body: new URLSearchParams('verb=pause&pool=default&confirmed=true')}";
    let answer = page.eval(&format!("fetch('/act/steer', {request}).then(it => it.text())"));
    assert!(answer.as_str().unwrap().contains("only an operator may do this"), "{answer}");
    assert_eq!(page.errors().first(), None);
}

fn only_the_first_holder_of_the_link_gets_in_and_only_from_the_page_itself() {
    let fleet = Fleet::on_sqlite("");
    let (mut server, link) = dashboard(&fleet, "--port 7080");
    fleet.exits(2, "dashboard --port 7080", &["Choose another --port"]);
    let curl = |arguments: &str| {
        let mut command = fleet.command("curl", &format!("-s -w ~%{{http_code}} 127.0.0.1:7080{arguments}"));
        String::from_utf8(command.output().unwrap().stdout).unwrap()
    };
    let bearing = |secret: &str| format!("-H Authorization:~Bearer~{secret}");
    let token = bearing(link.strip_prefix("http://127.0.0.1:7080/#token=").unwrap());
    assert!(curl("/ -i").contains("frame-ancestors 'none'"));
    for refused in
        [format!("/view/ {token}"), "/csv/1".into(), format!("/session -X POST {}", bearing("guess"))]
    {
        assert!(curl(&refused).ends_with(" 401"), "{refused}");
    }
    let secret = bearing(curl(&format!("/session -X POST {token}")).strip_suffix(" 200").unwrap());
    assert!(curl(&format!("/session -X POST {token}")).contains("has been used"));

    let pause = format!("/act/steer -d verb=pause&pool=default&confirmed=true {secret} -H");
    for header in
        ["Origin:http://example.com", "Origin:http://127.0.0.1:7081", "Origin:null", "Host:example.com:7080"]
    {
        assert!(curl(&format!("{pause} {header}")).ends_with(" 403"), "{header}");
    }
    assert_eq!(fleet.json("pool list")[0]["paused"], false);
    assert_eq!(curl(&format!("{pause} Host:localhost:9000 -H Origin:http://localhost:9000")), " 200");
    assert_eq!(fleet.json("pool list")[0]["paused"], true);

    send_signal(server.0.id(), Signal::SIGINT);
    assert!(server.0.wait().unwrap().success());
}
