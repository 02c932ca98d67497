{{/*
CEL that holds if a part of a pod template is this value, but for what the API server fills in.
It takes the part in CEL, the value, and the name of its field. Each line begins with &&.
*/}}
{{- define "sameAs" -}}
{{- $at := index . 0 }}{{ $value := index . 1 }}{{ $field := index . 2 }}
{{- if kindIs "map" $value }}
&& {{ $at }}.all(k, k in {{ keys $value | sortAlpha | toJson }} || (k in variables.defaults && {{ $at }}[k] in variables.defaults[k]))
  {{- range $key, $part := $value }}
    {{- $below := printf "%s[%s]" $at (toJson $key) }}
    {{- if has $field (list "requests" "limits" "overhead") }}
&& {{ toJson $key }} in {{ $at }}{{ include "sameAs" (list $below $part "quantity") }}
    {{- else if kindIs "invalid" $part }}
&& !({{ toJson $key }} in {{ $at }})
    {{- else if or $part (has $key (list "automountServiceAccountToken" "allowPrivilegeEscalation" "enableServiceLinks" "hostUsers")) }}
&& {{ toJson $key }} in {{ $at }}{{ include "sameAs" (list $below $part $key) }}
    {{- else }}
      {{- /* The API server leaves out most fields that are false, 0 or empty. For the four above that would mean true. */}}
&& (!({{ toJson $key }} in {{ $at }}) || {{ $below }} == {{ toJson $part }})
    {{- end }}
  {{- end }}
{{- else if kindIs "slice" $value }}
&& size({{ $at }}) == {{ len $value }}
  {{- range $index, $part := $value }}{{ include "sameAs" (list (printf "%s[%d]" $at $index) $part "") }}{{ end }}
{{- else if has $field (list "quantity" "sizeLimit" "divisor") }}
&& quantity({{ $at }}).compareTo(quantity({{ toJson $value | trimAll "\"" | toJson }})) == 0
{{- else }}
&& {{ $at }} == {{ toJson $value }}
{{- end }}
{{- end }}
