//! Reads what the host keeps from its installation, such as its boot image and boot loader.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result};
use nix::sys::statvfs::statvfs;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use sluice_api::host::HostFacts;
use sluice_os::document;

use crate::kernel;

/// CoreOS records the image that a disk was written from. Older images call its version `build`.
#[derive(Deserialize)]
struct Aleph {
    version: Option<String>,
    build: Option<String>,
}

#[derive(Deserialize)]
struct BootupdState {
    installed: BTreeMap<String, BootupdComponent>,
}

#[derive(Deserialize)]
struct BootupdComponent {
    meta: Option<BootupdMeta>,
}

#[derive(Deserialize)]
struct BootupdMeta {
    version: Option<String>,
}

/// A fact that cannot be read is logged and left out: the agent has other work to do.
pub fn read(root: &Path) -> HostFacts {
    let text = |path: &str| logged(document::read_if_present(&root.join(path)));
    let cgroups = [(2, "cgroup.controllers"), (1, "pids")];
    let cgroups = cgroups.into_iter().find(|(_, sign)| root.join("sys/fs/cgroup").join(sign).exists());
    let boot = statvfs(&root.join("boot")).ok();
    HostFacts {
        boot_image: json(root, "sysroot/.coreos-aleph-version.json")
            .and_then(|it: Aleph| it.version.or(it.build)),
        bootloader: json(root, "boot/bootupd-state.json").and_then(bootloader),
        static_boot_config: text("sysroot/ostree/repo/config")
            .map(|config| config.lines().any(|line| line.replace([' ', '"'], "") == "bootloader=none")),
        cgroup_version: cgroups.map(|(version, _)| version),
        kernel_arguments: text("proc/cmdline").map(|line| arguments(&line)),
        boot_size_mib: boot.map(|it| (it.blocks() * it.fragment_size()) >> 20),
    }
}

fn logged<T>(result: Result<Option<T>>) -> Option<T> {
    result.inspect_err(|error| tracing::warn!("a host fact is left out: {error:#}")).ok()?
}

/// JSON in a layout that is not known gives no fact.
fn json<T: DeserializeOwned>(root: &Path, path: &str) -> Option<T> {
    match serde_json::from_str(&logged(document::read_if_present(&root.join(path)))?) {
        Err(error) if error.is_data() => None,
        parsed => logged(parsed.with_context(|| format!("/{path} is not JSON"))),
    }
}

fn bootloader(state: BootupdState) -> Option<String> {
    let versions: BTreeSet<_> = state.installed.into_values().filter_map(|it| it.meta?.version).collect();
    (!versions.is_empty()).then(|| Vec::from_iter(versions).join(","))
}

/// iSCSI and proxy arguments can hold passwords, which must not leave the node.
fn arguments(line: &str) -> Vec<String> {
    let holds_credential = |name: &str, value: &str| {
        let name = name.to_lowercase();
        ["passw", "secret", "token", "credential"].iter().any(|word| name.contains(word))
            || value.contains(':') && value.contains(['@', '?'])
    };
    let masked = kernel::split_arguments(line).map(|it| match it.split_once('=') {
        Some((name, value)) if holds_credential(name, value) => format!("{name}=<masked>"),
        _ => it.into(),
    });
    masked.collect()
}
