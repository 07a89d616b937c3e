{{- $cache := .Values.modelCache -}}
{{- if and $cache.persistence.enabled (not $cache.existingClaim) -}}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "baton.metadata" (list . "models" "-models") | nindent 2 }}
spec:
  {{- include "baton.claimSpec" $cache.persistence | nindent 2 }}
{{- end }}
