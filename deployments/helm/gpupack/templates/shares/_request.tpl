{{/*
The CEL variables that read what a pod asks for, and name the templates that give it. The mutating policy
applies them, and the validating policy checks by them that it has. They give the same result for a pod that
has already been translated, as one that is reinvoked or copied has.

A variable with a plural name and no other remark has an item for each container, init containers first.
Variables are evaluated only when used, so those that parse text may count on it having passed `badValues`.
*/}}
{{- define "gpupack.shares.variables" -}}
{{- $mps := include "gpupack.draDriver.mps" . }}
- name: initCount
  expression: size(object.spec.?initContainers.orValue([]))
- name: containers
  expression: dyn(object.spec.?initContainers.orValue([]) + object.spec.containers)
- name: limits
  expression: >-
    variables.containers.map(container, container.?resources.?limits.orValue({}).transformMap(name, amount,
      name.startsWith('nvidia.com/') || name.startsWith('gpupack.io/'), quantity(string(amount)).asApproximateFloat()))
{{- /* The pod's annotations that may be HAMi's or KAI's. */}}
- name: annotation
  expression: >-
    object.metadata.?annotations.orValue({}).transformMap(key, text,
      key.matches('^(nvidia[.]com/|hami[.]io/|gpu-|mps$)'), string(text))
{{- /* The pod's claims from an earlier translation. */}}
- name: shareClaims
  expression: >-
    dyn(object.spec.?resourceClaims.orValue([]).filter(claim,
      claim.?resourceClaimTemplateName.orValue('').startsWith('gpupack-share-')))
- name: currentTemplates
  expression: >-
    variables.containers.map(container, variables.shareClaims.filter(claim,
      container.?resources.?claims.orValue([]).exists(use, use.name == claim.name && !has(use.request)))
      .map(claim, string(claim.resourceClaimTemplateName)).join(' '))

{{- /* Whose pod it is. A HAMi or KAI that still runs keeps its own. */}}
- name: usesOurNames
  expression: >-
    size(variables.shareClaims) > 0 ||
    variables.limits.exists(limit, 'gpupack.io/gpu-memory' in limit || 'gpupack.io/gpu-compute' in limit)
{{- /* This repeats the routing policy's selectors, as the order of policies is not defined. */}}
- name: isRouted
  expression: >-
    {{- if include "gpupack.scheduler.routingAPI" . }}
    {{- with .Values.scheduler.routing.namespaces }}
    request.namespace in {{ toJson (toStrings .) }} &&
    {{- end }}
    object.metadata.?labels[?'gpupack.io/routing'].orValue('') != 'disabled' &&
    namespaceObject.metadata.?labels[?'gpupack.io/routing'].orValue('') != 'disabled'
    {{- else }}
    false
    {{- end }}
- name: isOurs
  expression: >-
    object.spec.schedulerName in {{ include "gpupack.shares.schedulerNames" . }} ||
    object.spec.schedulerName == 'default-scheduler' && (variables.usesOurNames || variables.isRouted)

{{- /* HAMi. Its annotations also apply to a plain nvidia.com/gpu. */}}
- name: selectionKeys
  expression: "['nvidia.com/use-gpuuuid', 'nvidia.com/nouse-gpuuuid', 'nvidia.com/use-gputype', 'nvidia.com/nouse-gputype']"
- name: selection
  expression: variables.selectionKeys.map(key, variables.annotation[?key].orValue('')).join(';')
- name: selects
  expression: variables.selection.matches('[^,; \\n]')
- name: bindsNUMA
  expression: variables.annotation[?'nvidia.com/numa-bind'].orValue('') in ['1', 't', 'T', 'true', 'True', 'TRUE']
- name: wholeGPUs
  expression: variables.limits.map(limit, limit[?'nvidia.com/gpu'].orValue(0.0))
- name: usesHAMi
  expression: >-
    variables.limits.transformList(i, limit,
      ['nvidia.com/gpumem', 'nvidia.com/gpumem-percentage', 'nvidia.com/gpucores'].exists(name, name in limit) ||
      variables.wholeGPUs[i] > 0.0 && variables.selects || variables.wholeGPUs[i] > 1.0 && variables.bindsNUMA)

{{- /* KAI. A container's share is its highest memory annotation, since a share cannot grow. */}}
- name: kaiContainer
  expression: variables.annotation[?'gpu-fraction-container-name'].orValue(string(object.spec.containers[0].name))
- name: kaiPodKeys
  expression: "['gpu-fraction', 'gpu-memory'].filter(key, key in variables.annotation)"
- name: kaiKeys
  expression: >-
    variables.containers.map(container, (container.name == variables.kaiContainer ? variables.kaiPodKeys : []) +
      ['limit', 'request'].map(end, 'nvidia.com/container.' + string(container.name) + '.gpu-memory.' + end)
        .filter(key, key in variables.annotation))
- name: kaiKey
  expression: variables.kaiKeys.map(keys, keys[?0].orValue(''))

- name: asks
  expression: >-
    variables.usesOurNames || true in variables.usesHAMi || size(variables.kaiPodKeys) > 0 ||
    variables.kaiKey.exists(key, key != '')

