"""MiniMax-M2, which normalizes its queries, and its keys, across all heads at once."""

from functools import partial

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.models.minimax_m2 import MiniMaxM2Attention, MiniMaxM2ForCausalLM

from vllm_ascend_spec import upstream
from vllm_ascend_spec.ascend.ops.operators.rms_norm import rms_norm


class _Attention(MiniMaxM2Attention):
    """Computes the norms itself. vLLM shards them with Triton kernels hidden in a custom op."""

    def forward(self, positions: Tensor, hidden_states: Tensor) -> Tensor:
        sizes = [self.q_size, self.kv_size, self.kv_size]
        query, key, value = self.qkv_proj(hidden_states)[0].split(sizes, dim=-1)
        query, key = self.rotary_emb(positions, *self._normed(query, key))
        return self.o_proj(self.attn(query, key, value))[0]

    def _normed(self, *query_and_key: Tensor) -> list[Tensor]:
        """Applies RMSNorm to each [tokens, this rank's heads * head size], across all ranks."""
        pairs = list(zip(query_and_key, (self.q_norm.weight, self.k_norm.weight), strict=True))
        ranks = self.q_norm.tp_world
        epsilon = self.q_norm.variance_epsilon
        if ranks == 1:
            return [rms_norm(x.contiguous(), gamma, epsilon) for x, gamma in pairs]
        in_float32 = [x.float() for x in query_and_key]
        # [2, tokens]: this rank's share of each mean square.
        shares = torch.stack([(x * x).sum(dim=1) / (x.shape[1] * ranks) for x in in_float32])
        scales = (tensor_model_parallel_all_reduce(shares) + epsilon).rsqrt()[..., None]
        return [(x * scales[i] * gamma).to(x.dtype) for i, (x, gamma) in enumerate(pairs)]


class MiniMaxM2(MiniMaxM2ForCausalLM):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        # vLLM reads config keys that the released checkpoints have but transformers does not write.
        config = vllm_config.model_config.hf_config
        rotary_dim = config.head_dim * config.rope_parameters.get("partial_rotary_factor", 1)
        defaults = {
            "rotary_dim": int(rotary_dim),
            "scoring_func": "sigmoid",
            "use_routing_bias": True,
        }
        config.update({key: value for key, value in defaults.items() if not hasattr(config, key)})
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        upstream.replace_layer_class(self, MiniMaxM2Attention, _Attention)
        for parameter in self.parameters():
            # A reload reads each loader's name, and those of the norms above have none.
            if isinstance(loader := getattr(parameter, "weight_loader", None), partial):
                vars(loader)["__name__"] = loader.func.__name__
