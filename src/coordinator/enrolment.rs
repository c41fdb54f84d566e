//! Which key is whose: enrolment and revocation.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use sluice_api::name::{Labels, NodeId};
use sluice_api::node::NodeRecord;
use sluice_api::refusal::{Refusal, RefusalKind};
use sluice_api::trust::{Approval, Fingerprint, KnownKey, Role, Token};
use sluice_gate::{Event, Gate, after};

use crate::approvals::merged;
use crate::state::State;
use crate::store::{Snapshot, Write};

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
    nodes: BTreeMap<Fingerprint, NodeId>,
    pub approvals: BTreeMap<NodeId, Approval>,
    pending: BTreeMap<(NodeId, Fingerprint), Pending>,
    /// Keys that the CA has certified and the store does not hold. Their nodes enrolled later than it knows.
    forgotten: BTreeSet<Fingerprint>,
}

/// The key that a connection has proved that it holds.
#[derive(Debug, Clone, Copy)]
pub struct Caller {
    pub key: Fingerprint,
    /// When it was made, if it is that of a coordinator's own admin.toml.
    pub founded_at: Option<Timestamp>,
    pub expires_at: Timestamp,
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

    /// For a key that asks to enrol, and has a certificate already.
    pub fn note_certified(&mut self, key: Fingerprint) {
        self.forgotten.extend(self.owner_of(&key).is_none().then_some(key));
    }

    fn check_not_revoked(&self, key: &Fingerprint) -> Result<(), Refusal> {
        match self.keys.get(key).filter(|known| known.role == Role::Revoked) {
            None => Ok(()),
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

    /// The node or the context that has the key, or had it until it was revoked.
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

impl State {
    pub fn check_caller(&self, caller: Caller) -> Result<(), Refusal> {
        self.trust.check_not_revoked(&caller.key)?;
        let is_known =
            self.trust.nodes.contains_key(&caller.key) || self.trust.keys.contains_key(&caller.key);
        let problem = match (is_known, self.now <= caller.expires_at) {
            (true, true) => return Ok(()),
            (false, _) => "this coordinator does not know the client's key",
            (true, false) => "the client's certificate has expired",
        };
        let hint = "An agent renews by itself. For the CLI, ask an admin for a context, or take the coordinator's admin.toml.";
        Err(Refusal::new(RefusalKind::Unauthenticated, problem, hint))
    }

    /// A request never says which node it is from. Its key does.
    pub fn require_node(&self, caller: Caller) -> Result<NodeId, Refusal> {
        self.check_caller(caller)?;
        self.trust.nodes.get(&caller.key).cloned().ok_or_else(|| {
            Refusal::new(
                RefusalKind::Forbidden,
                "only an enrolled node may report",
                "Use the agent's own identity.",
            )
        })
    }

    pub fn put_key(&mut self, known: KnownKey) {
        self.writes.push(Write::put(&known));
        self.trust.keys.insert(known.key, known);
    }

    /// Enrols the key on an admin's approval, its Node's word, or a token. Otherwise the request waits, for the reason returned.
    pub fn enrol(
        &mut self,
        node: NodeId,
        key: Fingerprint,
        asked: Labels,
        token: Option<&str>,
    ) -> Result<Option<String>, Refusal> {
        if self.trust.nodes.get(&key) == Some(&node) {
            return Ok(None);
        }
        self.trust.check_unused(&key)?;
        self.gate.check_name_free(&node)?;
        let labels = merged(&asked, &self.labels_of_node(&node))?;
        let approval = self.trust.approvals.get(&node).filter(|approval| approval.key == key);
        let labels = match (approval, self.doubt_about(&node, key), token) {
            (Some(approval), ..) => merged(&labels, &approval.labels)?,
            (None, None, _) => labels,
            (None, Some(_), Some(token)) => self.spend_token(token, &node, &asked)?,
            (None, Some(doubt), None) => return self.remember(node, key, labels).map(|()| Some(doubt)),
        };
        self.admit(node, key, labels).map(|()| None)
    }

    /// Those that its Node has, in a cluster that has been added.
    pub fn labels_of_node(&self, node: &NodeId) -> Labels {
        self.gate.observed_node(node).map(|seen| seen.labels.clone()).unwrap_or_default()
    }

    /// Why the node's cluster does not vouch for the key, if it does not. Anyone may ask, so the reason gives no detail.
    fn doubt_about(&self, node: &NodeId, key: Fingerprint) -> Option<String> {
        let cluster = &node.cluster;
        match self.gate.cluster_status(cluster) {
            None => Some(format!("cluster \"{cluster}\" has not been added")),
            Some(status) if status.problem.is_some() => {
                Some(format!("the API of cluster \"{cluster}\" cannot be read"))
            }
            Some(_) if self.gate.observed_node(node).is_some_and(|seen| seen.key == Some(key)) => None,
            Some(_) => Some(format!("no Node called {} carries this key", node.name)),
        }
    }

    fn remember(&mut self, node: NodeId, key: Fingerprint, labels: Labels) -> Result<(), Refusal> {
        let (pending, request) = (&mut self.trust.pending, (node, key));
        if pending.len() >= MAX_PENDING && !pending.contains_key(&request) {
            pending.retain(|_, pending| self.now < after(pending.asked_at, PENDING_LIFE));
            if pending.len() >= MAX_PENDING {
                return Err(Refusal::new(
                    RefusalKind::Unavailable,
                    format!("{MAX_PENDING} requests are already waiting for approval"),
                    "Use a join token, or `sluice node approve CLUSTER/NODE --fingerprint F`.",
                ));
            }
        }
        pending.insert(request, Pending { labels, asked_at: self.now });
        Ok(())
    }

    pub fn admit(&mut self, node: NodeId, key: Fingerprint, labels: Labels) -> Result<(), Refusal> {
        let diverged = self.trust.forgotten.remove(&key);
        self.decide(Event::Join(NodeRecord {
            diverged,
            ..NodeRecord::new(node.clone(), key, labels, self.now)
        }))?;
        tracing::info!("node {node} is enrolled with key {key}");
        self.drop_requests(&node);
        self.sessions.expect(&node, after(self.now, self.config.offline_after));
        self.trust.nodes.insert(key, node);
        Ok(())
    }

    fn drop_requests(&mut self, node: &NodeId) {
        self.trust.pending.extract_if(requests_of(node), |_, _| true).for_each(drop);
        if self.trust.approvals.remove(node).is_some() {
            self.writes.push(Write::delete::<Approval>(node));
        }
    }

    /// Revokes the node's key and frees its name.
    pub fn remove_node(&mut self, node: &NodeId) -> Result<(), Refusal> {
        self.drop_requests(node);
        let Ok(key) = self.gate.node(node).map(|found| found.record.key) else { return Ok(()) };
        self.put_key(KnownKey::new(key, node.to_string(), Role::Revoked));
        self.trust.nodes.remove(&key);
        self.sessions.forget(node);
        tracing::info!("node {node} is removed, and its key {key} revoked");
        self.decide(Event::Remove(node.clone()))
    }
}

fn requests_of(node: &NodeId) -> RangeInclusive<(NodeId, Fingerprint)> {
    (node.clone(), Fingerprint::LEAST)..=(node.clone(), Fingerprint::GREATEST)
}
