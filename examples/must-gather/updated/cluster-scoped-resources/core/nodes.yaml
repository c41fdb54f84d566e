apiVersion: v1
items:
- apiVersion: v1
  kind: Node
  metadata:
    labels:
      node-role.kubernetes.io/master: ""
    name: edge-2-master-0
kind: NodeList
