//! Serves the routes that agents use.

use axum::extract::State;

use axum::http::HeaderMap;
use axum::{Extension, Json};

use rcgen::{CertificateSigningRequestParams, PublicKey};

use sluice_api::protocol::{EnrolReply, EnrolRequest, HEARTBEAT_HEADER, SyncReply, SyncRequest};
use sluice_api::refusal::Refusal;

use super::error::Reply;
use super::extract::{Api, Body, Intent};
use crate::authority::fingerprint;
use crate::engine::unavailable;
use crate::long_poll::{Handover, LongPoll};
use crate::state::audit::AuditEvent;

use crate::state::trust::Caller;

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
    Extension(handover): Extension<Handover>,
    caller: Caller,
    headers: HeaderMap,
    Body(request): Body<SyncRequest>,
) -> Reply<SyncReply> {
    let (session, sequence, engine) = (request.session, request.sequence, Some(api.engine.clone()));
    let wants_heartbeat = headers.contains_key(HEARTBEAT_HEADER);
    let taken = api.engine.call(move |state| {
        let (node, has_heartbeat) =
            (state.require_node(caller)?, wants_heartbeat && state.config.etcd.is_some());
        Ok(LongPoll { reply: state.sync(&node, request)?, engine, node, session, sequence, has_heartbeat })
    });
    // The connection drops this future when it takes the poll, and answers that itself.
    handover.replace(Some(taken.await?));
    std::future::pending().await
}
