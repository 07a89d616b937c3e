{{- /* Two servers: a catalog that fills up or is flushed must not take Ray's state with it. */ -}}
{{- $servers := dict -}}
{{- $tolerance := .Values.ray.faultTolerance -}}
{{- if and .Values.redis.enabled (not .Values.redis.external) }}{{ $_ := set $servers "redis" .Values.redis }}{{ end -}}
{{- if and $tolerance.enabled (not $tolerance.externalAddress) }}{{ $_ := set $servers "ray-redis" $tolerance }}{{ end -}}
{{- if and $tolerance.enabled $tolerance.externalAddress (contains (print "@" $tolerance.externalAddress "/") (print (replace "://" "@" .Values.secrets.redisUrl) "/")) -}}
  {{- fail "ray.faultTolerance.externalAddress must be another Redis than the catalog's" -}}
{{- end -}}
{{- range $component, $own := $servers }}
{{- $self := list $ $component }}
{{- $lasting := dig "persistence" "enabled" false $own }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "baton.metadata" (append $self (print "-" $component)) | nindent 2 }}
spec:
  replicas: 1
  serviceName: {{ include "baton.name" $ }}-{{ $component }}
  selector:
    matchLabels:
      {{- include "baton.selector" $self | nindent 6 }}
  template:
    metadata:
      {{- include "baton.podMetadata" (list $ $component $own dict dict) | nindent 6 }}
    spec:
      {{- include "baton.podSettings" (list $ $own) | nindent 6 }}
      containers:
        - name: redis
          {{- include "baton.container" (list $ (dict "image" $.Values.redis.image "resources" $own.resources)) | nindent 10 }}
          command: [redis-server, --dir, /data, --requirepass, $(REDISCLI_AUTH), --save, "", --appendonly, {{ eq $component "ray-redis" | ternary "yes" "no" | quote }}]
          env:
            {{- include "baton.secretEnv" (list $ "REDISCLI_AUTH" (print $component "-password")) | nindent 12 }}
            {{- include "baton.ownEnv" $own | nindent 12 }}
          ports:
            - {name: redis, containerPort: 6379}
          startupProbe:
            tcpSocket: {port: redis}
            {{- include "baton.patience" $ | nindent 12 }}
          readinessProbe:
            exec:
              command: [sh, -c, redis-cli ping | grep -q PONG]
            periodSeconds: 3
            timeoutSeconds: 3
          livenessProbe:
            tcpSocket: {port: redis}
            timeoutSeconds: 5
            failureThreshold: 6
          volumeMounts:
            - {name: data, mountPath: /data}
      {{- if not $lasting }}
      volumes:
        - {name: data, emptyDir: {}}
      {{- end }}
  {{- if $lasting }}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        {{- include "baton.claimSpec" $own.persistence | nindent 8 }}
  {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "baton.metadata" (append $self (print "-" $component)) | nindent 2 }}
spec:
  selector:
    {{- include "baton.selector" $self | nindent 4 }}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
{{- end }}
