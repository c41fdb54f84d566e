//! These parts give a guest real OVN under the stand-in for ovnkube, a host outside the cluster, and traffic.

use std::fs;
use std::time::Duration;

use serde_json::{Value, json};

use crate::guest::Guest;
use crate::lab::{Lab, Mtus};
use crate::paths::{cache, source};
use crate::shell::Shell;

/// The stand-in for ovnkube programs OVN if its unit has this line.
pub const WITH_OVN: &str = "Environment=OVN_NB_DB=unix:/run/ovn/nb.sock";
const CENTRAL: &str = "[Unit]\nAfter=systemd-tmpfiles-setup.service\n[Service]\nType=oneshot\nRemainAfterExit=yes\nExecStart=central";

/// An endpoint is a network namespace of the guest, with an address of each family.
pub struct Endpoint {
    pub namespace: String,
    pub addresses: [String; 2],
}

impl Endpoint {
    pub fn new(namespace: &str, ipv4: &str, ipv6: &str) -> Self {
        Self { namespace: namespace.into(), addresses: [ipv4.into(), ipv6.into()] }
    }

    pub fn outside() -> Self {
        Self::new("/run/netns/outside", "203.0.113.254", "2001:db8:1::fe")
    }
}

/// Each flow carries datagrams in both families, and those that are marked also hold a TCP connection.
#[derive(Default)]
pub struct Flows(Vec<Value>);

impl Flows {
    fn add(
        mut self,
        from: &Endpoint,
        to: &Endpoint,
        services: [&str; 2],
        answers: bool,
        has_stream: bool,
    ) -> Self {
        self.0.extend(to.addresses.iter().zip(services).map(|(address, service)| {
            json!({
                "from": from.namespace, "to": to.namespace, "address": address, "service": service,
                "answers": answers, "has_stream": has_stream,
            })
        }));
        self
    }

    pub fn between(self, a: &Endpoint, b: &Endpoint) -> Self {
        self.add(a, b, [""; 2], false, true).add(b, a, [""; 2], false, false)
    }

    /// The far end sends each datagram back.
    pub fn there_and_back(self, from: &Endpoint, to: &Endpoint) -> Self {
        self.add(from, to, [""; 2], true, true)
    }

    /// Goes through the load balancer to the first pod of this node, and back.
    pub fn to_service(self, from: &Endpoint, node: u8, backend: &Endpoint) -> Self {
        self.add(from, backend, [&format!("198.51.100.{node}"), &format!("fd00:3::{node}")], true, true)
    }
}

impl Guest {
    /// Installs OVN from Debian 13, the scripts that use it, and the unit `ovn-central`.
    pub fn install_ovn(&self) {
        let programs = ["northd", "controller", "nbctl", "sbctl"].map(|name| format!("usr/bin/ovn-{name}"));
        let schemas = ["nb", "sb"].map(|side| format!("usr/share/ovn/ovn-{side}.ovsschema"));
        for path in programs.iter().chain(&schemas) {
            self.rootfs.write(path, fs::read(cache("ovn").join("root").join(path)).unwrap(), 0o755);
        }
        let of_ovn = ["central", "switch", "ovnkube", "wiring.py"].map(|name| ("ovn", name));
        for (folder, name) in
            of_ovn.into_iter().chain(["attach", "outside", "traffic"].map(|it| ("overlay_guest", it)))
        {
            self.rootfs.write(
                &format!("/usr/bin/{name}"),
                source(&format!("integration/kit/{folder}/{name}")),
                0o755,
            );
        }
        self.rootfs.add_unit("ovn-central.service", CENTRAL, Some("multi-user.target"));
    }

    /// Runs the change under traffic. No datagram may be lost, and no connection break or stall.
    #[track_caller]
    pub fn under_traffic(&self, flows: &Flows, largest: u32, change: impl FnOnce()) {
        let flows = json!(flows.0);
        self.run(&format!(
            "rm -f /run/counts; echo '{flows}' >/run/flows; systemd-run -u traffic traffic /run/flows"
        ));
        self.until("[ -e /run/traffic ] || systemctl is-failed traffic");
        self.run("systemctl is-active traffic");
        change();
        self.run("rm /run/traffic");
        let counts: Value =
            serde_json::from_str(&self.until("! systemctl -q is-active traffic && cat /run/counts")).unwrap();
        eprintln!("{counts}");
        assert!(counts["lost"] == json!([]) && counts["largest"] == largest, "{counts:#}");
    }

    /// Changes both MTUs, and meanwhile copies the network operator's `ovnkube.conf` to each root as a kubelet would.
    #[track_caller]
    pub fn change_through_the_operator(&self, lab: &Lab, to: Mtus, roots: &str) {
        let mut change = lab.sluice(&format!("{} --wait", to.command())).unwrap().spawn().unwrap();
        let read = || fs::read_to_string(lab.dir.join("n1/root/ovnkube.conf")).unwrap_or_default();
        let mut delivered = read();
        while change.try_wait().unwrap().is_none() {
            if read() != delivered {
                delivered = read();
                self.run(&format!(
                    "for at in {roots}; do echo '{delivered}' >$at/new; mv $at/new $at/ovnkube.conf; done"
                ));
            }
            std::thread::sleep(Duration::from_millis(200));
        }
        assert!(change.wait().unwrap().success());
    }

    /// Returns the MTUs that the kernel reports for these links of the guest.
    pub fn mtus(&self, links: &str) -> Vec<u32> {
        let sizes = self.run(&format!("for link in {links}; do cat /sys/class/net/$link/mtu; done"));
        sizes.lines().map(|line| line.parse().unwrap()).collect()
    }
}
