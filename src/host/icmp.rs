//! Sends ICMP echoes of an exact size, which are never fragmented on the way out, whatever the route's MTU says.

use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use nix::libc;
use nix::sys::socket::setsockopt;
use nix::{setsockopt_impl, sockopt_impl};
use socket2::{Domain, Protocol, Socket, Type};

use self::option::{Ipv4Discover, Ipv6Discover};

/// nix has no wrappers for these two socket options, and its macro expands to an unsafe call of setsockopt.
#[allow(unsafe_code)]
mod option {
    use super::{libc, setsockopt_impl, sockopt_impl};

    sockopt_impl!(Ipv4Discover, SetOnly, libc::IPPROTO_IP, libc::IP_MTU_DISCOVER, libc::c_int);
    sockopt_impl!(Ipv6Discover, SetOnly, libc::IPPROTO_IPV6, libc::IPV6_MTU_DISCOVER, libc::c_int);
}

/// Sets how a socket treats the path MTU, by one of the `IP_PMTUDISC_` values, which both families share.
pub fn set_mtu_discovery(socket: &impl std::os::fd::AsFd, family_of: IpAddr, mode: i32) -> io::Result<()> {
    Ok(match family_of {
        IpAddr::V4(_) => setsockopt(socket, Ipv4Discover, &mode),
        IpAddr::V6(_) => setsockopt(socket, Ipv6Discover, &mode),
    }?)
}

/// Both families can send an echo of this size.
pub const SMALLEST: u32 = 64;

pub struct Pinger {
    socket: Socket,
    to: IpAddr,
}

impl Pinger {
    pub fn open(from: IpAddr, to: IpAddr) -> io::Result<Self> {
        let socket = match to {
            IpAddr::V4(_) => Socket::new(Domain::IPV4, Type::RAW, Some(Protocol::ICMPV4)),
            IpAddr::V6(_) => Socket::new(Domain::IPV6, Type::RAW, Some(Protocol::ICMPV6)),
        }?;
        set_mtu_discovery(&socket, to, libc::IP_PMTUDISC_PROBE)?;
        socket.bind(&SocketAddr::new(from, 0).into())?;
        socket.connect(&SocketAddr::new(to, 0).into())?;
        Ok(Self { socket, to })
    }

    /// Times the round trip of one packet of `size` bytes, IP header included, if it is answered within `patience`.
    pub fn echo(&self, size: u32, patience: Duration) -> io::Result<Option<Duration>> {
        let (ip_header, request, reply) = if self.to.is_ipv4() { (20, 8, 0) } else { (40, 128, 129) };
        // A random tag fills the identifier and the sequence, so that a late answer to another size is never taken for
        // this one.
        let tag = fastrand::u32(..).to_be_bytes();
        let mut packet = vec![0; size.max(SMALLEST) as usize - ip_header];
        packet[0] = request;
        packet[4..8].copy_from_slice(&tag);
        if self.to.is_ipv4() {
            let sum = internet_checksum::checksum(&packet);
            packet[2..4].copy_from_slice(&sum);
        }

        let sent_at = Instant::now();
        let left = || patience.checked_sub(sent_at.elapsed()).filter(|left| left.as_millis() > 0);
        if self.socket.send(&packet).is_err() {
            // The packet is too large for the local link or has no route just now, so this size does not pass.
            std::thread::sleep(patience);
        }
        let mut head = [0; 68];
        while let Some(left) = left() {
            self.socket.set_read_timeout(Some(left))?;
            // A timeout, or an ICMP error that the kernel reports here, is also no answer.
            let Ok(length) = (&self.socket).read(&mut head) else { continue };
            let start = if self.to.is_ipv4() { usize::from(head[0] & 0xf) * 4 } else { 0 };
            if head[..length].get(start..start + 8).is_some_and(|icmp| icmp[0] == reply && icmp[4..] == tag) {
                return Ok(Some(sent_at.elapsed()));
            }
        }
        Ok(None)
    }
}
