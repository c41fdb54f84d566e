//! A guest is a node with its own kernel. QEMU emulates it in software, in the lab's hub.

use std::fs::{self, File};
use std::process::Command;
use std::time::{Duration, Instant};

use crate::lab::{Lab, Process};
use crate::paths::cache;
use crate::rootfs::RootFs;
use crate::shell;
use crate::shell::Shell;

pub const PROGRAMS: &[&str] = &["qemu-system-x86_64", "mkfs.ext4"];
const BOOT_TIMEOUT: Duration = Duration::from_mins(10);

pub struct Guest {
    qemu: Option<Process>,
    hub: File,
    system: &'static str,
    /// These arguments are added to QEMU's command line.
    pub devices: Vec<String>,
    pub rootfs: RootFs,
}

impl Guest {
    /// Prepares a guest from the named system without booting it, so that a test can add files first.
    pub fn over(system: &'static str, lab: &Lab) -> Self {
        let rootfs = RootFs::over(system);
        // Timeouts are long because emulation is slow. `TasksMax` is off because a container's own limit would hide its
        // pod's.
        let manager =
            "[Manager]\nDefaultTasksMax=infinity\nDefaultTimeoutStartSec=300\nDefaultTimeoutStopSec=15\n";
        rootfs.write("/etc/systemd/system.conf.d/guest.conf", manager, 0o644);
        rootfs.write("/etc/hosts", "127.0.0.1 localhost\n", 0o644);
        shell::install(&rootfs.root);
        Self { qemu: None, hub: lab.hub.try_clone().unwrap(), system, devices: Vec::new(), rootfs }
    }

    /// Prepares a guest that has a real kubelet and containerd, from a system that has them.
    pub fn with_kubelet(system: &'static str, lab: &Lab) -> Self {
        let guest = Self::over(system, lab);
        let rootfs = &guest.rootfs;
        for (path, text) in [
            ("/etc/systemd/network/all.network", "[Match]\nName=eth0\n[Network]\nDHCP=ipv4\n"),
            ("/etc/kubernetes/kubelet.conf", include_str!("kubelet.conf")),
            ("/etc/kubernetes/manifests/.keep", ""),
            ("/etc/containerd/config.toml", include_str!("containerd.toml")),
            ("/usr/bin/greedy.pl", include_str!("../greedy.pl")),
        ] {
            rootfs.write(path, text, 0o644);
        }
        rootfs.write("/usr/bin/pod-image", include_str!("pod-image"), 0o755);
        let image = "[Unit]\nAfter=containerd.service\n[Service]\nType=oneshot\nRemainAfterExit=yes\nExecStart=pod-image";
        rootfs.add_unit("pod-image.service", image, None);
        rootfs.add_unit("kubelet.service", include_str!("kubelet.service"), Some("multi-user.target"));
        guest
    }

    /// Boots the guest, and returns when its kubelet runs. KVM is never tried, since nested hosts offer it and then
    /// hang.
    pub fn boot(&mut self, kernel_arguments: &str) {
        let dir = self.rootfs.dir.path();
        let mut mkfs = Command::new("mkfs.ext4");
        assert!(
            mkfs.current_dir(dir).args(["-q", "-d", "root", "disk", "3G"]).output().unwrap().status.success()
        );
        let machine = "-accel tcg -cpu Nehalem -m 2048 -device virtio-rng-pci -nodefaults -display none -serial file:console \
            -drive file=disk,format=raw,if=none,id=root,cache=unsafe -device nvme,drive=root,serial=root";
        let mut qemu = Lab::command(&self.hub, "qemu-system-x86_64").unwrap();
        qemu.current_dir(dir)
            .args(machine.split_whitespace())
            .args(shell::NIC)
            .args(&self.devices)
            .arg("-kernel")
            .arg(cache(self.system).join("kernel"));
        let usual = "root=/dev/nvme0n1 rw console=ttyS0 quiet net.ifnames=0 mitigations=off norandmaps systemd.firstboot=no";
        self.qemu =
            Some(Process(qemu.arg("-append").arg(format!("{usual} {kernel_arguments}")).spawn().unwrap()));
        self.until("systemctl is-active kubelet");
    }

    pub fn reboot(&self) {
        let boot = self.run("cat /proc/sys/kernel/random/boot_id");
        self.run("systemd-run --on-active=1 systemctl reboot");
        self.until(&format!(
            "[ $(cat /proc/sys/kernel/random/boot_id) != {boot} ]; systemctl is-active kubelet"
        ));
    }

    /// Repeats the script until it succeeds.
    #[track_caller]
    pub fn until(&self, script: &str) -> String {
        let started = Instant::now();
        loop {
            match self.try_run(script) {
                Ok(output) => return output,
                Err(output) => assert!(started.elapsed() < BOOT_TIMEOUT, "{script}: {output}"),
            }
            std::thread::sleep(Duration::from_secs(3));
        }
    }
}

impl Shell for Guest {
    fn try_run(&self, script: &str) -> Result<String, String> {
        shell::run(&self.hub, script)
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let console = |_| fs::read_to_string(self.rootfs.dir.path().join("console")).unwrap_or_default();
            eprintln!(
                "{}",
                self.try_run("journalctl --no-pager | grep -v shell@ | tail -n 150").unwrap_or_else(console)
            );
        }
    }
}
