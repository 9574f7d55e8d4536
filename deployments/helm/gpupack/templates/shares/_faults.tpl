{{/*
The CEL variables that find what cannot be honoured. Each is a list of messages, with an empty one for what is
right. `fault` is the first, and the mutating policy leaves a pod with one as it is, for the validating policy to refuse.
*/}}
{{- define "gpupack.shares.faults" -}}
{{- $mps := include "gpupack.draDriver.mps" . -}}
- name: badLimits
  expression: >-
    variables.limits.transformList(i, limit,
      !(limit[?'gpupack.io/gpu-memory'].orValue(1048576.0) >= 1048576.0 && limit[?'gpupack.io/gpu-memory'].orValue(0.0) < 1e13) ?
        'the limit gpupack.io/gpu-memory is in bytes, and must be from 1Mi to 9Ti: write it with a unit, as in 10Gi' :
      {{- if not $mps }}
      'gpupack.io/gpu-compute' in limit ?
        'the limit gpupack.io/gpu-compute needs MPS: remove it, or have the chart value draDriver.mps turned on' :
      {{- end }}
      !(limit[?'gpupack.io/gpu-compute'].orValue(1.0) >= 1.0 && limit[?'gpupack.io/gpu-compute'].orValue(0.0) <= 3200.0) ?
        'the limit gpupack.io/gpu-compute is a percentage, and must be from 1 to 100' :
      'nvidia.com/priority' in limit ?
        'the limit nvidia.com/priority is not supported, as nothing pauses a neighbour: remove it, and use priorityClassName' :
      variables.wholeGPUs[i] > 0.0 && ('gpupack.io/gpu-memory' in limit || 'gpupack.io/gpu-compute' in limit) ?
        'gpupack.io/gpu-memory and gpupack.io/gpu-compute ask for a share, and nvidia.com/gpu for whole GPUs: remove nvidia.com/gpu' :
      variables.kaiKey[i] != '' && (variables.usesHAMi[i] || variables.wholeGPUs[i] > 0.0) ?
        'the annotation ' + variables.kaiKey[i] + ' asks for a share, so remove the limits on nvidia.com/gpu, gpumem and gpucores' :
      !variables.usesHAMi[i] ? '' :
      'gpupack.io/gpu-memory' in limit || 'gpupack.io/gpu-compute' in limit ?
        'nvidia.com/gpumem, gpumem-percentage and gpucores cannot be mixed with gpupack.io/gpu-memory and gpu-compute: use only the latter' :
      limit[?'nvidia.com/gpu'].orValue(1.0) < 1.0 || variables.wholeGPUs[i] > 32.0 ?
        'the limit nvidia.com/gpu is the number of GPUs to share, and must be from 1 to 32' :
      limit[?'nvidia.com/gpumem'].orValue(1.0) < 1.0 || limit[?'nvidia.com/gpumem'].orValue(1.0) >= 1048576.0 ?
        'the limit nvidia.com/gpumem is a number of MiB, and must be from 1 to 1048575: write 10240 for 10Gi' :
      limit[?'nvidia.com/gpumem-percentage'].orValue(1.0) < 1.0 || limit[?'nvidia.com/gpumem-percentage'].orValue(1.0) > 100.0 ?
        'the limit nvidia.com/gpumem-percentage must be from 1 to 100' :
      limit[?'nvidia.com/gpucores'].orValue(0.0) < 0.0 || limit[?'nvidia.com/gpucores'].orValue(0.0) > 100.0 ?
        'the limit nvidia.com/gpucores is a percentage, and must be from 0 to 100' :
      {{- /* Kubernetes refuses these, but only if they are still there. */}}
      limit.exists(name, limit[name] < 1e15 && limit[name] != double(int(limit[name]))) ? 'its limits must be whole numbers' : '')
{{- /* These do not repeat a value, as a message must be one line. */}}
- name: badAnnotations
  expression: >-
    variables.annotation.transformList(key, text,
      key == 'gpu-fraction' && !(text.matches('^([0-9]{1,9}[.]?|[0-9]{0,9}[.][0-9]{1,20})$') &&
          double(text) >= 0.000001 && double(text) <= 1.0) ?
        'gpu-fraction must be a number above 0 and at most 1, such as "0.25"' :
      key == 'gpu-memory' && !text.matches('^[1-9][0-9]{0,5}$') ?
        'gpu-memory must be a number of MiB from 1 to 999999: write "10240" for 10Gi' :
      key == 'gpu-fraction-num-devices' && !text.matches('^([1-9]|[12][0-9]|3[012])$') ?
        'gpu-fraction-num-devices must be a number from 1 to 32' :
      key == 'gpu-fraction-num-devices' && !variables.asks ?
        'gpu-fraction-num-devices needs gpu-fraction or gpu-memory beside it' :
      key == 'gpu-fraction-container-name' && !variables.containers.exists(container, container.name == text) ?
        'gpu-fraction-container-name must name one of the containers' :
      key.startsWith('nvidia.com/container.') && !variables.containers.exists(container,
          key.startsWith('nvidia.com/container.' + string(container.name) + '.')) ?
        key + ' must name one of the containers' :
      key.matches('^nvidia[.]com/container[.][^.]+[.]gpu-memory[.](request|limit)$') ? (
        text.matches('^[0-9]{1,13}([.][0-9]{1,9})?([KMGT]i|[kMGT])?$') && !quantity(text).isLessThan(quantity('1Mi')) &&
          quantity(text).isLessThan(quantity('1Ti')) ? '' : key + ' must be at least 1Mi and less than 1Ti, as in 10Gi') :
      key.matches('^nvidia[.]com/container[.][^.]+[.]gpu-compute[.]mode$') ? (
        text in ['time-slicing', 'sm-sharing'] ? '' : key + ' must be time-slicing or sm-sharing') :
      key.startsWith('nvidia.com/container.') ?
        key + ' is not supported: ask with gpu-memory.request, and choose GPUs with nvidia.com/use-gpuuuid' :
      key in variables.selectionKeys && (size(text) > 2048 || !text.matches('^[-0-9a-zA-Z_.,/() \\n]*$')) ?
        key + ' must be a list of names with commas between them, of at most 2048 characters' :
      key == 'hami.io/gpu-scheduler-policy' && !(text in ['', 'binpack', 'spread', 'topology-aware']) ?
        key + ' must be binpack, spread or topology-aware: for a GPU of its own, ask for nvidia.com/gpu alone' :
      key == 'nvidia.com/vgpu-mode' && !text.contains('hami-core') && !text.contains('mps') ?
        key + ' must be hami-core or mps: for a MIG device, use a claim on mig.nvidia.com' : '')
