//! Loads a boot entry for the running kernel to start at its shutdown, in place of the firmware.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use sluice_os::document;
use tempfile::NamedTempFile;

use crate::grub::TRIAL_VARIABLE;
use crate::install_domain::InstallDomain;
use crate::ostree::BootEntry;

/// The kernel verifies what this call loads, so lockdown allows a signed kernel. The agent's own unit may not make it.
fn kexec(root: &Path, arguments: &[&str]) -> Result<()> {
    InstallDomain::open(root)?.run(Command::new("kexec").arg("--kexec-file-syscall").args(arguments))
}

fn is_loaded(root: &Path) -> bool {
    document::read_text(&root.join("sys/kernel/kexec_loaded")).is_ok_and(|it| it.trim() == "1")
}

/// Gives the kernel's arguments as GRUB would. In FIPS mode the initramfs finds the kernel by `BOOT_IMAGE`.
fn command_line(kernel: &Path, arguments: &[String], trial_arguments: &str) -> String {
    let expanded = arguments.iter().filter_map(|argument| match argument.as_str() {
        TRIAL_VARIABLE => Some(trial_arguments),
        other => Some(other).filter(|it| !it.starts_with('$')),
    });
    format!("BOOT_IMAGE=/{} {}", kernel.display(), Vec::from_iter(expanded).join(" "))
}

pub fn load(root: &Path, entry: &BootEntry, trial_arguments: &str) -> Result<()> {
    let (kernel, initrds) = entry.files.split_first().context("the boot entry has no kernel")?;
    // kexec takes one initramfs, in which each archive has to begin at a multiple of four bytes.
    let mut joined = NamedTempFile::with_prefix_in("sluice-initramfs-", root.join("run"))?;
    for initrd in initrds {
        let size = io::copy(&mut File::open(initrd)?, &mut joined)?;
        joined.write_all(&[0; 4][..(size.next_multiple_of(4) - size) as usize])?;
    }
    // The kernel refuses a file that is still open for writing.
    let joined = joined.into_temp_path();
    let line = command_line(kernel.strip_prefix(root.join("boot"))?, &entry.arguments, trial_arguments);
    let options = [format!("--initrd={}", joined.display()), format!("--command-line={line}")];
    kexec(root, &["--load", &kernel.to_string_lossy(), &options[0], &options[1]])?;
    ensure!(is_loaded(root), "the kernel has loaded nothing");
    Ok(())
}

pub fn unload(root: &Path) -> Result<()> {
    if is_loaded(root) { kexec(root, &["--unload"]) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn grubs_variables_do_not_reach_the_kernel() {
        let arguments = ["$ignition_firstboot", "a=\"b c\"", TRIAL_VARIABLE].map(String::from);
        let line = command_line(Path::new("ostree/x/vmlinuz"), &arguments, "panic=10");
        assert_eq!(line, "BOOT_IMAGE=/ostree/x/vmlinuz a=\"b c\" panic=10");
    }
}
