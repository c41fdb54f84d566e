//! This rig boots a real systemd as PID 1 under systemd-nspawn, on a scratch overlay of the system that `need_nspawn`
//! builds. The caller must be root, and in the lab's sandbox.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::lab::{Lab, Process, append_to, spawn};
use crate::rootfs::{self, RootFs};
use crate::shell::Shell;
use crate::wait::{TIMEOUT, eventually};

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin";

/// nspawn is shown only the container's own cgroups, so it works on a host with hybrid cgroups or no systemd.
/// The container may change its network namespace, and no other kernel setting.
const BOOT: &str = r#"
    for cgroup in $CGROUPS; do echo $$ >"$cgroup/cgroup.procs"; done
    exec unshare --mount --cgroup --pid --fork --mount-proc --kill-child sh -ec '
        mount -t tmpfs none /sys/fs/cgroup
        eval "$MOUNT"
        mount -t tmpfs none /run
        SYSTEMD_NSPAWN_API_VFS_WRITABLE=network exec systemd-nspawn --quiet --directory "$0" \
            --capability=CAP_NET_ADMIN --register=no --keep-unit --console=read-only --link-journal=no \
            --resolv-conf=off $OPTIONS -- \
            sh -ec "$PREPARE; exec /lib/systemd/systemd systemd.firstboot=no $ARGUMENTS"' "$1"
"#;
const MOUNT_V2: &str = "mount -t cgroup2 none /sys/fs/cgroup";
const MOUNT_HYBRID: &str = "cd /sys/fs/cgroup; mkdir unified systemd pids; mount -t cgroup2 none unified
    mount -t cgroup -o none,name=systemd none systemd; mount -t cgroup -o pids none pids";
/// nspawn mounts every v1 controller read-only. Only pids is made writable, since the other controllers' cgroups are
/// the host's.
const PREPARE_HYBRID: &str = "mount -o remount,bind,rw /sys/fs/cgroup/pids";

pub struct Container {
    process: Option<Process>,
    network: File,
    /// The container has one cgroup in each hierarchy that it uses. The first is in the v2 hierarchy.
    cgroups: Vec<PathBuf>,
    pub rootfs: RootFs,
}

fn remove_cgroup(dir: &Path) -> std::io::Result<()> {
    for entry in fs::read_dir(dir)?.flatten().filter(|entry| entry.path().is_dir()) {
        remove_cgroup(&entry.path())?;
    }
    fs::remove_dir(dir)
}

impl Container {
    /// Prepares a container in the network namespace without booting it, so that a test can add files first.
    pub fn new(network: &File) -> Self {
        Self::on(RootFs::over("nspawn"), network)
    }

    pub fn on(rootfs: RootFs, network: &File) -> Self {
        let mut tops = ["/sys/fs/cgroup/unified", "/sys/fs/cgroup"].map(Path::new).into_iter();
        let top = tops.find(|top| top.join("cgroup.controllers").exists()).expect("no cgroup v2 tree");
        let cgroups = vec![top.join(rootfs.dir.path().file_name().unwrap())];
        Self { process: None, network: network.try_clone().unwrap(), cgroups, rootfs }
    }

