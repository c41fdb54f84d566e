//! Keeps the store in etcd, which also chooses the one active coordinator.
//!
//! The active one holds the key `active` on a lease. Each of its transactions requires the value that the last one
//! left there, and leaves a new one. So neither a stale coordinator nor a delayed request can write, whatever
//! any clock says. The lease decides only how soon another may take over.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use sluice_os::document;
use tokio::runtime::Handle;
use tokio::time::sleep;

use super::gateway::{Gateway, Swap, Timeouts};
use super::messages::{
    Bytes, GrantRequest, KeepAliveReply, KeyValue, Lease, Operation, RangeReply, RangeRequest, Revision,
};
use super::part::Span;
use super::{Batch, LeadershipLost, Part, Snapshot, Store, VERSION};
use crate::authority::CaPem;
use crate::config::EtcdConfig;

/// This outlasts an election in etcd itself.
const TOTAL: Duration = Duration::from_secs(10);
const RENEWAL: Timeouts = Timeouts { each: Duration::from_secs(1), total: TOTAL };
const ORDINARY: Timeouts = Timeouts { each: Duration::from_secs(2), total: TOTAL };
const BULK: Timeouts = Timeouts { each: TOTAL, total: TOTAL };
const ONCE: Timeouts = Timeouts { each: Duration::from_secs(1), total: Duration::ZERO };
const PAGE: usize = 1000;
const NO_LEASE: &str = "0";

/// All coordinators of one fleet share this record from the start. It keeps the first CA, which names the fleet.
#[derive(Serialize, Deserialize)]
struct FleetRecord {
    version: u32,
    ca: CaPem,
}

#[derive(Clone)]
pub struct Etcd {
    gateway: Gateway,
    prefix: String,
    lease: Duration,
    history: Duration,
}

enum Compaction {
    Done,
    /// Others have keys in this etcd, and their history is not Sluice's to drop.
    Shared,
}

/// A term is one coordinator's right to write, for as long as its lease lasts.
#[derive(Clone)]
pub struct Term {
    etcd: Etcd,
    runtime: Handle,
    lease: Lease,
    holder: String,
    commits: u64,
}

impl Etcd {
    pub fn new(config: &EtcdConfig) -> Result<Self> {
        let prefix = config.prefix.trim_end_matches('/').to_owned();
        Ok(Self { gateway: Gateway::new(config)?, prefix, lease: config.lease, history: config.history })
    }

    fn key(&self, name: &str) -> String {
        format!("{}/{name}", self.prefix)
    }

    fn ca_in(&self, fleet: &str) -> Result<CaPem> {
        let name = format!("etcd's key {}", self.key("fleet"));
        Ok(document::parse_versioned::<FleetRecord>(Path::new(&name), fleet, VERSION)?.ca)
    }

    /// Returns the fleet's CA, unless no fleet is kept here. A newer format is refused.
    pub async fn ca(&self) -> Result<Option<CaPem>> {
        self.gateway.get(&self.key("fleet"), ORDINARY).await?.map(|fleet| self.ca_in(&fleet)).transpose()
    }

    /// Stores an encrypted CA in the present format, where there is none or where the same one is. Returns the fleet's
    /// CA, which is a different one if another coordinator was first.
    pub async fn store_ca(&self, ca: CaPem) -> Result<CaPem> {
        let old = self.gateway.get(&self.key("fleet"), ORDINARY).await?;
        let found = old.as_deref().map(|fleet| self.ca_in(fleet)).transpose()?;
        if let Some(found) = found.filter(|it| it.certificate != ca.certificate) {
            return Ok(found);
        }
        let new = serde_json::to_string(&FleetRecord { version: VERSION, ca })?;
        let swap = Swap { key: &self.key("fleet"), old: old.as_deref(), new: &new, lease: NO_LEASE };
        self.ca_in(&self.gateway.swap(swap, Vec::new(), ORDINARY).await?.unwrap_or_default())
    }

    /// Tries to become the active coordinator. If another one is active, returns its name instead.
    pub async fn campaign(&self, name: &str) -> Result<Result<Term, String>> {
        let key = self.key("active");
        let holder_in = |fence: String| fence.split(' ').next().unwrap_or_default().to_owned();
        if let Some(fence) = self.gateway.get(&key, RENEWAL).await? {
            return Ok(Err(holder_in(fence)));
        }
        let lease = self
            .gateway
            .call("lease/grant", &GrantRequest { seconds: self.lease.as_secs() }, ORDINARY)
            .await?;
        let term =
            Term { etcd: self.clone(), runtime: Handle::current(), lease, holder: name.into(), commits: 0 };
        let swap = Swap { key: &key, old: None, new: &term.fence(0), lease: &term.lease.id };
        Ok(match self.gateway.swap(swap, Vec::new(), ORDINARY).await? {
            Some(fence) if fence == term.fence(0) => Ok(term),
            other => Err(holder_in(other.unwrap_or_default())),
        })
    }

