//! The two routes that agents use.

use std::time::Duration;

use axum::Json;
use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use rcgen::{CertificateSigningRequestParams, PublicKey};
use tokio::time::timeout_at;

use super::{Api, Body, Reply};
use crate::coordinator::authority::fingerprint;
use crate::coordinator::engine::{Engine, unavailable};
use crate::coordinator::enrolment::Caller;
use crate::model::name::NodeId;
use crate::model::protocol::{EnrolReply, EnrolRequest, HOLD, SyncReply, SyncRequest};
use crate::model::refusal::Refusal;

/// Idle polls end on a common beat, since waking for each one alone is most of what they would cost.
const BEAT: Duration = Duration::from_millis(250);

pub fn requested_key(csr: &str) -> Result<PublicKey, Refusal> {
    let request = CertificateSigningRequestParams::from_pem(csr).map_err(|error| {
        Refusal::invalid(
            format!("the certificate request is invalid: {error}"),
            "Sign it with the key that it is for.",
        )
    })?;
    Ok(request.public_key)
}

/// Needs no certificate, so an expired one can be renewed. A replayed request gets only
/// a certificate for a key that the sender does not hold.
pub async fn enrol(State(api): State<Api>, Body(request): Body<EnrolRequest>) -> Reply<EnrolReply> {
    let EnrolRequest { node, csr, labels, token } = request;
    let key = requested_key(&csr)?;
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
) -> Result<Synced, Refusal> {
    let (session, sequence, engine) = (request.session, request.sequence, api.engine.clone());
    let taken = api.engine.call(move |state| {
        let node = state.require_node(caller)?;
        Ok((state.sync(&node, request)?, OpenPoll { engine: Some(engine), node, session, sequence }))
    });
    let (reply, mut open) = taken.await?;
    // Each poll ends a little early at random, so that agents that came together drift apart.
    let ends_after = api.started.elapsed() + HOLD.mul_f32(1.0 - fastrand::f32() / 10.0);
    let beats = ends_after.div_duration_f64(BEAT).floor();
    let reply = timeout_at(api.started + BEAT.mul_f64(beats), reply).await;
    if reply.is_err() {
        // The engine has allowed for a poll that runs its whole time.
        open.engine = None;
    }
    Ok(Synced(reply.ok().and_then(Result::ok).unwrap_or_default()))
}

/// Closes the connection of a node that is to rest.
pub struct Synced(SyncReply);

impl IntoResponse for Synced {
    fn into_response(self) -> Response {
        (self.0.come_back_in.map(|_| [(header::CONNECTION, "close")]), Json(self.0)).into_response()
    }
}

/// Tells the engine when a poll ends early, which it also does when the agent's connection closes.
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
