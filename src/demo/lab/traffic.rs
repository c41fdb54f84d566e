//! This traffic counts its own losses. It has datagrams as large as the path allows, and TCP streams.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use nix::libc;
use nix::sys::socket::{getsockopt, sockopt};
use sluice_host::{icmp, netns};

use super::cluster::{Host, Lab};

/// All flows share this many datagrams a second, so that a large cluster does not swamp a small machine.
const RATE: u32 = 4000;
/// Every so many flows also carry a TCP stream. The number is prime, so that all kinds of flow get one.
const TCP_EVERY: usize = 7;
const TCP_CHUNK: usize = 20_000;
/// Address resolution and TCP handshakes may take this long at the start.
const START_TIMEOUT: Duration = Duration::from_secs(10);
/// Packets that are still on their way at the end get this long to arrive.
const LINGER: Duration = Duration::from_millis(300);

/// nix has no wrapper for IPV6_MTU, and its macro expands to a call of getsockopt.
#[allow(unsafe_code)]
mod option {
    use nix::{getsockopt_impl, libc, sockopt_impl};

    sockopt_impl!(Ipv6Mtu, GetOnly, libc::IPPROTO_IPV6, libc::IPV6_MTU, libc::c_int);
}

pub struct Flow<'a> {
    from: &'a File,
    to: &'a File,
    address: IpAddr,
}

impl<'a> Flow<'a> {
    /// Returns a flow for each direction and address family.
    pub fn between(a: &'a Host, b: &'a Host) -> impl Iterator<Item = Self> {
        let towards = |from: &'a Host, to: &'a Host| {
            to.addresses.map(|address| Self { from: &from.namespace, to: &to.namespace, address })
        };
        towards(a, b).into_iter().chain(towards(b, a))
    }
}

impl Lab {
    /// The flows go both ways round a ring of nodes: between hosts, between pods, and between host and pod.
    pub fn flows(&self) -> Vec<Flow<'_>> {
        let mut pairs = Vec::new();
        for (node, next) in self.nodes.iter().zip(self.nodes.iter().cycle().skip(1)) {
            pairs.push((&node.host, &next.host));
            if let Some((pod, far)) = node.pods.first().zip(next.pods.first()) {
                pairs.extend([(&pod.host, &far.host), (&node.host, &far.host)]);
                pairs.extend(node.pods.get(1).map(|near| (&pod.host, &near.host)));
            }
        }
        pairs.into_iter().flat_map(|(a, b)| Flow::between(a, b)).collect()
    }
}

#[derive(Debug, Clone, Copy, Default)]
pub struct DatagramCounts {
    pub sent: u64,
    pub lost: u64,
    /// The kernel refused to send these, because the path MTU fell just after the sender had asked for it.
    pub refused: u64,
    pub largest: usize,
    pub longest_tcp_gap: Duration,
}

struct Datagrams {
    sender: UdpSocket,
    receiver: UdpSocket,
    to: SocketAddr,
    received: u64,
}

impl Datagrams {
    fn open(flow: &Flow) -> Result<Self> {
        let receiver = netns::within(flow.to, || Ok(UdpSocket::bind((flow.address, 0))?))?;
        let any: IpAddr = if flow.address.is_ipv4() { [0; 4].into() } else { [0_u8; 16].into() };
        let sender = netns::within(flow.from, || Ok(UdpSocket::bind((any, 0))?))?;
        icmp::set_mtu_discovery(&sender, flow.address, libc::IP_PMTUDISC_DO)?;
        sender.set_nonblocking(true)?;
        receiver.set_nonblocking(true)?;
        Ok(Self { to: receiver.local_addr()?, sender, receiver, received: 0 })
    }

    /// Sends one IP packet that cannot be fragmented, and returns its size.
    fn send(&self, buffer: &[u8]) -> io::Result<usize> {
        // Connecting again looks the route up again. Otherwise the MTU would be that of the last send.
        self.sender.connect(self.to)?;
        let (mtu, headers) = match self.to {
            SocketAddr::V4(_) => (getsockopt(&self.sender, sockopt::IpMtu)?, 28),
            SocketAddr::V6(_) => (getsockopt(&self.sender, option::Ipv6Mtu)?, 48),
        };
        let size = usize::try_from(mtu).map_err(io::Error::other)?.min(buffer.len());
        self.sender.send(&buffer[headers..size]).map(|_| size)
    }

    fn receive(&mut self, buffer: &mut [u8]) {
        while let Ok(length) = self.receiver.recv(buffer) {
            // A small datagram from address resolution may come late, and must not be counted.
            self.received += u64::from(length > size_of::<u32>());
        }
    }
}

struct Stream {
    sender: TcpStream,
    receiver: TcpStream,
    last_heard: Instant,
}

