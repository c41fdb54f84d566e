//! Holds which key belongs to whom, and which keys have asked to enrol.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use sluice_api::grant::Role;
use sluice_api::name::{Labels, NodeId};
use sluice_api::record::Snapshot;
use sluice_api::refusal::{Refusal, RefusalKind};
use sluice_api::trust::{Approval, Fingerprint, KnownKey, Token};
use sluice_gate::{Gate, after};

/// Anyone who can reach the port can ask to enrol, so the requests that are remembered are capped.
const MAX_PENDING: usize = 5000;
/// An agent asks again every few seconds, so a request this old has been given up.
const PENDING_LIFE: Duration = Duration::from_mins(1);

pub struct Pending {
    pub labels: Labels,
    asked_at: Timestamp,
}

#[derive(Default)]
pub struct Trust {
    pub tokens: BTreeMap<Fingerprint, Token>,
    pub keys: BTreeMap<Fingerprint, KnownKey>,
    pub nodes: BTreeMap<Fingerprint, NodeId>,
    pub approvals: BTreeMap<NodeId, Approval>,
    pending: BTreeMap<(NodeId, Fingerprint), Pending>,
    /// The CA has certified these keys, and the store does not hold them. Their nodes enrolled after its backup was made.
    pub forgotten: BTreeSet<Fingerprint>,
}

/// A caller is known by the key that its connection has proved that it holds.
#[derive(Debug, Clone, Copy)]
pub struct Caller {
    pub key: Fingerprint,
    /// Only the key of a coordinator's own admin.toml has this time, at which it was made.
    pub bootstrapped_at: Option<Timestamp>,
    pub expires_at: Timestamp,
    /// The CA with this key signed the certificate itself. It may have been retired since the connection was made.
    pub ca: Option<Fingerprint>,
}

impl Trust {
    pub fn load(store: &mut Snapshot, gate: &Gate) -> Result<Self> {
        Ok(Self {
            tokens: store.take::<Token>()?.into_iter().map(|token| (token.hash, token)).collect(),
            keys: store.take::<KnownKey>()?.into_iter().map(|known| (known.key, known)).collect(),
            nodes: gate.nodes().map(|node| (node.record.key, node.record.id.clone())).collect(),
            approvals: store.take::<Approval>()?.into_iter().map(|it| (it.node.clone(), it)).collect(),
            pending: BTreeMap::new(),
            forgotten: BTreeSet::new(),
        })
    }

    pub fn pending(&self, now: Timestamp) -> impl Iterator<Item = (&(NodeId, Fingerprint), &Pending)> {
        self.pending.iter().filter(move |(_, pending)| now < after(pending.asked_at, PENDING_LIFE))
    }

    pub fn asking_as(&self, node: &NodeId, now: Timestamp) -> impl Iterator<Item = (Fingerprint, &Labels)> {
        let fresh = self
            .pending
            .range(requests_of(node))
            .filter(move |(_, it)| now < after(it.asked_at, PENDING_LIFE));
        fresh.map(|((_, key), pending)| (*key, &pending.labels))
    }

    pub fn add_pending(
        &mut self,
        node: NodeId,
        key: Fingerprint,
        labels: Labels,
        now: Timestamp,
    ) -> Result<(), Refusal> {
        let (pending, request) = (&mut self.pending, (node, key));
        if pending.len() >= MAX_PENDING && !pending.contains_key(&request) {
            pending.retain(|_, pending| now < after(pending.asked_at, PENDING_LIFE));
            if pending.len() >= MAX_PENDING {
                return Err(Refusal::new(
                    RefusalKind::Unavailable,
                    format!("{MAX_PENDING} requests are already waiting for approval"),
                    "Use a join token, or `sluice node approve CLUSTER/NODE --fingerprint F`.",
                ));
            }
        }
        pending.insert(request, Pending { labels, asked_at: now });
        Ok(())
    }

    pub fn drop_pending(&mut self, node: &NodeId) {
        self.pending.extract_if(requests_of(node), |_, _| true).for_each(drop);
    }

    /// Notes a key that asks to enrol although it has a certificate already.
    pub fn note_certified(&mut self, key: Fingerprint) {
        self.forgotten.extend(self.owner_of(&key).is_none().then_some(key));
    }

    pub fn check_not_revoked(&self, key: &Fingerprint) -> Result<(), Refusal> {
        match self.keys.get(key).filter(|known| known.role == Role::Revoked) {
            None => Ok(()),
            Some(known) if known.is_login() => Err(Refusal::new(
                RefusalKind::Forbidden,
                format!("this login of \"{}\" has been revoked", known.name),
                "Run `sluice login`.",
            )),
            Some(known) if known.name.parse::<NodeId>().is_err() => Err(Refusal::new(
                RefusalKind::Forbidden,
                format!("the context \"{}\" has been revoked", known.name),
                "Ask an admin for another. A coordinator makes a new admin.toml when it starts without one.",
            )),
            Some(known) => Err(Refusal::new(
                RefusalKind::Forbidden,
                format!("the key of {} was revoked when the node was removed", known.name),
                "To enrol this machine again, stop its agent, delete identity.json in its state folder, and start it.",
            )),
        }
    }

    /// Names the node or the context that has the key, or had it until it was revoked.
    pub fn owner_of(&self, key: &Fingerprint) -> Option<String> {
        self.nodes.get(key).map(ToString::to_string).or(self.keys.get(key).map(|known| known.name.clone()))
    }

    pub fn check_unused(&self, key: &Fingerprint) -> Result<(), Refusal> {
        self.check_not_revoked(key)?;
        match self.owner_of(key) {
            None => Ok(()),
            Some(owner) => Err(Refusal::conflict(
                format!("key {key} already belongs to {owner}"),
                "Each node needs its own. If this machine is a clone, delete identity.json in its agent's state folder.",
            )),
        }
    }
}

/// An admin's labels win over those that a node gives itself.
pub fn merged(own: &Labels, admins: &Labels) -> Result<Labels, Refusal> {
    own.edited(admins, &[]).map_err(|error| Refusal::invalid(error, "Give fewer labels."))
}

fn requests_of(node: &NodeId) -> RangeInclusive<(NodeId, Fingerprint)> {
    (node.clone(), Fingerprint::LEAST)..=(node.clone(), Fingerprint::GREATEST)
}
