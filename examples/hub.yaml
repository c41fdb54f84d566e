# Two waves of single-node clusters get a PID limit and an MTU, and then an upgrade in two stages.
# The sync waves make Argo CD apply the pools before anything that starts a rollout.
apiVersion: sluice.io/v1
kind: Pool
metadata:
  name: wave-1
  annotations:
    argocd.argoproj.io/sync-wave: "-1"
spec:
  selector:
    wave: "1"
  canaries: 1
  maxUnavailable: 2
---
apiVersion: sluice.io/v1
kind: Pool
metadata:
  name: wave-2
  annotations:
    argocd.argoproj.io/sync-wave: "-1"
spec:
  selector:
    wave: "2"
  maxUnavailable: 50%
---
apiVersion: sluice.io/v1
kind: PodPidsLimit
metadata:
  name: sites
spec:
  pools: [wave-1, wave-2]
  podPidsLimit: 8192
---
apiVersion: sluice.io/v1
kind: MtuChange
metadata:
  name: jumbo
spec:
  pools: [wave-1, wave-2]
  machine: 9000
---
apiVersion: sluice.io/v1
kind: ImageUpgrade
metadata:
  name: prep
spec:
  after: jumbo
  stage: prep
  pools: [wave-1, wave-2]
  image: registry.example.com/seed:4.19.3
  version: 4.19.3
  downloadRate: 20Mbit
---
apiVersion: sluice.io/v1
kind: ImageUpgrade
metadata:
  name: start
spec:
  after: prep
  stage: start
  pools: [wave-1, wave-2]
