apiVersion: v2
name: baton
description: Disaggregated inference for hybrid linear-attention language models, on KubeRay
type: application
version: 0.1.0
appVersion: 0.1.0
keywords: [inference, llm, ray]
annotations:
  licenses: Apache-2.0
