# Qwen3.5-9B on NVIDIA GPUs of 80 GB. The two pools grow and shrink separately.
# Add --set image.repository=... --set image.tag=..., having pushed TAG and TAG-cuda.
model: Qwen/Qwen3.5-9B
serve:
  max_context: 32768
  target_ttft: 2.0
  target_itl: 0.05

workerDefaults:
  image: {tagSuffix: -cuda}
  resources:
    requests: {cpu: "8", memory: 48Gi}
    limits: {memory: 48Gi}
  sharedMemory: 8Gi

workerGroups:
  prefill-cuda: {role: prefill, backend: cuda, replicas: 1, maxReplicas: 4}
  decode-cuda: {role: decode, backend: cuda, replicas: 2, maxReplicas: 8}

store:
  shards: 2
  persistence: {enabled: true}

# Needs a storage class that many nodes can mount. Without it, each pod downloads the model.
modelCache:
  persistence: {enabled: true}
