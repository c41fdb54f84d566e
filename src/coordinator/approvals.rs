//! Lets an administrator approve nodes' enrolment, one at a time or from an inventory.

use std::collections::BTreeSet;

use sluice_api::admin::{ApproveRequest, InventoryReply};
use sluice_api::name::NodeId;
use sluice_api::refusal::{Refusal, RefusalKind, some_of};
use sluice_api::trust::{Approval, Fingerprint};
use sluice_gate::Event;

use crate::state::State;
use crate::state::trust::merged;
use crate::store::Write;

impl State {
    /// With no fingerprint, the key is that of the one request that is waiting.
    pub fn approve(&mut self, node: &NodeId, request: ApproveRequest, by: &str) -> Result<(), Refusal> {
        let enrolled = self.gate.node(node).ok().map(|found| found.record.key);
        let asking: Vec<Fingerprint> = self.trust.asking_as(node, self.now).map(|(key, _)| key).collect();
        let check_it = "Run `sluice status` on the node, and give its key with --fingerprint.";
        let key = match (request.fingerprint.or(enrolled), &asking[..]) {
            (Some(key), _) | (None, &[key]) => key,
            (None, []) => {
                return Err(Refusal::new(
                    RefusalKind::NotFound,
                    format!("{node} has not asked to enrol"),
                    check_it,
                ));
            }
            (None, _) => {
                return Err(Refusal::conflict(
                    format!("several keys ask to be {node}: {}", some_of(&asking)),
                    check_it,
                ));
            }
        };
        self.approve_all(
            vec![Approval { node: node.clone(), key, labels: request.labels, issued_by: None }],
            by,
        )
        .map(drop)
    }

    /// Approves all of the nodes or none. A node that is enrolled with the same key gets the labels.
    pub fn approve_all(&mut self, approvals: Vec<Approval>, by: &str) -> Result<InventoryReply, Refusal> {
        let (mut nodes, mut keys, mut checked) = (BTreeSet::new(), BTreeSet::new(), Vec::new());
        for approval in approvals {
            let Approval { node, key, labels, .. } = &approval;
            if !nodes.insert(node.clone()) || !keys.insert(*key) {
                return Err(Refusal::invalid(
                    format!("{node}, or its key {key}, is listed twice"),
                    "List each node and each key once.",
                ));
            }
            let enrolled = self.gate.node(node).ok().filter(|found| found.record.key == *key);
            if enrolled.is_none() {
                self.gate.check_name_free(node)?;
                self.trust.check_unused(key)?;
            }
            let asking = self
                .trust
                .asking_as(node, self.now)
                .find(|(asked, _)| asked == key)
                .map(|(_, labels)| labels);
            let labels = enrolled
                .map(|found| &found.record.labels)
                .or(asking)
                .map(|own| merged(own, labels))
                .transpose()?;
            checked.push((approval, enrolled.is_some(), labels));
        }

        let mut reply = InventoryReply::default();
        for (approval, is_enrolled, labels) in checked {
            match (labels, is_enrolled) {
                (Some(labels), true) => {
                    self.decide(Event::Relabel(approval.node.clone(), labels))?;
                    self.sessions.request_report(&approval.node);
                    reply.already_enrolled += 1;
                }
                (Some(labels), false) => {
                    self.admit(approval.node, approval.key, labels)?;
                    reply.enrolled += 1;
                }
                (None, _) => {
                    let approval = Approval { issued_by: Some(by.into()), ..approval };
                    self.writes.push(Write::put(&approval));
                    self.trust.approvals.insert(approval.node.clone(), approval);
                    reply.approved += 1;
                }
            }
        }
        Ok(reply)
    }
}
