//! Reads what the host keeps from its installation. It is read once, when the agent starts.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result};
use nix::sys::statvfs::statvfs;
use serde_json::Value;
use sluice_api::host::HostFacts;
use sluice_os::document;

use crate::kernel;

/// A fact that cannot be read is logged and left out: the agent has other work to do.
pub fn facts(root: &Path) -> HostFacts {
    let text = |path: &str| logged(document::read_if_present(&root.join(path)));
    let json = |path: &str| -> Option<Value> {
        logged(serde_json::from_str(&text(path)?).with_context(|| format!("/{path} is not JSON")))
    };
    let cgroups = [(2, "cgroup.controllers"), (1, "pids")];
    let cgroups = cgroups.into_iter().find(|(_, sign)| root.join("sys/fs/cgroup").join(sign).exists());
    let boot = statvfs(&root.join("boot")).ok();
    HostFacts {
        boot_image: json("sysroot/.coreos-aleph-version.json").and_then(|aleph| {
            ["version", "build"].iter().find_map(|key| aleph[key].as_str()).map(Into::into)
        }),
        bootloader: json("boot/bootupd-state.json").and_then(|state| bootloader(&state)),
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

fn bootloader(state: &Value) -> Option<String> {
    let components = state["installed"].as_object()?.values();
    let versions: BTreeSet<_> = components.filter_map(|it| it["meta"]["version"].as_str()).collect();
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
