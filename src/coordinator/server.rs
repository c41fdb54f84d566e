//! Listens for HTTPS. It proves which key a connection holds, and leaves what that key may do to the API.

use std::future::poll_fn;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use futures_util::{FutureExt, TryFutureExt};
use hyper::service::Service;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use socket2::{Domain, Socket, Type};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::long_poll::{Handover, LongPoll};
use crate::pki::Pki;
use crate::state::trust::Caller;

/// This segment size is offered in every handshake, so it binds the agent's end too. Control packets then stay within
/// 576 bytes over IPv4 and 596 over IPv6, and pass through any MTU black hole.
const SEGMENT_SIZE: u32 = 536;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// Scrapers of the plain metrics port prove no identity, so they get few connections.
const PLAIN_CONNECTIONS: usize = 16;
/// A browser's connection carries one request, so this many serve a large team.
const BROWSER_CONNECTIONS: usize = 128;

/// These are the shares of the open-file limit. The rest is for the store and for clusters' APIs.
pub struct FileLimits {
    pub for_agents: usize,
    /// This share covers the agents that stay, those that come and go, and admins.
    pub for_connections: usize,
}

impl FileLimits {
    pub fn claim(has_dashboard: bool) -> Result<Self> {
        let claim = || {
            getrlimit(Resource::RLIMIT_NOFILE)
                .and_then(|(_, most)| setrlimit(Resource::RLIMIT_NOFILE, most, most).map(|()| most))
        };
        let limit = usize::try_from(claim().context("cannot raise the open-file limit")?.min(1 << 24))?;
        let limit = limit - if has_dashboard { BROWSER_CONNECTIONS.min(limit / 4) } else { 0 };
        let spare = (limit / 20).max(200).min(limit / 2);
        Ok(Self { for_agents: limit - spare, for_connections: limit - spare / 4 })
    }
}

pub fn listen(address: SocketAddr) -> Result<TcpListener> {
    let listen = || -> std::io::Result<TcpListener> {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        socket.set_reuse_address(true)?;
        socket.set_tcp_mss(SEGMENT_SIZE)?;
        socket.set_tcp_nodelay(true)?;
        // A client that stops reading is let go too.
        socket.set_tcp_user_timeout(Some(IDLE_TIMEOUT))?;
        socket.set_nonblocking(true)?;
        socket.bind(&address.into())?;
        socket.listen(4096)?;
        Ok(socket.into())
    };
    listen().with_context(|| format!("cannot listen on {address}"))
}

pub async fn serve(listener: TcpListener, pki: Arc<Pki>, router: Router, most: usize) -> Result<()> {
    accept(listener, most, move |stream| {
        let (tls, router) = (pki.tls(), router.clone());
        async move {
            let address = stream.peer_addr()?.ip().to_canonical();
            // The handshake is boxed, so that thousands of open connections do not each keep room for it.
            let stream =
                Box::pin(timeout(HANDSHAKE_TIMEOUT, tls.acceptor.accept(stream).map_ok(Box::new))).await??;
            let caller = stream.get_ref().1.peer_certificates().and_then(|chain| tls.caller(chain.first()?));
            serve_connection(stream, router, caller, Some(address)).await
        }
    })
    .await
}

pub async fn serve_browsers(listener: TcpListener, pki: Arc<Pki>, router: Router) -> Result<()> {
    accept(listener, BROWSER_CONNECTIONS, move |stream| {
        let (tls, router) = (pki.tls(), router.clone());
        async move {
            let stream = timeout(HANDSHAKE_TIMEOUT, tls.for_browsers.accept(stream)).await??;
            serve_connection(stream.into(), router, None, None).await
        }
    })
    .await
}

pub async fn serve_plain(listener: TcpListener, router: Router) {
    let served = accept(listener, PLAIN_CONNECTIONS, |stream| {
        serve_connection(Box::new(BufReader::new(stream)), router.clone(), None, None)
    });
    served.await.unwrap_or_else(|error| tracing::error!("cannot serve metrics: {error:#}"));
}

/// Past the `most` connections, new ones wait in the kernel's queue.
async fn accept<F: Future<Output = Result<()>> + Send + 'static>(
    listener: TcpListener,
    most: usize,
    handle: impl Fn(TcpStream) -> F,
) -> Result<()> {
    let (listener, permits) = (tokio::net::TcpListener::from_std(listener)?, Arc::new(Semaphore::new(most)));
    loop {
        let permit = permits.clone().acquire_owned().await?;
        match listener.accept().await {
            Ok((stream, peer)) => {
                let connection = Box::pin(handle(stream));
                tokio::spawn(async move {
                    if let Err(error) = connection.await {
                        tracing::debug!("the connection from {peer} ended: {error:#}");
                    }
                    drop(permit);
                });
            }
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(500)).await;
            }
        }
    }
}

/// A caller with no certificate has little time to make its request.
fn patience(caller: Option<Caller>) -> Duration {
    if caller.is_some() { IDLE_TIMEOUT } else { HANDSHAKE_TIMEOUT }
}

/// hyper has the connection only from a request's first byte until a long poll, so an agent keeps no room for it.
async fn serve_connection<S: AsyncBufRead + AsyncWrite + Unpin>(
    mut stream: Box<S>,
    router: Router,
    caller: Option<Caller>,
    address: Option<IpAddr>,
) -> Result<()> {
    while !timeout(patience(caller), stream.fill_buf()).await??.is_empty() {
        let Some((taken, poll)) = Box::pin(serve_until_poll(stream, router.clone(), caller, address)).await?
        else {
            return Ok(());
        };
        stream = taken;
        if !poll.answer(&mut stream).await? {
            break;
        }
    }
    Ok(stream.shutdown().await?)
}

/// Serves requests until the connection ends or one of them is a long poll. A caller with no certificate gets one
/// request.
async fn serve_until_poll<S: AsyncRead + AsyncWrite + Unpin>(
    stream: S,
    router: Router,
    caller: Option<Caller>,
    address: Option<IpAddr>,
) -> Result<Option<(S, LongPoll)>> {
    let (api, handover) = (TowerToHyperService::new(router), Handover::default());
    let service = hyper::service::service_fn(|mut request| {
        request.extensions_mut().insert(caller);
        request.extensions_mut().insert(handover.clone());
        address.map(|address| request.extensions_mut().insert(address));
        Box::pin(api.call(request))
    });
    let mut http = hyper::server::conn::http1::Builder::new();

    http.timer(TokioTimer::new())
        .header_read_timeout(patience(caller))
        .keep_alive(caller.is_some())
        .max_buf_size(64 << 10);
    let mut connection = http.serve_connection(TokioIo::new(stream), service);
    let poll = poll_fn(|context| match connection.poll_unpin(context) {
        Poll::Ready(ended) => Poll::Ready(ended.map(|()| None)),
        Poll::Pending => handover.replace(None).map_or(Poll::Pending, |poll| Poll::Ready(Ok(Some(poll)))),
    });
    Ok(poll.await?.map(|poll| (connection.into_parts().io.into_inner(), poll)))
}
