//! Replaces the CA. The old one certifies the new one, so a client that knows only the old one still connects.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sluice_api::ca::{CaStatus, Lag, LaggingNode, TrustUpdate};
use sluice_api::node::Presence;
use sluice_api::record::{Record, Write};
use sluice_api::refusal::{Refusal, some_of};
use sluice_api::trust::{Fingerprint, KnownKey};
use sluice_gate::Node;

use crate::authority::{BOOTSTRAP_ADMIN, CaPem, LONG_LIFE};
use crate::engine::unavailable;
use crate::state::State;

/// A client may be this many CAs behind. The work of verifying a chain grows fast with each one more.
const CROSS_CERTIFICATES: usize = 3;
/// This many nodes are told at once. The others hear when their polls end, which spreads their renewals.
const TOLD_AT_ONCE: usize = 500;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct EarlierCa {
    pub key: Fingerprint,
    pub certificate: String,
}

/// Once the store has this record, it says which CA is current, whatever the state folder holds.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Rotation {
    pub current: CaPem,
    key: Fingerprint,
    /// Both lists have the newest first.
    pub earlier: Vec<EarlierCa>,
    pub cross_certificates: Vec<String>,
    began_at: Timestamp,
    is_finished: bool,
}

impl Record for Rotation {
    const KIND: &str = "ca";

    fn key(&self) -> String {
        "-".into()
    }
}

impl Rotation {
    fn previous(&self) -> Option<Fingerprint> {
        self.earlier.first().filter(|_| !self.is_finished).map(|ca| ca.key)
    }

    fn retired(&self) -> impl Iterator<Item = Fingerprint> {
        self.earlier.iter().skip(usize::from(!self.is_finished)).map(|ca| ca.key)
    }

    /// A node that trusts only the organisation's own PKI has nothing to learn.
    fn is_news_to(&self, trusted: &[Fingerprint]) -> bool {
        self.retired().any(|key| trusted.contains(&key))
            || (!trusted.contains(&self.key) && self.previous().is_some_and(|key| trusted.contains(&key)))
    }

    /// Says whether the next CA's chain may reach none that the node trusts. An agent that is too old names none.
    fn is_last_chance_of(&self, node: &Node) -> bool {
        let trusted = node.record.facts.as_ref().map_or(&[][..], |facts| &facts.trusted_cas);
        let mut reached =
            self.earlier.iter().take(CROSS_CERTIFICATES - 1).map(|ca| &ca.key).chain([&self.key]);
        self.earlier.len() >= CROSS_CERTIFICATES
            && self.lag(node).is_some()
            && !reached.any(|key| trusted.contains(key))
    }

    fn lag(&self, node: &Node) -> Option<Lag> {
        let trusted = node.record.facts.as_ref().map(|facts| &facts.trusted_cas);
        match (trusted, node.presence) {
            (Some(trusted), _) if trusted.is_empty() => Some(Lag::AgentTooOld),
            (Some(trusted), _) if !self.is_news_to(trusted) => None,
            (_, Presence::Offline) => Some(Lag::Offline),
            _ => Some(Lag::Learning),
        }
    }
}

fn failed(error: anyhow::Error) -> Refusal {
    unavailable(format!("{error:#}"))
}

impl State {
    /// Names the current CA, unless that is still the fleet's first.
    pub fn rotated_ca(&self) -> Option<Fingerprint> {
        self.rotation.as_ref().map(|rotation| rotation.key)
    }

    pub fn accepts_ca(&self, ca: Option<Fingerprint>) -> bool {
        ca.is_some() && self.rotation.as_ref().is_none_or(|it| ca == Some(it.key) || ca == it.previous())
    }

    pub fn trust_update(&self, node: &Node) -> Option<TrustUpdate> {
        let (rotation, facts) = self.rotation.as_ref().zip(node.record.facts.as_ref())?;
        let update = || TrustUpdate {
            add: rotation.current.certificate.clone(),
            retire: rotation.retired().collect(),
        };
        rotation.is_news_to(&facts.trusted_cas).then(update)
    }

    fn put_rotation(&mut self, rotation: Rotation) {
        self.writes.push(Write::put(&rotation));
        let online = self.gate.nodes().filter(|node| node.presence == Presence::Online);
        online.take(TOLD_AT_ONCE).for_each(|node| self.sessions.wake(&node.record.id));
        self.rotation = Some(rotation);
    }

