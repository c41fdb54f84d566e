"""This module plays what runs on each node: the Machine Config Daemon, a boot, and the kubelet."""

import base64
import json
import os
import re
import subprocess
import time
from pathlib import Path
from urllib.parse import unquote

from api import CONFIGS, LAB, MCO, OVN, Object, call, named, record

SCRIPT, UNIT = "/usr/local/bin/mtu-migration.sh", "mtu-migration.service"
UPDATE_SECONDS = 0.5
PROFILE = "[connection]\ntype=ovs-interface\ninterface-name=br-ex\n[ethernet]\nmtu={}\n"
# The operator's script asks NetworkManager for the links of two profiles, and keeps its files in /etc/cno.
MIGRATE = """
nmcli() { case ${*: -1} in ovs-if-br-ex) echo br-ex ;; ovs-if-phys0) echo eth0 ;; *) return 10 ;; esac; }
export -f nmcli
mount -t sysfs sysfs /sys
bash -c "${1//\\/etc\\/cno/$0/etc/cno}"
"""

begun: dict[str, float] = {}
installed_mtus: dict[str, int] = {}
saved_mtus: dict[str, int] = {}
running: dict[str, subprocess.Popen[str]] = {}


def on_node(node: str) -> list[str]:
    pid = (LAB / node / "root/run/openvswitch/ovs-vswitchd.pid").read_text().strip()
    return ["nsenter", f"--net=/proc/{pid}/ns/net"]


def text_of(config: Object, path: str) -> str:
    sources = [file.get("contents", {}).get("source", "") for file in config["storage"]["files"] if file["path"] == path]
    kind, _, data = "".join(sources).partition(",")
    return base64.b64decode(data).decode() if kind.endswith("base64") else unquote(data)


def write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    staged = path.with_name("staged")
    staged.write_text(text)
    staged.rename(path)


def boot(node: str, config: Object) -> None:
    """Gives the uplink what NetworkManager would, and then runs or imitates the migration's script."""
    root = LAB / node / "root"
    environment = os.environ | {"OVS_RUNDIR": str(root / "run/openvswitch")}

    def run(line: str) -> str:
        return subprocess.check_output(on_node(node) + line.split(), text=True, env=environment)

    def resize(size: int, route_mtu: int) -> None:
        for link in ("eth0", "br-ex"):
            run(f"ovs-vsctl set interface {link} mtu_request={size}")
        for route in ("192.0.2.0/24", "default via 192.0.2.254"):
            run(f"ip route replace {route} dev br-ex mtu {route_mtu}")
        run("ip -6 route flush dev br-ex proto static")

    mtu = installed_mtus.setdefault(node, json.loads(run("ip -j link show eth0"))[0]["mtu"])
    found = re.search(r"=eth0\nethernet.mtu=(\d+)", text_of(config, "/etc/NetworkManager/conf.d/99-sluice-mtu.conf"))
    # nmstate's profiles state an MTU, so only Sluice's unit can give them another. A test can make a node keep its own.
    is_overridden = (root / "etc/nmstate/openshift/applied").exists() and not text_of(config, "/usr/local/bin/sluice-nmstate-mtu")
    if found and not is_overridden and not (root / "keeps-its-mtu").exists():
        mtu = int(found[1])
    write(root / "run/NetworkManager/system-connections/ovs-if-br-ex.nmconnection", PROFILE.format(mtu))
    units = "".join(unit["contents"] for unit in config["systemd"]["units"] if unit["name"] == UNIT)
    environment |= dict(re.findall(r"Environment=(\w+)=(\w+)", units))
    if units and not text_of(config, SCRIPT):
        route_mtu, mtu = sorted([saved_mtus.setdefault(node, mtu), int(environment["TARGET_MTU"])])
        resize(mtu, route_mtu)
        return
    resize(mtu, 0)
    if units:
        command = ["unshare", "--mount", "bash", "-ec", MIGRATE, str(root), text_of(config, SCRIPT)]
        with open(root / "migration.log", "a") as log:
            subprocess.run(on_node(node) + command, env=environment, check=True, stdout=log, stderr=log)
    else:
        saved_mtus.pop(node, None)
        run(f"rm -rf {root}/etc/cno")


