//! This module turns off segmentation offloads, which let oversized packets cross a veth and so hide a mismatch.

#![allow(unsafe_code)]

use std::os::fd::AsRawFd;

use anyhow::{Context, Result, ensure};
use nix::libc;
use socket2::{Domain, Socket, Type};

const ETHTOOL_SET_TX_CHECKSUM: u32 = 0x17;
const ETHTOOL_SET_TSO: u32 = 0x1f;
const ETHTOOL_SET_GSO: u32 = 0x24;
const ETHTOOL_SET_GRO: u32 = 0x2c;

nix::ioctl_readwrite_bad!(ethtool, libc::SIOCETHTOOL, libc::ifreq);

/// The interface must be in the namespace of the calling thread.
pub fn turn_off(interface: &str) -> Result<()> {
    ensure!(interface.len() < libc::IFNAMSIZ, "{interface} is too long for an interface's name");
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
    let mut ifr_name = [0; libc::IFNAMSIZ];
    for (place, byte) in ifr_name.iter_mut().zip(interface.bytes()) {
        *place = byte as libc::c_char;
    }
    for command in [ETHTOOL_SET_TSO, ETHTOOL_SET_GSO, ETHTOOL_SET_GRO, ETHTOOL_SET_TX_CHECKSUM] {
        let mut ethtool_value = [command, 0];
        let ifr_ifru = libc::__c_anonymous_ifr_ifru { ifru_data: ethtool_value.as_mut_ptr().cast() };
        // SAFETY: the name ends in a zero, and the data points to a live `struct ethtool_value`.
        unsafe { ethtool(socket.as_raw_fd(), &mut libc::ifreq { ifr_name, ifr_ifru }) }
            .with_context(|| format!("cannot turn off offloads on {interface}"))?;
    }
    Ok(())
}
