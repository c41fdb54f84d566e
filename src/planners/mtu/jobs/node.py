"""Runs in a pod on the host's network, under Python 3.6 or later. Its answer is the pod's termination message."""

import configparser
import itertools
import json
import os
import socket
import struct
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Dict, Iterator, List, Optional, Tuple

HOST = Path("/host")
NET = Path("/sys/class/net")
PMTUDISC_PROBE = 3


def mtu(link: str) -> int:
    return int((NET / link / "mtu").read_text())


def beneath(link: str) -> List[str]:
    lower = [path.name[len("lower_") :] for path in (NET / link).glob("lower_*")]
    return lower + [deeper for name in lower for deeper in beneath(name)]


def profiles_in(top: str) -> Iterator[Tuple[str, configparser.ConfigParser, int]]:
    """Yields each of NetworkManager's profiles under /etc or /run, with its file's name and its MTU."""
    for path in (HOST / top / "NetworkManager/system-connections").glob("*"):
        profile = configparser.ConfigParser(strict=False, interpolation=None)
        if path.suffix != ".nmmeta" and profile.read(str(path), encoding="utf-8"):
            yield path.name, profile, max(profile.getint(it, "mtu", fallback=0) for it in ("ethernet", "802-3-ethernet"))


def profile_mtu() -> Optional[int]:
    """Returns the MTU in br-ex's profile. One in memory hides a stored one."""
    for _, profile, size in itertools.chain(profiles_in("run"), profiles_in("etc")):
        if [profile.get("connection", key, fallback="") for key in ("type", "interface-name")] == ["ovs-interface", "br-ex"]:
            return size or None
    return None


def inspect() -> Dict[str, object]:
    database = "--db=unix:{}/run/openvswitch/db.sock".format(HOST)
    ports = subprocess.check_output(["ovs-vsctl", database, "--timeout=10", "list-ifaces", "br-ex"]).decode().split()
    uplinks = [port for port in ports if (NET / port).exists()]
    lower = [name for uplink in uplinks for name in beneath(uplink)]
    # A VLAN's parent may carry other VLANs. The members of a bond that is the uplink follow it.
    parents = [name for uplink in uplinks if not (NET / uplink / "bonding").exists() for name in beneath(uplink)]
    others = [path.name for path in NET.iterdir() if (path / "device").exists() or (path / "bonding").exists()]
    own = uplinks + lower
    siblings = {path.name[len("upper_") :]: name for name in own for path in (NET / name).glob("upper_*")}
    by_address = {(NET / name / "address").read_text().strip(): name for name in own}
    profiles = {}
    for file, profile, size in profiles_in("etc"):
        bound_to = by_address.get(profile.get("ethernet", "mac-address", fallback="").lower())
        link = profile.get("connection", "interface-name", fallback=bound_to)
        if size and link in own:
            profiles[link] = [file, size]
    return {
        "mtu": mtu("br-ex"),
        "uplinks": uplinks + [name for name in lower if name not in parents],
        "parents": {name: mtu(name) for name in parents},
        "others": [name for name in others if name not in own],
        "siblings": {name: [on, mtu(name)] for name, on in siblings.items() if name not in own + ["ovs-system"]},
        "arguments": [word for word in Path("/proc/cmdline").read_text().split() if word.startswith(("ip=", "bond="))],
        "profiles": profiles,
        "profile_mtu": profile_mtu(),
        "ports": len(uplinks),
        "has_nmstate_bridge": (HOST / "etc/nmstate/openshift/applied").exists(),
    }


def answers(host: str, size: int) -> bool:
    """Whether an echo of this size, which may not be fragmented, comes back. Routes' own MTUs are ignored."""
    family, _, _, _, address = socket.getaddrinfo(host, None)[0]
    is_v4 = family == socket.AF_INET
    header, protocol, request, reply, level, option = (20, 1, 8, 0, 0, 10) if is_v4 else (40, 58, 128, 129, 41, 23)
    tag = os.urandom(4)
    total = (request << 8) + sum(struct.unpack("!HH", tag))
    packet = struct.pack("!BBH", request, 0, -total % 0xFFFF) + tag + bytes(size - header - 8)
    with socket.socket(family, socket.SOCK_RAW, protocol) as raw:
        raw.setsockopt(level, option, PMTUDISC_PROBE)
        raw.settimeout(0.5)
        raw.connect(address)
        for _ in range(6):
            give_up_at = time.monotonic() + 0.5
            try:
                raw.send(packet)
                while time.monotonic() < give_up_at:
                    heard = raw.recv(128)
                    heard = heard[(heard[0] & 0xF) * 4 :] if is_v4 else heard
                    if heard[0] == reply and heard[4:8] == tag:
                        return True
            except OSError:
                # Silence, or a packet too large for the link itself.
                continue
    return False


def probe(size: int, hosts: List[str]) -> List[str]:
    def fault(host: str) -> str:
        if answers(host, size):
            return ""
        what = "does not carry {} bytes".format(size) if answers(host, 64) else "answers no ICMP echo of any size"
        return "the path to {} {}".format(host, what)

    with ThreadPoolExecutor(16) as pool:
        return [found for found in pool.map(fault, hosts) if found][:10]


answer = inspect() if sys.argv[1] == "inspect" else probe(int(sys.argv[2]), sys.argv[3:])
Path("/dev/termination-log").write_text(json.dumps(answer))
