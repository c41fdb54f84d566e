//! Works out which CAs the agent trusts: those of its `ca_file`, as edited by the coordinator that they vouch for.

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use sluice_api::ca::TrustUpdate;
use sluice_api::trust::Fingerprint;
use sluice_client::trust::{edited, keys};
use sluice_executors::journal::RecordFile;
use sluice_os::document;

use crate::config::Config;

const VERSION: u32 = 1;

/// The file itself is never written, because the Machine Config Operator would degrade a node on which it changed.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct TrustRecord {
    learned: String,
    retired: Vec<Fingerprint>,
    /// A file that has none of these CAs is for another fleet, and the record is then ignored.
    known: Vec<Fingerprint>,
}

pub struct Trust {
    in_file: String,
    record: RecordFile<TrustRecord>,
    pub bundle: String,
}

impl Trust {
    pub fn open(config: &Config) -> Result<Self> {
        let in_file = document::read_text(&config.ca_file).map_err(|error| {
            anyhow::anyhow!("{error:#}\n  Copy ca.crt from the coordinator's state folder, or set `ca_file`.")
        })?;
        let own = sluice_client::roots(&in_file).and_then(|_| keys(&in_file));
        let own =
            own.with_context(|| format!("{} is not the coordinator's ca.crt", config.ca_file.display()))?;
        let record: RecordFile<TrustRecord> = RecordFile::of_kind(&config.state_dir, "trust", VERSION)?;
        let TrustRecord { learned, retired, known } = record.read();
        let bundle = match own.iter().any(|key| known.contains(key)) {
            true => edited(&in_file, &learned, &retired)?,
            false => in_file.clone(),
        };
        Ok(Self { in_file, record, bundle })
    }

    pub fn keys(&self) -> Result<Vec<Fingerprint>> {
        keys(&self.bundle)
    }

    /// Says whether the update has brought a CA that is new. If it cannot be stored, the coordinator repeats it after a
    /// restart.
    pub fn learn(&mut self, update: &TrustUpdate) -> Result<bool> {
        let (before, bundle) = (self.keys()?, edited(&self.bundle, &update.add, &update.retire)?);
        sluice_client::roots(&bundle).context("the coordinator sent an unusable CA")?;
        let (now, in_file) = (keys(&bundle)?, keys(&self.in_file)?);
        let known = [&now[..], &in_file, &update.retire].concat();
        // A CA that only the file has must stay the file's to remove.
        let learned = edited(&bundle, "", &in_file).unwrap_or_default() + &update.add;
        let record = TrustRecord { learned, retired: update.retire.clone(), known };
        self.record.update_regardless(|stored| *stored = record.clone());
        self.bundle = bundle;
        Ok(now.iter().any(|key| !before.contains(key)))
    }
}
