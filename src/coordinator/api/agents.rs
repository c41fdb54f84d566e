//! The two routes that agents use.

use axum::Json;
use axum::extract::State;
use rcgen::CertificateSigningRequestParams;

use super::{Api, Body, Reply};
use crate::coordinator::authority::fingerprint;
use crate::coordinator::engine::{Engine, unavailable};
use crate::coordinator::enrolment::Caller;
use crate::model::name::NodeId;
use crate::model::protocol::{EnrolReply, EnrolRequest, HOLD, SyncReply, SyncRequest};
use crate::model::refusal::Refusal;

/// Needs no certificate, so an expired one can be renewed. A replayed request gets only
/// a certificate for a key that the sender does not hold.
pub async fn enrol(State(api): State<Api>, Body(request): Body<EnrolRequest>) -> Reply<EnrolReply> {
    let EnrolRequest { node, csr, labels, token } = request;
    let key = CertificateSigningRequestParams::from_pem(&csr)
        .map_err(|error| {
            Refusal::invalid(
                format!("the certificate request is invalid: {error}"),
                "Sign it with the node's key.",
            )
        })?
        .public_key;
    let (id, print) = (node.clone(), fingerprint(&key));
    let enrol = api.engine.call(move |state| {
        Ok((state.enrol(id, print, labels, token.as_deref())?, state.config.node_certificate_lifetime))
    });
    Ok(Json(match enrol.await? {
        (None, lifetime) => EnrolReply::Enrolled {
            certificate: api.authority.issue_node(&key, &node, lifetime).map_err(unavailable)?,
        },
        (Some(reason), _) => EnrolReply::Pending { reason },
    }))
}

pub async fn sync(
    State(api): State<Api>,
    caller: Caller,
    Body(request): Body<SyncRequest>,
) -> Reply<SyncReply> {
    let (session, sequence, engine) = (request.session, request.sequence, api.engine.clone());
    let taken = api.engine.call(move |state| {
        let node = state.require_node(caller)?;
        Ok((state.sync(&node, request)?, OpenPoll { engine, node, session, sequence }))
    });
    let (reply, _open) = taken.await?;
    // Each poll ends a little early at random, so that agents that came together drift apart.
    let reply = tokio::time::timeout(HOLD.mul_f32(1.0 - fastrand::f32() / 10.0), reply).await;
    Ok(Json(reply.ok().and_then(Result::ok).unwrap_or_default()))
}

/// Tells the engine when a poll ends, which it also does when the agent's connection closes.
struct OpenPoll {
    engine: Engine,
    node: NodeId,
    session: u32,
    sequence: u64,
}

impl Drop for OpenPoll {
    fn drop(&mut self) {
        let (node, session, sequence) = (self.node.clone(), self.session, self.sequence);
        self.engine.post(move |state| state.poll_ended(&node, session, sequence));
    }
}
