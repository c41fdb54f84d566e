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
        sluice_client::roots(&in_file)
            .with_context(|| format!("{} is not the coordinator's ca.crt", config.ca_file.display()))?;
        let record = RecordFile::of_kind(&config.state_dir, "trust", VERSION)?;
        let this = Self { in_file, record, bundle: String::new() };
        let TrustRecord { learned, retired, .. } = this.applicable_record()?;
        Ok(Self { bundle: edited(&this.in_file, &learned, &retired)?, ..this })
    }

    fn applicable_record(&self) -> Result<TrustRecord> {
        let record = self.record.read();
        let applies = keys(&self.in_file)?.iter().any(|key| record.known.contains(key));
        Ok(if applies { record } else { TrustRecord::default() })
    }

    pub fn keys(&self) -> Result<Vec<Fingerprint>> {
        keys(&self.bundle)
    }

    /// Says whether the update has brought a CA that is new. If it cannot be stored, the coordinator repeats it after a
    /// restart.
    pub fn learn(&mut self, update: &TrustUpdate) -> Result<bool> {
        let (before, mut record) = (self.keys()?, self.applicable_record()?);
        // A restore can make the coordinator forget a CA that it had handed out, so that one goes when any is retired.
        let kept = if update.retire.iter().any(|key| before.contains(key)) { "" } else { &record.learned };
        record.learned = edited(kept, &update.add, &update.retire)?;
        let bundle = edited(&self.in_file, &record.learned, &update.retire)?;
        sluice_client::roots(&bundle).context("the coordinator sent an unusable CA")?;
        let now = keys(&bundle)?;
        (record.known, record.retired) = ([&now[..], &update.retire].concat(), update.retire.clone());
        self.record.update_regardless(|stored| *stored = record.clone());
        self.bundle = bundle;
        Ok(now.iter().any(|key| !before.contains(key)))
    }
}
