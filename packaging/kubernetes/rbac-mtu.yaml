# Changing the overlay MTU of OVN-Kubernetes needs these rights, as does `--strategy mco`. They amount to those of a cluster
# administrator, so apply this file for such a change, and delete it afterwards.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: sluice-mtu}
rules:
  - apiGroups: [operator.openshift.io]
    resources: [networks, machineconfigurations]
    resourceNames: [cluster]
    verbs: [patch]
  - apiGroups: [machineconfiguration.openshift.io]
    resources: [machineconfigpools]
    verbs: [patch]
  # A live change only reads them.
  - apiGroups: [machineconfiguration.openshift.io]
    resources: [machineconfigs]
    verbs: [get, list, create, patch, delete]
  # These tell whether a pool is layered.
  - apiGroups: [machineconfiguration.openshift.io]
    resources: [machineosconfigs]
    verbs: [list]
  # These tell which secondary and user-defined networks have the overlay's MTU.
  - apiGroups: [k8s.cni.cncf.io]
    resources: [network-attachment-definitions]
    verbs: [list]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [ovnkube-config, applied-cluster]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: sluice-mtu}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: sluice-mtu}
subjects: [{kind: ServiceAccount, name: coordinator, namespace: sluice}]
---
# Only `--strategy mco` needs this, for the pods that inspect and probe nodes.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: sluice-mtu, namespace: openshift-ovn-kubernetes}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, delete]
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [ovnkube-node]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: sluice-mtu, namespace: openshift-ovn-kubernetes}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: sluice-mtu}
subjects: [{kind: ServiceAccount, name: coordinator, namespace: sluice}]
