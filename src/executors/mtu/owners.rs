//! Finds what else sets the links' MTU at boot: kernel arguments, and MachineConfigs' files and units.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Result;
use regex::Regex;
use sluice_api::kinds::mtu::Owner;
use sluice_host::kernel;
use sluice_host::machine_config::MachineConfig;
use sluice_openshift::mtu_owners::{SIZE, in_argument, in_file};
use sluice_os::document;

/// Lists the files that the node's rendered MachineConfig has written, as paths of the host.
pub fn machine_config_files(root: &Path) -> Result<BTreeSet<PathBuf>> {
    Ok(MachineConfig::current(root)?.owned_paths().iter().map(|path| Path::new("/").join(path)).collect())
}

/// Reading every file is too much for each report, so the answer is kept until the MachineConfig or the links change.
#[derive(Default)]
pub struct OwnerCache {
    key: Option<(Option<SystemTime>, Vec<String>)>,
    found: Vec<Owner>,
}

impl OwnerCache {
    pub fn of(&mut self, root: &Path, links: Vec<String>) -> Result<Vec<Owner>> {
        let key = (root.join(MachineConfig::PATH).metadata().and_then(|it| it.modified()).ok(), links);
        if self.key.as_ref() != Some(&key) {
            self.found = find(root, &key.1)?;
            self.key = Some(key);
        }
        Ok(self.found.clone())
    }
}

fn find(root: &Path, links: &[String]) -> Result<Vec<Owner>> {
    let arguments = document::read_if_present(&root.join("proc/cmdline"))?.unwrap_or_default();
    let mut owners: Vec<Owner> =
        kernel::split_arguments(&arguments).filter_map(|it| in_argument(it, links)).collect();
    let files = machine_config_files(root)?;
    if files.is_empty() {
        return Ok(owners);
    }
    let size = Regex::new(SIZE)?;
    for path in &files {
        // Unreadable files are skipped: a unit that is only enabled has no file, and a binary is not text.
        let on_disk = root.join(path.strip_prefix("/").unwrap_or(path));
        let is_small = on_disk.metadata().is_ok_and(|it| it.len() < 1 << 20);
        let Some(text) = is_small.then(|| fs::read_to_string(on_disk).ok()).flatten() else { continue };
        owners.extend(in_file(path, &text, links, &size));
    }
    Ok(owners)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn owners(arguments: &str, path: &str, text: &str) -> Vec<(String, Option<u32>)> {
        let root = tempfile::tempdir().unwrap();
        let config = match path.strip_prefix("/etc/systemd/system/") {
            Some(name) => {
                json!({"systemd": {"units": [{"name": name, "contents": text}, {"name": "x.service"}]}})
            }
            None => {
                json!({"storage": {"files": [{"path": path, "contents": {}}]}, "systemd": {"units": null}})
            }
        };
        let config = json!({"spec": {"config": config}}).to_string();
        for (path, text) in [("proc/cmdline", arguments), (MachineConfig::PATH, &config), (&path[1..], text)]
        {
            fs::create_dir_all(root.path().join(path).parent().unwrap()).unwrap();
            fs::write(root.path().join(path), text).unwrap();
        }
        let found = find(root.path(), &["eno1".into(), "bond0".into(), "br-ex".into()]).unwrap();
        found.into_iter().map(|owner| (owner.link, owner.mtu)).collect()
    }

    #[test]
    fn a_kernel_argument_counts_only_with_an_mtu_for_one_of_the_links() {
        for (argument, mtu) in [
            ("ip=bond0:dhcp:9000", Some(9000)),
            ("ip=[2001:db8::2]::[2001:db8::1]:64:n1:bond0:none:9000", Some(9000)),
            ("bond=bond0:eno1,eno2:mode=active-backup:9000", Some(9000)),
            ("ip=192.0.2.2::192.0.2.1:24:n1:bond0:none:192.0.2.53", None),
            ("ip=bond0:dhcp::52:54:00:00:00:01", None),
            ("ip=eno10:dhcp:9000", None),
        ] {
            let expected = Vec::from_iter(mtu.map(|mtu| ("bond0".into(), Some(mtu))));
            assert_eq!(owners(&format!("quiet {argument}\n"), "/etc/motd", ""), expected, "{argument}");
        }
    }

    #[test]
    fn a_machine_configs_file_counts_only_if_it_decides_a_links_mtu() {
        let (profile, default) =
            ("/etc/NetworkManager/system-connections/a", "/etc/NetworkManager/conf.d/a.conf");
        for (path, text, expected) in [
            (profile, "interface-name=bond0\n[ethernet]\nmtu=9000", Some(("bond0", Some(9000)))),
            (profile, "interface-name=bond0\n", Some(("bond0", None))),
            (profile, "interface-name=eno1\nslave-type=bond\nmaster=bond0", None),
            (profile, "interface-name=bond0.20\nparent=bond0\nmtu=9000", None),
            (default, "match-device=interface-name:eno1\nethernet.mtu=9000", Some(("eno1", Some(9000)))),
            (default, "[connection]\nethernet.mtu=9000", Some(("br-ex", Some(9000)))),
            (default, "match-device=interface-name:eno10\nethernet.mtu=9000", None),
            (
                "/etc/systemd/system/a.service",
                "ExecStart=ip link set bond0 mtu 9000",
                Some(("bond0", Some(9000))),
            ),
            ("/usr/local/bin/a", "ip link set bond0 mtu \"$size\"", Some(("bond0", None))),
            ("/usr/local/bin/a", "# mtu 9000\nethtool -G eno1 rx 4096", None),
            ("/etc/nmstate/openshift/cluster.yml", "- name: br-ex\n  mtu: 9000", Some(("br-ex", Some(9000)))),
            ("/usr/local/bin/configure-ovs.sh", "br-ex iface_mtu=1500", None),
        ] {
            let expected = Vec::from_iter(expected.map(|(link, mtu)| (link.to_owned(), mtu)));
            assert_eq!(owners("", path, text), expected, "{text}");
        }
    }
}
