//! These tests do a team's work in the dashboard: starting changes, finding nodes, and sharing one over TLS.

use std::time::Duration;

use serde_json::{Value, json};
use sluice_test_kit::browser::{Browser, ENTER, PROGRAMS, dashboard};
use sluice_test_kit::fleet::{Fleet, PREP, instant_steps, snos};
use sluice_test_kit::prelude::*;

pub fn all() -> Vec<Test> {
    tests![PROGRAMS;
        changes_start_by_keyboard_from_a_dry_run_and_the_command_shown_asks_for_the_same,
        the_view_of_all_nodes_is_in_the_url_and_fits_a_phone,
        a_shared_dashboard_keeps_each_user_to_their_role_and_ends_with_their_context,
    ]
}

fn last_request(fleet: &Fleet) -> Value {
    fleet.json("audit").as_array().unwrap().last().unwrap()["detail"].clone()
}

fn changes_start_by_keyboard_from_a_dry_run_and_the_command_shown_asks_for_the_same() {
    let mut fleet = Fleet::on_sqlite("");
    fleet.ok("pool set east --selector side=0");
    fleet.ok("pool set west --selector side=1");
    let script = |node: usize, step: &str, tries| {
        let fails = step == "start" && ((node == 1 && tries == 0) || node == 2);
        (Duration::from_millis(100), fails.then(|| "the cluster was not healthy".into()))
    };
    fleet.enrol(snos(6, |node| format!("side={}", node / 3)), Box::new(script));
    let ((_server, link), page) = (dashboard(&fleet, ""), Browser::start(&fleet));
    let enter = |selector: &str, keys: &str| {
        page.tab_to(selector);
        page.press(keys);
    };
    page.open(&link);
    page.until_shown("main", "Change an MTU");
    enter("[aria-label^='Change an MTU']", ENTER);
    page.until_shown("dialog", "Machine MTU");
    enter("[name=pools]", "east, west");
    enter("[name=machine]", &format!("9,000{ENTER}"));
    page.until_shown("dialog [role=alert]", "Machine MTU: ");
    page.fill("dialog [name=machine]", &format!(" 9000 {ENTER}"));
    page.until_shown("dialog tbody", "site-00005/sno");
    page.screenshot("mtu-review");
    let command = page.eval("document.querySelector('#command').textContent");
    assert_eq!(fleet.json("rollout list"), json!([]));
    enter("[value=start]", ENTER);
    page.until_shown("dialog", "Rollout 1 has started");
    page.press(ENTER);
    fleet.ok("rollout watch 1");
    let from_form = last_request(&fleet);
    fleet.ok("mtu set --pools east,west --machine 1500 --yes --wait");
    let in_a_shell = |command: Value| {
        let mut shell = fleet.command("sh", "-c");
        let line =
            format!("\"$0\" {} --yes --wait", command.as_str().unwrap().strip_prefix("sluice ").unwrap());
        assert!(shell.arg(line).arg(sluice_test_kit::paths::sluice()).output().unwrap().status.success());
    };
    in_a_shell(command);
    assert_eq!(last_request(&fleet), from_form);

    enter("[aria-label^='Start an upgrade']", ENTER);
    page.until_shown("dialog", "Seed image");
    enter("[name=pools]", "east,west");
    enter("[name=image]", &format!("registry.example.com/seed:1{ENTER}"));
    page.until_shown("dialog [role=alert]", "only half given");
    enter("[name=version]", &format!("4.19.3{ENTER}"));
    page.until_shown("dialog", "6 of 6 take part");
    let command = page.eval("document.querySelector('#command').textContent");
    enter("[value=edit]", ENTER);
    page.until_shown("dialog", "Seed image");
    enter("[value=review]", ENTER);
    page.until_shown("dialog", "6 of 6 take part");
    enter("[value=start]", ENTER);
    page.until_shown("dialog", "Rollout 4 has started");
    page.press(ENTER);
    fleet.ok("rollout watch 4");
    let from_form = last_request(&fleet);
    fleet.ok("upgrade abort --pools east,west --yes --wait");
    in_a_shell(command);
    assert_eq!(last_request(&fleet), from_form);

    fleet.ok("pool pause west");
    fleet.exits(1, "upgrade start --pools east,west --yes --wait", &["halted"]);
    page.open(&link.replace("#token", "#/rollouts/7?"));
    page.until_shown("#causes", "site-00001/sno");
    enter("[aria-label='Retry rollout 7']", ENTER);
    page.until_shown("dialog", "Retry rollout 7");
    enter("dialog .main", ENTER);
    page.until_shown("#causes", "site-00002/sno");
    enter("[aria-label='Skip a node rollout 7']", ENTER);
    page.until_shown("dialog", "Skip a node in rollout 7");
    page.press(ENTER);
    page.until_shown("#rollout-7", "Skipped: site-00002/sno");
    page.until_shown("#estimate", "it would end at about");
    assert_eq!(["tbody tr", "rect"].map(|it| page.count(&format!("#timeline {it}"))), [2, 1]);
    page.screenshot("timeline");
    assert_eq!(page.errors().first(), None);
}

