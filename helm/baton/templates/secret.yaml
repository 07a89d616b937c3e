{{- $given := .Values.secrets -}}
{{- $chosen := dict "api-keys" (join " " $given.apiKeys) "admin-key" $given.adminKey "cluster-key" $given.clusterKey "ray-token" $given.rayToken "ray-redis-password" $given.rayRedisPassword "monitor-key" "" "redis-password" "" -}}
{{- $optional := dict "hub-token" $given.hubToken "redis-url" $given.redisUrl -}}
{{- if and (not .Values.auth.enabled) $given.apiKeys -}}
  {{- fail "secrets.apiKeys would have no effect, since auth.enabled is false" -}}
{{- end -}}
{{- if $given.existingSecret -}}
  {{- if concat (values $chosen) (values $optional) | compact -}}
    {{- fail "secrets.existingSecret replaces the other secrets: put them in it instead" -}}
  {{- end -}}
{{- else -}}
{{- if ne .Values.redis.external (not (empty $given.redisUrl)) -}}
  {{- fail "redis.external and secrets.redisUrl go together" -}}
{{- end -}}
{{- $tolerance := .Values.ray.faultTolerance -}}
{{- if and $tolerance.enabled $tolerance.externalAddress (not $given.rayRedisPassword) -}}
  {{- fail "ray.faultTolerance.externalAddress needs secrets.rayRedisPassword" -}}
{{- end -}}
{{- $kept := lookup "v1" "Secret" .Release.Namespace (include "baton.name" .) | dig "data" dict -}}
apiVersion: v1
kind: Secret
metadata:
  {{- include "baton.metadata" (list . "secrets" "") | nindent 2 }}
data:
  {{- range $key, $value := $chosen }}
  {{ $key }}: {{ b64enc $value | default (get $kept $key) | default (randAlphaNum 48 | b64enc) | quote }}
  {{- end }}
  {{- range $key, $value := $optional }}
  {{- if $value }}
  {{ $key }}: {{ b64enc $value | quote }}
  {{- end }}
  {{- end }}
{{- end }}
