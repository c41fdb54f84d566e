apiVersion: config.openshift.io/v1
items:
- apiVersion: config.openshift.io/v1
  kind: ClusterVersion
  metadata:
    creationTimestamp: "2021-03-01T09:00:00Z"
    name: version
  spec:
    clusterID: 0f0f0f0f-0000-4000-8000-00000000000b
  status:
    desired:
      version: 4.14.5
    history:
    - startedTime: "2023-12-01T09:00:00Z"
      state: Completed
      version: 4.14.5
    - startedTime: "2023-09-01T09:00:00Z"
      state: Completed
      version: 4.13.9
    - startedTime: "2023-06-01T09:00:00Z"
      state: Completed
      version: 4.12.20
    - startedTime: "2022-11-01T09:00:00Z"
      state: Completed
      version: 4.11.9
    - startedTime: "2022-07-01T09:00:00Z"
      state: Completed
      version: 4.10.20
    - startedTime: "2021-12-01T09:00:00Z"
      state: Completed
      version: 4.9.9
    - startedTime: "2021-09-01T09:00:00Z"
      state: Completed
      version: 4.8.9
    - startedTime: "2021-03-01T09:00:00Z"
      state: Completed
      version: 4.7.0
kind: ClusterVersionList