- name: badValues
  expression: >-
    variables.badLimits.transformList(i, message, message != '', 'container ' + string(variables.containers[i].name) + ': ' + message) +
    variables.badAnnotations.filter(message, message != '').map(message, 'the annotation ' + message)
{{- /* The annotation by which each container asks for MPS. */}}
- name: mpsKey
  expression: >-
    variables.containers.map(container,
      variables.annotation[?'mps'].orValue('') == 'true' ? 'mps' :
      !variables.annotation[?'nvidia.com/vgpu-mode'].orValue('hami-core').contains('hami-core') ? 'nvidia.com/vgpu-mode' :
      ['nvidia.com/container.' + string(container.name) + '.gpu-compute.mode']
        .filter(key, variables.annotation[?key].orValue('') == 'sm-sharing')[?0].orValue(''))
- name: conflicts
  expression: >-
    variables.limits.transformList(i, limit,
      variables.kaiKeys[i].exists(key, key != variables.kaiKey[i] && variables.kaiKey[i] in variables.kaiPodKeys) ?
        'the annotations ' + variables.kaiKeys[i].join(' and ') + ' both give its share: keep one' :
      size(variables.kaiKeys[i]) > 1 &&
          quantity(variables.annotation[variables.kaiKeys[i][1]]).isGreaterThan(quantity(variables.annotation[variables.kaiKey[i]])) ?
        'the annotation ' + variables.kaiKeys[i][1] + ' is above its limit' :
      variables.kaiKey[i] != '' && 'gpupack.io/gpu-memory' in limit &&
          int(limit['gpupack.io/gpu-memory']) != variables.counts[i] * variables.mebibytes[i] * 1048576 ?
        'the annotation ' + variables.kaiKey[i] + ' and the limit gpupack.io/gpu-memory both give its share: keep one' :
      variables.templates[i] == '' ? (
        'gpupack.io/gpu-compute' in limit ? 'the limit gpupack.io/gpu-compute needs the limit gpupack.io/gpu-memory beside it' :
        variables.currentTemplates[i] != '' ? 'it names the claim of a share: give it the limit gpupack.io/gpu-memory instead' : '') :
      variables.computes[i] > 100 ? 'the limit gpupack.io/gpu-compute is a percentage, and must be from 1 to 100' :
      variables.counts[i] > 32 || variables.bytes[i] > 0 && variables.bytes[i] < 1048576 ?
        'it names the claim of a share of too many GPUs: remove the claim, and keep the limit gpupack.io/gpu-memory' :
      variables.mpsKey[i] != '' {{- if $mps }} && variables.computes[i] == 0 {{- end }} ?
        'the annotation ' + variables.mpsKey[i] + ' asks for MPS, which needs the chart value draDriver.mps, and a part of the ' +
        'compute in the limit gpupack.io/gpu-compute or nvidia.com/gpucores' :
      i in variables.borrowers && (variables.counts[i] != variables.counts[variables.lender] ||
          variables.counted.exists(j, j != variables.lender && !(j in variables.borrowers)) &&
          (variables.bytes[i] > variables.bytes[variables.lender] || variables.computes[i] > variables.computes[variables.lender])) ?
        'as an init container it uses the share of ' + string(variables.containers[variables.lender].name) +
        ', so give that as much gpupack.io/gpu-memory and gpu-compute, on as many GPUs' : '')
- name: fault
  expression: >-
    !variables.isOurs ? (!variables.usesOurNames ? '' :
      'only gpupack\'s scheduler serves gpupack.io/gpu-memory: set schedulerName to gpupack, or have yours listed in the chart value scheduler.aliases') :
    size(variables.badValues) > 0 ? variables.badValues.min() :
    variables.conflicts.transformList(i, message, message != '', 'container ' + string(variables.containers[i].name) + ': ' + message)[?0].orValue(
      variables.asks && object.spec.?nodeName.orValue('') != '' ?
        'a share of a GPU is given by the scheduler, which spec.nodeName bypasses: use a nodeSelector on kubernetes.io/hostname' :
      variables.shareClaims.exists(claim, !variables.containers.exists(container,
          container.?resources.?claims.orValue([]).exists(use, use.name == claim.name && !has(use.request)))) ?
        'spec.resourceClaims names a template gpupack-share-*: give a container the limit gpupack.io/gpu-memory instead' :
      variables.asks || !variables.mpsKey.exists(key, key == 'nvidia.com/vgpu-mode') ? '' :
        'the annotation nvidia.com/vgpu-mode asks for MPS, which needs the limit nvidia.com/gpucores')
{{- end }}
