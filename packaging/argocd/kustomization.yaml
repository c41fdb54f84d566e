# List this folder under `components` in the kustomization that installs Argo CD.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: argocd-cm
    behavior: merge
    files:
      - resource.customizations.health.sluice.io_Pool=health.lua
      - resource.customizations.health.sluice.io_PodPidsLimit=health.lua
      - resource.customizations.health.sluice.io_MtuChange=health.lua
      - resource.customizations.health.sluice.io_ImageUpgrade=health.lua
