# A coordinator needs these rights on its hub cluster. It stores and deletes no object.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sluice-hub
rules:
  # The coordinator patches an object only to add or remove its finalizer.
  - apiGroups: [sluice.io]
    resources: [pools, podpidslimits, mtuchanges, imageupgrades]
    verbs: [get, list, watch, patch]
  - apiGroups: [sluice.io]
    resources: [pools/status, podpidslimits/status, mtuchanges/status, imageupgrades/status]
    verbs: [patch]
  # `sluice login` has its tokens checked.
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: sluice-hub
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: sluice-hub
subjects:
  - kind: ServiceAccount
    name: coordinator
    namespace: sluice
---
# Bind this to Argo CD's or ACM's account. Whoever has it can change and upgrade every node of the fleet.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sluice-edit
rules:
  - apiGroups: [sluice.io]
    resources: [pools, podpidslimits, mtuchanges, imageupgrades]
    verbs: [get, list, watch, create, update, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sluice-view
rules:
  - apiGroups: [sluice.io]
    resources: [pools, podpidslimits, mtuchanges, imageupgrades]
    verbs: [get, list, watch]
