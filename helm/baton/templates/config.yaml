{{- $name := include "baton.name" . -}}
{{- $config := deepCopy .Values.serve -}}
{{- /* Helm's YAML reads a bare `off` as false. */ -}}
{{- range list "speculate" "reasoning_parser" "quantize" -}}
  {{- if get $config . | kindIs "bool" }}{{ $_ := set $config . "off" }}{{ end -}}
{{- end -}}
{{- $_ := set $config "version" 1 -}}
{{- $_ := set $config "model" .Values.model -}}
{{- $_ := set $config "ray_address" (print (include "baton.host" (list . "-head-svc")) ":6379") -}}
{{- $_ := set $config "host" "0.0.0.0" -}}
{{- $_ := set $config "port" 50051 -}}
{{- $_ := set $config "http_port" 8000 -}}
{{- $_ := set $config "grace" .Values.gateway.graceSeconds -}}
{{- if not .Values.auth.enabled }}{{ $_ := set $config "allow_unauthenticated" true }}{{ end -}}
{{- if .Values.gateway.tlsSecret -}}
  {{- $_ := set $config "tls_cert" "/etc/baton-tls/tls.crt" -}}
  {{- $_ := set $config "tls_key" "/etc/baton-tls/tls.key" -}}
{{- end -}}

{{- $shards := list -}}
{{- range until (int .Values.store.shards) -}}
  {{- $shards = append $shards (printf "%s-store-%d.%s:50052" $name . (include "baton.host" (list $ "-store"))) -}}
{{- end -}}
{{- if gt (int .Values.store.copies) (len $shards | max 1) -}}
  {{- fail "store.copies cannot be more than store.shards" -}}
{{- else if $shards -}}
  {{- $_ := set $config "store" $shards -}}
  {{- $_ := set $config "store_replicas" .Values.store.copies -}}
{{- else if .Values.store.persistence.enabled -}}
  {{- fail "store.persistence needs store.shards of 1 or more" -}}
{{- else -}}
  {{- $_ := set $config "store_memory" .Values.store.memory -}}
{{- end -}}

{{- $groups := list -}}
{{- range $groupName, $group := include "baton.groups" . | fromJson -}}
  {{- $entry := pick $group "role" "backend" -}}
  {{- $_ := set $entry "name" $groupName -}}
  {{- $_ := set $entry "resources" (dict (print "baton-" $groupName) 1) -}}
  {{- $_ := set $entry (ternary "min_replicas" "replicas" $group.scales) (div (mul $group.replicas $group.workersPerPod) $group.podsPerWorker) -}}
  {{- if $group.scales }}{{ $_ := set $entry "max_replicas" (div (mul $group.maxReplicas $group.workersPerPod) $group.podsPerWorker) }}{{ end -}}
  {{- range $key, $value := pick $group "workerMemory" "maxRequests" "tensorParallel" }}{{ $_ := set $entry (snakecase $key) $value }}{{ end -}}
  {{- $groups = append $groups $entry -}}
{{- end -}}
{{- $_ := set $config "groups" $groups -}}

apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "baton.metadata" (list . "gateway" "") | nindent 2 }}
data:
  baton.yaml: |
    {{- toYaml $config | nindent 4 }}
  ray_bootstrap_config.yaml: "{}"
