---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    controller-gen.kubebuilder.io/version: v0.23.0
  name: gpunodes.gpupack.io
spec:
  group: gpupack.io
  names:
    kind: GPUNode
    listKind: GPUNodeList
    plural: gpunodes
    shortNames:
    - gn
    singular: gpunode
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.mode
      name: Mode
      type: string
    - jsonPath: .status.summary.model
      name: Model
      type: string
    - jsonPath: .status.summary.total
      name: GPUs
      type: integer
    - jsonPath: .status.summary.healthy
      name: Healthy
      type: integer
    - jsonPath: .status.summary.free
      name: Free
      type: integer
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Status
      type: string
    - jsonPath: .status.driverVersion
      name: Driver
      priority: 1
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].message
      name: Message
      priority: 1
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: |-
          GPUNode describes the GPUs of the Node of the same name: how they are linked,
          whether they are healthy and which pods hold them. The node's agent writes
          the status; operators write the spec.
        properties:
          apiVersion:
            description: |-
              APIVersion defines the versioned schema of this representation of an object.
              Servers should convert recognized schemas to the latest internal value, and
              may reject unrecognized values.
              More info: https://git.k8s.io/community/contributors/devel/sig-architecture/api-conventions.md#resources
            type: string
          kind:
            description: |-
              Kind is a string value representing the REST resource this object represents.
              Servers may infer this from the endpoint the client submits requests to.
              Cannot be updated.
              In CamelCase.
              More info: https://git.k8s.io/community/contributors/devel/sig-architecture/api-conventions.md#types-kinds
            type: string
          metadata:
            type: object
          spec:
            description: GPUNodeSpec holds an operator's instructions to the node's
              agent.
            properties:
              gpus:
                description: GPUs holds instructions for single GPUs.
                items:
                  description: GPUSpec holds an operator's instructions for one GPU.
                  properties:
                    clear:
                      description: |-
                        Clear forgets the GPU's recorded faults, once for each new value. Any
                        text will do, such as a date or a ticket. A fault that is still present
                        is recorded again.
                      maxLength: 128
                      type: string
                    cordoned:
                      description: Cordoned keeps new pods off the GPU.
                      type: boolean
                    uuid:
                      description: UUID is the GPU's, as in the status.
                      maxLength: 64
                      minLength: 1
                      type: string
                  required:
                  - uuid
                  type: object
                maxItems: 128
                type: array
                x-kubernetes-list-map-keys:
                - uuid
                x-kubernetes-list-type: map
              releaseDriver:
                description: |-
                  ReleaseDriver makes the agent close NVML, which would otherwise block a
                  GPU reset, a MIG mode change or a driver upgrade. No GPU of the node is
                  handed out meanwhile; running pods are left alone.
                type: boolean
            type: object
          status:
            description: GPUNodeStatus is what the node's agent last saw.
            properties:
              agent:
                description: |-
                  Agent is the container that wrote this status, which holds only while that
                  container runs. It is absent if the agent does not know its own pod.
                properties:
                  containerID:
                    description: |-
                      ContainerID is as in the pod's status. It is empty until the kubelet has
                      reported the container.
                    type: string
                  namespace:
                    type: string
                  pod:
                    type: string
                required:
                - namespace
                - pod
                type: object
              conditions:
                items:
                  description: Condition contains details for one aspect of the current
                    state of this API Resource.
                  properties:
                    lastTransitionTime:
                      description: |-
                        lastTransitionTime is the last time the condition transitioned from one status to another.
                        This should be when the underlying condition changed.  If that is not known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: |-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      maxLength: 32768
                      type: string
                    observedGeneration:
                      description: |-
                        observedGeneration represents the .metadata.generation that the condition was set based upon.
                        For instance, if .metadata.generation is currently 12, but the .status.conditions[x].observedGeneration is 9, the condition is out of date
                        with respect to the current state of the instance.
                      format: int64
                      minimum: 0
                      type: integer
                    reason:
                      description: |-
                        reason contains a programmatic identifier indicating the reason for the condition's last transition.
                        Producers of specific condition types may define expected values and meanings for this field,
                        and whether the values are considered a guaranteed API.
                        The value should be a CamelCase string.
                        This field may not be empty.
                      maxLength: 1024
                      minLength: 1
                      pattern: ^[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?$
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      enum:
                      - "True"
                      - "False"
                      - Unknown
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      maxLength: 316
                      pattern: ^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?(([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9])$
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
              driverVersion:
                type: string
              equalShares:
                description: EqualShares is how many shares the DRA driver divides
                  each GPU into, if it does.
                format: int32
                type: integer
              gpus:
                description: GPUs is in NVML's order. GPUs that have gone missing
                  follow the rest.
                items:
                  description: GPUStatus describes one physical GPU.
                  properties:
                    clique:
                      description: Clique is the GPU's multi-node NVLink domain.
                      type: string
                    enforcement:
                      description: |-
                        Enforcement is what holds the GPU's memory shares to their size. It is absent
                        on a device plugin's node.
                      enum:
                      - driver
                      - watchdog
                      - none
                      type: string
                    fault:
                      description: Fault says why the device is not handed out. It
                        is absent when it is.
                      properties:
                        fatal:
                          description: |-
                            Fatal is set if the device is certainly dead to the pods that hold it: it
                            is lost, had an uncontained error, or needs a reset now. Such pods are evicted.
                          type: boolean
                        message:
                          description: Message says what happened and what brings
                            the device back.
                          type: string
                        reason:
                          description: Reason is a CamelCase word, such as XID, Lost
                            or Cordoned.
                          type: string
                        since:
                          format: date-time
                          type: string
                        xid:
                          description: XID is the driver's error number, if the reason
                            is XID.
                          format: int32
                          type: integer
                      required:
                      - message
                      - reason
                      type: object
                    hidden:
                      description: Hidden is set for a GPU that the node's config
                        keeps from Kubernetes.
                      type: boolean
                    holders:
                      description: Holders lists the pods that hold the device.
                      items:
                        description: Holder is a pod that holds a device, or a part
                          of it.
                        properties:
                          claim:
                            description: Claim is the ResourceClaim through which
                              the pod holds the device.
                            type: string
                          computePercent:
                            description: ComputePercent is that claim's share of the
                              GPU's compute.
                            format: int32
                            type: integer
                          equalShares:
                            description: EqualShares is how many of the node's equal
                              shares that claim has.
                            format: int32
                            type: integer
                          idleSince:
                            description: |-
                              IdleSince is when the pod last used the device. It is set only once the pod
                              has been idle for as long as the agent's --idle-after.
                            format: date-time
                            type: string
                          memory:
                            allOf:
                            - pattern: ^(\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))(([KMGTPE]i)|[numkMGTPE]|([eE](\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))))?$
                            - pattern: ^[0-9]{1,19}([KMGTPE]i|[kMGTPE])?$
                            anyOf:
                            - type: integer
                            - type: string
                            description: Memory is that claim's share of the device.
                            x-kubernetes-int-or-string: true
                          name:
                            type: string
                          namespace:
                            type: string
                          replicas:
                            description: Replicas is how many replicas of the device
                              the pod holds.
                            format: int32
                            type: integer
                          uid:
                            description: UID is empty while the agent knows the pod
                              only from the kubelet.
                            type: string
                        required:
                        - name
                        - namespace
                        type: object
                      type: array
                      x-kubernetes-list-type: atomic
                    index:
                      description: Index is the GPU's position in the list.
                      format: int32
                      minimum: 0
                      type: integer
                    links:
                      description: Links lists the connections to the GPUs of higher
                        index.
                      items:
                        description: Link is the connection from one GPU to another.
                        properties:
                          nvlinks:
                            description: NVLinks counts the working NVLinks between
                              the two.
                            format: int32
                            type: integer
                          nvswitch:
                            description: NVSwitch is set when those links pass through
                              a switch.
                            type: boolean
                          pcie:
                            description: PCIe is the level as `nvidia-smi topo -m`
                              names it, such as PIX or SYS.
                            type: string
                          peer:
                            description: Peer is the index of the other GPU.
                            format: int32
                            type: integer
                        required:
                        - peer
                        type: object
                      maxItems: 63
                      type: array
                      x-kubernetes-list-type: atomic
                    memory:
                      allOf:
                      - pattern: ^(\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))(([KMGTPE]i)|[numkMGTPE]|([eE](\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))))?$
                      - pattern: ^[0-9]{1,19}([KMGTPE]i|[kMGTPE])?$
                      anyOf:
                      - type: integer
                      - type: string
                      description: Memory is absent for a GPU that cannot report it.
                      x-kubernetes-int-or-string: true
                    memorySlices:
                      description: |-
                        MemorySlices is how many parts MIG can cut the GPU's memory into. It is
                        absent for a GPU without MIG.
                      format: int32
                      type: integer
                    migDevices:
                      items:
                        description: MIGDeviceStatus describes one MIG device.
                        properties:
                          fault:
                            description: Fault says why the device is not handed out.
                              It is absent when it is.
                            properties:
                              fatal:
                                description: |-
                                  Fatal is set if the device is certainly dead to the pods that hold it: it
                                  is lost, had an uncontained error, or needs a reset now. Such pods are evicted.
                                type: boolean
                              message:
                                description: Message says what happened and what brings
                                  the device back.
                                type: string
                              reason:
                                description: Reason is a CamelCase word, such as XID,
                                  Lost or Cordoned.
                                type: string
                              since:
                                format: date-time
                                type: string
                              xid:
                                description: XID is the driver's error number, if
                                  the reason is XID.
                                format: int32
                                type: integer
                            required:
                            - message
                            - reason
                            type: object
                          holders:
                            description: Holders lists the pods that hold the device.
                            items:
                              description: Holder is a pod that holds a device, or
                                a part of it.
                              properties:
                                claim:
                                  description: Claim is the ResourceClaim through
                                    which the pod holds the device.
                                  type: string
                                computePercent:
                                  description: ComputePercent is that claim's share
                                    of the GPU's compute.
                                  format: int32
                                  type: integer
                                equalShares:
                                  description: EqualShares is how many of the node's
                                    equal shares that claim has.
                                  format: int32
                                  type: integer
                                idleSince:
                                  description: |-
                                    IdleSince is when the pod last used the device. It is set only once the pod
                                    has been idle for as long as the agent's --idle-after.
                                  format: date-time
                                  type: string
                                memory:
                                  allOf:
                                  - pattern: ^(\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))(([KMGTPE]i)|[numkMGTPE]|([eE](\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))))?$
                                  - pattern: ^[0-9]{1,19}([KMGTPE]i|[kMGTPE])?$
                                  anyOf:
                                  - type: integer
                                  - type: string
                                  description: Memory is that claim's share of the
                                    device.
                                  x-kubernetes-int-or-string: true
                                name:
                                  type: string
                                namespace:
                                  type: string
                                replicas:
                                  description: Replicas is how many replicas of the
                                    device the pod holds.
                                  format: int32
                                  type: integer
                                uid:
                                  description: UID is empty while the agent knows
                                    the pod only from the kubelet.
                                  type: string
                              required:
                              - name
                              - namespace
                              type: object
                            type: array
                            x-kubernetes-list-type: atomic
                          profile:
                            description: Profile is NVIDIA's name, such as 3g.40gb.
                            type: string
                          replicas:
                            description: Replicas is how many times a device that
                              is time-sliced, or shared by MPS, is offered.
                            format: int32
                            type: integer
                          resource:
                            description: |-
                              Resource is the name under which the device plugin offers the device.
                              It is empty if the plugin does not offer it, as on a DRA node.
                            type: string
                          size:
                            description: Size is how many it takes.
                            format: int32
                            type: integer
                          start:
                            description: Start is the first of the GPU's memory slices
                              that the device takes.
                            format: int32
                            type: integer
                          uuid:
                            description: UUID is empty for a GPU that has never answered.
                            type: string
                        required:
                        - profile
                        - size
                        - start
                        type: object
                      maxItems: 16
                      type: array
                      x-kubernetes-list-type: atomic
                    migEnabled:
                      description: MIGEnabled is set while the GPU is in MIG mode.
                      type: boolean
                    numaNode:
                      format: int32
                      type: integer
                    pciAddress:
                      type: string
                    product:
                      description: Product is empty for a GPU that has never answered.
                      type: string
                    replicas:
                      description: Replicas is how many times a device that is time-sliced,
                        or shared by MPS, is offered.
                      format: int32
                      type: integer
                    reservedMemory:
                      allOf:
                      - pattern: ^(\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))(([KMGTPE]i)|[numkMGTPE]|([eE](\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))))?$
                      - pattern: ^[0-9]{1,19}([KMGTPE]i|[kMGTPE])?$
                      anyOf:
                      - type: integer
                      - type: string
                      description: ReservedMemory is the part of Memory that the driver
                        keeps for itself.
                      x-kubernetes-int-or-string: true
                    resource:
                      description: |-
                        Resource is the name under which the device plugin offers the device.
                        It is empty if the plugin does not offer it, as on a DRA node.
                      type: string
                    usedOutsideKubernetes:
                      description: |-
                        UsedOutsideKubernetes is set while a process that is in no pod uses the GPU.
                        Such a GPU is handed out last.
                      type: boolean
                    uuid:
                      description: UUID is empty for a GPU that has never answered.
                      type: string
                  required:
                  - index
                  type: object
                maxItems: 128
                type: array
                x-kubernetes-list-type: atomic
              mode:
                description: Mode is the agent that owns the node's GPUs.
                enum:
                - device-plugin
                - dra
                type: string
              sharedPolicy:
                description: SharedPolicy is how the device plugin picks among replicas.
                enum:
                - distributed
                - packed
                type: string
              singleReplica:
                description: SingleReplica is set if the device plugin fails a container
                  that asks for several replicas.
                type: boolean
              summary:
                description: Summary counts a node's physical GPUs.
                properties:
                  free:
                    description: |-
                      Free counts the GPUs that a new pod could get: healthy, offered, not divided
                      into MIG devices, and with no part held.
                    format: int32
                    type: integer
                  healthy:
                    description: Healthy counts the GPUs that have no fault and are
                      not cordoned.
                    format: int32
                    type: integer
                  model:
                    description: Model lists the node's GPU products.
                    type: string
                  total:
                    format: int32
                    type: integer
                required:
                - free
                - healthy
                - total
                type: object
            type: object
        type: object
    served: true
    storage: true
    subresources:
      status: {}