def needs_reboot(old: Object, new: Object, policy: Object) -> bool:
    def changed(section: str, kind: str, key: str) -> set[str]:
        before, after = old[section][kind], new[section][kind]
        names = {item[key] for item in before + after if (item in before) != (item in after)}
        return names - {item[key] for item in policy.get(kind, []) if item["actions"] == [{"type": "None"}]}

    others = [{key: value for key, value in it.items() if key not in ("storage", "systemd")} for it in (old, new)]
    return bool(changed("storage", "files", "path") | changed("systemd", "units", "name")) or others[0] != others[1]


def machine_config_daemon(node: str, notes: dict[str, str], first: str | None, policy: Object) -> None:
    """Takes a node to its desired MachineConfig. A new node has booted with `first`."""
    current, desired = (notes.get(f"{MCO}/{which}Config") for which in ("current", "desired"))
    if not current and first:
        new = {"currentConfig": first, "desiredConfig": first, "state": "Done"}
    elif current == desired:
        return
    elif node not in begun:
        begun[node], new = time.monotonic(), {"state": "Working"}
    elif time.monotonic() > begun[node] + UPDATE_SECONDS:
        old, wanted = (call(f"{CONFIGS}/{name}")["spec"]["config"] for name in (current, desired))
        if notes.get(f"{MCO}/currentImage") or needs_reboot(old, wanted, policy):
            boot(node, wanted)
            record(f"rebooted {node}")
        del begun[node]
        new = {"currentConfig": desired, "state": "Done"}
    else:
        return
    call(f"/api/v1/nodes/{node}", "PATCH", {"metadata": {"annotations": {f"{MCO}/{key}": it for key, it in new.items()}}})


def machine_config_daemons(nodes: dict[str, Object], pools: dict[str, Object], policy: Object) -> None:
    for name, node in nodes.items():
        first = pools[node["metadata"]["labels"]["pool"]]["spec"].get("configuration", {}).get("name")
        machine_config_daemon(name, node["metadata"].get("annotations", {}), first, policy)
    updating = {nodes[name]["metadata"]["labels"]["pool"] for name in begun}
    if len(updating) > 1:
        record(f"together {sorted(updating)}")


def deliver_ovnkube_config(nodes: list[str], text: str) -> None:
    for path in (LAB / node / "root/ovnkube.conf" for node in nodes):
        if not path.exists() or path.read_text() != text:
            write(path, text)


def kubelets() -> None:
    for name, pod in named(f"{OVN}/pods").items():
        node, result = pod["spec"]["nodeName"], LAB / name
        if "deletionTimestamp" in pod["metadata"]:
            call(f"{OVN}/pods/{name}?gracePeriodSeconds=0", "DELETE")
        elif name not in running:
            command = pod["spec"]["containers"][0]["command"]
            command = [it.replace('"/host"', f'"{LAB}/{node}/root"').replace("/dev/termination-log", str(result)) for it in command]
            mount = ["unshare", "--mount", "sh", "-c", 'mount -t sysfs sysfs /sys && exec "$@"', "sh"]
            running[name] = subprocess.Popen(on_node(node) + mount + command, stderr=subprocess.PIPE, text=True)
        elif pod["status"]["phase"] == "Pending" and (code := running[name].poll()) is not None:
            said = result.read_text() if code == 0 else running[name].communicate()[1]
            container = {"name": "main", "state": {"terminated": {"exitCode": code, "message": said}}}
            status = {"phase": "Failed" if code else "Succeeded", "containerStatuses": [container]}
            call(f"{OVN}/pods/{name}/status", "PATCH", {"status": status})