{{- /* What each container asks for. Its template keeps what the removal of HAMi's limits would lose. */}}
- name: counts
  expression: >-
    variables.limits.transformList(i, limit,
      variables.usesHAMi[i] ? int(limit[?'nvidia.com/gpu'].orValue(1.0)) :
      variables.kaiKey[i] != '' ? int(variables.annotation[?'gpu-fraction-num-devices'].orValue('1')) :
      int(variables.currentTemplates[i].findAll('-x[1-9][0-9]?')[?0].orValue('-x1').substring(2)))
{{- /* To HAMi, all of a GPU's cores means the GPU alone. */}}
- name: isExclusive
  expression: variables.limits.map(limit, limit[?'nvidia.com/gpucores'].orValue(0.0) == 100.0)
- name: bytes
  expression: >-
    variables.limits.transformList(i, limit,
      variables.isExclusive[i] || variables.kaiKey[i] == 'gpu-fraction' ? 0 :
      variables.usesHAMi[i] ? int(limit[?'nvidia.com/gpumem'].orValue(0.0)) * 1048576 :
      variables.kaiKey[i] == 'gpu-memory' ? int(variables.annotation['gpu-memory']) * 1048576 :
      variables.kaiKey[i] != '' ? int(quantity(variables.annotation[variables.kaiKey[i]]).asApproximateFloat()) :
      int(limit[?'gpupack.io/gpu-memory'].orValue(0.0)) / variables.counts[i])
- name: mebibytes
  expression: variables.bytes.map(bytes, (bytes + 1048575) / 1048576)
- name: millionths
  expression: >-
    variables.limits.transformList(i, limit,
      variables.bytes[i] > 0 ? 0 :
      variables.isExclusive[i] || variables.currentTemplates[i].startsWith('gpupack-share-whole') &&
        !variables.usesHAMi[i] && variables.kaiKey[i] == '' ? 1000000 :
      variables.usesHAMi[i] ? int(limit[?'nvidia.com/gpumem-percentage'].orValue(100.0)) * 10000 :
      variables.kaiKey[i] != '' ? int(double(variables.annotation['gpu-fraction']) * 1000000.0 + 0.001) :
      int(variables.currentTemplates[i].findAll('[0-9]{1,6}ppm')[?0].orValue('0').replace('ppm', '')))
- name: computes
  expression: >-
    variables.limits.transformList(i, limit,
      variables.usesHAMi[i] ? int(limit[?'nvidia.com/gpucores'].orValue(0.0)) % 100 :
      {{- if $mps }}
      (int(limit[?'gpupack.io/gpu-compute'].orValue(0.0)) + variables.counts[i] - 1) / variables.counts[i])
      {{- else }}
      int(variables.currentTemplates[i].findAll('-compute[0-9]{1,2}')[?0].orValue('-compute0').substring(8)))
      {{- end }}

{{- /*
A claim lasts as long as its pod, but a quota counts an init container only where it needs more than what follows
it. So init containers borrow the largest share that starts after them, which grows to fit them. These lists have
the indexes of containers.
*/}}
- name: counted
  expression: variables.bytes.transformList(i, bytes, bytes > 0, i)
- name: borrowers
  expression: variables.counted.filter(i, i < variables.initCount && !has(variables.containers[i].restartPolicy))
- name: later
  expression: variables.counted.filter(i, variables.borrowers.all(borrower, i > borrower))
- name: lender
  expression: >-
    variables.later.filter(i, variables.later.all(other, variables.bytes[i] >= variables.bytes[other]))[?0]
      .orValue(variables.borrowers[?(size(variables.borrowers) - 1)].orValue(-1))
- name: owners
  expression: >-
    variables.bytes.transformList(i, bytes,
      (bytes > 0 || variables.millionths[i] > 0) && (i == variables.lender || !(i in variables.borrowers)), i)
{{- /* For each container, those that use the same claim. */}}
- name: sharers
  expression: >-
    variables.bytes.transformList(i, bytes,
      i in variables.borrowers || i == variables.lender ? variables.borrowers + [variables.lender] : [i])

{{- /* workload.ParseShare reads these names, and internal/shares repeats the checksum. */}}
- name: checksum
  expression: >-
    variables.selection.split('').transformList(i, character, (i * 128 + 2 +
      '0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ-_.,;/() \n'.indexOf(character)) * 2654435761 % 2147483647)
      .map(mixed, mixed * mixed % 1000000000039).sum()
- name: templates
  expression: >-
    variables.sharers.transformList(i, sharers, variables.bytes[i] == 0 && variables.millionths[i] == 0 ? '' :
      'gpupack-share-' +
      (variables.bytes[i] > 0 ? string(sharers.map(j, variables.mebibytes[j]).max()) + 'mi' :
        variables.millionths[i] < 1000000 ? string(variables.millionths[i]) + 'ppm' : 'whole') +
      (variables.counts[i] > 1 ? '-x' + string(variables.counts[i]) : '') +
      (sharers.exists(j, variables.computes[j] > 0) ? '-compute' + string(sharers.map(j, variables.computes[j]).max()) : '') +
      (variables.counts[i] > 1 && variables.bindsNUMA ? '-numa' : '') +
      (variables.selects ? '-on' + string(variables.checksum) : ''))

{{ include "gpupack.shares.faults" . }}
{{- end }}
