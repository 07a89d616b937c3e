{{- $gateway := .Values.gateway -}}
{{- $self := list . "gateway" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "baton.metadata" (append $self "-gateway") | nindent 2 }}
spec:
  replicas: {{ int $gateway.replicas }}
  progressDeadlineSeconds: {{ add .Values.loadSeconds 600 }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels:
      {{- include "baton.selector" $self | nindent 6 }}
  template:
    metadata:
      {{- $checksum := dict "checksum/config" (include (print .Template.BasePath "/config.yaml") . | sha256sum) }}
      {{- include "baton.podMetadata" (list . "gateway" $gateway dict $checksum) | nindent 6 }}
    spec:
      {{- $spread := dict "maxSkew" 1 "topologyKey" "kubernetes.io/hostname" "whenUnsatisfiable" "ScheduleAnyway" "labelSelector" (dict "matchLabels" (include "baton.selector" $self | fromYaml)) }}
      {{- include "baton.podSettings" (list . (merge (deepCopy $gateway) (dict "topologySpreadConstraints" (list $spread)))) | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $gateway.graceSeconds 30 }}
      containers:
        - name: gateway
          {{- include "baton.container" (list . $gateway) | nindent 10 }}
          command: [baton, serve, --config, /etc/baton/baton.yaml]
          env:
            {{- include "baton.memberEnv" . | nindent 12 }}
            - name: BATON_REVISION
              value: {{ ternary .Release.Revision .Values.revision (kindIs "invalid" .Values.revision) | int | quote }}
            - {name: BATON_RAY_METRICS_PORT, value: "8080"}
            {{- include "baton.secretEnv" (list . "BATON_ADMIN_KEY" "admin-key") | nindent 12 }}
            {{- if .Values.auth.enabled }}
            {{- include "baton.secretEnv" (list . "CLIENT_KEYS" "api-keys") | nindent 12 }}
            {{- /* So that Prometheus and `helm test` need neither a client's key nor the admin's. */}}
            {{- include "baton.secretEnv" (list . "MONITOR_KEY" "monitor-key") | nindent 12 }}
            - {name: BATON_API_KEY, value: $(CLIENT_KEYS) $(MONITOR_KEY)}
            {{- end }}
            {{- if not (int .Values.store.shards) }}
            {{- include "baton.catalogEnv" . | nindent 12 }}
            {{- end }}
            {{- with .Values.monitoring.otlpEndpoint }}
            - name: OTEL_EXPORTER_OTLP_TRACES_ENDPOINT
              value: {{ replace "$" "$$" . | quote }}
            {{- end }}
            {{- include "baton.ownEnv" $gateway | nindent 12 }}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8000}
            - {name: metrics, containerPort: 8080}
          {{- /* /health fails while workers load, which is no reason to restart a gateway. */}}
          startupProbe:
            tcpSocket: {port: http}
            {{- include "baton.patience" . | nindent 12 }}
          livenessProbe:
            tcpSocket: {port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /health, port: http, scheme: {{ empty $gateway.tlsSecret | ternary "HTTP" "HTTPS" }}}
            periodSeconds: 3
            timeoutSeconds: 3
          lifecycle:
            {{- /* Until every node has taken this pod out of the Service. Then SIGTERM lets its streams finish. */}}
            preStop:
              exec:
                command: [sleep, "5"]
          volumeMounts:
            {{- include "baton.rayMounts" . | nindent 12 }}
            - {name: models, mountPath: /models}
            - {name: config, mountPath: /etc/baton}
            {{- if $gateway.tlsSecret }}
            - {name: tls, mountPath: /etc/baton-tls}
            {{- end }}
      volumes:
        {{- include "baton.rayVolumes" "256Mi" | nindent 8 }}
        {{- include "baton.modelVolume" . | nindent 8 }}
        - {name: config, configMap: {name: {{ include "baton.name" . }}}}
        {{- with $gateway.tlsSecret }}
        - {name: tls, secret: {secretName: {{ quote . }}}}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "baton.metadata" (append $self "") | nindent 2 }}
  {{- with $gateway.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ $gateway.service.type }}
  selector:
    {{- include "baton.selector" $self | nindent 4 }}
  ports:
    - {name: grpc, port: {{ int $gateway.service.grpcPort }}, targetPort: grpc}
    - {name: http, port: {{ int $gateway.service.httpPort }}, targetPort: http}
