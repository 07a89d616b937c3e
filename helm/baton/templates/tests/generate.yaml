{{- $tls := .Values.gateway.tlsSecret -}}
{{- $own := dict "resources" (dict "requests" (dict "cpu" "100m" "memory" "512Mi") "limits" (dict "memory" "512Mi")) -}}
apiVersion: v1
kind: Pod
metadata:
  {{- include "baton.metadata" (list . "test" "-test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  restartPolicy: Never
  {{- include "baton.podSettings" (list . (pick .Values.gateway "nodeSelector" "tolerations")) | nindent 2 }}
  containers:
    - name: generate
      {{- include "baton.container" (list . $own) | nindent 6 }}
      command:
        - baton
        - generate
        - --server={{ include "baton.host" (list . "") }}:{{ int .Values.gateway.service.grpcPort }}
        {{- if $tls }}
        - --tls
        - --tls-ca=/etc/baton-tls/ca.crt
        {{- end }}
        - --max-tokens=16
        - Say hello.
      {{- if .Values.auth.enabled }}
      env:
        {{- include "baton.secretEnv" (list . "BATON_API_KEY" "monitor-key") | nindent 8 }}
      {{- end }}
  {{- if $tls }}
      volumeMounts:
        - {name: tls, mountPath: /etc/baton-tls}
  volumes:
    - name: tls
      secret:
        secretName: {{ quote $tls }}
        items: [{key: ca.crt, path: ca.crt}]
  {{- end }}
