//! A sysroot can be booted in two ways. A container boots in a second, with this file playing GRUB. A guest has the
//! real GRUB, a kernel and an initramfs, under QEMU's software emulation.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use crate::lab::{Lab, Process};
use crate::nspawn::Container;
use crate::ostree::sh;
use crate::paths::cache;
use crate::rootfs::RootFs;
use crate::shell;
use crate::shell::Shell;

pub enum Machine {
    Container(Box<Container>),
    Guest { qemu: Option<Process>, hub: File, is_uefi: bool },
}

/// This script marks the system as booted by ostree, and makes /sysroot and /boot read-only as they are on RHCOS.
const READ_ONLY: &str =
    "touch /run/ostree-booted; for dir in /sysroot /boot; do mount -o remount,bind,ro $dir $dir; done";

/// Returns the deployment and kernel arguments that GRUB would boot. Like GRUB, it clears the one-time trial entry.
fn choose_entry(sysroot: &Path) -> (PathBuf, String) {
    let field = |text: &str, key: &str| {
        text.lines().find_map(|line| line.strip_prefix(key)).unwrap_or_default().to_owned()
    };
    let path = sysroot.join("boot/grub2/grubenv");
    let environment = fs::read_to_string(&path).unwrap();
    let is_hooked = ["grub.cfg", "user.cfg"].iter().zip(["user.cfg", "sluice_entry"]).all(|(name, sign)| {
        fs::read_to_string(path.with_file_name(name)).is_ok_and(|text| text.contains(sign))
    });
    let wanted = if is_hooked { field(&environment, "sluice_entry=") } else { String::new() };
    let used = environment.replace(&format!("sluice_entry={wanted}\n"), "sluice_entry=\n");
    fs::write(&path, format!("{used:#<1024}")).unwrap();

    let entries = fs::read_dir(sysroot.join("boot/loader/entries")).unwrap();
    let entries = entries.map(|entry| fs::read_to_string(entry.unwrap().path()).unwrap());
    let entry = entries.max_by_key(|it| (field(it, "title ") == wanted, field(it, "version "))).unwrap();
    let trial = if wanted.is_empty() { String::new() } else { field(&environment, "sluice_arguments=") };
    let options = field(&entry, "options ").replace("$sluice_trial", &trial);
    let (link, rest): (Vec<&str>, Vec<&str>) = options.split(' ').partition(|it| it.starts_with("ostree="));
    (sysroot.join(&link[0]["ostree=/".len()..]).canonicalize().unwrap(), rest.join(" "))
}

impl Machine {
    pub fn container(lab: &Lab) -> Self {
        let dir = tempfile::Builder::new().prefix("sluice-ostree-").tempdir().unwrap();
        Self::Container(
            Container::on(RootFs { root: PathBuf::new(), dir }, &lab.nodes[0].host.namespace).into(),
        )
    }

    /// Starts the machine from the `sysroot` folder in `dir`. A guest's disk is made from that folder at its first
    /// start.
    pub fn power_on(&mut self, dir: &Path) {
        match self {
            Self::Container(container) => {
                let sysroot = dir.join("sysroot");
                let (deployment, arguments) = choose_entry(&sysroot);
                let var = deployment.parent().unwrap().with_file_name("var");
                let binds = [
                    (sysroot.join("boot"), "/boot"),
                    (var, "/var"),
                    (sysroot.join("containers"), "/var/lib/containers"),
                    (sysroot, "/sysroot"),
                ];
                container.rootfs.root = deployment;
                container.start(
                    &binds.map(|(from, to)| format!("--bind={}:{to}", from.display())).join(" "),
                    READ_ONLY,
                    &arguments,
                );
            }
            Self::Guest { qemu, hub, is_uefi } => {
                if !dir.join("disk").exists() {
                    sh(
                        dir,
                        &format!(
                            "grub={}\n{}",
                            cache(if *is_uefi { "selinux" } else { "ostree" }).join("grub").display(),
                            include_str!("make-disk")
                        ),
                    );
                }
                // KVM is never tried, since nested hosts offer it and then hang.
                let machine = "-accel tcg -cpu qemu64 -m 2048 -nodefaults -display none -device virtio-rng-pci \
                    -chardev file,id=console,path=console,append=on -serial chardev:console -drive file=disk,format=raw,if=virtio";
                let mut command = Lab::command(hub, "qemu-system-x86_64").unwrap();
                if *is_uefi {
                    let firmware = cache("uefi").join("root/usr/share/OVMF");
                    sh(
                        dir,
                        &format!("[ -e variables ] || cp {}/OVMF_VARS_4M.fd variables", firmware.display()),
                    );
                    let code = format!(
                        "if=pflash,format=raw,readonly=on,file={}/OVMF_CODE_4M.fd",
                        firmware.display()
                    );
                    command.args([
                        "-machine",
                        "q35",
                        "-drive",
                        &code,
                        "-drive",
                        "if=pflash,format=raw,file=variables",
                    ]);
                }
                *qemu = Some(Process(
                    command
                        .current_dir(dir)
                        .args(machine.split_whitespace())
                        .args(shell::NIC)
                        .spawn()
                        .unwrap(),
                ));
            }
        }
    }

    pub fn cut_power(&mut self) {
        match self {
            Self::Container(container) => container.power_off(),
            Self::Guest { qemu, .. } => *qemu = None,
        }
    }

    /// Boots a container again if it has exited, which is all that a reboot does to it. Returns whether it had exited.
    pub fn restart_if_exited(&mut self, dir: &Path) -> bool {
        let has_exited = self.has_exited();
        if has_exited {
            self.cut_power();
            self.power_on(dir);
        }
        has_exited
    }

    fn has_exited(&mut self) -> bool {
        match self {
            Self::Container(container) => container.has_exited(),
            Self::Guest { .. } => false,
        }
    }
}

impl Shell for Machine {
    fn try_run(&self, script: &str) -> Result<String, String> {
        match self {
            Self::Container(container) => container.try_run(script),
            Self::Guest { hub, .. } => shell::run(hub, script),
        }
    }
}
