//! This rig shows `sluice dashboard` in headless Chromium, driven through ChromeDriver. All three run in the lab's hub.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use base64::prelude::{BASE64_STANDARD, Engine};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::cli::Cli;
use crate::fleet::Fleet;
use crate::lab::Process;
use crate::paths::target_tmp;
use crate::wait::until;

pub const PROGRAMS: &[&str] = &["curl", "chromium", "chromedriver"];
/// WebDriver names special keys by these code points.
pub const TAB: &str = "\u{e004}";
pub const ENTER: &str = "\u{e007}";
pub const ESCAPE: &str = "\u{e00c}";
pub const RIGHT: &str = "\u{e014}";

/// Starts `sluice dashboard`, and returns the process and the link that it prints.
pub fn dashboard(fleet: &Fleet, arguments: &str) -> (Process, String) {
    let mut command = fleet.cli(&format!("dashboard {arguments}"));
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let link = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    (Process(child), link)
}

pub struct Browser<'a> {
    fleet: &'a Fleet,
    driver: Process,
    session: String,
}

impl<'a> Browser<'a> {
    pub fn start(fleet: &'a Fleet) -> Self {
        let mut command = fleet.command("chromedriver", "--port=9515 --silent");
        let driver = Process(command.env("HOME", &fleet.lab.dir).spawn().unwrap());
        until("ChromeDriver answers", || {
            fleet.command("curl", "-s 127.0.0.1:9515/status").output().unwrap().status.success()
        });
        let profile = format!("--user-data-dir={}", fleet.path("profile").display());
        let mut flags = vec![profile.as_str(), "--headless", "--disable-gpu", "--window-size=1440,900"];
        flags.extend(["--no-proxy-server", "--disable-background-networking", "--disable-component-update"]);
        // Chromium's own sandbox does not start under root.
        flags.extend(nix::unistd::geteuid().is_root().then_some("--no-sandbox"));
        let options = json!({"args": flags});
        let wanted = json!({"acceptInsecureCerts": true, "goog:chromeOptions": options, "goog:loggingPrefs": {"browser": "ALL"}});
        let mut browser = Self { fleet, driver, session: String::new() };
        let made = browser.call("", json!({"capabilities": {"alwaysMatch": wanted}}));
        browser.session = format!("/{}", made["sessionId"].as_str().unwrap());
        browser.devtools(
            "Browser.setDownloadBehavior",
            json!({"behavior": "allow", "downloadPath": fleet.lab.dir}),
        );
        browser
    }

    fn try_call(&self, path: &str, body: Value) -> Result<Value, Value> {
        let mut curl =
            self.fleet.command("curl", &format!("-s 127.0.0.1:9515/session{}{path}", self.session));
        let output = curl.args(["--json", &body.to_string()]).output().unwrap();
        let answer = serde_json::from_slice::<Value>(&output.stdout).unwrap()["value"].take();
        if answer.get("error").is_some() { Err(answer) } else { Ok(answer) }
    }

    #[track_caller]
    fn call(&self, path: &str, body: Value) -> Value {
        self.try_call(path, body).unwrap()
    }

    pub fn open(&self, url: &str) {
        self.call("/url", json!({"url": url}));
    }

    /// `command` is `back`, `forward` or `refresh`.
    pub fn navigate(&self, command: &str) {
        self.call(&format!("/{command}"), json!({}));
    }

    /// Opens a tab that shares nothing with the present one but the profile, and goes on in it.
    pub fn new_tab(&self) {
        self.call("/window", json!({"handle": self.call("/window/new", json!({"type": "tab"}))["handle"]}));
    }

    /// Returns the value of a JavaScript expression, once any promise has settled.
    #[track_caller]
    pub fn eval(&self, expression: &str) -> Value {
        self.call("/execute/sync", json!({"script": format!("return {expression}"), "args": []}))
    }

    pub fn count(&self, selector: &str) -> usize {
        serde_json::from_value(self.eval(&format!("document.querySelectorAll({}).length", json!(selector))))
            .unwrap()
    }

    #[track_caller]
    pub fn until_shown(&self, selector: &str, words: &str) {
        let shown = format!(
            "[...document.querySelectorAll({})].filter(it => it.checkVisibility()).map(it => it.innerText).join()",
            json!(selector)
        );
        until(&format!("{selector} shows {words:?}"), || self.eval(&shown).as_str().unwrap().contains(words));
    }

    /// Waits until an element matches the selector and accepts the WebDriver command.
    #[track_caller]
    fn with(&self, selector: &str, command: &str, body: Value) {
        until(&format!("{selector} takes {command}"), || {
            let found = self.try_call("/element", json!({"using": "css selector", "value": selector}));
            found.is_ok_and(|found| {
                let id = found.as_object().unwrap().values().next().unwrap().as_str().unwrap();
                self.try_call(&format!("/element/{id}/{command}"), body.clone()).is_ok()
            })
        });
    }

    #[track_caller]
    pub fn click(&self, selector: &str) {
        self.with(selector, "click", json!({}));
    }

    /// Replaces the text in a form field.
    #[track_caller]
    pub fn fill(&self, selector: &str, text: &str) {
        self.with(selector, "clear", json!({}));
        self.with(selector, "value", json!({"text": text}));
    }

    /// Sends the keys to the element that has the focus.
    pub fn press(&self, keys: &str) {
        let strokes =
            keys.chars().flat_map(|key| ["keyDown", "keyUp"].map(|kind| json!({"type": kind, "value": key})));
        self.call(
            "/actions",
            json!({"actions": [{"type": "key", "id": "keys", "actions": Vec::from_iter(strokes)}]}),
        );
    }

    /// Presses Tab until the focus is on an element that matches the selector.
    #[track_caller]
    pub fn tab_to(&self, selector: &str) {
        let is_there = |_| {
            self.press(TAB);
            self.eval(&format!("document.activeElement.matches({})", json!(selector))) == true
        };
        assert!((0..60).any(is_there), "Tab never reaches {selector}");
    }

    pub fn devtools(&self, command: &str, parameters: Value) -> Value {
        self.call("/goog/cdp/execute", json!({"cmd": command, "params": parameters}))
    }

    /// Saves a screenshot in `target/tmp`, for a person to look at.
    pub fn screenshot(&self, name: &str) {
        let image = self.devtools("Page.captureScreenshot", json!({}));
        let path = target_tmp().join(format!("dashboard-{name}.png"));
        std::fs::write(path, BASE64_STANDARD.decode(image["data"].as_str().unwrap()).unwrap()).unwrap();
    }

    /// Returns the page's exceptions and content security policy violations. Refused requests are left out.
    pub fn errors(&self) -> Vec<Value> {
        let mut log: Vec<Value> =
            serde_json::from_value(self.call("/se/log", json!({"type": "browser"}))).unwrap();
        log.retain(|entry| entry["level"] == "SEVERE" && entry["source"] != "network");
        log
    }
}

impl Drop for Browser<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let script = json!({"script": "return document.body.innerText", "args": []});
            eprintln!("{:?}", self.try_call("/execute/sync", script));
        }
        killpg(Pid::from_raw(self.driver.0.id().cast_signed()), Signal::SIGKILL).ok();
    }
}
