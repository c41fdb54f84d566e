# Apply this to the hub before the cluster exists. Each node is brought to it as it enrols, in its first boot.
apiVersion: sluice.io/v1
kind: PodPidsLimit
metadata:
  name: edge-7
spec:
  cluster: edge-7.example.com
  # A limit that names no pool leaves out control-plane and single nodes. On a cluster that you add, name `master` and
  # `worker` instead.
  pools: [default]
  podPidsLimit: 8192
---
# This waits until the cluster has nodes, and changes nothing on those that were born at these sizes.
apiVersion: sluice.io/v1
kind: MtuChange
metadata:
  name: edge-7
spec:
  cluster: edge-7.example.com
  machine: 9000
  overlay: 8900
