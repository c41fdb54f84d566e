//! This module chooses the files of /etc and /var that go into a seed, and copies them.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use indicatif::HumanBytes;
use sluice_host::folder::Folder;
use sluice_host::machine_config::MachineConfig;
use sluice_host::ostree::Ostree;
use sluice_host::{mounts, program};
use walkdir::WalkDir;

use crate::upgrade::Machine;
use crate::upgrade::tree::own_path;

/// These folders go in empty.
const EMPTIED: [&str; 16] = [
    "etc/kubernetes/cluster-backup",
    "etc/NetworkManager/system-connections",
    "var/lib/cni/bin",
    "var/lib/cni/networks",
    "var/lib/cni/results",
    "var/lib/containers",
    "var/lib/etcd",
    "var/lib/etcd-auto-backup",
    "var/lib/etcd-backup",
    "var/lib/kubelet/pods",
    "var/lib/log",
    "var/lib/ovn-ic/etc",
    "var/lib/systemd/coredump",
    "var/crash",
    "var/log",
    "var/tmp",
];
const LEFT_OUT: [&str; 11] = [
    "etc/cni/multus",
    "etc/hostname",
    "etc/kubernetes/static-pod-resources/bin",
    "etc/machine-config-daemon/orig/var/lib/kubelet",
    "etc/openvswitch/.conf.db.~lock~",
    "etc/openvswitch/conf.db",
    // CRI-O is running, and with this file it would take the first boot to follow a crash and wipe its images.
    "var/lib/crio/clean.shutdown.supported",
    "var/lib/lca",
    "var/lib/systemd/random-seed",
    "var/opt/openshift",
    "var/seed_data",
];
/// Files whose names begin so are Sluice's own, or the keys of a host that is still in use.
const LEFT_OUT_NAMES: [&str; 4] = ["sluice", ".sluice", "zz-sluice", "ssh_host_"];
/// A home folder keeps only these.
const KEPT_IN_HOMES: [&str; 6] =
    [".bash_logout", ".bash_profile", ".bashrc", ".ssh", ".ssh/authorized_keys.d", ".ssh/authorized_keys"];

/// All paths are relative to the root.
struct Filter {
    /// The Machine Config Operator degrades a node that lacks one of these.
    owned: Vec<PathBuf>,
    /// The agent's configuration names these.
    agents: Vec<PathBuf>,
}

/// A seed's first boot starts the kubelet when the certificates are ready.
fn enables_kubelet(path: &Path) -> bool {
    path.ends_with("kubelet.service") && is_unit_link(path)
}

fn is_unit_link(path: &Path) -> bool {
    let kind = path.parent().and_then(Path::extension);
    path.starts_with("etc/systemd") && kind.is_some_and(|it| it == "wants" || it == "requires")
}

impl Filter {
    fn keeps(&self, path: &Path) -> bool {
        let name = path.file_name().unwrap_or_default();
        let is_owned =
            |owned: &PathBuf| owned.starts_with(path) || is_unit_link(path) && owned.ends_with(name);
        if enables_kubelet(path) || self.owned.iter().any(is_owned) {
            return !enables_kubelet(path);
        }
        let home_depth =
            [("var/home", 3), ("var/roothome", 2)].into_iter().find(|(top, _)| path.starts_with(top));
        let in_home = home_depth.map(|(_, depth)| PathBuf::from_iter(path.iter().skip(depth)));
        let is_private = |file: PathBuf| {
            file != Path::new("") && !KEPT_IN_HOMES.iter().any(|kept| file == Path::new(kept))
        };
        let has_name =
            |part: &std::ffi::OsStr| LEFT_OUT_NAMES.iter().any(|it| part.to_string_lossy().starts_with(it));
        !(EMPTIED.iter().any(|dir| path.parent().is_some_and(|it| it.starts_with(dir)))
            || LEFT_OUT.iter().any(|it| path.starts_with(it))
            || self.agents.iter().any(|it| path.starts_with(it))
            || path.iter().any(has_name)
            || in_home.is_some_and(is_private)
                && !path.parent().is_some_and(|it| it.ends_with("authorized_keys.d")))
    }
}

pub struct Selection<'a> {
    root: &'a Path,
    /// Each folder sorts before what is in it.
    paths: BTreeSet<PathBuf>,
    deleted: Vec<PathBuf>,
}

