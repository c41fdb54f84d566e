//! Makes an agent's long poll. A frozen coordinator's kernel still answers, so only missing heartbeats give it away.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result};
use reqwest::{Method, RequestBuilder, Response};
use sluice_api::protocol::{HEARTBEAT, HEARTBEAT_HEADER, LONG_POLL, REPLY_TIMEOUT, SyncReply, SyncRequest};
use tokio::time::timeout;

use crate::{Client, decode, read};

/// This leaves time for TCP to send a lost heartbeat again, more than once.
const SILENCE: Duration = HEARTBEAT.saturating_add(Duration::from_secs(4));

async fn body_after_heartbeats(mut response: Response) -> Result<Vec<u8>> {
    let mut body = Vec::new();
    while let Some(chunk) =
        timeout(SILENCE, response.chunk()).await.ok().context("its heartbeats have stopped")??
    {
        body.extend(chunk);
    }
    Ok(body)
}

impl Client {
    pub async fn sync(&self, request: &SyncRequest) -> Result<SyncReply> {
        // The last poll's connection must get back into the pool first. Otherwise a second one is opened, and kept.
        tokio::task::yield_now().await;
        let total = if request.wait { LONG_POLL + REPLY_TIMEOUT } else { REPLY_TIMEOUT };
        let patience = if self.has_heartbeat.load(Relaxed) { REPLY_TIMEOUT } else { Duration::MAX };
        let complete = |it: RequestBuilder| it.header(HEARTBEAT_HEADER, "yes").json(request).timeout(total);
        let sent = self.send_within(patience, Method::POST, &["agent", "sync"], complete).await;
        // The coordinator that answers next may be one that sends no heartbeats.
        let response = sent.inspect_err(|_| self.has_heartbeat.store(false, Relaxed))?;
        if !response.headers().contains_key(HEARTBEAT_HEADER) {
            return read(response).await;
        }
        self.has_heartbeat.store(true, Relaxed);
        let body = body_after_heartbeats(response).await.inspect_err(|_| {
            self.current.fetch_add(1, Relaxed);
        });
        decode(&body.context("the coordinator's answer was cut short")?)
    }
}
