"""`vllm-ascend-spec status` reads and steers a running server."""
