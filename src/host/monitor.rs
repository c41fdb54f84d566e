//! Watches links, addresses, routes and rules, on the host and in every pod, through one socket.

use std::collections::BTreeSet;
use std::io::{self, IoSliceMut};
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::libc;
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};
use rtnetlink::sys::{Socket, protocols::NETLINK_ROUTE};
use tokio::io::{Interest, unix::AsyncFd};

/// This says only where something changed, since the reader then looks at the real state afresh.
#[derive(Debug, Default)]
pub struct NetworkEvents {
    pub host: bool,
    pub namespaces: BTreeSet<i32>,
    /// Events were lost, so anything may have changed.
    pub everywhere: bool,
}

pub struct Monitor(AsyncFd<Socket>);

impl Monitor {
    pub fn open() -> Result<Self> {
        let open = || -> io::Result<Self> {
            let mut socket = Socket::new(NETLINK_ROUTE)?;
            socket.bind_auto()?;
            socket.set_non_blocking(true)?;
            socket.set_listen_all_namespaces(true)?;
            for group in [
                libc::RTNLGRP_LINK,
                libc::RTNLGRP_IPV4_IFADDR,
                libc::RTNLGRP_IPV6_IFADDR,
                libc::RTNLGRP_IPV4_ROUTE,
                libc::RTNLGRP_IPV6_ROUTE,
                libc::RTNLGRP_IPV4_RULE,
                libc::RTNLGRP_IPV6_RULE,
            ] {
                socket.add_membership(group)?;
            }
            // SAFETY: the socket owns its descriptor, and keeps the same one until it is dropped.
            #[allow(unsafe_code)]
            Ok(Self(unsafe { AsyncFd::register_with_interest(socket, Interest::READABLE) }?))
        };
        open()
            .context("cannot watch the network; the agent needs root, or CAP_NET_ADMIN and CAP_NET_BROADCAST")
    }

    /// Waits for an event, then adds to `changes` all that are queued.
    pub async fn wait(&self, changes: &mut NetworkEvents) -> io::Result<()> {
        let mut ready = self.0.readable().await?;
        self.take_queued(changes).map(|()| ready.clear_ready())
    }

    /// Adds to `changes` all the events that are queued, without waiting for any.
    pub fn take_queued(&self, changes: &mut NetworkEvents) -> io::Result<()> {
        let mut control = nix::cmsg_space!(i32);
        loop {
            let mut first_byte = [0];
            let mut buffers = [IoSliceMut::new(&mut first_byte)];
            match recvmsg::<()>(self.0.as_raw_fd(), &mut buffers, Some(&mut control), MsgFlags::empty()) {
                Ok(message) => match message.cmsgs()?.find_map(namespace_id) {
                    Some(id) => changes.namespaces.extend([id]),
                    None => changes.host = true,
                },
                Err(Errno::ENOBUFS) => changes.everywhere = true,
                Err(Errno::EAGAIN) => return Ok(()),
                Err(errno) => return Err(errno.into()),
            }
        }
    }
}

fn namespace_id(message: ControlMessageOwned) -> Option<i32> {
    match message {
        ControlMessageOwned::Unknown(raw) if raw.cmsg_header.cmsg_type == libc::NETLINK_LISTEN_ALL_NSID => {
            Some(i32::from_ne_bytes(*raw.data_bytes.first_chunk()?))
        }
        _ => None,
    }
}
