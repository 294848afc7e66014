name: CPU
on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/huggingface
            ~/.cache/vllm-ascend-spec
          key: models-${{ hashFiles('tests/support/*.py', 'tools/fetch_models.py') }}
      - run: .ci/run
      - if: github.event_name == 'schedule'
        run: make test-slow
  newer-vllm:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/cache/restore@v4
        with:
          path: |
            ~/.cache/huggingface
            ~/.cache/vllm-ascend-spec
          key: models-${{ hashFiles('tests/support/*.py', 'tools/fetch_models.py') }}
      - run: make test test-slow VLLM=0.36.0
