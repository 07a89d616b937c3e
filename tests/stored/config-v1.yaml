# Every setting of version 1. Later releases must read this file unchanged.
version: 1
model: demo
prefill: [cuda:2]
decode:
  - cuda:4
  - cpu
colocated: cpu
host: 127.0.0.2
port: 50052
http_port: 8001
dtype: float32
speculate: off
disaggregate: always
max_context: 1024
max_requests: 32
max_queue: 0
worker_memory: 40GB
store_memory: 512MiB
redis: redis://127.0.0.1:6379/1
no_dashboard: true
random_weights: false
