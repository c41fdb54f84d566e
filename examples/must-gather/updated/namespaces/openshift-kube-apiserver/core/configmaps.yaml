apiVersion: v1
items:
- apiVersion: v1
  data:
    owner: edge-2-k8x4q
  kind: ConfigMap
  metadata:
    creationTimestamp: "2021-03-01T09:00:00Z"
    name: example-settings
    namespace: openshift-kube-apiserver
- apiVersion: v1
  data:
    enabled: "true"
  kind: ConfigMap
  metadata:
    creationTimestamp: "2021-03-01T09:00:00Z"
    name: example-retired
    namespace: openshift-kube-apiserver
kind: ConfigMapList
