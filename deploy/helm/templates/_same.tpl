{{/*
CEL that holds if a part of a pod template is this value, but for what the API server fills in.
It takes the part as an optional in CEL, the value, and the name of its field. Each line begins with &&.
*/}}
{{- define "sameAs" -}}
{{- $at := index . 0 }}{{ $value := index . 1 }}{{ $field := index . 2 }}
{{- if has $field (list "requests" "limits" "overhead") }}
&& size({{ $at }}.orValue({})) == {{ len $value }}
  {{- range $key, $amount := $value }}{{ include "sameAs" (list (printf "%s[?%s]" $at (toJson $key)) $amount "quantity") }}{{ end }}
{{- else if kindIs "map" $value }}
&& {{ $at }}.orValue({}).all(k, k in {{ keys $value | sortAlpha | toJson }} || variables.defaults[?k].orValue([]).exists(v, v == {{ $at }}.value()[k]))
  {{- range $key, $part := $value }}{{ include "sameAs" (list (printf "%s[?%s]" $at (toJson $key)) $part $key) }}{{ end }}
{{- else if kindIs "slice" $value }}
&& size({{ $at }}.orValue([])) == {{ len $value }}
  {{- range $index, $part := $value }}{{ include "sameAs" (list (printf "%s[?%d]" $at $index) $part "") }}{{ end }}
{{- else if has $field (list "quantity" "sizeLimit" "divisor") }}
&& quantity({{ $at }}.orValue('0')).compareTo(quantity({{ toJson $value | trimAll "\"" | toJson }})) == 0
{{- else if kindIs "invalid" $value }}
&& !{{ $at }}.hasValue()
{{- else if or $value (has $field (list "automountServiceAccountToken" "allowPrivilegeEscalation" "enableServiceLinks" "hostUsers")) }}
&& {{ $at }}.orValue(null) == {{ toJson $value }}
{{- else }}
  {{- /* The API server leaves out most fields that are false, 0 or empty. For the four above that would mean true. */}}
&& {{ $at }}.orValue({{ toJson $value }}) == {{ toJson $value }}
{{- end }}
{{- end }}
