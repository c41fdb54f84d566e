//! Sends ICMP echoes of an exact size, and tells other hosts a path's MTU.

use std::io::{self, IoSliceMut};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use nix::libc;
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg, setsockopt};
use nix::{setsockopt_impl, sockopt_impl};
use socket2::{Domain, Protocol, Socket, Type};

use self::option::{Ipv4Discover, Ipv4FragmentSize, Ipv6Discover, Ipv6FragmentSize};

/// nix has no wrappers for these socket options, and its macro expands to an unsafe call of setsockopt.
#[allow(unsafe_code)]
mod option {
    use super::{libc, setsockopt_impl, sockopt_impl};

    sockopt_impl!(Ipv4Discover, SetOnly, libc::IPPROTO_IP, libc::IP_MTU_DISCOVER, libc::c_int);
    sockopt_impl!(Ipv6Discover, SetOnly, libc::IPPROTO_IPV6, libc::IPV6_MTU_DISCOVER, libc::c_int);
    sockopt_impl!(Ipv4FragmentSize, SetOnly, libc::IPPROTO_IP, libc::IP_RECVFRAGSIZE, libc::c_int);
    sockopt_impl!(Ipv6FragmentSize, SetOnly, libc::IPPROTO_IPV6, libc::IPV6_RECVFRAGSIZE, libc::c_int);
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

/// An error quotes this much of a packet, which is enough for every receiver to find what it is about.
const QUOTED: usize = 68;

pub struct Pinger {
    socket: Socket,
    from: IpAddr,
    to: IpAddr,
}

struct Reply {
    round_trip: Duration,
    /// The packet begins with these bytes. In IPv6 they start after the IP header.
    head: Vec<u8>,
    /// A reply that came whole has no largest fragment.
    largest_fragment: Option<u32>,
}

impl Pinger {
    pub fn open(from: IpAddr, to: IpAddr) -> io::Result<Self> {
        let socket = match to {
            IpAddr::V4(_) => Socket::new(Domain::IPV4, Type::RAW, Some(Protocol::ICMPV4)),
            IpAddr::V6(_) => Socket::new(Domain::IPV6, Type::RAW, Some(Protocol::ICMPV6)),
        }?;
        match to {
            IpAddr::V4(_) => setsockopt(&socket, Ipv4FragmentSize, &1),
            IpAddr::V6(_) => setsockopt(&socket, Ipv6FragmentSize, &1),
        }?;
        socket.bind(&SocketAddr::new(from, 0).into())?;
        socket.connect(&SocketAddr::new(to, 0).into())?;
        Ok(Self { socket, from, to })
    }

    /// Times the round trip of one packet of `size` bytes, IP header included, if it is answered within `patience`.
    /// The packet is never fragmented on the way out, whatever the route's MTU says.
    pub fn echo(&self, size: u32, patience: Duration) -> io::Result<Option<Duration>> {
        Ok(self.exchange(size, libc::IP_PMTUDISC_PROBE, patience)?.map(|reply| reply.round_trip))
    }

    /// Says whether the other host keeps its packets for this one within `mtu`, if it answers. It is asked for a larger
    /// reply, which it then has to fragment.
    pub fn keeps_within(&self, mtu: u32, patience: Duration) -> io::Result<Option<bool>> {
        let reply = self.exchange(mtu + 1, libc::IP_PMTUDISC_DONT, patience)?;
        Ok(reply.map(|reply| reply.largest_fragment.is_some_and(|size| size <= mtu)))
    }

    /// Tells the other host that the path to this one has `mtu`, as a router on the path would, and says whether it
    /// could be told. The error is about an echo reply of that host's, so firewalls and NAT know where it belongs.
    pub fn report_path_mtu(&self, mtu: u32, patience: Duration) -> io::Result<bool> {
        let Some(reply) = self.exchange(SMALLEST, libc::IP_PMTUDISC_DONT, patience)? else {
            return Ok(false);
        };
        let mut packet = if self.to.is_ipv4() { vec![3, 4, 0, 0] } else { vec![2, 0, 0, 0] };
        packet.extend(mtu.to_be_bytes());
        if let (IpAddr::V6(from), IpAddr::V6(to)) = (self.from, self.to) {
            packet.extend([0x60, 0, 0, 0, 0, SMALLEST as u8 - 40, libc::IPPROTO_ICMPV6 as u8, 64]);
            packet.extend(to.octets().into_iter().chain(from.octets()));
        }
        packet.extend(reply.head);
        self.send(packet).map(|()| true)
    }

    fn send(&self, mut packet: Vec<u8>) -> io::Result<()> {
        // In IPv6 the kernel fills in the checksum.
        if self.to.is_ipv4() {
            let sum = internet_checksum::checksum(&packet);
            packet[2..4].copy_from_slice(&sum);
        }
        self.socket.send(&packet).map(drop)
    }

    fn exchange(&self, size: u32, discovery: i32, patience: Duration) -> io::Result<Option<Reply>> {
        set_mtu_discovery(&self.socket, self.to, discovery)?;
        let (ip_header, request, reply) = if self.to.is_ipv4() { (20, 8, 0) } else { (40, 128, 129) };
        // A random tag fills the identifier and the sequence, so that a late answer to another size is never taken for
        // this one.
        let tag = fastrand::u32(..).to_be_bytes();
        let mut packet = vec![0; size.max(SMALLEST) as usize - ip_header];
        packet[0] = request;
        packet[4..8].copy_from_slice(&tag);

        let sent_at = Instant::now();
        let left = || patience.checked_sub(sent_at.elapsed()).filter(|left| left.as_millis() > 0);
        if self.send(packet).is_err() {
            // The packet is too large for the local link or has no route just now, so this size does not pass.
            std::thread::sleep(patience);
        }
        while let Some(left) = left() {
            self.socket.set_read_timeout(Some(left))?;
            // A timeout, or an ICMP error that the kernel reports here, is also no answer.
            let Ok((head, largest_fragment)) = self.receive() else { continue };
            let start =
                if self.to.is_ipv4() { head.first().map_or(0, |it| usize::from(it & 0xf) * 4) } else { 0 };
            if head.get(start..start + 8).is_some_and(|icmp| icmp[0] == reply && icmp[4..] == tag) {
                return Ok(Some(Reply { round_trip: sent_at.elapsed(), head, largest_fragment }));
            }
        }
        Ok(None)
    }

    /// The size of the largest fragment is the only control message that the socket asks for.
    fn receive(&self) -> nix::Result<(Vec<u8>, Option<u32>)> {
        let (mut head, mut control) = (vec![0; QUOTED], nix::cmsg_space!(i32));
        let mut buffers = [IoSliceMut::new(&mut head)];
        let message =
            recvmsg::<()>(self.socket.as_raw_fd(), &mut buffers, Some(&mut control), MsgFlags::empty())?;
        let largest_fragment = message.cmsgs()?.find_map(|message| match message {
            ControlMessageOwned::Unknown(raw) => Some(u32::from_ne_bytes(*raw.data_bytes.first_chunk()?)),
            _ => None,
        });
        let length = message.bytes;
        head.truncate(length);
        Ok((head, largest_fragment))
    }
}
