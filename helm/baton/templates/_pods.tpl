{{/* (root, component, its values, more labels, more annotations) */}}
{{- define "baton.podMetadata" -}}
{{- $own := index . 2 -}}
{{- $selector := include "baton.selector" (slice . 0 2) | fromYaml -}}
labels:
  {{- merge $selector (index . 3) ($own.podLabels | default dict) | toYaml | nindent 2 }}
{{- with merge dict (index . 4) ($own.podAnnotations | default dict) }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* (root, a component's values) */}}
{{- define "baton.podSettings" -}}
{{- $ := first . -}}
{{- $own := last . -}}
automountServiceAccountToken: {{ eq $own.usesKubernetes true }}
{{- /* A Service named baton would set BATON_PORT. */}}
enableServiceLinks: false
securityContext:
  {{- toYaml $.Values.podSecurityContext | nindent 2 }}
{{- with $.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range list "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" "runtimeClassName" "serviceAccountName" }}
{{- if get $own . }}
{{ pick $own . | toYaml }}
{{- end }}
{{- end }}
{{- end }}

{{/* (root, a component's values) */}}
{{- define "baton.container" -}}
{{- $ := first . -}}
{{- $own := last . -}}
image: {{ include "baton.image" (list $ ($own.image | default dict)) }}
imagePullPolicy: {{ $.Values.image.pullPolicy }}
securityContext:
  {{- toYaml $.Values.securityContext | nindent 2 }}
resources:
  {{- $own.resources | default dict | toYaml | nindent 2 }}
{{- end }}

{{/* (a component's values). Last in a list of variables, where it overrides the chart's. */}}
{{- define "baton.ownEnv" -}}
{{- with .env }}{{ toYaml . }}{{ end -}}
{{- end }}

{{/* A start-up probe that fails for no less than loadSeconds before it ends a pod. */}}
{{- define "baton.patience" -}}
periodSeconds: 5
timeoutSeconds: 5
failureThreshold: {{ div (int .Values.loadSeconds) 5 | add 2 }}
{{- end }}

{{/*
What follows is for the pods that are Ray nodes: the head, the workers and the gateways. KubeRay's own authOptions
would not reach the gateways, and needs a newer operator than these variables do.
*/}}
{{- define "baton.rayEnv" -}}
- {name: HOME, value: /home/baton}
- {name: RAY_USAGE_STATS_ENABLED, value: "0"}
{{- /* Or a step loop would give way to Ray's own agents. */}}
- {name: RAY_worker_niceness, value: "0"}
- {name: RAY_AUTH_MODE, value: token}
{{ include "baton.secretEnv" (list . "RAY_AUTH_TOKEN" "ray-token") }}
{{- /* Prometheus should not hold a token that runs code. The network policy guards the exporters instead. */}}
- {name: RAY_AUTH_SKIP_METRICS, value: "1"}
{{- end }}

{{/* For workers and gateways. */}}
{{- define "baton.memberEnv" -}}
{{ include "baton.rayEnv" . }}
{{- if .Values.ray.faultTolerance.enabled }}
- name: RAY_gcs_rpc_server_reconnect_timeout_s
  value: {{ int .Values.ray.faultTolerance.reconnectSeconds | quote }}
{{- end }}
- {name: HF_HOME, value: /models/huggingface}
{{ include "baton.secretEnv" (list . "HF_TOKEN" "hub-token") }}
{{ include "baton.secretEnv" (list . "BATON_CLUSTER_KEY" "cluster-key") }}
{{- end }}

{{- define "baton.rayMounts" -}}
- {name: tmp, mountPath: /tmp}
- {name: home, mountPath: /home/baton}
- {name: shared-mem, mountPath: /dev/shm}
{{- end }}

{{/* (the size of /dev/shm) */}}
{{- define "baton.rayVolumes" -}}
- {name: tmp, emptyDir: {}}
- {name: home, emptyDir: {}}
- name: shared-mem
  emptyDir: {medium: Memory, sizeLimit: {{ quote . }}}
{{- end }}

{{- define "baton.modelVolume" -}}
{{- $cache := .Values.modelCache -}}
- name: models
  {{- if or $cache.existingClaim $cache.persistence.enabled }}
  persistentVolumeClaim:
    claimName: {{ $cache.existingClaim | default (print (include "baton.name" .) "-models") | quote }}
  {{- else }}
  emptyDir: {}
  {{- end }}
{{- end }}

{{/* Ray's agent checks its node, and on the head the GCS too. It stays well while another pod's GCS is away. */}}
{{- define "baton.rayHealth" -}}
httpGet: {path: /api/healthz, port: 52365}
{{- end }}

{{- define "baton.rayProbes" -}}
startupProbe:
  {{- include "baton.rayHealth" . | nindent 2 }}
  {{- include "baton.patience" . | nindent 2 }}
livenessProbe:
  {{- include "baton.rayHealth" . | nindent 2 }}
  periodSeconds: 10
  timeoutSeconds: 10
  failureThreshold: 12
{{- end }}

{{- define "baton.rayStartParams" -}}
num-cpus: "0"  # Our actors ask for none, and Ray would start an idle process for each.
object-store-memory: "83886080"  # Ray's least. Tensors never go through it.
{{- end }}
