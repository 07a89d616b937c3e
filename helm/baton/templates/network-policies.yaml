{{- /* (root, components) */ -}}
{{- define "baton.pods" -}}
matchLabels:
  app.kubernetes.io/part-of: baton
  app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
matchExpressions:
  - {key: app.kubernetes.io/component, operator: In, values: {{ rest . | toJson }}}
{{- end -}}

{{- /* (root, name, its pods' components, the components that may reach them, other peers that may) */ -}}
{{- define "baton.policy" -}}
{{- $ := first . -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "baton.metadata" (list $ (index . 1) (print "-" (index . 1))) | nindent 2 }}
spec:
  policyTypes: [Ingress]
  podSelector:
    {{- include "baton.pods" (prepend (index . 2) $) | nindent 4 }}
  ingress:
    - from:
        - podSelector:
            {{- include "baton.pods" (prepend (index . 3) $) | nindent 12 }}
        {{- with last . }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end -}}

{{- $policy := .Values.networkPolicy -}}
{{- if $policy.enabled }}
{{- $nodes := list "head" "worker" "gateway" }}
{{- /* Ray and the workers choose their ports at random. */}}
{{ include "baton.policy" (list . "ray" $nodes $nodes $policy.machines) }}
    {{- with $policy.monitoring }}
    - from:
        {{- toYaml . | nindent 8 }}
      ports: [{port: 8080}]
    {{- end }}
---
{{ include "baton.policy" (list . "gateway" (list "gateway") (list "test") list) }}
      ports: [{port: 50051}, {port: 8000}]
    - ports: [{port: 50051}, {port: 8000}]
      {{- if $policy.clients }}
      from:
        {{- concat $policy.clients $policy.monitoring | toYaml | nindent 8 }}
      {{- end }}
---
{{ include "baton.policy" (list . "store" (list "store") (append $nodes "store") $policy.machines) }}
---
{{- $catalogUsers := int .Values.store.shards | empty | ternary (list "head" "gateway") (list "store") }}
{{ include "baton.policy" (list . "redis" (list "redis") $catalogUsers list) }}
---
{{ include "baton.policy" (list . "ray-redis" (list "ray-redis") (list "head") list) }}
{{- end }}
