# With this among the installer's manifests, the pod network is born at its size, and needs no change.
# The machine network's MTU comes from the hosts' own network configuration, and must be 100 bytes more.
apiVersion: operator.openshift.io/v1
kind: Network
metadata:
  name: cluster
spec:
  defaultNetwork:
    type: OVNKubernetes
    ovnKubernetesConfig:
      mtu: 8900
