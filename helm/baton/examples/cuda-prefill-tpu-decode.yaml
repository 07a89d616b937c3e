# On GKE: H100s read the prompts, and TPU v6e chips write the answers.
# Add --set image.repository=... --set image.tag=..., having pushed TAG, TAG-cuda and TAG-tpu.
model: Qwen/Qwen3.5-9B
serve:
  dtype: bfloat16
  max_context: 32768

workerDefaults:
  resources:
    requests: {cpu: "8", memory: 48Gi}
    limits: {memory: 48Gi}
  sharedMemory: 8Gi

workerGroups:
  prefill-cuda:
    role: prefill
    backend: cuda
    replicas: 1
    image: {tagSuffix: -cuda}
    nodeSelector:
      cloud.google.com/gke-accelerator: nvidia-h100-80gb
  decode-tpu:
    role: decode
    backend: tpu
    replicas: 2
    workersPerPod: 1  # A pod must take every chip of its node.
    image: {tagSuffix: -tpu}
    nodeSelector:
      cloud.google.com/gke-tpu-accelerator: tpu-v6e-slice
      cloud.google.com/gke-tpu-topology: 1x1

store:
  shards: 2
