# This file is generated from the Rust types.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: pools.sluice.io
spec:
  group: sluice.io
  names:
    categories:
    - sluice
    kind: Pool
    plural: pools
    singular: pool
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.maxUnavailable
      name: Max Unavailable
      type: string
    - jsonPath: .status.state
      name: State
      type: string
    - jsonPath: .status.nodes
      name: Nodes
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.message
      name: Message
      type: string
    name: v1
    schema:
      openAPIV3Schema:
        description: A Pool is a set of nodes that take each of Sluice's changes together.
        properties:
          spec:
            description: What is wanted
            properties:
              canaries:
                description: How many nodes take a change before the rest
                minimum: 0.0
                type: integer
              deleteEmptydirData:
                description: Let a drain evict pods that have an emptyDir volume, whose data is then lost
                type: boolean
              drain:
                description: Cordon each node and evict its pods before a disruptive step
                type: boolean
              force:
                description: Let a drain evict pods that no controller would make again
                type: boolean
              maxFailures:
                description: "How many nodes may fail before a rollout halts, as a count or a percentage [default: 0]"
                nullable: true
                x-kubernetes-int-or-string: true
              maxUnavailable:
                description: "How many nodes may be in a disruptive step or offline at once, as a count or a percentage [default: 1]"
                nullable: true
                x-kubernetes-int-or-string: true
              name:
                description: "The pool's name. A pool that is taken from a cluster is CLUSTER/POOL [default: the object's name]"
                type: string
              paused:
                description: Give the nodes no more orders. Steps that have begun still finish
                type: boolean
              requireApproval:
                description: Wait for `sluice rollout approve` before each change
                type: boolean
              selector:
                additionalProperties:
                  type: string
                description: The labels that its nodes all have
                type: object
              soak:
                description: How long the next pool waits after this one has taken a change, such as "30m"
                type: string
              windows:
                description: "When disruptive steps may run, such as \"Mon-Fri 22:00-04:00 Europe/Paris\" [default: at any time]"
                items:
                  type: string
                type: array
            type: object
            x-kubernetes-preserve-unknown-fields: true
            x-kubernetes-validations:
            - message: name cannot be changed; make another object
              rule: "has(self.name) ? has(oldSelf.name) && self.name == oldSelf.name : !has(oldSelf.name)"
          status:
            description: What the coordinator has made of the spec
            nullable: true
            properties:
              conditions:
                description: Accepted, Progressing, Complete and Degraded
                items:
                  properties:
                    lastTransitionTime:
                      format: date-time
                      type: string
                    message:
                      type: string
                    observedGeneration:
                      format: int64
                      nullable: true
                      type: integer
                    reason:
                      type: string
                    status:
                      type: string
                    type:
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              message:
                description: What it waits for, or why it has stopped
                type: string
              nodes:
                description: How many of the rollout's nodes have finished, or how many nodes the pool has
                nullable: true
                type: string
              observedGeneration:
                description: The generation of the spec that this status describes
                format: int64
                nullable: true
                type: integer
              phase:
                description: The earliest phase that a node has yet to finish
                nullable: true
                type: string
              rollout:
                description: The rollout's id, for `sluice rollout show`
                format: int64
                nullable: true
                type: integer
              specHash:
                description: >-
                  A hash of that spec less `paused`, by which a restored coordinator knows what
                  has run
                nullable: true
                type: string
              state:
                description: How the object stands, in one word
                enum:
                - Waiting
                - Refused
                - Paused
                - Running
                - Halted
                - Undoing
                - Complete
                - Failed
                - RolledBack
                - Aborted
                - Deleting
                type: string
              waitingFor:
                description: What the rollout waits for, each with the command that would move it on
                items:
                  properties:
                    command:
                      description: >-
                        This command would move the rollout on. A rollout that will move by itself has
                        none.
                      nullable: true
                      type: string
                    reason:
                      type: string
                  required:
                  - reason
                  type: object
                type: array
              warnings:
                description: What the plan warned of
                items:
                  type: string
                type: array
            required:
            - conditions
            - message
            - state
            - waitingFor
            - warnings
            type: object
        required:
        - spec
        title: Pool
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: podpidslimits.sluice.io
spec:
  group: sluice.io
  names:
    categories:
    - sluice
    kind: PodPidsLimit
    plural: podpidslimits
    singular: podpidslimit
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.cluster
      name: Cluster
      type: string
    - jsonPath: .spec.podPidsLimit
      name: Limit
      type: integer
    - jsonPath: .status.state
      name: State
      type: string
    - jsonPath: .status.nodes
      name: Nodes
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.message
      name: Message
      type: string
    name: v1
    schema:
      openAPIV3Schema:
        description: A PodPidsLimit sets how many processes each pod may have, on running pods too.
        properties:
          spec:
            description: What is wanted
            properties:
              allowHighLimit:
                description: Allow a limit above 16384
                type: boolean
              cluster:
                description: "The cluster that it covers [default: every cluster that has a node in its pools]"
                type: string
              force:
                description: Go on even if a running pod already uses more
                type: boolean
              name:
                description: "The config's name within its cluster [default: the object's name]"
                type: string
              paused:
                description: Give the nodes no more orders. Steps that have begun still finish
                type: boolean
              podPidsLimit:
                description: How many processes and threads one pod may have
                maximum: 3694303.0
                minimum: 4096.0
                type: integer
              pools:
                description: "The pools that it covers [default: all of the cluster's workers]"
                items:
                  type: string
                type: array
              reboot:
                description: >-
                  Also drain and reboot each node when the limit changes, so that its kubelet
                  loads it
                type: boolean
            required:
            - podPidsLimit
            type: object
            x-kubernetes-preserve-unknown-fields: true
            x-kubernetes-validations:
            - message: name cannot be changed; make another object
              rule: "has(self.name) ? has(oldSelf.name) && self.name == oldSelf.name : !has(oldSelf.name)"
            - message: cluster cannot be changed; make another object
              rule: "has(self.cluster) ? has(oldSelf.cluster) && self.cluster == oldSelf.cluster : !has(oldSelf.cluster)"
          status:
            description: What the coordinator has made of the spec
            nullable: true
            properties:
              conditions:
                description: Accepted, Progressing, Complete and Degraded
                items:
                  properties:
                    lastTransitionTime:
                      format: date-time
                      type: string
                    message:
                      type: string
                    observedGeneration:
                      format: int64
                      nullable: true
                      type: integer
                    reason:
                      type: string
                    status:
                      type: string
                    type:
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              message:
                description: What it waits for, or why it has stopped
                type: string
              nodes:
                description: How many of the rollout's nodes have finished, or how many nodes the pool has
                nullable: true
                type: string
              observedGeneration:
                description: The generation of the spec that this status describes
                format: int64
                nullable: true
                type: integer
              phase:
                description: The earliest phase that a node has yet to finish
                nullable: true
                type: string
              rollout:
                description: The rollout's id, for `sluice rollout show`
                format: int64
                nullable: true
                type: integer
              specHash:
                description: >-
                  A hash of that spec less `paused`, by which a restored coordinator knows what
                  has run
                nullable: true
                type: string
              state:
                description: How the object stands, in one word
                enum:
                - Waiting
                - Refused
                - Paused
                - Running
                - Halted
                - Undoing
                - Complete
                - Failed
                - RolledBack
                - Aborted
                - Deleting
                type: string
              waitingFor:
                description: What the rollout waits for, each with the command that would move it on
                items:
                  properties:
                    command:
                      description: >-
                        This command would move the rollout on. A rollout that will move by itself has
                        none.
                      nullable: true
                      type: string
                    reason:
                      type: string
                  required:
                  - reason
                  type: object
                type: array
              warnings:
                description: What the plan warned of
                items:
                  type: string
                type: array
            required:
            - conditions
            - message
            - state
            - waitingFor
            - warnings
            type: object
        required:
        - spec
        title: PodPidsLimit
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: mtuchanges.sluice.io
spec:
  group: sluice.io
  names:
    categories:
    - sluice
    kind: MtuChange
    plural: mtuchanges
    singular: mtuchange
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.cluster
      name: Cluster
      type: string
    - jsonPath: .spec.machine
      name: Machine
      type: integer
    - jsonPath: .spec.overlay
      name: Overlay
      type: integer
    - jsonPath: .status.state
      name: State
      type: string
    - jsonPath: .status.nodes
      name: Nodes
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.message
      name: Message
      type: string
    name: v1
    schema:
      openAPIV3Schema:
        description: An MtuChange changes clusters' MTU. It runs once, and again if it is edited.
        properties:
          spec:
            description: What is wanted
            properties:
              after:
                description: Start only when the rollout of this name has run to its end
                type: string
              cluster:
                description: "The cluster to change [default: every cluster that has a node in --pools]"
                type: string
              connectionWait:
                description: "On a decrease, how long each node waits for connections whose outside host cannot be told the new size [default: 30s]"
                type: string
              force:
                description: >-
                  Go ahead even where a MachineConfig, a policy or a kernel argument gives a link
                  another MTU, where a connection from an outside host would stall, or where a
                  localnet network would grow
                type: boolean
              machine:
                description: The MTU of the nodes' own network
                maximum: 65535.0
                minimum: 576.0
                type: integer
              overlay:
                description: The MTU of the pod network
                maximum: 65535.0
                minimum: 576.0
                type: integer
              pauseBefore:
                description: >-
                  Pause each of these pools when its turn to resize comes, until `sluice pool
                  resume`
                items:
                  type: string
                type: array
              paused:
                description: Give the nodes no more orders. Steps that have begun still finish
                type: boolean
              pools:
                description: The pools to change, in order
                items:
                  type: string
                type: array
              probe:
                description: >-
                  A host outside the cluster that must carry the new size too, such as a gateway;
                  may be repeated
                items:
                  type: string
                type: array
              skip:
                description: Leave a node out, and accept that its packets may be lost; may be repeated
                items:
                  type: string
                type: array
              stagger:
                description: >-
                  Let each pool begin this long after the one before it began, even if that one
                  has not finished
                type: string
              stepDeadline:
                description: "A step with no result after this long has failed [default: each step's own]"
                type: string
              strategy:
                description: How to make the change
                enum:
                - live
                - mco
                type: string
            type: object
            x-kubernetes-preserve-unknown-fields: true
          status:
            description: What the coordinator has made of the spec
            nullable: true
            properties:
              conditions:
                description: Accepted, Progressing, Complete and Degraded
                items:
                  properties:
                    lastTransitionTime:
                      format: date-time
                      type: string
                    message:
                      type: string
                    observedGeneration:
                      format: int64
                      nullable: true
                      type: integer
                    reason:
                      type: string
                    status:
                      type: string
                    type:
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              message:
                description: What it waits for, or why it has stopped
                type: string
              nodes:
                description: How many of the rollout's nodes have finished, or how many nodes the pool has
                nullable: true
                type: string
              observedGeneration:
                description: The generation of the spec that this status describes
                format: int64
                nullable: true
                type: integer
              phase:
                description: The earliest phase that a node has yet to finish
                nullable: true
                type: string
              rollout:
                description: The rollout's id, for `sluice rollout show`
                format: int64
                nullable: true
                type: integer
              specHash:
                description: >-
                  A hash of that spec less `paused`, by which a restored coordinator knows what
                  has run
                nullable: true
                type: string
              state:
                description: How the object stands, in one word
                enum:
                - Waiting
                - Refused
                - Paused
                - Running
                - Halted
                - Undoing
                - Complete
                - Failed
                - RolledBack
                - Aborted
                - Deleting
                type: string
              waitingFor:
                description: What the rollout waits for, each with the command that would move it on
                items:
                  properties:
                    command:
                      description: >-
                        This command would move the rollout on. A rollout that will move by itself has
                        none.
                      nullable: true
                      type: string
                    reason:
                      type: string
                  required:
                  - reason
                  type: object
                type: array
              warnings:
                description: What the plan warned of
                items:
                  type: string
                type: array
            required:
            - conditions
            - message
            - state
            - waitingFor
            - warnings
            type: object
        required:
        - spec
        title: MtuChange
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: imageupgrades.sluice.io
spec:
  group: sluice.io
  names:
    categories:
    - sluice
    kind: ImageUpgrade
    plural: imageupgrades
    singular: imageupgrade
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.stage
      name: Stage
      type: string
    - jsonPath: .spec.version
      name: Version
      type: string
    - jsonPath: .status.state
      name: State
      type: string
    - jsonPath: .status.nodes
      name: Nodes
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.message
      name: Message
      type: string
    name: v1
    schema:
      openAPIV3Schema:
        description: >-
          An ImageUpgrade takes single-node clusters through one stage of an upgrade. It
          runs once, and again if it is edited.
        properties:
          spec:
            description: What is wanted
            properties:
              after:
                description: Start only when the rollout of this name has run to its end
                type: string
              allowNoFallback:
                description: Go on even where the boot loader cannot fall back by itself
                type: boolean
              allowOffline:
                description: Let the trial pass without reaching a coordinator
                type: boolean
              concurrency:
                description: "How many nodes may prep at once [default: 100]"
                minimum: 1.0
                type: integer
              downloadRate:
                description: How fast each node may download, such as "20Mbit"
                type: string
              extraManifests:
                description: ConfigMaps of objects to create after the upgrade, each as NAMESPACE/NAME
                items:
                  type: string
                type: array
              failed:
                description: Take only the nodes whose last stage failed
                type: boolean
              force:
                description: Go on despite the stage's checks that `--force` overrides
                type: boolean
              healthyFor:
                description: How long the upgraded cluster must stay healthy
                type: string
              image:
                description: The seed image, as REGISTRY/REPOSITORY with :TAG or @sha256:DIGEST
                type: string
              kexec:
                description: Enter the trial through kexec, with no firmware
                type: boolean
              nodes:
                description: Nodes to take besides those of the pools, each as CLUSTER/NAME
                items:
                  type: string
                type: array
              oadpContent:
                description: ConfigMaps of OADP backups and restores, each as NAMESPACE/NAME
                items:
                  type: string
                type: array
              paused:
                description: Give the nodes no more orders. Steps that have begun still finish
                type: boolean
              pools:
                description: The pools to change, in order
                items:
                  type: string
                type: array
              pullSecret:
                description: "The Secret for the seed's registry, as NAMESPACE/NAME [default: the node's pull secret]"
                type: string
              reboots:
                description: How many further reboots the trial may take
                maximum: 255.0
                minimum: 0.0
                type: integer
              soak:
                description: In a run, how long each node stays upgraded before it is finalized
                type: string
              stage:
                description: The stage to take the nodes through
                enum:
                - prep
                - start
                - rollback
                - finalize
                - abort
                - run
                type: string
              stagger:
                description: >-
                  Let each pool begin this long after the one before it began, even if that one
                  has not finished
                type: string
              stepDeadline:
                description: "A step with no result after this long has failed [default: each step's own]"
                type: string
              timeout:
                description: How long a trial boot has to become healthy before the node falls back
                type: string
              version:
                description: The OpenShift release that the seed must hold
                pattern: >-
                  ^(0|[1-9]\d*)\.(0|[1-9]\d*)\.(0|[1-9]\d*)(?:-((?:0|[1-9]\d*|\d*[a-zA-Z-][0-9a-zA-Z-]*)(?:\.(?:0|[1-9]\d*|\d*[a-zA-Z-][0-9a-zA-Z-]*))*))?(?:\+([0-9a-zA-Z-]+(?:\.[0-9a-zA-Z-]+)*))?$
                type: string
            required:
            - stage
            type: object
            x-kubernetes-preserve-unknown-fields: true
          status:
            description: What the coordinator has made of the spec
            nullable: true
            properties:
              conditions:
                description: Accepted, Progressing, Complete and Degraded
                items:
                  properties:
                    lastTransitionTime:
                      format: date-time
                      type: string
                    message:
                      type: string
                    observedGeneration:
                      format: int64
                      nullable: true
                      type: integer
                    reason:
                      type: string
                    status:
                      type: string
                    type:
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              message:
                description: What it waits for, or why it has stopped
                type: string
              nodes:
                description: How many of the rollout's nodes have finished, or how many nodes the pool has
                nullable: true
                type: string
              observedGeneration:
                description: The generation of the spec that this status describes
                format: int64
                nullable: true
                type: integer
              phase:
                description: The earliest phase that a node has yet to finish
                nullable: true
                type: string
              rollout:
                description: The rollout's id, for `sluice rollout show`
                format: int64
                nullable: true
                type: integer
              specHash:
                description: >-
                  A hash of that spec less `paused`, by which a restored coordinator knows what
                  has run
                nullable: true
                type: string
              state:
                description: How the object stands, in one word
                enum:
                - Waiting
                - Refused
                - Paused
                - Running
                - Halted
                - Undoing
                - Complete
                - Failed
                - RolledBack
                - Aborted
                - Deleting
                type: string
              waitingFor:
                description: What the rollout waits for, each with the command that would move it on
                items:
                  properties:
                    command:
                      description: >-
                        This command would move the rollout on. A rollout that will move by itself has
                        none.
                      nullable: true
                      type: string
                    reason:
                      type: string
                  required:
                  - reason
                  type: object
                type: array
              warnings:
                description: What the plan warned of
                items:
                  type: string
                type: array
            required:
            - conditions
            - message
            - state
            - waitingFor
            - warnings
            type: object
        required:
        - spec
        title: ImageUpgrade
        type: object
    served: true
    storage: true
    subresources:
      status: {}
