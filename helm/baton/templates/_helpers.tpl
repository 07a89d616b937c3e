{{/*
Nothing here uses `default`, `merge` or `with` on a number or a switch: all three take 0 and false for unset.
*/}}

{{/* At most 40 characters, since KubeRay cuts the names that it derives at 50. */}}
{{- define "baton.name" -}}
{{- $name := ternary .Release.Name (printf "%s-baton" .Release.Name) (contains "baton" .Release.Name) -}}
{{- if regexMatch "^[a-z][a-z0-9-]{0,39}$" $name -}}
{{ $name }}
{{- else -}}
baton-{{ .Release.Name | replace "." "-" | trunc 25 | trimSuffix "-" }}-{{ sha256sum .Release.Name | trunc 8 }}
{{- end -}}
{{- end }}

{{/* (root, component). Without app.kubernetes.io/name, which KubeRay sets on its pods and selects the head by. */}}
{{- define "baton.selector" -}}
app.kubernetes.io/part-of: baton
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* (root, component) */}}
{{- define "baton.labels" -}}
{{- $ := first . -}}
{{ include "baton.selector" . }}
app.kubernetes.io/name: baton
app.kubernetes.io/version: {{ $.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ $.Release.Service }}
helm.sh/chart: {{ printf "%s-%s" $.Chart.Name $.Chart.Version | replace "+" "_" }}
{{- end }}

{{/* (root, component, suffix of the name). Its labels come last, so that a caller can add to them. */}}
{{- define "baton.metadata" -}}
{{- $ := first . -}}
name: {{ include "baton.name" $ }}{{ last . }}
namespace: {{ $.Release.Namespace | quote }}
labels:
  {{- include "baton.labels" (initial .) | nindent 2 }}
{{- end }}

{{/* (root, a group's overrides) */}}
{{- define "baton.image" -}}
{{- $image := (first .).Values.image -}}
{{- $own := last . -}}
{{- $advice := "is not set. No image is published: build and push one (docs/kubernetes.md), and name it" -}}
{{- $repository := $own.repository | default $image.repository | required (print "image.repository " $advice) -}}
{{- $tag := $own.tag | default $image.tag | required (print "image.tag " $advice) -}}
{{ printf "%s:%s%s" $repository $tag ($own.tagSuffix | default "") | quote }}
{{- end }}

{{- define "baton.secretName" -}}
{{ .Values.secrets.existingSecret | default (include "baton.name" .) | quote }}
{{- end }}

{{/* (root, variable, key) */}}
{{- define "baton.secretEnv" -}}
- name: {{ index . 1 }}
  valueFrom:
    secretKeyRef:
      name: {{ include "baton.secretName" (first .) }}
      key: {{ last . }}
      {{- if eq (last .) "hub-token" }}
      optional: true
      {{- end }}
{{- end }}

{{/* (root, suffix of a Service's name) */}}
{{- define "baton.host" -}}
{{- $ := first . -}}
{{ include "baton.name" $ }}{{ last . }}.{{ $.Release.Namespace }}.svc.{{ $.Values.clusterDomain }}
{{- end }}

{{/* The worker groups as JSON, complete with their defaults. Counts of replicas are of pods. */}}
{{- define "baton.groups" -}}
{{- $groups := dict -}}
{{- $devices := dict "cuda" "nvidia.com/gpu" "tpu" "google.com/tpu" -}}
{{- $fallback := dict "colocated-cpu" (dict "role" "colocated" "backend" "cpu") -}}
{{- range $name, $given := .Values.workerGroups | default $fallback -}}
  {{- $group := dict "image" dict "deviceResource" (get $devices $given.backend) -}}
  {{- range list $.Values.workerDefaults $given -}}
    {{- range $key, $value := . }}{{ $_ := set $group $key $value }}{{ end -}}
  {{- end -}}
  {{- if not (hasKey $group "maxReplicas") }}{{ $_ := set $group "maxReplicas" $group.replicas }}{{ end -}}
  {{- $least := int $group.replicas -}}
  {{- $most := int $group.maxReplicas -}}
  {{- $pods := int $group.podsPerWorker -}}
  {{- if lt $most $least -}}
    {{- fail (printf "workerGroups.%s: maxReplicas is %d, which is less than replicas, %d" $name $most $least) -}}
  {{- else if and (eq $least 0) (gt $most 0) -}}
    {{- fail (printf "workerGroups.%s: a group cannot grow from 0; raise replicas, or set maxReplicas to 0" $name) -}}
  {{- else if and $group.deviceResource (not (hasKey $devices $group.backend)) -}}
    {{- fail (printf "workerGroups.%s: deviceResource is for the cuda and tpu back ends" $name) -}}
  {{- else if and (gt $pods 1) (or (gt (int $group.workersPerPod) 1) (not (has $group.backend (list "cuda" "cpu")))) -}}
    {{- fail (printf "workerGroups.%s: podsPerWorker is for the cuda and cpu back ends, with a workersPerPod of 1" $name) -}}
  {{- else if or (mod $group.tensorParallel $pods) (mod $least $pods) (mod $most $pods) -}}
    {{- fail (printf "workerGroups.%s: podsPerWorker must divide tensorParallel, replicas and maxReplicas" $name) -}}
  {{- end -}}
  {{- $_ := set $group "ranksPerPod" (div (mul $group.workersPerPod $group.tensorParallel) $pods) -}}
  {{- $_ := set $group "scales" (gt $most $least) -}}
  {{- $_ := set $groups $name $group -}}
{{- end -}}
{{ toJson $groups }}
{{- end }}

{{/* Not empty if any group grows and shrinks. */}}
{{- define "baton.scales" -}}
{{- range include "baton.groups" . | fromJson }}{{ if .scales }}yes{{ end }}{{ end -}}
{{- end }}

{{/* (persistence) */}}
{{- define "baton.claimSpec" -}}
accessModes: [{{ .accessMode | default "ReadWriteOnce" }}]
{{- if kindIs "string" .storageClass }}
storageClassName: {{ .storageClass | quote }}
{{- end }}
resources:
  requests:
    storage: {{ .size | quote }}
{{- end }}

{{- define "baton.catalogEnv" -}}
{{- if .Values.redis.external -}}
{{ include "baton.secretEnv" (list . "BATON_REDIS" "redis-url") }}
{{- else if .Values.redis.enabled -}}
{{ include "baton.secretEnv" (list . "CATALOG_PASSWORD" "redis-password") }}
- name: BATON_REDIS
  value: redis://:$(CATALOG_PASSWORD)@{{ include "baton.host" (list . "-redis") }}:6379/0
{{- end -}}
{{- end }}

{{/* (root, the labels that another program looks for, suffix of the name) */}}
{{- define "baton.monitoringMetadata" -}}
{{- $metadata := include "baton.metadata" (list (first .) "monitoring" (last .)) | fromYaml -}}
{{- range $key, $value := index . 1 }}{{ $_ := set $metadata.labels $key $value }}{{ end -}}
{{ toYaml $metadata }}
{{- end }}
