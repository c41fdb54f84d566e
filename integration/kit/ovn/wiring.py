"""The stand-in for ovnkube connects a node's ports in one of these two ways."""

import subprocess
import sys

NUMBER = int(sys.argv[2])


def run(line: str) -> str:
    return subprocess.check_output(line.split(), text=True)


class StaticFlows:
    """Every port has one MAC address, so packets are routed by their IP address alone."""

    arp = "arp off"
    gateways = [f"198.18.{NUMBER}.1", f"fd00:1:{NUMBER}::1"]
    host_next_hops = ["", ""]

    def __init__(self, peers: list[str]) -> None:
        self.peers = peers

    def mac(self, _host: int) -> str:
        return "0a:58:00:00:00:01"

    def lead(self, port: str, node: int, host: int | None) -> None:
        ipv4, ipv6 = (f"{host}", f"{host:x}") if host else ("0/24", "/64")
        for match in (f"ip,nw_dst=198.18.{node}.{ipv4}", f"ipv6,ipv6_dst=fd00:1:{node}::{ipv6}"):
            run(f"ovs-ofctl add-flow br-int {match},actions=output:{port}")
        if host in (None, 1):
            # The node's own addresses end in its number.
            for match in (f"ip,nw_dst=0.0.0.{node}/0.0.0.255", f"ipv6,ipv6_dst=::{node}/::ffff"):
                run(f"ovs-ofctl add-flow br-int priority=1,{match},actions=output:{port}")

    def add_node(self) -> None:
        for peer in self.peers:
            node = int(peer.rpartition(".")[2])
            run(f"ovs-vsctl --may-exist add-port br-int to{node} -- set interface to{node} type=geneve options:remote_ip={peer}")
            self.lead(f"to{node}", node, None)

    def attach(self, port: str, host: int, network: str) -> None:
        if not network:
            self.lead(port, NUMBER, host)

    def set_gateway_mtu(self, _mtu: int) -> None:
        """Static flows have no gateway router."""


class LogicalNetwork:
    """This is ovnkube's topology in OVN. Each node has a switch on the cluster's router, and a gateway router on br-ex.
    Each node's first pod is behind a service. The gateway router has an address of its own, and not the node's."""

    arp = "arp on"
    gateways = [f"198.18.{NUMBER}.254", f"fd00:1:{NUMBER}::fe"]
    host_next_hops = [f"via {gateway}" for gateway in gateways]

    def mac(self, host: int, kind: int = 0) -> str:
        return f"0a:58:00:{kind:02x}:{NUMBER:02x}:{host:02x}"

    def connect(self, router: str, switch: str, name: str, networks: str, kind: int) -> list[str]:
        return [
            f"lrp-add {router} r{name} {self.mac(254, kind)} {networks}",
            f"lsp-add {switch} s{name} -- set logical_switch_port s{name} type=router addresses=router options:router-port=r{name}",
        ]

    def add_node(self) -> None:
        n, router = NUMBER, f"GR_n{NUMBER}"
        commands = [f"ls-add n{n}", f"ls-add ext_n{n}", f"lr-add {router} -- set logical_router {router} options:chassis=n{n}"]
        commands += self.connect("cluster", f"n{n}", f"tos-n{n}", f"{self.gateways[0]}/24 {self.gateways[1]}/64", 1)
        commands += self.connect(router, "join", f"toj-n{n}", f"100.64.0.{n}/16 fd98::{n}/64", 2)
        commands += self.connect(router, f"ext_n{n}", f"toe-n{n}", f"203.0.113.1{n}/24 2001:db8:1::1{n}/64", 3)
        commands += [
            f"lsp-add ext_n{n} br-ex_n{n} -- set logical_switch_port br-ex_n{n} type=localnet addresses=unknown options:network_name=physnet",
            f"--policy=src-ip lr-route-add cluster 198.18.{n}.0/24 100.64.0.{n}",
            f"--policy=src-ip lr-route-add cluster fd00:1:{n}::/64 fd98::{n}",
            f"lr-route-add {router} 198.18.0.0/16 100.64.0.254",
            f"lr-route-add {router} fd00:1::/32 fd98::fe",
            f"lr-nat-add {router} snat 203.0.113.1{n} 198.18.{n}.0/24",
            f"lr-nat-add {router} snat 2001:db8:1::1{n} fd00:1:{n}::/64",
        ]
        for protocol in ("tcp", "udp"):
            commands += [
                f"--may-exist lb-add {protocol} 198.51.100.{n}:80 198.18.{n}.2:8080 {protocol}",
                f"--may-exist lb-add {protocol} [fd00:3::{n}]:80 [fd00:1:{n}::2]:8080 {protocol}",
                f"ls-lb-add n{n} {protocol}",
            ]
        run(f"ovn-nbctl -- {' -- '.join(commands)}")
        # The real one has br-ex reassemble the fragments that arrive, which a probe's reply has to survive.
        uplink = next(port for port in run("ovs-vsctl list-ifaces br-ex").split() if not port.startswith(("patch", "br-ex")))
        for family in ("ip", "ipv6"):
            run(f"ovs-ofctl add-flow br-ex priority=110,in_port={uplink},{family},nw_frag=yes,actions=ct(table=0,zone=64004)")
        run(
            f"ovs-vsctl set open . external_ids:system-id=n{n} external_ids:ovn-remote=unix:/run/ovn/sb.sock"
            " external_ids:ovn-encap-type=geneve external_ids:ovn-bridge-mappings=physnet:br-ex"
        )

    def attach(self, port: str, host: int, network: str) -> None:
        name, switch = f"n{NUMBER}-{port}", network or f"n{NUMBER}"
        run(f"ovs-vsctl set interface {port} external_ids:iface-id={name}")
        addresses = self.mac(host) + ("" if network else f" 198.18.{NUMBER}.{host} fd00:1:{NUMBER}::{host:x}")
        add = f"ovn-nbctl --may-exist ls-add {switch} -- lsp-add {switch} {name} -- lsp-set-addresses {name}"
        subprocess.run([*add.split(), addresses], check=True)

    def set_gateway_mtu(self, mtu: int) -> None:
        ports = (f"set logical_router_port {kind}-n{NUMBER} options:gateway_mtu={mtu}" for kind in ("rtoj", "rtos"))
        run(f"ovn-nbctl {' -- '.join(ports)}")
