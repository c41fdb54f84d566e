# This runs a coordinator whose hub is its own cluster. Set the image and the host name in coordinator.yaml first.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - crds.yaml
  - rbac.yaml
  - rbac-hub.yaml
  - coordinator.yaml
patches:
  - target:
      kind: StatefulSet
      name: coordinator
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/args/-
        value: --hub-in-cluster
