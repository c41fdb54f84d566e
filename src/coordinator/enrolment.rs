//! Enrols nodes, checks callers' keys, and revokes those of removed nodes.

use sluice_api::grant::Role;
use sluice_api::name::{Labels, NodeId};
use sluice_api::node::NodeRecord;
use sluice_api::record::Write;
use sluice_api::refusal::{Refusal, RefusalKind};
use sluice_api::trust::{Approval, Fingerprint, KnownKey};
use sluice_gate::{Event, after};

use crate::state::State;
use crate::state::trust::{Caller, merged};

impl State {
    pub fn check_caller(&self, caller: Caller) -> Result<(), Refusal> {
        self.trust.check_not_revoked(&caller.key)?;
        let is_known =
            self.trust.nodes.contains_key(&caller.key) || self.trust.keys.contains_key(&caller.key);
        let problem = match (is_known, self.now <= caller.expires_at) {
            (true, true) if self.accepts_ca(caller.ca) => return Ok(()),
            (true, true) => "the client's certificate is from a CA that has been retired",
            (false, _) => "this coordinator does not know the client's key",
            (true, false) => "the client's certificate has expired",
        };
        let hint = "An agent renews by itself. For the CLI, run `sluice login`, ask an admin for a context, or take the coordinator's admin.toml.";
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
        let observed = self.gate.observed_node(&node).map(|it| it.labels.clone()).unwrap_or_default();
        let labels = merged(&asked, &observed)?;
        let approval = self.trust.approvals.get(&node).filter(|approval| approval.key == key);
        let labels = match (approval, self.why_not_vouched_for(&node, key), token) {
            (Some(approval), ..) => merged(&labels, &approval.labels)?,
            (None, None, _) => labels,
            (None, Some(_), Some(token)) => self.spend_token(token, &node, &asked, &observed)?,
            (None, Some(reason), None) => {
                return self.trust.add_pending(node, key, labels, self.now).map(|()| Some(reason));
            }
        };
        self.admit(node, key, labels).map(|()| None)
    }

    /// Says why the node's cluster does not vouch for the key, if it does not. Anyone may ask, so the reason gives no detail.
    fn why_not_vouched_for(&self, node: &NodeId, key: Fingerprint) -> Option<String> {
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
        self.trust.drop_pending(node);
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
