//! Reads the rendered MachineConfig that a system has.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::Deserialize;
use sluice_api::kinds::upgrade::cpus::CpuLayout;
use sluice_os::document::read_json;

use crate::kernel;

/// Only the fields that Sluice uses are read.
#[derive(Default, Deserialize)]
pub struct MachineConfig {
    spec: MachineConfigSpec,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct MachineConfigSpec {
    kernel_arguments: Option<Vec<String>>,
    fips: bool,
    config: Option<Ignition>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Ignition {
    storage: IgnitionSection,
    systemd: IgnitionSection,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct IgnitionSection {
    #[serde(alias = "units")]
    files: Option<Vec<IgnitionEntry>>,
}

#[derive(Deserialize)]
struct IgnitionEntry {
    #[serde(alias = "name")]
    path: String,
    dropins: Option<Vec<IgnitionEntry>>,
}

impl MachineConfig {
    pub const PATH: &str = "etc/machine-config-daemon/currentconfig";

    /// Reads the MachineConfig of the system whose /etc is in `dir`. It is empty without a Machine Config Operator.
    pub fn current(dir: &Path) -> Result<Self> {
        let path = dir.join(Self::PATH);
        if path.try_exists()? { read_json(&path) } else { Ok(Self::default()) }
    }

    pub fn has_fips(&self) -> bool {
        self.spec.fips
    }

    pub fn kernel_arguments(&self) -> Vec<&str> {
        let fips = ["fips=1", "boot=LABEL=boot"].into_iter().filter(|_| self.spec.fips);
        self.spec
            .kernel_arguments
            .iter()
            .flatten()
            .flat_map(|it| kernel::split_arguments(it))
            .chain(fips)
            .collect()
    }

    pub fn cpu_layout(&self) -> CpuLayout {
        CpuLayout::of(&self.kernel_arguments())
    }

    /// Lists the files and units that the MachineConfig writes, relative to the root.
    pub fn owned_paths(&self) -> Vec<PathBuf> {
        let Some(Ignition { storage, systemd }) = &self.spec.config else { return Vec::new() };
        let files = storage.files.iter().flatten().map(|it| it.path.trim_start_matches('/').into());
        let units = systemd.files.iter().flatten().flat_map(|unit| {
            let drop_ins = unit.dropins.iter().flatten().map(|it| format!("{}.d/{}", unit.path, it.path));
            drop_ins.chain([unit.path.clone()]).map(|name| Path::new("etc/systemd/system").join(name))
        });
        files.chain(units).collect()
    }
}
