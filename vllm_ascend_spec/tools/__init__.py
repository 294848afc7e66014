"""The `vllm-ascend-spec` command: `check`, `bench` and `status`."""
