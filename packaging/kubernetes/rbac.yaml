# What the coordinator may do in a cluster. It reads no Secret, and changes no MachineConfig. rbac-mtu.yaml adds to it.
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
  # Availability, enrolment and cordons
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch, patch]
  # Drains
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
  # Whether IPsec is on, and who else gives links an MTU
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
