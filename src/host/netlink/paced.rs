//! Lets the reader of a netlink dump catch up after each datagram.
//!
//! rtnetlink would parse a whole dump before handing any of it over. For a node's 250 veths that takes megabytes,
//! which the allocator then keeps.

use std::cell::Cell;
use std::io::Result;
use std::pin::pin;
use std::task::{Context, Poll};

use bytes::BufMut;
use rtnetlink::sys::{AsyncSocket, Socket, SocketAddr, TokioSocket};

pub struct PacedSocket {
    socket: TokioSocket,
    has_just_read: Cell<bool>,
}

impl AsyncSocket for PacedSocket {
    fn new(protocol: isize) -> Result<Self> {
        Ok(Self { socket: TokioSocket::new(protocol)?, has_just_read: Cell::new(false) })
    }

    /// rtnetlink reads only through this method, so the others need no pacing.
    fn poll_recv_from<B: BufMut>(&self, cx: &mut Context, buffer: &mut B) -> Poll<Result<SocketAddr>> {
        // Unlike a plain wake-up, a yield puts this task behind the runtime's main future.
        if self.has_just_read.take() && pin!(tokio::task::yield_now()).poll(cx).is_pending() {
            return Poll::Pending;
        }
        let read = self.socket.poll_recv_from(cx, buffer);
        self.has_just_read.set(read.is_ready());
        read
    }

    fn poll_recv<B: BufMut>(&self, cx: &mut Context, buffer: &mut B) -> Poll<Result<()>> {
        self.socket.poll_recv(cx, buffer)
    }

    fn poll_recv_from_full(&self, cx: &mut Context) -> Poll<Result<(Vec<u8>, SocketAddr)>> {
        self.socket.poll_recv_from_full(cx)
    }

    fn poll_send(&self, cx: &mut Context, buffer: &[u8]) -> Poll<Result<usize>> {
        self.socket.poll_send(cx, buffer)
    }

    fn poll_send_to(&self, cx: &mut Context, buffer: &[u8], to: &SocketAddr) -> Poll<Result<usize>> {
        self.socket.poll_send_to(cx, buffer, to)
    }

    fn socket_ref(&self) -> &Socket {
        self.socket.socket_ref()
    }

    fn socket_mut(&mut self) -> &mut Socket {
        self.socket.socket_mut()
    }
}
