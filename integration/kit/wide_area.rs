//! This rig puts delay and loss between a node of the lab and its switch. It relays frames in user space, since not
//! every kernel has netem. TCP on both sides is the kernel's own, and has to recover from each loss.

use std::io::Read;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex, Weak, mpsc};
use std::thread::{sleep, spawn};
use std::time::{Duration, Instant};

use nix::ifaddrs::getifaddrs;
use nix::sys::socket::{bind, setsockopt, sockopt};
use socket2::{Domain, Socket, Type};

use crate::lab::{Lab, exec, within};

/// Each direction has this delay, and loses this share of its frames.
#[derive(Clone, Copy, Default)]
pub struct Quality {
    pub delay: Duration,
    pub loss: f64,
}

/// The link starts out perfect, and goes down when this is dropped.
pub struct WideArea(Arc<Mutex<Quality>>);

fn open(link: &str) -> Socket {
    let every_protocol = i32::from((nix::libc::ETH_P_ALL as u16).to_be());
    let socket = Socket::new(Domain::PACKET, Type::RAW, Some(every_protocol.into())).unwrap();
    let mut own = getifaddrs().unwrap().filter(|it| it.interface_name == link).filter_map(|it| it.address);
    bind(socket.as_raw_fd(), &own.find(|it| it.as_link_addr().is_some()).unwrap()).unwrap();
    // A burst must not be lost here on top of what the link is meant to lose.
    setsockopt(&socket, sockopt::RcvBufForce, &(256 << 20)).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(1))).unwrap();
    socket
}

fn relay(mut from: Socket, to: Socket, quality: Weak<Mutex<Quality>>) {
    let (sender, in_transit) = mpsc::channel::<(Instant, Vec<u8>)>();
    spawn(move || {
        for (due, frame) in in_transit {
            sleep(due.saturating_duration_since(Instant::now()));
            drop(to.send(&frame));
        }
    });
    spawn(move || {
        let (mut random, mut frame) = (fastrand::Rng::with_seed(7443), [0; 2048]);
        while let Some(Quality { delay, loss }) = quality.upgrade().map(|it| *it.lock().unwrap()) {
            if let Ok(size) = from.read(&mut frame)
                && random.f64() >= loss
            {
                sender.send((Instant::now() + delay, frame[..size].to_vec())).unwrap();
            }
        }
    });
}

impl WideArea {
    pub fn before(lab: &Lab, node: usize) -> Self {
        let (port, quality) = (&lab.nodes[node].name, Arc::<Mutex<Quality>>::default());
        for line in [
            &format!("ip link set {port} nomaster arp off"),
            "ip link add wan0 type veth peer name wan1",
            "ip link set wan0 up arp off",
            "ip link set wan1 up master switch",
        ] {
            exec(&lab.hub, line);
        }
        let [near, far] = within(&lab.hub, || [open(port), open("wan0")]);
        relay(near.try_clone().unwrap(), far.try_clone().unwrap(), Arc::downgrade(&quality));
        relay(far, near, Arc::downgrade(&quality));
        Self(quality)
    }

    pub fn set(&self, quality: Quality) {
        *self.0.lock().unwrap() = quality;
    }
}
