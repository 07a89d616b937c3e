{{- /* The head and each Redis have none: a budget for a single pod could only keep its node from being drained. */ -}}
{{- if .Values.disruptionBudgets.enabled }}
{{- range $component := list "gateway" "store" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "baton.metadata" (list $ $component (print "-" $component)) | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "baton.selector" (list $ $component) | nindent 6 }}
{{- end }}
{{- range $name, $group := include "baton.groups" . | fromJson }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "baton.metadata" (list $ "worker" (print "-worker-" $name)) | nindent 2 }}
spec:
  {{- /* maxUnavailable needs an owner with a scale subresource, which a RayCluster lacks. */}}
  minAvailable: {{ sub $group.replicas 1 | max 0 }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "baton.selector" (list $ "worker") | nindent 6 }}
      ray.io/group: {{ quote $name }}
{{- end }}
{{- end }}