    /// Gives the container the pids controller, on cgroup v1 if that is where the host has it. Returns the controller's
    /// mount point.
    pub fn enable_pids_controller(&mut self) -> &'static str {
        let top = Path::new("/sys/fs/cgroup");
        if top.join("cgroup.controllers").exists() {
            return "/sys/fs/cgroup";
        }
        let name = self.rootfs.dir.path().file_name().unwrap();
        self.cgroups.extend(["systemd", "pids"].map(|hierarchy| top.join(hierarchy).join(name)));
        "/sys/fs/cgroup/pids"
    }

    /// Begins a boot. `options` go to nspawn, `script` runs inside before systemd, and `arguments` stand for the
    /// kernel's command line.
    pub fn start(&mut self, options: &str, script: &str, arguments: &str) {
        self.cgroups.iter().for_each(|cgroup| fs::create_dir(cgroup).unwrap());
        let log = append_to(&self.rootfs.dir.path().join("console"));
        let cgroups: Vec<_> = self.cgroups.iter().map(|cgroup| cgroup.to_str().unwrap()).collect();
        let (mount, prepare) =
            if cgroups.len() > 1 { (MOUNT_HYBRID, PREPARE_HYBRID) } else { (MOUNT_V2, ":") };
        let mut command = Lab::command(&self.network, "sh").unwrap();
        command.args(["-ec", BOOT, "sh"]).arg(&self.rootfs.root);
        command
            .env("CGROUPS", cgroups.join(" "))
            .env("MOUNT", mount)
            .env("PREPARE", format!("{prepare}; {script}"));
        command.env("OPTIONS", options).env("ARGUMENTS", arguments).env("SYSTEMD_NSPAWN_LOCK", "0");
        self.process = Some(spawn(&mut command, log));
    }

    pub fn has_exited(&mut self) -> bool {
        self.process.as_mut().unwrap().0.try_wait().unwrap().is_some()
    }

    /// Boots the container, and returns when the boot has finished, even if a unit has failed.
    pub fn boot(&mut self) {
        self.start("", ":", "");
        let console = self.rootfs.dir.path().join("console");
        let booted = eventually(TIMEOUT, || {
            assert!(!self.has_exited(), "nspawn exited:\n{}", fs::read_to_string(&console).unwrap());
            self.try_run("systemctl is-system-running | grep -qE 'running|degraded'").is_ok()
        });
        assert!(booted, "the container never booted:\n{}", fs::read_to_string(&console).unwrap());
    }

    /// Kills every process at once. Files stay for the next boot, and so does the state of the network.
    pub fn power_off(&mut self) {
        if self.process.take().is_some() {
            for cgroup in &self.cgroups {
                let is_gone = eventually(TIMEOUT, || remove_cgroup(cgroup).is_ok());
                assert!(is_gone || std::thread::panicking(), "{} is still in use", cgroup.display());
            }
        }
    }

    /// A container that reboots only exits, so this waits for that and boots it again.
    pub fn finish_reboot(&mut self) {
        assert!(eventually(TIMEOUT, || self.has_exited()), "the container never shut down");
        self.power_off();
        self.boot();
    }

    fn find_init(&self) -> Option<u32> {
        let members = fs::read_to_string(self.cgroups[0].join("payload/init.scope/cgroup.procs")).ok()?;
        members.lines().filter_map(|pid| pid.parse().ok()).find(|pid| {
            let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
            status.lines().any(|line| line.starts_with("NSpid:") && line.ends_with("\t1"))
        })
    }

    /// Returns the host's process ID for the container's PID 1.
    pub fn pid(&self) -> u32 {
        self.find_init().expect("the container is not running")
    }

    /// Returns the host's path to a file of the container. While the container runs, that includes /run and
    /// /sys/fs/cgroup.
    pub fn path(&self, path: &str) -> PathBuf {
        let root = match self.find_init() {
            Some(pid) => format!("/proc/{pid}/root").into(),
            None => self.rootfs.root.clone(),
        };
        root.join(path.trim_start_matches('/'))
    }

    /// Returns the host's path to the file that lists a service's processes.
    pub fn members(&self, unit: &str) -> PathBuf {
        self.cgroups[0].join("payload/system.slice").join(unit).join("cgroup.procs")
    }

    /// Returns the host's process ID for a service that has exactly one process.
    pub fn main_process(&self, unit: &str) -> u32 {
        fs::read_to_string(self.members(unit)).unwrap().trim().parse().unwrap()
    }

    pub fn write(&self, path: &str, contents: impl AsRef<[u8]>, mode: u32) {
        rootfs::put(&self.path(path), contents, mode);
    }

    /// Builds a command that runs in all of the container's namespaces, with a clean environment.
    pub fn command(&self, program: &str) -> Command {
        self.command_in(self.pid(), program)
    }

    fn command_in(&self, init: u32, program: &str) -> Command {
        let mut command = Lab::command(&self.network, "nsenter").unwrap();
        command.env_clear().env("PATH", PATH).env("HOME", "/root").env("LANG", "C.UTF-8");
        command.args(["--all", "--target", &init.to_string(), program]);
        command
    }

    /// Returns a systemd property of the unit, such as `ActiveState` or `MainPID`.
    #[track_caller]
    pub fn property(&self, unit: &str, name: &str) -> String {
        self.run(&format!("systemctl show --value --property {name} {unit}"))
    }
}

impl Shell for Container {
    fn try_run(&self, script: &str) -> Result<String, String> {
        let init = self.find_init().ok_or("the container is not running")?;
        let mut command = self.command_in(init, "bash");
        let child =
            command.args(["-ec", script]).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let (nsenter, (running, ended)) = (Pid::from_raw(child.id().cast_signed()), mpsc::channel::<()>());
        // A shutdown stops every process for a moment. nsenter stops with its child, and nothing else would wake it.
        std::thread::spawn(move || {
            while ended.recv_timeout(Duration::from_secs(1)) == Err(RecvTimeoutError::Timeout) {
                kill(nsenter, Signal::SIGCONT).ok();
            }
        });
        let output = child.wait_with_output().unwrap();
        drop(running);
        let [out, error] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        match output.status.success() {
            true => Ok(out.trim().into()),
            false => Err(format!("{out}{error}({})", output.status)),
        }
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        if std::thread::panicking() && self.find_init().is_some() {
            eprintln!("{}", self.try_run("journalctl --no-pager --lines 60").unwrap_or_else(|error| error));
        }
        self.power_off();
    }
}