fn the_view_of_all_nodes_is_in_the_url_and_fits_a_phone() {
    let mut fleet = Fleet::on_sqlite("");
    fleet.ok("pool set odd --selector odd=1");
    fleet.enrol(snos(230, |node| format!("odd={}", node % 2)), instant_steps());
    fleet.ok(&format!("{PREP} --nodes site-00003/sno --wait"));
    let ((_server, link), page) = (dashboard(&fleet, ""), Browser::start(&fleet));
    let first_is = |node: &str| page.until_shown("tbody tr:first-child", node);
    page.open(&link);
    page.click("nav [href='#/nodes']");
    page.click("[aria-label='Next page']");
    first_is("site-00100");
    // The button keeps the focus.
    page.press(ENTER);
    first_is("site-00200");
    assert_eq!(page.count("tbody tr"), 30);
    page.tab_to("#filters select");
    page.press("o");
    page.tab_to("#filters button");
    page.press(ENTER);
    page.until_shown("h1", "Nodes 115");
    for first in ["site-00001", "site-00229"] {
        page.click("thead th:first-child button");
        until("the order is shown", || page.count("[aria-sort]") == 1);
        first_is(first);
    }
    let url = page.eval("location.href");
    page.navigate("refresh");
    first_is("site-00229");
    (0..3).for_each(|_| page.navigate("back"));
    first_is("site-00200");
    assert_eq!(page.eval("document.querySelector('[name=pool]').value"), "");

    page.new_tab();
    page.devtools(
        "Emulation.setDeviceMetricsOverride",
        json!({"width": 360, "height": 740, "deviceScaleFactor": 1, "mobile": false}),
    );
    page.open(url.as_str().unwrap());
    first_is("site-00229");
    assert_eq!(page.eval("document.querySelector('[name=pool]').value"), "odd");
    page.fill("#filters [name=find]", &format!("site-0001{ENTER}"));
    page.until_shown("h1", "Nodes 5");
    page.screenshot("phone-nodes");
    for (view, words) in [
        ("nodes?page=9", "Page 3 of 3"),
        ("nodes/site-00003/sno", "PID headroom"),
        ("pools", "Pools 2"),
        ("limits", "Pod PID limits"),
        ("skew", "Fleet skew"),
        ("rollouts?history=all that are kept", "Rollouts 1"),
        ("rollouts/1", "Timeline"),
        ("", "Ended lately"),
    ] {
        page.eval(&format!("location.hash = '#/{view}'"));
        page.until_shown("main", words);
        assert_eq!(
            page.eval("document.documentElement.scrollWidth <= innerWidth"),
            true,
            "{view} is too wide"
        );
    }
    page.screenshot("phone");
    page.click("[aria-label^='Start an upgrade']");
    page.until_shown("dialog", "Seed image");
    assert_eq!(page.eval("(it => it.scrollWidth <= it.clientWidth)(document.querySelector('dialog'))"), true);
    page.screenshot("phone-form");
    assert_eq!(page.errors().first(), None);
}

fn a_shared_dashboard_keeps_each_user_to_their_role_and_ends_with_their_context() {
    let mut fleet = Fleet::on_sqlite("");
    fleet.refuses("dashboard --shared", "--dashboard-listen");
    (fleet.coordinators[0], fleet.flags) = (None, "--dashboard-listen 192.0.2.1:7444".into());
    fleet.start_coordinator(0);
    fleet.until_active(0);
    fleet.enrol(snos(3, |_| String::new()), instant_steps());
    fleet.ok("context create edge --role operator --clusters site-00001");
    fleet.ok("context create noc --role viewer");
    let link = |name: &str| fleet.ok(&format!("dashboard --shared --context {name}.toml")).trim().to_owned();
    let curl = |arguments: &str| {
        let arguments = format!("-s --cacert c0/ca.crt -w ~%{{http_code}} https://192.0.2.1:7444{arguments}");
        String::from_utf8(fleet.command("curl", &arguments).output().unwrap().stdout).unwrap()
    };
    let bearing = |secret: &str| format!("-H Authorization:~Bearer~{secret}");
    let token = bearing(link("noc").split_once("#token=").unwrap().1);
    let viewer = bearing(curl(&format!("/session -X POST {token}")).strip_suffix(" 200").unwrap());
    for (request, says) in [
        (format!("/session -X POST {token}"), "has been used"),
        ("/view/".into(), "Run `sluice login`"),
        (format!("/v1/nodes {viewer}"), " 404"),
        (format!("/view/nodes {viewer}"), "site-00002/sno"),
        (format!("/view/nodes {viewer} -H Origin:https://example.com"), " 403"),
        (format!("/act/steer -d verb=pause&pool=default&confirmed=true {viewer}"), "only an operator"),
    ] {
        assert_says(&curl(&request), says);
    }

    let page = Browser::start(&fleet);
    page.open(&link("edge"));
    page.until_shown("#context", "edge");
    page.click("[aria-label^='Change an MTU']");
    page.fill("dialog [name=machine]", "9000");
    page.fill("dialog [name=cluster]", &format!("site-00000{ENTER}"));
    page.until_shown("dialog [role=alert]", "outside the scope");
    page.fill("dialog [name=cluster]", &format!("site-00001{ENTER}"));
    page.click("dialog [value=start]");
    page.click("dialog a");
    page.until_shown("#rollout-1", "by edge");
    page.click("nav [href='#/nodes']");
    page.until_shown("h1", "Nodes 1");
    let secret = page.eval("localStorage.secret");
    page.click("#leave");
    page.until_shown("#trouble", "Run `sluice login`");
    assert!(curl(&format!("/view/ {}", bearing(secret.as_str().unwrap()))).ends_with(" 401"));

    fleet.ok("context revoke noc");
    assert_says(&curl(&format!("/view/nodes {viewer}")), "has been revoked");
    assert_eq!(page.errors().first(), None);
}
