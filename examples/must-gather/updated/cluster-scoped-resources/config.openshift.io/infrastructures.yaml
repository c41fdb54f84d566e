apiVersion: config.openshift.io/v1
items:
- apiVersion: config.openshift.io/v1
  kind: Infrastructure
  metadata:
    name: cluster
  status:
    infrastructureName: edge-2-k8x4q
    platform: None
kind: InfrastructureList
