//! Holds an agent's request until there is something to say. hyper's buffers would be most of a large fleet's memory,
//! so the connection is taken from it meanwhile, and the response is written here.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use sluice_api::name::NodeId;
use sluice_api::protocol::{HEARTBEAT, HEARTBEAT_HEADER, LONG_POLL, SyncReply};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::oneshot::{self, error::TryRecvError};
use tokio::time::{Instant, sleep_until};

use crate::engine::Engine;
use crate::state::sessions::until_turn;

/// This period leaves room, within the longest poll, for a turn that is late.
const POLL: Duration = LONG_POLL.saturating_sub(Duration::from_secs(1));
const HEAD: &str = "HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ntransfer-encoding: chunked\r\n";
/// A heartbeat is one chunk, and JSON may start with spaces.
const SPACE: &str = "1\r\n \r\n";

/// Dropping this tells the engine that a poll has ended early, which also happens when the agent's connection closes.
pub struct LongPoll {
    pub engine: Option<Engine>,
    pub node: NodeId,
    pub session: u32,
    pub sequence: u64,
    pub reply: oneshot::Receiver<SyncReply>,
    /// Where another coordinator could take over, heartbeats let agents tell that this one has frozen.
    pub has_heartbeat: bool,
}

/// A handler leaves its poll here, for the connection to take.
#[derive(Clone, Default)]
pub struct Handover(Arc<Mutex<Option<LongPoll>>>);

impl Handover {
    pub fn replace(&self, poll: Option<LongPoll>) -> Option<LongPoll> {
        std::mem::replace(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner), poll)
    }
}

async fn send(stream: &mut (impl AsyncWrite + Unpin), text: &str) -> std::io::Result<()> {
    stream.write_all(text.as_bytes()).await?;
    stream.flush().await
}

impl LongPoll {
    /// Says whether the connection can take another request.
    pub async fn answer(mut self, stream: &mut (impl AsyncRead + AsyncWrite + Unpin)) -> Result<bool> {
        let (reply, is_begun) = match self.reply.try_recv() {
            Err(TryRecvError::Empty) => (self.hold(stream).await?, self.has_heartbeat),
            reply => (Some(reply.unwrap_or_default()), false),
        };
        drop(self);
        let Some(reply) = reply else { return Ok(false) };
        // A node that is to rest gives up its connection.
        let (stays, body) = (reply.come_back_in.is_none(), serde_json::to_string(&reply)?);
        let close = if stays { "" } else { "connection: close\r\n" };
        let head = if is_begun { String::new() } else { format!("{HEAD}{close}\r\n") };
        send(stream, &format!("{head}{:x}\r\n{body}\r\n0\r\n\r\n", body.len())).await?;
        Ok(stays)
    }

    /// Waits for the reply, unless the agent hangs up first.
    async fn hold(
        &mut self,
        stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    ) -> Result<Option<SyncReply>> {
        let session = self.session;
        let turn = |period| Instant::now() + until_turn(session, period, Timestamp::now());
        let (ends_at, mut byte) = (turn(POLL), [0]);
        if self.has_heartbeat {
            send(stream, &format!("{HEAD}{HEARTBEAT_HEADER}: {}\r\n\r\n", HEARTBEAT.as_secs())).await?;
        }
        loop {
            let wakes_at = if self.has_heartbeat { turn(HEARTBEAT).min(ends_at) } else { ends_at };
            tokio::select! {
                biased;
                reply = &mut self.reply => return Ok(Some(reply.unwrap_or_default())),
                // An agent sends nothing until it has the reply.
                _ = stream.read(&mut byte) => return Ok(None),
                () = sleep_until(wakes_at) => (),
            }
            if wakes_at == ends_at {
                // The engine has allowed for a poll that runs its whole time.
                self.engine = None;
                return Ok(Some(SyncReply::default()));
            }
            send(stream, SPACE).await?;
        }
    }
}

impl Drop for LongPoll {
    fn drop(&mut self) {
        let (node, session, sequence) = (self.node.clone(), self.session, self.sequence);
        if let Some(engine) = &self.engine {
            engine.post(move |state| state.poll_ended(&node, session, sequence));
        }
    }
}
