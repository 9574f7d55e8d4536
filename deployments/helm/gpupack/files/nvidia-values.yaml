# The values of NVIDIA's device plugin and DRA driver charts that values.yaml does
# not have. The templates, the schema and docs/reference/nvidia-values.md all
# follow this file. A value that is empty, or one of `except`, counts as unset.

# The maps of the values that NVIDIA's charts have too. They ignored unknown keys in these.
sections: [image, config, cdi, gfd, devicePlugin, mps, serviceAccount, kubeletPlugin, kubeletPlugin.containers, kubeletPlugin.containers.gpus]

working:
- {name: devicePlugin.resources, type: resources, note: "Replaces `resources` for the device plugin."}
- {name: devicePlugin.containers.main.env, type: env, note: "Added to `env` for the device plugin. `NVIDIA_VISIBLE_DEVICES` stays `void`."}
- {name: noTimestamp, type: switch, note: "The same as `gfd.noTimestamp`."}
- {name: nvidiaCDIHookPath, type: path, note: "The same as `cdi.nvidiaHookPath`."}
- {name: featureGates.MPSSupport, type: switch, note: "Turns on `draDriver.mps`."}
- {name: consumableShares, type: shareMode, note: "The same as `draDriver.consumableShares`, which it outranks. `disabled` turns off `draDriver.memoryShares`."}
- {name: kubeletPlugin.nodeSelector, type: labels, note: "Added to `nodeSelector` for the DRA driver."}
- {name: kubeletPlugin.podAnnotations, type: labels, note: "Added to `podAnnotations` for the DRA driver."}
- {name: kubeletPlugin.containers.gpus.env, type: env, note: "Added to `env` for the DRA driver."}
- {name: kubeletPlugin.affinity, type: affinity, note: "Replaces `affinity` for the DRA driver."}
- {name: kubeletPlugin.tolerations, type: tolerations, note: "Replaces `tolerations` for the DRA driver."}
- {name: kubeletPlugin.priorityClassName, type: name, note: "Replaces `priorityClassName` for the DRA driver."}
- {name: kubeletPlugin.containers.gpus.resources, type: resources, note: "Replaces `resources` for the DRA driver."}

