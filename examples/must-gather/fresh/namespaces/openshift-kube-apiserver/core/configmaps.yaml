apiVersion: v1
items:
- apiVersion: v1
  data:
    owner: edge-9-b7m2z
  kind: ConfigMap
  metadata:
    creationTimestamp: "2023-12-01T09:00:00Z"
    name: example-settings
    namespace: openshift-kube-apiserver
kind: ConfigMapList