    pub async fn snapshot(&self, part: &Part) -> Result<Snapshot> {
        let (records, mut snapshot, mut revision) = (self.key("records/"), Snapshot::default(), None);
        for Span { from, to, has_values } in part.spans() {
            let [mut from, to] = [from, to].map(|(kind, key)| format!("{records}{kind}/{key}"));
            loop {
                let request = RangeRequest {
                    limit: Some(PAGE),
                    keys_only: !has_values,
                    ..RangeRequest::between(&from, &to, revision.clone())
                };
                let RangeReply { header, kvs, more, .. } = self.gateway.range(&request, BULK).await?;
                // Every page is read at the first page's revision.
                revision.get_or_insert(header.revision);
                for KeyValue { key: Bytes(path), value } in kvs {
                    let parts = path.strip_prefix(&records).and_then(|rest| rest.split_once('/'));
                    let (kind, key) = parts.with_context(|| format!("etcd's key {path} is not Sluice's"))?;
                    snapshot.insert(kind.into(), key.into(), value.0);
                    from = path + "\0";
                }
                if !more {
                    break;
                }
            }
        }
        Ok(snapshot)
    }

    /// Returns the present revision, unless some key is outside the prefix.
    async fn revision_if_alone(&self) -> Result<Option<String>> {
        let count = |from: &str, to: &str, revision| {
            let request = RangeRequest { count_only: true, ..RangeRequest::between(from, to, revision) };
            async move { self.gateway.range(&request, BULK).await }
        };
        let all = count("\0", "\0", None).await?;
        let own =
            count(&self.key(""), &format!("{}0", self.prefix), Some(all.header.revision.clone())).await?;
        Ok((!own.count.is_empty() && own.count == all.count).then_some(all.header.revision))
    }

    /// etcd keeps every old value until it is told not to, and can drop only the history of all keys together.
    async fn compact(&self) -> Result<Compaction> {
        let then = self.revision_if_alone().await?;
        sleep(self.history).await;
        let Some((then, now)) = then.zip(self.revision_if_alone().await?) else {
            return Ok(Compaction::Shared);
        };
        if now != then {
            self.gateway.call::<IgnoredAny>("kv/compaction", &Revision { revision: then }, BULK).await?;
        }
        Ok(Compaction::Done)
    }
}

impl Term {
    fn fence(&self, commits: u64) -> String {
        format!("{} {} {commits}", self.holder, self.lease.id)
    }

    /// Renews the lease and keeps etcd compact, until the lease is lost.
    pub async fn keep_alive(self) -> LeadershipLost {
        let Etcd { gateway, lease, .. } = &self.etcd;
        let renew = async {
            let mut failures = 0;
            loop {
                sleep(*lease / 8).await;
                match gateway.call("lease/keepalive", &self.lease, RENEWAL).await {
                    Ok(KeepAliveReply::Answered { result }) if result.seconds.is_some() => failures = 0,
                    Ok(KeepAliveReply::Answered { .. }) => {
                        return LeadershipLost("its lease has run out".into());
                    }
                    Ok(KeepAliveReply::Failed(reply)) if failures == 8 => {
                        return LeadershipLost(format!("etcd does not renew its lease: {reply}"));
                    }
                    Ok(_) => failures += 1,
                    Err(error) => return LeadershipLost(format!("{error:#}")),
                }
            }
        };
        let compact = async {
            let mut has_warned = false;
            loop {
                match self.etcd.compact().await {
                    Ok(Compaction::Shared) if !std::mem::replace(&mut has_warned, true) => tracing::warn!(
                        "etcd holds keys outside {}/, so Sluice does not compact it; see that etcd has --auto-compaction-retention",
                        self.etcd.prefix
                    ),
                    Ok(_) => (),
                    // A compaction also fails where etcd's own has been there first.
                    Err(error) => {
                        tracing::debug!("cannot compact etcd: {error:#}");
                        sleep(TOTAL).await;
                    }
                }
            }
        };
        tokio::select! {
            lost = renew => lost,
            lost = compact => lost,
        }
    }

    /// Lets another coordinator take over at once. If this fails, the lease runs out by itself.
    pub async fn resign(&self) {
        if let Err(error) = self.etcd.gateway.call::<IgnoredAny>("lease/revoke", &self.lease, ONCE).await {
            tracing::debug!("cannot give up the lease: {error:#}");
        }
    }
}

/// Any failure ends the term, since a request that has timed out may still land until another term begins.
impl Store for Term {
    fn checkpoint(&mut self) -> Result<()> {
        Ok(())
    }

    fn read(&mut self, part: &Part) -> Result<Snapshot> {
        Ok(self
            .runtime
            .block_on(self.etcd.snapshot(part))
            .map_err(|error| LeadershipLost(format!("{error:#}")))?)
    }

    fn write(&mut self, batch: &Batch, _: bool) -> Result<()> {
        let put = |((kind, key), value): (&(String, String), &Option<String>)| {
            Operation::write(&self.etcd.key(&format!("records/{kind}/{key}")), value.as_deref(), NO_LEASE)
        };
        let (old, new) = (self.fence(self.commits), self.fence(self.commits + 1));
        let swap = Swap { key: &self.etcd.key("active"), old: Some(&old), new: &new, lease: &self.lease.id };
        match self.runtime.block_on(self.etcd.gateway.swap(swap, batch.iter().map(put).collect(), ORDINARY)) {
            Ok(now) if now.as_ref() == Some(&new) => {
                self.commits += 1;
                Ok(())
            }
            Ok(_) => Err(LeadershipLost("it is no longer the active one".into()).into()),
            Err(error) => Err(LeadershipLost(format!("{error:#}")).into()),
        }
    }
}
