//! Serves the routes that agents use.

use std::time::Duration;

use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use jiff::Timestamp;
use rcgen::{CertificateSigningRequestParams, PublicKey};
use sluice_api::name::NodeId;
use sluice_api::protocol::{EnrolReply, EnrolRequest, LONG_POLL, SyncReply, SyncRequest};
use sluice_api::refusal::Refusal;
use tokio::time::timeout;

use super::error::{HttpError, Reply};
use super::extract::{Api, Body, Intent};
use crate::authority::fingerprint;
use crate::engine::{Engine, unavailable};
use crate::state::audit::AuditEvent;
use crate::state::sessions::until_turn;
use crate::state::trust::Caller;

/// This period leaves room, within the longest poll, for a turn that is late.
const POLL: Duration = LONG_POLL.saturating_sub(Duration::from_secs(1));

pub fn requested_key(csr: &str) -> Result<PublicKey, Refusal> {
    let request = CertificateSigningRequestParams::from_pem(csr).map_err(|error| {
        Refusal::invalid(
            format!("the certificate request is invalid: {error}"),
            "Sign it with the key that it is for.",
        )
    })?;
    Ok(request.public_key)
}

/// Enrolment needs no certificate, so an expired one can be renewed. A replayed request gets only
/// a certificate for a key that the sender does not hold.
pub async fn enrol(
    State(api): State<Api>,
    Extension(intent): Extension<Intent>,
    Extension(caller): Extension<Option<Caller>>,
    Body(request): Body<EnrolRequest>,
) -> Reply<EnrolReply> {
    let EnrolRequest { node, csr, labels, token } = request;
    intent.set(&AuditEvent::new("enrol", &node).with(&labels), false);
    let key = requested_key(&csr)?;
    let (id, key_id) = (node.clone(), fingerprint(&key));
    let enrol = api.engine.call(move |state| {
        if caller.is_some_and(|caller| caller.key == key_id) {
            state.trust.note_certified(key_id);
        }
        Ok((state.enrol(id, key_id, labels, token.as_deref())?, state.config.node_certificate_lifetime))
    });
    Ok(Json(match enrol.await? {
        (None, lifetime) => EnrolReply::Enrolled {
            certificate: api.pki.authority().issue_node(&key, &node, lifetime).map_err(unavailable)?,
        },
        (Some(reason), _) => EnrolReply::Pending { reason },
    }))
}

pub async fn sync(
    State(api): State<Api>,
    caller: Caller,
    Body(request): Body<SyncRequest>,
) -> Result<Synced, HttpError> {
    let (session, sequence, engine) = (request.session, request.sequence, api.engine.clone());
    let taken = api.engine.call(move |state| {
        let node = state.require_node(caller)?;
        Ok((state.sync(&node, request)?, OpenPoll { engine: Some(engine), node, session, sequence }))
    });
    let (reply, mut open) = taken.await?;
    let reply = timeout(until_turn(session, POLL, Timestamp::now()), reply).await;
    if reply.is_err() {
        // The engine has allowed for a poll that runs its whole time.
        open.engine = None;
    }
    Ok(Synced(reply.ok().and_then(Result::ok).unwrap_or_default()))
}

/// This response also closes the connection of a node that is to rest.
pub struct Synced(SyncReply);

impl IntoResponse for Synced {
    fn into_response(self) -> Response {
        (self.0.come_back_in.map(|_| [(header::CONNECTION, "close")]), Json(self.0)).into_response()
    }
}

/// Dropping this guard tells the engine that a poll has ended early, which also happens when the agent's connection closes.
struct OpenPoll {
    engine: Option<Engine>,
    node: NodeId,
    session: u32,
    sequence: u64,
}

impl Drop for OpenPoll {
    fn drop(&mut self) {
        let (node, session, sequence) = (self.node.clone(), self.session, self.sequence);
        if let Some(engine) = &self.engine {
            engine.post(move |state| state.poll_ended(&node, session, sequence));
        }
    }
}
