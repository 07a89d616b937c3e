# Prefill and decode on CPUs, with the tiny model that comes with Baton: a way to try the chart on any cluster.
# Add --set image.repository=... --set image.tag=...
model: demo
serve:
  disaggregate: always
  max_context: 2048

workerDefaults:
  resources:
    requests: {cpu: "1", memory: 4Gi}
    limits: {cpu: "2", memory: 4Gi}
  sharedMemory: 512Mi
  workerMemory: 1GiB

workerGroups:
  prefill-cpu: {role: prefill, backend: cpu, replicas: 1}
  decode-cpu: {role: decode, backend: cpu, replicas: 1}

store:
  memory: 512MiB
  resources:
    requests: {cpu: 500m, memory: 1Gi}
    limits: {memory: 1Gi}
