apiVersion: config.openshift.io/v1
items:
- apiVersion: config.openshift.io/v1
  kind: Infrastructure
  metadata:
    name: cluster
  status:
    infrastructureName: edge-9-b7m2z
    platform: None
kind: InfrastructureList
