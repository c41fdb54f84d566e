apiVersion: config.openshift.io/v1
items:
- apiVersion: config.openshift.io/v1
  kind: ClusterVersion
  metadata:
    creationTimestamp: "2023-12-01T09:00:00Z"
    name: version
  spec:
    clusterID: 0f0f0f0f-0000-4000-8000-00000000000a
  status:
    desired:
      version: 4.14.5
    history:
    - startedTime: "2023-12-01T09:00:00Z"
      state: Completed
      version: 4.14.5
kind: ClusterVersionList
