"""MiniMax-M2, whose queries and keys have one norm over all their heads."""

from typing import Any

import torch
from torch import Tensor
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.models.minimax_m2 import MiniMaxM2Attention, MiniMaxM2ForCausalLM

from vllm_ascend_spec.ascend.ops.operators.rms_norm import rms_norm


class _Attention(MiniMaxM2Attention):
    """vLLM's splits the norm with Triton kernels, inside an operator that hides them."""

    def forward(self, positions: Tensor, hidden_states: Tensor) -> Tensor:
        sizes = [self.q_size, self.kv_size, self.kv_size]
        query, key, value = self.qkv_proj(hidden_states)[0].split(sizes, dim=-1)
        query, key = self.rotary_emb(positions, *self._normed(query, key))
        return self.o_proj(self.attn(query, key, value))[0]

    def _normed(self, *both: Tensor) -> list[Tensor]:
        pairs = list(zip(both, (self.q_norm.weight, self.k_norm.weight), strict=True))
        ranks, epsilon = self.q_norm.tp_world, self.q_norm.variance_epsilon
        if ranks == 1:
            return [rms_norm(x.contiguous(), gamma, epsilon) for x, gamma in pairs]
        wide = [x.float() for x in both]
        shares = torch.stack([(x * x).sum(dim=1) / (x.shape[1] * ranks) for x in wide])
        scales = (tensor_model_parallel_all_reduce(shares) + epsilon).rsqrt()[..., None]
        return [(x * scales[i] * gamma).to(x.dtype) for i, (x, gamma) in enumerate(pairs)]


class MiniMaxM2(MiniMaxM2ForCausalLM):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        # vLLM reads keys that the released checkpoints have, and transformers does not write.
        config = vllm_config.model_config.hf_config
        rotated = config.head_dim * config.rope_parameters.get("partial_rotary_factor", 1)
        usual = {"rotary_dim": int(rotated), "scoring_func": "sigmoid", "use_routing_bias": True}
        config.update({key: value for key, value in usual.items() if not hasattr(config, key)})
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        for layer in self.modules():
            if isinstance(layer, MiniMaxM2Attention):
                layer.__class__ = _Attention  # vLLM's layers name the class that they build