impl<'a> Selection<'a> {
    pub fn read(machine: &'a Machine) -> Result<Self> {
        let root = &machine.root;
        let agents = machine.agent.iter().flat_map(|agent| {
            [&agent.config, &agent.ca_file, &agent.state_dir].into_iter().chain(&agent.join_token_file)
        });
        let filter = Filter {
            owned: MachineConfig::current(root)?
                .owned_paths()
                .iter()
                .filter_map(|it| own_path(it).ok())
                .collect(),
            agents: agents.filter_map(|path| own_path(path.strip_prefix(root).ok()?).ok()).collect(),
        };
        let mut this = Self { root, paths: BTreeSet::new(), deleted: Vec::new() };
        // The rest of /etc comes with the commit.
        for line in program::run(Ostree(root).admin_command().arg("config-diff"))?.lines() {
            let (change, path) =
                line.split_once("    ").context("ostree has listed an odd change in /etc")?;
            let path = Path::new("etc").join(path);
            if change == "D" || enables_kubelet(&path) {
                this.deleted.push(path);
            } else if filter.keeps(&path) {
                this.paths.extend(path.ancestors().filter(|it| it.starts_with("etc")).map(PathBuf::from));
            }
        }
        let relative = |path: &Path| path.strip_prefix(root).unwrap_or(path).to_owned();
        let var = WalkDir::new(root.join("var")).same_file_system(true).into_iter();
        for found in var.filter_entry(|it| filter.keeps(&relative(it.path()))) {
            match found {
                Ok(found) => this.paths.extend([relative(found.path())]),
                Err(error) if error.io_error().is_some_and(|it| it.kind() == ErrorKind::NotFound) => (),
                Err(error) => return Err(error).context("cannot list /var"),
            }
        }
        Ok(this)
    }

    pub fn deletions(&self) -> String {
        self.deleted.iter().map(|path| format!("/{}\n", path.display())).collect()
    }

    /// The kubelet evicts pods when less than this share of the disk is free, and the work must not cause that.
    pub fn check_room(&self, work: &Path) -> Result<()> {
        const EVICTION_PERCENT: u64 = 10;
        let size_in = |dir: PathBuf| -> u64 {
            WalkDir::new(dir).into_iter().filter_map(|it| Some(it.ok()?.metadata().ok()?.len())).sum()
        };
        let files: u64 =
            self.paths.iter().filter_map(|it| Some(self.root.join(it).symlink_metadata().ok()?.len())).sum();
        // At its largest, the work holds two copies of etcd, or the packed repository and its layer.
        let needed =
            2 * (files + size_in(self.root.join("var/lib/etcd"))) + size_in(Ostree(self.root).repo());
        let (free, size) = mounts::space(work)?;
        let spare = free.saturating_sub(size / 100 * EVICTION_PERCENT);
        ensure!(
            spare >= needed,
            "/var/tmp has {} to spare, and a seed needs about {}\n  Delete logs or old deployments.",
            HumanBytes(spare),
            HumanBytes(needed)
        );
        Ok(())
    }

    /// Sockets and the like are passed by, as is a file that has gone meanwhile.
    pub fn copy_to(&self, system: &Path) -> Result<()> {
        for path in &self.paths {
            let (source, name) = (self.root.join(path), path.file_name().unwrap_or_default());
            let copy = || {
                let folder = Folder::open(&system.join(path.parent().unwrap_or(path)))?;
                match source.symlink_metadata()?.file_type() {
                    kind if kind.is_dir() => folder.add_folder(name, &Folder::open(&source)?),
                    kind if kind.is_file() => folder.add_copy(name, &source),
                    kind if kind.is_symlink() => folder.add_symlink(name, &source),
                    _ => Ok(()),
                }
            };
            let copied =
                copy().or_else(|error| if source.symlink_metadata().is_ok() { Err(error) } else { Ok(()) });
            copied.with_context(|| format!("cannot copy /{}", path.display()))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_machineconfig_owns_stays_and_the_rest_of_sluices_files_go() {
        let owned = [
            "etc/sluice/agent.toml",
            "etc/systemd/system/sluice-agent.service",
            "etc/systemd/system/kubelet.service",
        ];
        let filter =
            Filter { owned: owned.map(PathBuf::from).into(), agents: vec!["var/lib/elsewhere".into()] };
        let kept = [
            "etc/sluice",
            "etc/systemd/system/multi-user.target.wants/sluice-agent.service",
            "var/home/core",
            "var/home/core/.ssh/authorized_keys.d/ignition",
            "var/log",
        ];
        owned.iter().chain(&kept).for_each(|path| assert!(filter.keeps(Path::new(path)), "{path}"));
        for path in [
            "etc/sluice/token",
            "etc/systemd/system/multi-user.target.wants/kubelet.service",
            "etc/systemd/system/multi-user.target.wants/sluice-boot.service",
            "etc/openshift/kubelet.conf.d/zz-sluice-pids.conf",
            "etc/ssh/ssh_host_rsa_key",
            "var/home/core/.ssh/id_rsa",
            "var/roothome/.docker",
            "var/lib/elsewhere/identity.json",
            "var/lib/etcd-backup/member",
            "var/lib/sluice",
            "var/log/journal",
        ] {
            assert!(!filter.keeps(Path::new(path)), "{path}");
        }
    }
}