ignored:
- {name: allowDefaultNamespace, except: ["false"], note: Any namespace will do.}
- {name: selectorLabelsOverride, note: "The selectors are fixed. Add labels with `podLabels`."}
- {name: componentSelectorLabels, note: The selectors always name the component.}
- {name: legacyDaemonsetAPI, except: ["false"], note: DaemonSets are always apps/v1.}
- {name: nvidiaDriverCapabilities, note: The agents load NVML from the driver's root.}
- {name: configManager, note: "The agents follow their config themselves, with no sidecar."}
- {name: sleepInterval, note: Labels follow every change.}
- {name: gfd.sleepInterval, note: Labels follow every change.}
- {name: gfd.nameOverride, note: Labelling has no pod of its own.}
- {name: gfd.namespaceOverride, note: Labelling has no pod of its own.}
- {name: gfd.securityContext, note: Labelling has no pod of its own.}
- {name: gfd.resources, note: Labelling has no pod of its own.}
- {name: gfd.enableHostNetwork, except: ["false"], note: Labelling has no pod of its own.}
- {name: nfd, note: Node Feature Discovery is neither needed nor installed.}
- {name: gpuResourcesEnabledOverride, except: ["false"], note: The two agents never serve one node.}
- {name: webhook, note: A claim's config is checked when it is prepared.}
- {name: controller, note: There is no ComputeDomain controller.}
- {name: resources.computeDomains.imex, note: There are no ComputeDomains.}
- {name: kubeletPlugin.containers.computeDomains, note: There are no ComputeDomains.}
- {name: kubeletPlugin.containers.init, note: The DRA driver waits for the GPU driver itself.}
- {name: kubeletPlugin.containers.gpus.securityContext, note: "The DRA driver is privileged. Add to that with `securityContext`."}
- {name: kubeletPlugin.containers.gpus.healthcheckPort, note: "Probes are served on `metricsPort`."}
- {name: kubeletPlugin.containers.gpus.deviceEnumerationRetrySteps, note: The DRA driver waits for the GPUs as long as it takes.}
- {name: kubeletPlugin.containers.gpus.deviceEnumerationRetryMaxInterval, note: The DRA driver waits for the GPUs as long as it takes.}
- {name: kubeletPlugin.metrics, note: "Metrics are served on `metricsPort`."}
- {name: kubeletPlugin.updateStrategy, note: "The DRA driver follows `draDriver.updateStrategy`."}
- {name: featureGates.NVMLDeviceHealthCheck, note: Health is always checked.}
- {name: featureGates.TimeSlicingSettings, note: The strategy TimeSlicing and its intervals are always accepted.}
- {name: featureGates.ConsumableShares, note: "Memory shares follow `draDriver.memoryShares`."}
- {name: featureGates.ContextualLogging, note: "Logging is set by flags in `extraArgs`."}
- {name: featureGates.LoggingAlphaOptions, note: "Logging is set by flags in `extraArgs`."}
- {name: featureGates.LoggingBetaOptions, note: "Logging is set by flags in `extraArgs`."}
- {name: featureGates.IMEXDaemonsWithDNSNames, note: There are no ComputeDomains.}
- {name: featureGates.ComputeDomainCliques, note: There are no ComputeDomains.}
- {name: featureGates.CrashOnNVLinkFabricErrors, note: There are no ComputeDomains.}
- {name: featureGates.HostManagedIMEXDaemon, note: There are no ComputeDomains.}

refused:
- {name: deviceDiscoveryStrategy, except: [auto, nvml], note: "gpupack does not support Tegra or vGPU. Use auto or nvml."}
- {name: resources.computeDomains.enabled, except: ["false"], note: "gpupack does not support ComputeDomains. Leave them to NVIDIA's chart, with its `resources.gpus.enabled` off."}
- {name: resources.gpus.enabled, except: ["true"], note: "Turn off `draDriver.enabled` instead."}
- {name: featureGates.DynamicMIG, except: ["false"], note: "Turn on `draDriver.dynamicMIG` instead."}
- {name: featureGates.PassthroughSupport, except: ["false"], note: gpupack does not support VFIO passthrough.}
- {name: featureGates.DeviceMetadata, except: ["false"], note: gpupack does not support VFIO passthrough.}
- {name: featureGates.FabricManagerPartitioning, except: ["false"], note: gpupack does not support Fabric Manager partitions.}
- {name: featureGates.DRAListTypeAttributes, except: ["false"], note: gpupack publishes no list attributes.}
- {name: resourceApiVersion, except: [resource.k8s.io/v1], note: gpupack uses only resource.k8s.io/v1.}
- {name: namespace, except: ["false"], note: "NVIDIA's chart refuses it too. Give Helm `--namespace`."}
- {name: maskNvidiaDriverParams, except: ["false"], note: "To keep GPUs from Kubernetes, list them under `hide` in a config file."}
- {name: altProcDevices, note: "For GPUs that are not there, use `simulate`."}
- {name: serviceAccount.create, except: ["true"], note: Each component has a service account of its own.}
- {name: serviceAccount.name, note: Each component has a service account of its own.}
- {name: serviceAccount.annotations, note: The service accounts take no annotations.}
- {name: kubeletPlugin.podSecurityContext, note: "Set `podSecurityContext` instead."}
- {name: kubeletPlugin.networkPolicy.enabled, except: ["false"], note: The chart has no NetworkPolicy.}
- {name: kubeletPlugin.kubeletPluginsDirectoryPath, except: [/var/lib/kubelet/plugins], note: "Set `kubeletRoot` instead."}
- {name: kubeletPlugin.kubeletRegistrarDirectoryPath, except: [/var/lib/kubelet/plugins_registry], note: "Set `kubeletRoot` instead."}

# Keys that people put in these charts' values, where they never had an effect.
# Any other unknown key is looked up among the values and the config file's keys.
stray:
- {names: [mig], note: "The GPU Operator's `mig.strategy` is `migStrategy` here."}
- names: [driver, toolkit, operator, validator, migManager, dcgm, dcgmExporter, nodeStatusExporter, vgpuManager, sandboxWorkloads]
  note: It belongs in the GPU Operator's release.
- {names: [daemonsets], note: "The GPU Operator's settings under it, such as `tolerations`, are top-level values here."}
- {names: [gds, gdrcopy], note: "Set `gdsEnabled` or `gdrcopyEnabled`."}
- {names: [cdi.enabled, cdi.default], note: "`deviceListStrategy` chooses CDI, and does by default."}
- {names: [passDeviceSpecs], note: "Set `compatWithCPUManager`."}
- {names: [config.data], note: "The files belong at `config.map`."}
- {names: [args, devicePlugin.args], note: "Flags belong at `extraArgs`."}
