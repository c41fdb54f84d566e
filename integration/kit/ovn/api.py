"""The scripts that play a cluster's controllers reach its API server, and write their log, through this module.

Their first argument is the lab's folder. It has the API's certificates in kube/, and each node's root in NAME/root.
"""

import http.client
import json
import ssl
import sys
from pathlib import Path
from typing import Any

Object = dict[str, Any]
LAB = Path(sys.argv[1])
MCO = "machineconfiguration.openshift.io"
POOLS, CONFIGS = (f"/apis/{MCO}/v1/{kind}" for kind in ("machineconfigpools", "machineconfigs"))
NETWORK, SETTINGS = (f"/apis/operator.openshift.io/v1/{kind}/cluster" for kind in ("networks", "machineconfigurations"))
OVN = "/api/v1/namespaces/openshift-ovn-kubernetes"

context = ssl.create_default_context(cafile=LAB / "kube/ca.crt")
context.verify_flags &= ~ssl.VERIFY_X509_STRICT
context.load_cert_chain(LAB / "kube/admin.pem")
server = http.client.HTTPSConnection("192.0.2.254", 6443, context=context)


def call(path: str, method: str = "GET", body: Object | None = None) -> Object:
    kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
    server.request(method, path, body and json.dumps(body), {"Content-Type": kind})
    answer = server.getresponse()
    found = json.load(answer)
    assert answer.status < 300 or answer.status in (404, 409), found
    return found


def named(path: str) -> dict[str, Object]:
    return {item["metadata"]["name"]: item for item in call(path)["items"]}


def record(what: str) -> None:
    with open(LAB / "operators.log", "a") as log:
        print(what, file=log)


def active_policy() -> Object:
    """Copies the nodeDisruptionPolicy into the status, on a cluster that has the feature, and returns it."""
    settings = call(SETTINGS)
    status = settings.get("status", {}).get("nodeDisruptionPolicyStatus")
    policy = {} if status is None else settings["spec"].get("nodeDisruptionPolicy", {})
    if status not in (None, {"clusterPolicies": policy}):
        active = {kind: policy.get(kind) for kind in ("files", "units")}
        call(f"{SETTINGS}/status", "PATCH", {"status": {"nodeDisruptionPolicyStatus": {"clusterPolicies": active}}})
    return policy
