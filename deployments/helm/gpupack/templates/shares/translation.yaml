{{- include "gpupack.values.tidy" . }}
{{- $apiVersion := include "gpupack.mutatingPolicyAPI" . }}
{{- if and $apiVersion (include "gpupack.shares.enabled" .) }}
{{- $name := include "gpupack.shares.name" . }}
# Gives a claim to each container that asks for a share. The scheduler creates the templates that it names.
apiVersion: {{ $apiVersion }}
kind: MutatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels:
    {{- include "gpupack.shares.labels" . | nindent 4 }}
spec:
  # The validating policy of this name refuses a pod that is left untranslated.
  failurePolicy: Ignore
  # A webhook may add containers or limits later.
  reinvocationPolicy: IfNeeded
  {{- include "gpupack.shares.matchPods" . | nindent 2 }}
  variables:
    {{- include "gpupack.shares.variables" . | nindent 4 }}
    - name: paths
      expression: >-
        variables.containers.transformList(i, container,
          i < variables.initCount ? '/spec/initContainers/' + string(i) : '/spec/containers/' + string(i - variables.initCount))
    # The indexes of the containers that get a share.
    - name: users
      expression: variables.templates.transformList(i, template, template != '', i)
    # HAMi's limits give way to ours, so that one quota counts every share in bytes.
    - name: newLimits
      expression: >-
        variables.bytes.transformList(i, bytes, {
          'gpupack.io/gpu-memory': variables.counts[i] * variables.mebibytes[i],
          'gpupack.io/gpu-compute': {{ if include "gpupack.draDriver.mps" $ }}variables.counts[i] * variables.computes[i]{{ else }}0{{ end }}
        }.transformMap(name, amount, amount > 0 && !(name in variables.limits[i]),
          string(amount) + (name == 'gpupack.io/gpu-memory' ? 'Mi' : '')))
    - name: hamiLimits
      expression: "['nvidia.com/gpu', 'nvidia.com/gpumem', 'nvidia.com/gpumem-percentage', 'nvidia.com/gpucores']"
    - name: resourcePatches
      expression: >-
        variables.users.map(i, {'op': dyn('add'), 'path': dyn(variables.paths[i] + '/resources'), 'value': dyn({
          'limits': dyn(variables.containers[i].?resources.?limits.orValue({}).transformMap(name, amount,
            !(name in variables.hamiLimits), string(amount))),
          'requests': dyn(variables.containers[i].?resources.?requests.orValue({}).transformMap(name, amount,
            !(name in variables.hamiLimits), string(amount))),
          'claims': dyn(variables.containers[i].?resources.?claims.orValue([])
            .filter(use, !variables.shareClaims.exists(claim, claim.name == use.name))
            .map(use, {'name': string(use.name), 'request': string(use.?request.orValue(''))}) +
            [{'name': 'gpupack-share-' + string(variables.owners.indexOf(i in variables.borrowers ? variables.lender : i))}])
        })})
    # Other claims keep their places, before ours.
    - name: claimPatches
      expression: >-
        (has(object.spec.resourceClaims) ? [] : [{'op': dyn('add'), 'path': dyn('/spec/resourceClaims'), 'value': dyn([])}]) +
        object.spec.?resourceClaims.orValue([]).transformList(i, claim,
          variables.shareClaims.exists(ours, ours.name == claim.name), i).transformList(removed, i,
            {'op': dyn('remove'), 'path': dyn('/spec/resourceClaims/' + string(i - removed)), 'value': dyn('')}) +
        variables.owners.transformList(number, i, {'op': dyn('add'), 'path': dyn('/spec/resourceClaims/-'), 'value': dyn({
          'name': 'gpupack-share-' + string(number), 'resourceClaimTemplateName': variables.templates[i]})})
    # KAI tells a container its fraction.
    - name: portionPatches
      expression: >-
        variables.users.filter(i, variables.kaiKey[i] == 'gpu-fraction' &&
          !variables.containers[i].?env.orValue([]).exists(variable, variable.name == 'GPU_PORTION')).map(i,
            has(variables.containers[i].env) ?
            {'op': dyn('add'), 'path': dyn(variables.paths[i] + '/env/0'),
              'value': dyn({'name': 'GPU_PORTION', 'value': variables.annotation['gpu-fraction']})} :
            {'op': dyn('add'), 'path': dyn(variables.paths[i] + '/env'),
              'value': dyn([{'name': 'GPU_PORTION', 'value': variables.annotation['gpu-fraction']}])})
    - name: spreads
      expression: >-
        ['hami.io/node-scheduler-policy', 'hami.io/gpu-scheduler-policy']
          .map(key, variables.annotation[?key].orValue('')).filter(policy, policy != '')[?0].orValue('') == 'spread'
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        # KAI's container is pinned, since a webhook may put another first. Kubernetes copies new limits to requests.
        expression: >-
          !variables.isOurs ? [] :
          [JSONPatch{op: 'replace', path: '/spec/schedulerName', value: 'gpupack'}] +
          (variables.spreads && !('gpupack.io/policy' in object.metadata.annotations) ?
            [JSONPatch{op: 'add', path: '/metadata/annotations/gpupack.io~1policy', value: 'spread'}] : []) +
          (!variables.asks || variables.fault != '' ? [] :
            (variables.resourcePatches + variables.claimPatches + variables.portionPatches).map(patch,
              JSONPatch{op: patch.op, path: patch.path, value: patch.value}) +
            {{- range $name := list "gpu-memory" "gpu-compute" }}
            variables.users.filter(i, 'gpupack.io/{{ $name }}' in variables.newLimits[i]).map(i, JSONPatch{
              op: 'add', path: variables.paths[i] + '/resources/limits/gpupack.io~1{{ $name }}',
              value: variables.newLimits[i]['gpupack.io/{{ $name }}']}) +
            {{- end }}
            (size(variables.kaiPodKeys) == 0 ? [] :
              [JSONPatch{op: 'add', path: '/metadata/annotations/gpu-fraction-container-name', value: variables.kaiContainer}]))
---
apiVersion: {{ $apiVersion }}
kind: MutatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "gpupack.shares.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}
{{- end }}
