"""The indexer of sparse attention, which chooses the keys that each row attends to."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig
from vllm.config import CacheConfig, VllmConfig
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.quantization import QuantizationConfig

from vllm_ascend_spec.ascend.attention.latent.caches import RowCache, SparseMetadata
from vllm_ascend_spec.ascend.attention.latent.kind import INT8
from vllm_ascend_spec.ascend.limits import INDEX_HEAD_SIZE
from vllm_ascend_spec.ascend.ops.operators.dynamic_quant import dynamic_quant
from vllm_ascend_spec.ascend.ops.operators.linear import linear, pack_weight
from vllm_ascend_spec.ascend.ops.operators.quant_select_keys import quant_select_keys
from vllm_ascend_spec.ascend.ops.operators.rotary import rotary
from vllm_ascend_spec.ascend.ops.operators.select_keys import select_keys
from vllm_ascend_spec.ascend.quantization.formats.base import QuantFormat

_NORM_EPSILON = 1e-6  # No config states it.


def _hadamard(size: int) -> Tensor:
    """Returns Sylvester's orthogonal matrix, in the default dtype and on the default device."""
    matrix, block = torch.ones(1, 1, device="cpu"), torch.tensor([[1, 1], [1, -1]], device="cpu")
    while len(matrix) < size:
        matrix = torch.kron(block, matrix)
    return (matrix * size**-0.5).to(torch.get_default_device())


class Indexer(nn.Module):
    """It takes the arguments and the weights of vLLM's `Indexer`, which works only in FP8."""

    def __init__(
        self,
        vllm_config: VllmConfig,
        config: PretrainedConfig,
        hidden_size: int,
        q_lora_rank: int,
        quant_config: QuantizationConfig | None,
        cache_config: CacheConfig,
        topk_indices_buffer: Tensor,
        prefix: str = "",
        is_inplace_rope: bool = False,
    ) -> None:
        super().__init__()
        self._heads: int = config.index_n_heads
        self._count: int = config.index_topk

        def projection(name: str, inputs: int, outputs: int) -> ReplicatedLinear:
            options = {"bias": False, "return_bias": False, "quant_config": quant_config}
            return ReplicatedLinear(inputs, outputs, prefix=f"{prefix}.{name}", **options)

        self.wq_b = projection("wq_b", q_lora_rank, self._heads * INDEX_HEAD_SIZE)
        self.wk = projection("wk", hidden_size, INDEX_HEAD_SIZE)
        self.weights_proj = projection("weights_proj", hidden_size, self._heads)
        self.k_norm = nn.LayerNorm(INDEX_HEAD_SIZE, _NORM_EPSILON, dtype=torch.float32)
        self.k_norm.requires_grad_(False)

        is_exempt = isinstance(quant_config, QuantFormat) and quant_config.keeps_float_keys(prefix)
        is_int8 = vllm_config.attention_config.indexer_kv_dtype == INT8 and not is_exempt
        dtype = torch.int8 if is_int8 else torch.get_default_dtype()
        self.keys = RowCache(f"{prefix}.keys", INDEX_HEAD_SIZE, dtype)
        self.key_scales = RowCache(f"{prefix}.key_scales", 1, torch.float16) if is_int8 else None
        if is_int8:
            self._hadamard = pack_weight(_hadamard(INDEX_HEAD_SIZE))

    def forward(
        self,
        hidden_states: Tensor,
        query_latents: Tensor,  # [tokens, q_lora_rank]
        positions: Tensor,
        rope: Any,  # vLLM's rotary embedding, for its table
        metadata: SparseMetadata | None,
        chooses: bool = True,
    ) -> Tensor | None:
        """Caches the step's keys, and returns [tokens, 1, count] of each row's best keys.

        It returns None if there is no cache yet, or if it is only to cache.
        """
        key = self.k_norm(self.wk(hidden_states).float()).to(hidden_states.dtype)
        query = self.wq_b(query_latents) if chooses else key
        table = rope._match_cos_sin_cache_dtype(key)
        query, key = rotary(positions, query, key, table, INDEX_HEAD_SIZE, not rope.is_neox_style)
        if metadata is None:
            return None
        if self.key_scales is not None:
            key, key_scales = self._quantized(key)
            self.key_scales.write(metadata.slots, key_scales[:, None])
        self.keys.write(metadata.slots, key)
        if not chooses:
            return None

        # The model also scales the scores by a constant, which changes no choice.
        weights = self.weights_proj(hidden_states)
        by_head = (-1, self._heads, INDEX_HEAD_SIZE)
        batch = (*metadata.batch, self._count)
        if self.key_scales is None:
            return select_keys(query.view(by_head), self.keys.blocks, weights, *batch)
        query, query_scales = self._quantized(query)
        scales = query_scales.view_as(weights), self.key_scales.blocks
        return quant_select_keys(
            query.view(by_head), self.keys.blocks, weights.half(), *scales, *batch
        )

    def _quantized(self, heads: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each head as a row of int8, and its float16 scale.

        The rotation spreads a head's outliers over its values, and changes no dot product.
        """
        rotated = linear(heads.view(-1, INDEX_HEAD_SIZE), self._hadamard, INDEX_HEAD_SIZE, None)
        steps, scales = dynamic_quant(rotated)
        return steps, scales.half()
