# The settings of version 1 for an existing Ray cluster. Later releases must read this file unchanged.
version: 1
model: demo
ray_address: ray-head:6379
revision: 3
ray_metrics_port: 8080
groups:
  - name: readers
    role: prefill
    backend: cuda
    min_replicas: 1
    max_replicas: 4
    resources: {h100-pod: 1}
    workers_per_device: 2
    max_requests: 16
    worker_memory: 40 GB
  - role: decode
    backend: tpu
    replicas: 8
    labels:
      zone: east
  - {role: colocated, backend: cpu, replicas: 0}
target_ttft: 1.5
target_itl: 0.03
scale_up_after: 10
scale_down_after: 300
store: [store-0:50052, store-1:50052]
store_replicas: 2
sparse_pages: 32
tensor_parallel: 1
no_prefix_cache: true
snapshot_every: 0
worker_timeout: 20
recovery_timeout: 60
grace: 45
served_model_name: [qwen, default]
tool_parser: hermes
reasoning_parser: off
max_streams: 100
api_key: one
admin_key: two
cluster_key: three
allow_unauthenticated: true
