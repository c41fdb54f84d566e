# The coordinator has these rights, and rbac-mtu.yaml adds more. It reads no Secret, and changes no MachineConfig.
apiVersion: v1
kind: Namespace
metadata:
  name: sluice
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: coordinator
  namespace: sluice
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sluice-coordinator
rules:
  # The coordinator reads Nodes for availability and enrolment, and patches them to cordon.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch, patch]
  # A drain lists and evicts pods.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  - apiGroups: [machineconfiguration.openshift.io]
    resources: [machineconfigpools, kubeletconfigs]
    verbs: [get, list, watch]
  # These tell whether IPsec is on, and who else gives links an MTU
  - apiGroups: [operator.openshift.io]
    resources: [networks, machineconfigurations]
    verbs: [get]
  - apiGroups: [nmstate.io]
    resources: [nodenetworkconfigurationpolicies]
    verbs: [list]
  - apiGroups: [sriovnetwork.openshift.io]
    resources: [sriovnetworknodestates]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: sluice-coordinator
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: sluice-coordinator
subjects:
  - kind: ServiceAccount
    name: coordinator
    namespace: sluice
