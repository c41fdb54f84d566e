//! This rig is a single-node OpenShift (SNO) that can be upgraded: an ostree sysroot with the shipped units, a
//! coordinator, a registry and a kube-apiserver. The last three are outside the node, and outlive its reboots.

mod install;
mod machine;
pub mod openshift;
pub mod registry;
pub mod seed;
pub mod seed_cluster;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::time::Duration;

use nix::mount::{MntFlags, umount2};
use serde_json::Value;
use tempfile::TempDir;

pub use self::machine::Machine;

use crate::cli::{Cli, assert_says};
use crate::kube::ApiServer;
use crate::lab::{self, Lab, SMALL};
use crate::ostree::registry::Registry;
use crate::shell::Shell;
use crate::wait::until_within;

pub const PROGRAMS: &[&str] =
    &["systemd-nspawn", "nsenter", "ostree", "kube-apiserver", "setfacl", "setfattr"];
pub const USER_CFG: &str = "GRUB2_PASSWORD=grub.pbkdf2.sha512.10000.AB.CD";
pub const FAIL_POINTS: &str = "/var/lib/containers/fail-points";

#[track_caller]
pub fn sh(dir: &Path, script: &str) -> String {
    let Output { status, stdout, stderr } =
        Command::new("bash").current_dir(dir).args(["-euc", script]).output().unwrap();
    assert!(status.success(), "{script}: {}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout).unwrap().trim().into()
}

/// The kind says how the node is booted, and what holds its disk.
#[derive(PartialEq)]
pub enum Kind {
    Container,
    /// The sysroot is on a real file system instead of tmpfs, as the benchmark needs.
    ContainerOnDisk,
    /// The guest boots as RHCOS does on a server: by UEFI and GRUB's `blscfg`, with SELinux enforcing.
    Guest,
    /// This guest has no SELinux, and is quicker to build and to boot.
    BiosGuest,
}

pub struct Sno {
    pub machine: Machine,
    /// This counts a container's reboots since it was first started. A guest's are not counted.
    pub reboots: usize,
    pub api: ApiServer,
    pub registry: Registry,
    pub lab: Lab,
    /// This folder holds the node's `sysroot`.
    pub dir: PathBuf,
    _scratch: Scratch,
}

/// The node's folder is a mount that is dropped whole, since ostree makes deployments immutable and they cannot be
/// deleted.
struct Scratch(TempDir);

impl Drop for Scratch {
    fn drop(&mut self) {
        umount2(&self.0.path().join("node"), MntFlags::MNT_DETACH).ok();
    }
}

impl Cli for Sno {
    fn cli(&self, arguments: &str) -> Command {
        self.lab.cli(arguments)
    }
}

impl Shell for Sno {
    fn try_run(&self, script: &str) -> Result<String, String> {
        self.machine.try_run(script)
    }
}

impl Sno {
    /// Prepares a node that has an agent installed, without booting it.
    pub fn new(kind: Kind) -> Self {
        let scratch = Scratch(tempfile::tempdir().unwrap());
        let (top, dir) = (scratch.0.path(), scratch.0.path().join("node"));
        let mount = match kind {
            Kind::ContainerOnDisk => {
                "truncate --size 24G disk; mkfs.ext4 -q -E lazy_itable_init=0 disk; mount -o loop disk node"
            }
            _ => "mount -t tmpfs -o size=8g none node",
        };
        sh(top, &format!("mkdir node lab; {mount}"));
        let mut lab = lab::build(&top.join("lab"), 1, 0, SMALL);
        lab.start_coordinator().unwrap();
        let api = ApiServer::start(&lab);
        openshift::populate(&api);
        let machine = match kind {
            Kind::Guest | Kind::BiosGuest => {
                Machine::Guest { qemu: None, hub: lab.hub.try_clone().unwrap(), is_uefi: kind == Kind::Guest }
            }
            _ => Machine::container(&lab),
        };
        let sno = Self {
            machine,
            reboots: 0,
            api,
            registry: Registry::new(&lab, top.join("registry")),
            lab,
            dir,
            _scratch: scratch,
        };
        sno.install();
        sno
    }

    /// Boots a node, and returns when it has enrolled in the pool `a`.
    pub fn start(kind: Kind) -> Self {
        let mut sno = Self::new(kind);
        sno.boot();
        sno
    }

    pub fn boot(&mut self) {
        self.machine.power_on(&self.dir);
        self.until("the agent is online", |sno| sno.json("node list")[0]["state"] == "online");
    }

    pub fn is_guest(&self) -> bool {
        matches!(self.machine, Machine::Guest { .. })
    }

    #[track_caller]
    pub fn until(&mut self, what: &str, mut holds: impl FnMut(&mut Self) -> bool) {
        let timeout = if self.is_guest() { 15 } else { 5 };
        until_within(Duration::from_mins(timeout), what, || {
            if holds(self) {
                return true;
            }
            self.reboots += usize::from(self.machine.restart_if_exited(&self.dir));
            assert!(self.reboots < 25, "the node reboots for ever");
            // Each check starts a service in a guest, which takes emulated time away from the upgrade.
            if self.is_guest() {
                std::thread::sleep(Duration::from_secs(2));
            }
            false
        });
    }

    /// Repeats a script on the node until it succeeds.
    #[track_caller]
    pub fn until_node(&mut self, script: &str) {
        self.until(script, |sno| sno.try_run(script).is_ok());
    }

    /// Runs the script, reboots the container, and returns when its next boot has begun.
    pub fn reboot_after(&mut self, script: &str) {
        let before = self.reboots;
        self.run(script);
        // The shutdown may end the command itself.
        self.machine.try_run("systemctl reboot").ok();
        self.until("it has rebooted", |sno| sno.reboots > before);
    }

    /// Starts `sluice upgrade ARGUMENTS`, and returns its rollout's id.
    #[track_caller]
    pub fn start_upgrade(&self, arguments: &str) -> u64 {
        self.json(&format!("upgrade {arguments} --yes"))["id"].as_u64().expect("no rollout was started")
    }

    /// Waits until the rollout has ended or halted, and returns it.
    #[track_caller]
    pub fn outcome(&mut self, id: u64) -> Value {
        let show = format!("rollout show {id}");
        self.until(&format!("rollout {id} ends"), |sno| {
            !["running", "undoing"].map(Value::from).contains(&sno.json(&show)["state"])
        });
        self.json(&show)
    }

    #[track_caller]
    pub fn succeeds(&mut self, arguments: &str) {
        let rollout = self.outcome(self.start_upgrade(arguments));
        assert_eq!(rollout["state"], "succeeded", "{arguments}: {rollout:#}");
    }

    #[track_caller]
    pub fn fails(&mut self, arguments: &str, words: &str) {
        let rollout = self.outcome(self.start_upgrade(arguments));
        assert_says(rollout["failures"][0]["reason"].as_str().unwrap_or("no failure"), words);
    }

    /// Returns the node's upgrade status as the coordinator knows it.
    pub fn status(&self) -> Value {
        self.json("upgrade status")[0].take()
    }

    #[track_caller]
    pub fn assert_at(&self, state: &str, booted: &str) {
        let status = self.status();
        assert_eq!([&status["state"], &status["booted"]], [state, booted], "{status:#}");
    }

    /// Lists everything that an upgrade could leave on the node's disk, so that a test can compare before and after.
    pub fn disk_state(&self) -> String {
        self.run(
            "ostree admin status; ostree refs | sed 's|^ostree/[01]/[01]/||' | sort; ls /ostree/deploy; podman images --quiet
             ls /var/lib/containers/storage/overlay-layers | grep tar-split || true
             find /boot/ostree -type f | sort
             find /ostree/repo/objects -type f | wc -l; cat /boot/grub2/{user.cfg,grubenv}; ls /ostree/sluice/*/ 2>/dev/null || true",
        )
    }

    /// Sets a fail point, so that the next upgrade stage stops at `step` until `resume` is called. `all` stops it at
    /// every step.
    pub fn arm(&self, step: &str) {
        self.run(&format!("touch {FAIL_POINTS}/{step}"));
    }

    #[track_caller]
    pub fn until_stopped(&mut self) {
        self.until_node(&format!("test -e {FAIL_POINTS}/stopped"));
    }

    pub fn resume(&self) {
        self.run(&format!("rm {FAIL_POINTS}/stopped"));
    }

    pub fn console(&self) -> String {
        let dir = match &self.machine {
            Machine::Container(container) => container.rootfs.dir.path(),
            Machine::Guest { .. } => &self.dir,
        };
        String::from_utf8_lossy(&fs::read(dir.join("console")).unwrap_or_default()).into()
    }
}

impl Drop for Sno {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let console = self.console();
            let log = self.machine.try_run(
                "cat /ostree/sluice/upgrade.json; journalctl --no-pager --lines 40 --unit 'sluice*'",
            );
            eprintln!(
                "{}\n{}",
                console
                    .lines()
                    .filter(|line| !line.contains("OK"))
                    .rev()
                    .take(15)
                    .collect::<Vec<_>>()
                    .join("\n"),
                log.unwrap_or_else(|error| error)
            );
        }
    }
}
