# An installer would make these objects before any operator runs.
apiVersion: v1
kind: Namespace
metadata: {name: openshift-network-operator}
---
apiVersion: v1
kind: Namespace
metadata: {name: openshift-machine-config-operator}
---
apiVersion: v1
kind: Namespace
metadata: {name: openshift-config}
---
apiVersion: v1
kind: Namespace
metadata: {name: openshift-config-managed}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: cluster-config-v1, namespace: kube-system}
data: {install-config: 'controlPlane: {replicas: 3}'}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: mtu, namespace: openshift-network-operator}
data: {mtu: '1500'}
---
# Its webhook would need a running pod.
apiVersion: v1
kind: ConfigMap
metadata: {name: network-node-identity, namespace: openshift-network-operator}
data: {enabled: 'false'}
---
apiVersion: v1
kind: Secret
metadata: {name: pull-secret, namespace: openshift-config}
type: kubernetes.io/dockerconfigjson
stringData: {.dockerconfigjson: '{"auths": {}}'}
---
apiVersion: config.openshift.io/v1
kind: Infrastructure
metadata: {name: cluster}
spec: {}
status:
  {apiServerInternalURI: 'https://192.0.2.254:6443', apiServerURL: 'https://192.0.2.254:6443', infrastructureName: lab,
   controlPlaneTopology: HighlyAvailable, infrastructureTopology: HighlyAvailable, platform: None, platformStatus: {type: None}}
---
apiVersion: config.openshift.io/v1
kind: Proxy
metadata: {name: cluster}
spec: {}
---
apiVersion: config.openshift.io/v1
kind: APIServer
metadata: {name: cluster}
spec: {}
---
apiVersion: config.openshift.io/v1
kind: Image
metadata: {name: cluster}
spec: {}
---
apiVersion: config.openshift.io/v1
kind: Node
metadata: {name: cluster}
spec: {}
---
apiVersion: config.openshift.io/v1
kind: Scheduler
metadata: {name: cluster}
spec: {}
---
apiVersion: config.openshift.io/v1
kind: ClusterVersion
metadata: {name: version}
spec: {clusterID: 00000000-0000-4000-8000-000000000000}
status: {availableUpdates: [], observedGeneration: 1, versionHash: lab, desired: {version: 4.20.0, image: 'registry.example/release@sha256:0000000000000000000000000000000000000000000000000000000000000000'}}
---
apiVersion: config.openshift.io/v1
kind: FeatureGate
metadata: {name: cluster}
spec: {}
status:
  featureGates:
    - version: 4.20.0
      # User-defined networks need VRFs, which not every machine that runs this has.
      disabled:
        - name: AdminNetworkPolicy
        - name: DNSNameResolver
        - name: NetworkLiveMigration
        - name: NetworkSegmentation
        - name: OVNObservability
        - name: PreconfiguredUDNAddresses
        - name: ShortCertRotation
---
apiVersion: config.openshift.io/v1
kind: Network
metadata: {name: cluster}
spec:
  networkType: OVNKubernetes
  clusterNetwork: [{cidr: 198.18.0.0/16, hostPrefix: 24}, {cidr: 'fd00:1::/48', hostPrefix: 64}]
  serviceNetwork: [198.51.100.0/24, 'fd00:3::/112']
---
apiVersion: operator.openshift.io/v1
kind: Network
metadata: {name: cluster}
spec:
  managementState: Managed
  disableNetworkDiagnostics: true
  # With a shared gateway, ovnkube's flows need the kernel to reassemble fragments, and they loop in user space.
  defaultNetwork: {type: OVNKubernetes, ovnKubernetesConfig: {gatewayConfig: {routingViaHost: true}}}
---
apiVersion: operator.openshift.io/v1
kind: MachineConfiguration
metadata: {name: cluster}
spec: {managementState: Managed}
---
apiVersion: machineconfiguration.openshift.io/v1
kind: ControllerConfig
metadata:
  name: machine-config-controller
  # A controller that was built with no version takes this one for its own.
  annotations: {machineconfiguration.openshift.io/generated-by-version: v0.0.0-was-not-built-properly}
spec:
  additionalTrustBundle: null
  baseOSContainerImage: registry.example/os
  cloudProviderCAData: null
  cloudProviderConfig: ''
  clusterDNSIP: 198.51.100.10
  dns: {apiVersion: config.openshift.io/v1, kind: DNS, spec: {}}
  images: {infraImageKey: registry.example/pod, kubeRbacProxyImage: registry.example/proxy}
  infra:
    apiVersion: config.openshift.io/v1
    kind: Infrastructure
    spec: {}
    status: {apiServerInternalURI: 'https://192.0.2.254:6443', platformStatus: {type: None}}
  ipFamilies: DualStack
  kubeAPIServerServingCAData: Cg==
  network: null
  proxy: null
  networkType: OVNKubernetes
  pullSecret: {name: pull-secret, namespace: openshift-config}
  releaseImage: registry.example/release
  rootCAData: Cg==
---
apiVersion: config.openshift.io/v1
kind: ClusterOperator
metadata: {name: network}
spec: {}