    pub fn rotate_ca(&mut self, first: &CaPem, force: bool) -> Result<(), Refusal> {
        let is_cut_off = |node: &&Node| self.rotation.as_ref().is_some_and(|it| it.is_last_chance_of(node));
        let cut_off = some_of(self.gate.nodes().filter(is_cut_off).map(|node| &node.record.id));
        if !cut_off.is_empty() && !force {
            return Err(Refusal::conflict(
                format!(
                    "these nodes may be {CROSS_CERTIFICATES} CAs behind, and one more would cut them off: {cut_off}"
                ),
                "Bring them back, update their agents, or remove them. If their ca_file has a newer CA, add --force.",
            ));
        }
        let (old, earlier, crosses) = match &self.rotation {
            Some(rotation) if !rotation.is_finished => {
                let hint = "See `sluice ca status`, and end it with `sluice ca rotate --finish`.";
                return Err(Refusal::conflict("a rotation is under way", hint));
            }
            Some(rotation) => (&rotation.current, &rotation.earlier[..], &rotation.cross_certificates[..]),
            None => (first, &[][..], &[][..]),
        };
        let make = || {
            let current = CaPem::generate()?;
            let outgoing = EarlierCa { key: old.fingerprint()?, certificate: old.certificate.clone() };
            let crosses = [old.cross_sign(&current)?].into_iter().chain(crosses.iter().cloned());
            Ok(Rotation {
                key: current.fingerprint()?,
                earlier: [outgoing].into_iter().chain(earlier.iter().cloned()).collect(),
                cross_certificates: crosses.take(CROSS_CERTIFICATES).collect(),
                began_at: self.now,
                is_finished: false,
                current,
            })
        };
        make().map(|rotation| self.put_rotation(rotation)).map_err(failed)
    }

    pub fn finish_rotation(&mut self, callers_ca: Option<Fingerprint>, force: bool) -> Result<(), Refusal> {
        let rotation = self.rotation.clone().filter(|it| !it.is_finished);
        let rotation = rotation.ok_or_else(|| {
            Refusal::conflict("no rotation is under way", "Begin one with `sluice ca rotate`.")
        })?;
        if callers_ca != Some(rotation.key) {
            return Err(Refusal::conflict(
                "your own context would stop working",
                "Run `sluice context renew` first.",
            ));
        }
        let nodes = self.lagging_nodes().into_iter().map(|it| format!("node {}", it.node));
        let behind =
            some_of(nodes.chain(self.lagging_contexts().into_iter().map(|it| format!("context {it}"))));
        if !behind.is_empty() && !force {
            return Err(Refusal::conflict(
                format!("these have yet to take up the new CA: {behind}"),
                "`sluice ca status` says why. With --force those nodes still connect, and those contexts stop working.",
            ));
        }
        self.put_rotation(Rotation { is_finished: true, ..rotation });
        Ok(())
    }

    fn lagging_nodes(&self) -> Vec<LaggingNode> {
        let lag = |node: &Node| {
            Some(LaggingNode { why: self.rotation.as_ref()?.lag(node)?, node: node.record.id.clone() })
        };
        self.gate.nodes().filter_map(lag).collect()
    }

    /// A login is left out, since its user has only to log in again. So is admin.toml, which its coordinator rewrites.
    fn lagging_contexts(&self) -> Vec<String> {
        let is_behind = |it: &&KnownKey| {
            self.rotation.is_some()
                && it.ca != self.rotated_ca()
                && !it.is_login()
                && it.name != BOOTSTRAP_ADMIN
                && it.expires_at.is_none_or(|at| self.now < at)
        };
        let mut names = Vec::from_iter(self.live_contexts().filter(is_behind).map(|it| it.name.clone()));
        names.sort();
        names.dedup();
        names
    }

    pub fn ca_status(&self, first: &CaPem) -> Result<CaStatus, Refusal> {
        let current = self.rotation.as_ref().map_or(first, |it| &it.current);
        Ok(CaStatus {
            fingerprint: current.fingerprint().map_err(failed)?,
            certificate: current.certificate.clone(),
            previous: self.rotation.as_ref().and_then(Rotation::previous),
            rotated_at: self.rotation.as_ref().map(|it| it.began_at),
            nodes: self.lagging_nodes(),
            contexts: self.lagging_contexts(),
        })
    }

    /// Notes that `ca` is about to certify the key. Returns the context's name, the time that it has left, and what it is
    /// to trust.
    pub fn renew_context(
        &mut self,
        key: Fingerprint,
        ca: Fingerprint,
        first: &CaPem,
    ) -> Result<(String, Duration, TrustUpdate), Refusal> {
        let known =
            self.trust.keys.get(&key).cloned().ok_or_else(|| Refusal::unknown("context", "of this key"))?;
        let left = known
            .expires_at
            .map_or(LONG_LIFE, |at| self.now.duration_until(at).try_into().unwrap_or_default());
        let trust = TrustUpdate {
            add: self.rotation.as_ref().map_or(first, |it| &it.current).certificate.clone(),
            retire: self.rotation.iter().flat_map(|it| &it.earlier).map(|it| it.key).collect(),
        };
        if self.rotation.is_some() && known.ca != Some(ca) {
            self.put_key(KnownKey { ca: Some(ca), ..known.clone() });
        }
        Ok((known.name, left, trust))
    }
}
