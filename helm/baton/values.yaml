# docs/kubernetes.md shows how to install this chart; examples/ has whole values files.

# No image is published. Build and push your own from docker/, and name it here.
image:
  repository: ""
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []  # Names of Secrets.

# A Hugging Face name, a folder under /models (see modelCache), or `demo`, the tiny model that comes with Baton.
model: demo

# More of `baton serve`'s config file, such as max_context, speculate, target_ttft or target_itl. See docs/cli.md.
serve: {}

# Worker groups by name. With none, there is one colocated CPU worker.
workerGroups: {}
#  decode-cuda:
#    role: decode         # prefill, decode or colocated
#    backend: cuda        # cuda, tpu, cpu or jax
#    replicas: 2          # Pods
#    maxReplicas: 6       # If more than replicas, the group grows and shrinks between the two.
#    image: {tagSuffix: -cuda}  # Or a repository and a tag of its own.
#    deviceResource: nvidia.com/gpu  # The default for cuda; google.com/tpu for tpu.
#    workerMemory: 70GB   # As --worker-memory
#    maxRequests: 256     # As --max-requests

# What a group has unless it gives the same key itself, which then replaces the whole of this one.
workerDefaults:
  replicas: 1
  workersPerPod: 1
  tensorParallel: 1  # The ranks of each worker. A cuda or tpu pod gets one device for each rank in it.
  podsPerWorker: 1  # For cuda or cpu ranks that span machines. replicas and maxReplicas are multiples of it.
  resources:
    requests: {cpu: "4", memory: 16Gi}
    limits: {memory: 16Gi}
  sharedMemory: 2Gi  # Counts towards the memory limit.
  drainSeconds: 120  # That a stopping pod has to move its requests to others.
  # These also apply under gateway, store, redis, ray.head and ray.faultTolerance:
  env: []
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  podAnnotations: {}
  podLabels: {}
  priorityClassName: ""
  runtimeClassName: ""
  serviceAccountName: ""

# The longest that downloading, loading and warming up the model may take. No probe ends a pod sooner.
loadSeconds: 1800

gateway:
  replicas: 2
  graceSeconds: 60  # That a stopping gateway gives its streams to finish.
  resources:
    requests: {cpu: "1", memory: 3Gi}
    limits: {memory: 3Gi}
  service:
    type: ClusterIP
    grpcPort: 50051
    httpPort: 8000
    annotations: {}
  # A Secret with tls.crt, tls.key and ca.crt turns both ports to TLS. For `helm test` and the ServiceMonitor, the
  # certificate must also name the Service.
  tlsSecret: ""

store:
  shards: 1  # With 0, the store is an actor on the Ray head, whose memory limit must then cover it.
  copies: 1  # Shards that hold each snapshot.
  memory: 8GiB  # Of a shard, for snapshots. Keep the memory limit well above it.
  resources:
    requests: {cpu: "2", memory: 11Gi}
    limits: {memory: 11Gi}
  persistence:  # A volume for each shard's disk tier.
    enabled: false
    size: 100Gi
    storageClass: null  # null is the cluster's default.

# The store's catalog.
redis:
  enabled: true  # Bundled.
  external: false  # Instead, the one at secrets.redisUrl. With neither, each shard keeps a catalog in its memory.
  image: {repository: redis, tag: "7.4"}
  resources:
    requests: {cpu: 250m, memory: 1Gi}
    limits: {memory: 1Gi}

ray:
  head:
    resources:
      requests: {cpu: "1", memory: 6Gi}
      limits: {memory: 6Gi}
  # Keeps Ray's state in a Redis of its own, so that workers and gateways outlive the head.
  faultTolerance:
    enabled: true
    externalAddress: ""  # HOST:PORT of a Redis to use instead of the bundled one, with secrets.rayRedisPassword.
    reconnectSeconds: 600  # That the other pods wait for a new head.
    resources:
      requests: {cpu: 100m, memory: 512Mi}
      limits: {memory: 512Mi}
    persistence:
      enabled: true
      size: 1Gi
      storageClass: null
  idleSeconds: 60  # After which Ray's autoscaler removes a pod that has no worker.
  # Recreate has KubeRay replace every Ray pod at once when their specification changes.
  # Older releases of KubeRay lack it: look for spec.upgradeStrategy in your CRD.
  upgradeStrategy: ""

# Mounted at /models in workers and gateways; downloads go there. By default each pod has an empty folder of its own.
modelCache:
  existingClaim: ""
  persistence:  # A claim that all of them share.
    enabled: false
    size: 100Gi
    storageClass: null
    accessMode: ReadWriteMany

auth:
  enabled: true  # Clients need an API key. Ray's token and the cluster key are always on.

# A key that is left empty is made up on installation and kept by every upgrade.
secrets:
  existingSecret: ""  # Instead of all the rest: a Secret with the keys that docs/kubernetes.md lists.
  apiKeys: []
  adminKey: ""
  clusterKey: ""
  rayToken: ""
  rayRedisPassword: ""
  hubToken: ""  # For gated models. Never made up.
  redisUrl: ""  # For redis.external. Never made up.

# Which configuration is the newest; by default the release's revision. Tools that run `helm template`, such as
# Argo CD, always render revision 1: with them, raise this number with each change.
revision: null

networkPolicy:
  enabled: true
  # Each is a list of NetworkPolicy peers.
  clients: []  # May reach the gateways' two ports. Empty: anyone.
  monitoring: []  # May reach Ray's exporters, and the gateways' ports.
  machines: []  # Outside Kubernetes, that run `baton join`. May reach Ray, the workers and the store.

disruptionBudgets:
  enabled: true

monitoring:
  labels: {}  # By which your Prometheus selects monitors and rules.
  serviceMonitor:  # For the gateways. These three need the Prometheus Operator.
    enabled: false
    interval: 15s
  podMonitor:  # For Ray's exporters.
    enabled: false
    interval: 15s
  alerts:
    enabled: false
    firstTokenSeconds: 5  # At the 95th percentile.
    betweenTokensSeconds: 0.15
  dashboard:  # A ConfigMap for Grafana's sidecar.
    enabled: false
    labels: {grafana_dashboard: "1"}
  otlpEndpoint: ""  # An OpenTelemetry collector's URL for traces over HTTP, such as http://collector:4318/v1/traces.

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

clusterDomain: cluster.local
