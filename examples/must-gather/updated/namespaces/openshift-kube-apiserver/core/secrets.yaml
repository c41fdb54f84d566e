apiVersion: v1
items:
- apiVersion: v1
  data:
    tls.crt: ""
    tls.key: ""
  kind: Secret
  metadata:
    name: kubelet-client
    namespace: openshift-kube-apiserver
  type: SecretTypeTLS
kind: SecretList
