self-hosted-runner:
  labels: [gpu, npu]