impl Stream {
    fn open(flow: &Flow) -> Result<Self> {
        let listener = netns::within(flow.to, || Ok(TcpListener::bind((flow.address, 0))?))?;
        let sender = netns::within(flow.from, || {
            Ok(TcpStream::connect_timeout(&listener.local_addr()?, START_TIMEOUT)?)
        })?;
        let (receiver, _) = listener.accept()?;
        sender.set_nodelay(true)?;
        sender.set_nonblocking(true)?;
        receiver.set_nonblocking(true)?;
        Ok(Self { sender, receiver, last_heard: Instant::now() })
    }

    /// Sends and receives once, and returns how long the receiver had gone without data.
    fn pump(&mut self, buffer: &mut [u8]) -> Result<Duration> {
        match self.sender.write(&buffer[..TCP_CHUNK]) {
            Err(error) if error.kind() != ErrorKind::WouldBlock => {
                return Err(error).context("a TCP stream broke");
            }
            _ => (),
        }
        let gap = self.last_heard.elapsed();
        while self.receiver.read(buffer).is_ok_and(|length| length > 0) {
            self.last_heard = Instant::now();
        }
        Ok(gap)
    }
}

pub struct Traffic {
    stop: mpsc::Sender<()>,
    thread: JoinHandle<Result<DatagramCounts>>,
}

impl Traffic {
    /// Returns once every flow has carried a small datagram. Those are not counted.
    pub fn start(flows: &[Flow]) -> Result<Self> {
        Self::start_with(flows, Duration::ZERO)
    }

    /// Each datagram is awaited this long before the next is sent. A switch in user space has short queues, and
    /// would overflow them whenever the machine is busy.
    pub fn start_with(flows: &[Flow], awaited: Duration) -> Result<Self> {
        let mut datagrams = flows.iter().map(Datagrams::open).collect::<Result<Vec<_>>>()?;
        resolve_addresses(&mut datagrams)?;
        let streams = flows.iter().step_by(TCP_EVERY).map(Stream::open).collect::<Result<_>>()?;
        let (stop, stopped) = mpsc::channel();
        Ok(Self { stop, thread: std::thread::spawn(move || run(datagrams, streams, awaited, &stopped)) })
    }

    pub fn stop(self) -> Result<DatagramCounts> {
        drop(self.stop);
        self.thread.join().map_err(|_| anyhow!("the traffic thread panicked"))?
    }
}

fn resolve_addresses(flows: &mut [Datagrams]) -> Result<()> {
    let started = Instant::now();
    for flow in flows {
        let mut round = 0;
        // Only the latest try counts, since that shows that nothing is queued any more.
        loop {
            ensure!(started.elapsed() < START_TIMEOUT, "no datagram gets through to {}", flow.to);
            round += 1;
            match flow.sender.send_to(&u32::to_ne_bytes(round), flow.to) {
                Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error.into()),
                _ => (),
            }
            let mut heard = [0; 4];
            std::thread::sleep(Duration::from_millis((round - 1).into()));
            while flow.receiver.recv(&mut heard).is_ok() {}
            if heard == round.to_ne_bytes() {
                break;
            }
        }
    }
    Ok(())
}

/// One thread sends and receives, so a busy machine cannot overflow a receiver and fake a loss.
fn run(
    mut datagrams: Vec<Datagrams>,
    mut streams: Vec<Stream>,
    awaited: Duration,
    stopped: &mpsc::Receiver<()>,
) -> Result<DatagramCounts> {
    let interval = Duration::from_secs(1) * u32::try_from(datagrams.len())? / RATE;
    let (mut counts, mut buffer) = (DatagramCounts::default(), vec![0; 65535]);
    loop {
        for flow in &mut datagrams {
            let (before, sent_at) = (flow.received, Instant::now());
            match flow.send(&buffer) {
                Err(error) if error.raw_os_error() == Some(libc::EMSGSIZE) => {
                    counts.refused += 1;
                    continue;
                }
                // Any other failure to send is a loss like the rest.
                sent => {
                    (counts.sent, counts.largest) = (counts.sent + 1, counts.largest.max(sent.unwrap_or(0)))
                }
            }
            flow.receive(&mut buffer);
            while flow.received == before && sent_at.elapsed() < awaited {
                std::thread::sleep(Duration::from_millis(1));
                flow.receive(&mut buffer);
            }
        }
        for stream in &mut streams {
            counts.longest_tcp_gap = counts.longest_tcp_gap.max(stream.pump(&mut buffer)?);
        }
        if stopped.recv_timeout(interval) != Err(RecvTimeoutError::Timeout) {
            break;
        }
    }
    std::thread::sleep(LINGER);
    datagrams.iter_mut().for_each(|flow| flow.receive(&mut buffer));
    let received: u64 = datagrams.iter().map(|flow| flow.received).sum();
    Ok(DatagramCounts {
        lost: counts.sent.checked_sub(received).context("more datagrams arrived than were sent")?,
        ..counts
    })
}
