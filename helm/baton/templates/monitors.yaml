{{- $monitoring := .Values.monitoring -}}
{{- if $monitoring.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "baton.monitoringMetadata" (list . $monitoring.labels "") | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "baton.selector" (list . "gateway") | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ quote $monitoring.serviceMonitor.interval }}
      {{- if .Values.auth.enabled }}
      authorization:
        credentials: {name: {{ include "baton.secretName" . }}, key: monitor-key}
      {{- end }}
      {{- with .Values.gateway.tlsSecret }}
      scheme: https
      tlsConfig:
        serverName: {{ include "baton.host" (list $ "") }}
        ca:
          secret: {name: {{ quote . }}, key: ca.crt}
      {{- end }}
{{- end }}
{{- if $monitoring.podMonitor.enabled }}
{{- if and .Values.networkPolicy.enabled (not .Values.networkPolicy.monitoring) }}
  {{- fail "monitoring.podMonitor needs networkPolicy.monitoring to admit your Prometheus" }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "baton.monitoringMetadata" (list . $monitoring.labels "-ray") | nindent 2 }}
spec:
  selector:
    {{- include "baton.pods" (list . "head" "worker" "gateway") | nindent 4 }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ quote $monitoring.podMonitor.interval }}
{{- end }}
{{- if $monitoring.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "baton.monitoringMetadata" (list . $monitoring.dashboard.labels "-dashboard") | nindent 2 }}
data:
  baton.json: |
    {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
