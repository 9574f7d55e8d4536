{{/*
Brings every value to the one spelling that the templates expect: "false" to
false, 4090 to "4090", Mixed to mixed. It changes .Values in place. Helm promises
no order of templates, so each of them begins with this.
*/}}
{{- define "gpupack.values.tidy" -}}
{{- range $name, $how := (.Files.Get "files/values-index.json" | fromJson).values }}
{{- $path := splitList "." $name }}
{{- $parent := $.Values }}
{{- range initial $path }}{{ $parent = get $parent . | default dict }}{{ end }}
{{- $key := last $path }}
{{- $value := index $parent $key }}
{{- if kindIs "invalid" $value }}
{{- else if and (eq $how.form "switch") (kindIs "bool" $value) }}
{{- else if has (toJson $value) (list `""` "false" "[]" "{}") }}
{{- $_ := set $parent $key $how.blank }}
{{- else if $how.keywords }}
{{- range $how.keywords }}{{ if eq (lower .) (lower $value) }}{{ $_ := set $parent $key . }}{{ end }}{{ end }}
{{- else if $how.form }}
{{- $_ := include (print "gpupack.values.form." $how.form) $value | fromJsonArray | first | set $parent $key }}
{{- end }}
{{- end }}
{{- end }}

{{/* The forms of hack/values/types.yaml. Each returns its value in a JSON list of one. */}}
{{- define "gpupack.values.form.switch" -}}
{{ has (toString . | lower) (list "true" "yes" "on" "1") | list | toJson }}
{{- end }}

{{- define "gpupack.values.form.text" -}}
{{- /* Helm reads numbers as floats, and would print a long one with an exponent. */ -}}
{{ kindIs "float64" . | ternary (int64 .) . | toString | list | toJson }}
{{- end }}

{{- define "gpupack.values.form.duration" }}{{ include "gpupack.values.form.text" . }}{{ end }}
{{- define "gpupack.values.form.timeout" }}{{ include "gpupack.values.form.text" . }}{{ end }}

{{- define "gpupack.values.form.words" -}}
{{ kindIs "string" . | ternary (toString . | nospace | splitList "," | compact) . | list | toJson }}
{{- end }}

{{- define "gpupack.values.form.switches" -}}
{{- $switches := dict }}
{{- range $key, $value := . }}
{{- $_ := include "gpupack.values.form.switch" $value | fromJsonArray | first | set $switches $key }}
{{- end }}
{{- list $switches | toJson }}
{{- end }}

{{- define "gpupack.values.form.labels" -}}
{{- $labels := dict }}
{{- range $key, $value := . }}
{{- if not (kindIs "invalid" $value) }}
{{- $_ := include "gpupack.values.form.text" $value | fromJsonArray | first | set $labels $key }}
{{- end }}
{{- end }}
{{- list $labels | toJson }}
{{- end }}

{{- define "gpupack.values.form.env" -}}
{{- range . }}
{{- if not (kindIs "invalid" .value) }}
{{- $_ := include "gpupack.values.form.text" .value | fromJsonArray | first | set . "value" }}
{{- end }}
{{- end }}
{{- list . | toJson }}
{{- end }}

{{- define "gpupack.values.form.references" -}}
{{- $references := list }}
{{- range kindIs "string" . | ternary (list .) . }}
{{- $references = append $references (kindIs "string" . | ternary (dict "name" .) .) }}
{{- end }}
{{- list $references | toJson }}
{{- end }}

{{/*
A fault for each unknown key in a section that NVIDIA's charts have too, as a JSON
list. The schema lets these through, since it could not say where they belong.
*/}}
{{- define "gpupack.values.strayKeys" -}}
{{- $index := .Files.Get "files/values-index.json" | fromJson }}
{{- $notes := dict }}
{{- range $entry := (.Files.Get "files/nvidia-values.yaml" | fromYaml).stray }}
{{- range .names }}{{ $_ := set $notes . $entry.note }}{{ end }}
{{- end }}
{{- $faults := list }}
{{- range $section, $known := $index.sections }}
{{- $path := splitList "." $section | compact }}
{{- $values := $.Values }}
{{- range $path }}{{ $values = get $values . | default dict }}{{ end }}
{{- range $key, $value := $values }}
{{- if not (or (has $key $known) (kindIs "invalid" $value)) }}
{{- $name := append $path $key | join "." }}
{{- $advice := get $notes $name | default (include "gpupack.values.home" (dict "index" $index "key" $key "value" $value)) }}
{{- $faults = append $faults (printf "%s: There is no such value. NVIDIA's chart ignored this key too, so it has had no effect. %s"
  (printf "%+q" $name | trimAll `"` | trunc 100) $advice) }}
{{- end }}
{{- end }}
{{- end }}
{{- toJson $faults }}
{{- end }}

{{/* A fault for each duration that the scheduler would not start with, as a JSON list. */}}
{{- define "gpupack.values.badDurations" -}}
{{- $rules := dict
  "duration" (dict "pattern" `^(0|([0-9]{1,6}(\.[0-9]+)?(ms|s|m|h))+)$` "want" "a duration")
  "timeout" (dict "pattern" `^[1-9][0-9]{0,5}(\.[0-9]+)?[smh]([0-9]{1,6}[smh])*$` "want" "a duration of at least 1s") }}
{{- $faults := list }}
{{- range $name, $how := (.Files.Get "files/values-index.json" | fromJson).values }}
{{- with get $rules (default "" $how.form) }}
{{- $value := $.Values }}
{{- range splitList "." $name }}{{ $value = get (default dict $value) . }}{{ end }}
{{- if and $value (not (regexMatch .pattern $value)) }}
{{- $faults = append $faults (printf "%s: %+q is not %s. Use the units s, m and h, as in 90s or 1h30m." $name $value .want) }}
{{- end }}
{{- end }}
{{- end }}
{{- toJson $faults }}
{{- end }}

{{/* Where a stray key belongs. It takes a dict of index, key and value. */}}
{{- define "gpupack.values.home" -}}
{{- $homeKey := regexReplaceAll "[-_.]" (lower .key) "" }}
{{- $places := list }}
{{- with get .index.homes $homeKey }}{{ $places = append $places (printf "at %s" .) }}{{ end }}
{{- with get .index.fileHomes $homeKey }}{{ $places = append $places (printf "in a config file under config.map, as %s" .) }}{{ end }}
{{- $inside := list }}
{{- if and (kindIs "map" .value) (not (hasKey .index.homes $homeKey)) }}
{{- range keys .value | sortAlpha }}
{{- if eq . (get $.index.homes (lower .)) }}{{ $inside = append $inside . }}{{ end }}
{{- end }}
{{- end }}
{{- $advice := list }}
{{- if eq .key (get .index.homes $homeKey) | and (contains "." .key) }}
{{- $advice = list "Its dots must be levels of indentation." }}{{ $places = list }}
{{- else if regexMatch "[^ -~]" .key }}
{{- $advice = list "It has a pasted character, such as a no-break space. Type the line again." }}
{{- end }}
{{- with $places }}{{ $advice = append $advice (printf "It belongs %s." (join ", or " .)) }}{{ end }}
{{- with $inside }}{{ $advice = append $advice (printf "At the top level of the values you can set %s." (join ", " .)) }}{{ end }}
{{- join " " $advice | default "Remove it, or look for its spelling with `helm show values`." }}
{{- end }}
