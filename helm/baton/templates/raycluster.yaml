{{- $name := include "baton.name" . -}}
{{- $scales := include "baton.scales" . -}}
{{- $tolerance := .Values.ray.faultTolerance -}}
{{- /* An upgrade leaves a group that scales at the size that it has reached. */ -}}
{{- $reached := dict -}}
{{- if and $scales .Release.IsUpgrade -}}
  {{- range lookup "ray.io/v1" "RayCluster" .Release.Namespace $name | dig "spec" "workerGroupSpecs" list -}}
    {{- $_ := set $reached .groupName .replicas -}}
  {{- end -}}
{{- end -}}
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  {{- include "baton.metadata" (list . "ray" "") | nindent 2 }}
spec:
  {{- with .Values.ray.upgradeStrategy }}
  upgradeStrategy: {type: {{ . }}}
  {{- end }}
  enableInTreeAutoscaling: {{ not (empty $scales) }}
  {{- if $scales }}
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: {{ int .Values.ray.idleSeconds }}
    imagePullPolicy: {{ .Values.image.pullPolicy }}
    securityContext:
      {{- toYaml .Values.securityContext | nindent 6 }}
    env:
      {{- include "baton.rayEnv" . | nindent 6 }}
    volumeMounts:
      - {name: tmp, mountPath: /tmp}
      - {name: home, mountPath: /home/baton}
  {{- end }}
  {{- if $tolerance.enabled }}
  gcsFaultToleranceOptions:
    redisAddress: {{ $tolerance.externalAddress | default (print (include "baton.host" (list . "-ray-redis")) ":6379") | quote }}
    redisPassword:
      valueFrom:
        secretKeyRef: {name: {{ include "baton.secretName" . }}, key: ray-redis-password}
  {{- end }}

  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams:
      {{- include "baton.rayStartParams" . | nindent 6 }}
      num-gpus: "0"
    template:
      metadata:
        {{- include "baton.podMetadata" (list . "head" .Values.ray.head dict dict) | nindent 8 }}
      spec:
        {{- include "baton.podSettings" (list . (set (deepCopy .Values.ray.head) "usesKubernetes" (not (empty $scales)))) | nindent 8 }}
        containers:
          - name: ray-head
            {{- include "baton.container" (list . .Values.ray.head) | nindent 12 }}
            env:
              {{- include "baton.rayEnv" . | nindent 14 }}
              {{- include "baton.secretEnv" (list . "BATON_CLUSTER_KEY" "cluster-key") | nindent 14 }}
              {{- include "baton.ownEnv" .Values.ray.head | nindent 14 }}
            ports:
              - {name: gcs-server, containerPort: 6379}
              - {name: dashboard, containerPort: 8265}
              - {name: metrics, containerPort: 8080}
            {{- include "baton.rayProbes" . | nindent 12 }}
            readinessProbe:
              {{- include "baton.rayHealth" . | nindent 14 }}
              timeoutSeconds: 5
            volumeMounts:
              {{- include "baton.rayMounts" . | nindent 14 }}
              {{- /* Without this file, Ray's head asks cloud metadata addresses which cloud it runs on. */}}
              - {name: config, mountPath: /home/baton/ray_bootstrap_config.yaml, subPath: ray_bootstrap_config.yaml}
        volumes:
          {{- include "baton.rayVolumes" "256Mi" | nindent 10 }}
          - {name: config, configMap: {name: {{ $name }}}}

  workerGroupSpecs:
    {{- range $groupName, $group := include "baton.groups" . | fromJson }}
    {{- $ranks := int $group.ranksPerPod }}
    {{- $offers := dict (print "baton-" $groupName) $ranks }}
    {{- if eq $group.backend "tpu" }}{{ $_ := set $offers "TPU" $ranks }}{{ end }}
    {{- with $device := $group.deviceResource }}
      {{- $_ := set $group "resources" ($group.resources | default dict) }}
      {{- range $kind := list "requests" "limits" }}
        {{- $amounts := get $group.resources $kind | default dict }}
        {{- if and (hasKey $amounts $device) (ne (int (get $amounts $device)) $ranks) }}
          {{- fail (printf "workerGroups.%s: a pod gets one %s for each rank; set workersPerPod or tensorParallel instead" $groupName $device) }}
        {{- end }}
        {{- $_ := set $group.resources $kind (set $amounts $device $ranks) }}
      {{- end }}
      {{- $taint := ternary "google.com/tpu" "nvidia.com/gpu" (eq $group.backend "tpu") }}
      {{- $toleration := dict "key" $taint "operator" "Exists" "effect" "NoSchedule" }}
      {{- $_ := set $group "tolerations" (append ($group.tolerations | default list) $toleration | uniq) }}
    {{- end }}
    - groupName: {{ quote $groupName }}
      replicas: {{ get $reached $groupName | int | max $group.replicas | min $group.maxReplicas }}
      minReplicas: {{ int $group.replicas }}
      maxReplicas: {{ int $group.maxReplicas }}
      rayStartParams:
        {{- include "baton.rayStartParams" . | nindent 8 }}
        num-gpus: {{ ternary $ranks 0 (eq $group.backend "cuda") | quote }}
        resources: {{ toJson $offers | squote | quote }}
      template:
        metadata:
          {{- include "baton.podMetadata" (list $ "worker" $group dict dict) | nindent 10 }}
        spec:
          {{- include "baton.podSettings" (list $ $group) | nindent 10 }}
          terminationGracePeriodSeconds: {{ add $group.drainSeconds 30 }}
          containers:
            - name: ray-worker
              {{- include "baton.container" (list $ $group) | nindent 14 }}
              env:
                {{- include "baton.memberEnv" $ | nindent 16 }}
                - {name: BATON_RUN_DIR, value: /run/baton}
                {{- include "baton.ownEnv" $group | nindent 16 }}
              ports:
                - {name: metrics, containerPort: 8080}
              {{- include "baton.rayProbes" $ | nindent 14 }}
              {{- /* Once a worker has loaded: a disruption budget must not count a pod that cannot serve yet. */}}
              readinessProbe:
                exec:
                  command: [sh, -c, 'ls "$BATON_RUN_DIR"/*.ready']
                timeoutSeconds: 5
              {{- if int $group.drainSeconds }}
              lifecycle:
                preStop:
                  exec:
                    command: [baton, drain, --local, --timeout, {{ int $group.drainSeconds | quote }}]
              {{- end }}
              volumeMounts:
                {{- include "baton.rayMounts" $ | nindent 16 }}
                - {name: models, mountPath: /models}
                - {name: run, mountPath: /run/baton}
          volumes:
            {{- include "baton.rayVolumes" $group.sharedMemory | nindent 12 }}
            {{- include "baton.modelVolume" $ | nindent 12 }}
            - {name: run, emptyDir: {}}
    {{- end }}
