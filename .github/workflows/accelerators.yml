# Set the repository variable HAS_GPU_RUNNER or HAS_NPU_RUNNER to "true" once such a runner exists.
# There is no pull-request trigger, so a fork's code never reaches a self-hosted machine.
name: Accelerators
on:
  push:
    branches: [main]
  workflow_dispatch:
permissions:
  contents: read
jobs:
  gpu:
    if: vars.HAS_GPU_RUNNER == 'true'
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: make setup
      - run: .venv/bin/python -c "import torch; assert torch.cuda.is_available()"
      - run: .venv/bin/pytest -q -m parity
      - run: .venv/bin/pytest -q tests/e2e/test_fallback.py
  npu:
    # The runner has CANN, torch, torch-npu and vLLM installed as docs/install.md describes.
    if: vars.HAS_NPU_RUNNER == 'true'
    runs-on: [self-hosted, linux, npu]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: python3 -m pip install --no-build-isolation --no-deps --force-reinstall .
      - run: vllm-ascend-spec check
        env:
          ASCEND_SPEC_DEVICE: npu
