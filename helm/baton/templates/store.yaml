{{- $store := .Values.store -}}
{{- $self := list . "store" -}}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "baton.metadata" (append $self "-store") | nindent 2 }}
spec:
  replicas: {{ int $store.shards }}
  serviceName: {{ include "baton.name" . }}-store
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "baton.selector" $self | nindent 6 }}
  template:
    metadata:
      {{- include "baton.podMetadata" (list . "store" $store dict dict) | nindent 6 }}
    spec:
      {{- include "baton.podSettings" (list . $store) | nindent 6 }}
      containers:
        - name: store
          {{- include "baton.container" (list . $store) | nindent 10 }}
          command:
            - baton
            - store
            - --host=0.0.0.0
            - --port=50052
            - --advertise=$(POD_NAME).{{ include "baton.host" (list . "-store") }}:50052
            - {{ print "--memory=" $store.memory | quote }}
            {{- if $store.persistence.enabled }}
            - --disk=/data/snapshots
            {{- /* The rest is for the file system's own needs. */}}
            {{- $size := $store.persistence.size }}
            {{- $unit := regexFind "[MGT]i?$" $size }}
            - --disk-size={{ trimSuffix $unit $size | float64 | mulf 0.9 | printf "%.2f" }}{{ $unit }}B
            {{- end }}
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            {{- include "baton.secretEnv" (list . "BATON_CLUSTER_KEY" "cluster-key") | nindent 12 }}
            {{- include "baton.catalogEnv" . | nindent 12 }}
            {{- include "baton.ownEnv" $store | nindent 12 }}
          ports:
            - {name: grpc, containerPort: 50052}
          startupProbe:
            grpc: {port: 50052}
            {{- include "baton.patience" . | nindent 12 }}
          readinessProbe:
            grpc: {port: 50052}
            timeoutSeconds: 5
          livenessProbe:
            grpc: {port: 50052}
            timeoutSeconds: 5
            failureThreshold: 6
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if $store.persistence.enabled }}
            - {name: data, mountPath: /data}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
  {{- if $store.persistence.enabled }}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        {{- include "baton.claimSpec" $store.persistence | nindent 8 }}
  {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "baton.metadata" (append $self "-store") | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # Otherwise resolvers would remember that a restarting shard has no address.
  selector:
    {{- include "baton.selector" $self | nindent 4 }}
  ports:
    - {name: grpc, port: 50052, targetPort: grpc}
