"""Qwen2 is Llama with a bias on the query, key and value projections."""

from vllm.config import VllmConfig
from vllm.model_executor.models.llama import LlamaForCausalLM


class Qwen2(LlamaForCausalLM):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        vllm_config.model_config.hf_config.qkv_bias = True
        super().__init__(vllm_config=vllm_config, prefix=prefix)
