"""KV transfer between a prefill node and a decode node, through vLLM's own connectors."""
