"""The layer of latent attention, dense or sparse, in its absorbed form.

A token's keys and values are linear maps of its one latent. So the map of the keys is applied to
the queries instead, and that of the values to the result, and all heads attend to the latents.
Prefills do so too, because Ascend's other form does not take GLM's heads, and reads no cached
prefix without expanding it.
"""

import torch
from torch import Tensor, nn
from vllm.config import CacheConfig
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.mla import MLAModules, MultiHeadLatentAttentionWrapper
from vllm.utils.math_utils import next_power_of_2

from vllm_ascend_spec.ascend.attention.latent.caches import (
    DenseBackend,
    RowCache,
    SparseBackend,
    SparseMetadata,
)
from vllm_ascend_spec.ascend.attention.latent.kind import INT8
from vllm_ascend_spec.ascend.attention.paged.metadata import AscendMetadata
from vllm_ascend_spec.ascend.layers.packing import claim_for_packing, in_place_of
from vllm_ascend_spec.ascend.limits import LATENT_ROPE_SIZE, LATENT_SIZE
from vllm_ascend_spec.ascend.ops.operators.head_matmul import head_matmul, pack_heads
from vllm_ascend_spec.ascend.ops.operators.latent_attention import attend_to_latents
from vllm_ascend_spec.ascend.ops.operators.quant_sparse_attention import (
    as_int8_rows,
    quant_sparse_attention,
    row_bytes,
)
from vllm_ascend_spec.ascend.ops.operators.rotary import rotary
from vllm_ascend_spec.ascend.ops.operators.select_keys import NO_KEY
from vllm_ascend_spec.ascend.ops.operators.sparse_attention import sparse_attention


class _Absorbed(UnquantizedLinearMethod):
    """The method of `kv_b_proj`, which takes its weight apart into the two maps of each head."""

    def __init__(self, key_size: int, value_size: int) -> None:
        super().__init__()
        self._sizes = [key_size, value_size]
        self._into_latents: Tensor | None = None
        self._into_values: Tensor | None = None

    def process_weights_after_loading(self, layer: LinearBase) -> None:
        if not claim_for_packing(layer.weight):
            return
        by_head = layer.weight.data.unflatten(0, (-1, sum(self._sizes)))
        for_keys, for_values = by_head.split(self._sizes, dim=1)
        self._into_latents = in_place_of(self._into_latents, pack_heads(for_keys.mT))
        self._into_values = in_place_of(self._into_values, pack_heads(for_values))
        layer.weight.data = layer.weight.new_empty(0, LATENT_SIZE)

    def as_latents(self, query: Tensor) -> Tensor:
        return head_matmul(query, self._into_latents, LATENT_SIZE)

    def as_values(self, latents: Tensor) -> Tensor:
        return head_matmul(latents, self._into_values, self._sizes[1])


class LatentAttentionLayer(MultiHeadLatentAttentionWrapper):
    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        scale: float,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        v_head_dim: int,
        q_lora_rank: int | None,
        kv_lora_rank: int,
        mla_modules: MLAModules,
        cache_config: CacheConfig,
        quant_config: object = None,
        prefix: str = "",
        skip_topk: bool = False,
        **for_cuda: object,
    ) -> None:
        nn.Module.__init__(self)  # vLLM's constructor builds an attention layer for CUDA.
        self._mla_modules = mla_modules
        self._heads = num_heads
        self._scale = scale
        self._key_size = qk_nope_head_dim
        self._maps = _Absorbed(qk_nope_head_dim, v_head_dim)
        mla_modules.kv_b_proj.quant_method = self._maps

        # vLLM's MTP drafter finds these two by name, to reuse the first draft step's choice.
        self.skip_topk = skip_topk
        if mla_modules.is_sparse:
            # [tokens, count]; an indexer leaves its choice here for the layers after it
            self.topk_indices_buffer = mla_modules.topk_indices_buffer.fill_(NO_KEY)

        dtype, is_dense = torch.get_default_dtype(), not mla_modules.is_sparse
        self.ropes: RowCache | None = None  # An int8 cache holds them beside the latents.
        if cache_config.cache_dtype == INT8:
            self.latents = RowCache(f"{prefix}.attn", row_bytes(dtype), torch.int8, SparseBackend)
        else:
            backend = DenseBackend if is_dense else SparseBackend
            self.latents = RowCache(f"{prefix}.attn", LATENT_SIZE, dtype, backend, is_dense)
            self.ropes = RowCache(
                f"{prefix}.ropes", LATENT_ROPE_SIZE, dtype, needs_zeroing=is_dense
            )

    def use_projections_of(self, attention: nn.Module) -> None:
        """Takes the projections from their owner again, where LoRA has wrapped them."""
        for name in ("fused_qkv_a_proj", "kv_a_proj_with_mqa", "q_b_proj", "q_proj", "o_proj"):
            setattr(self._mla_modules, name, getattr(attention, name, None))

    def forward(
        self, positions: Tensor, hidden_states: Tensor, llama_4_scaling: None = None
    ) -> Tensor:
        parts, metadata = self._mla_modules, self.latents.metadata
        query_latents, query, keys = self._project(hidden_states)
        latents = parts.kv_a_layernorm(keys[:, :LATENT_SIZE])
        table = parts.rotary_emb._match_cos_sin_cache_dtype(query)
        unrotated = query[..., self._key_size :].flatten(1), keys[:, LATENT_SIZE:]
        query_ropes, ropes = rotary(positions, *unrotated, table, LATENT_ROPE_SIZE, True)
        query = self._padded(self._maps.as_latents(query[..., : self._key_size]))
        query_ropes = self._padded(query_ropes.view(-1, self._heads, LATENT_ROPE_SIZE))
        if parts.indexer is not None:
            rope = parts.indexer_rotary_emb
            chooses = not self.skip_topk
            chosen = parts.indexer(hidden_states, query_latents, positions, rope, metadata, chooses)
            if chosen is not None:
                self.topk_indices_buffer[: len(chosen)] = chosen[:, 0]

        if metadata is None:
            output = torch.zeros_like(query)
        else:
            self._write(metadata.slots, latents, ropes)
            attend = self._attend_sparsely if parts.is_sparse else self._attend_densely
            output = attend(query, query_ropes, metadata)
        return parts.o_proj(self._maps.as_values(output[:, : self._heads]).flatten(1))[0]

    def _project(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the input of the queries' projection, the queries [tokens, heads, head], and
        each token's latent and rotary part before their norm and rotation."""
        parts = self._mla_modules
        if parts.fused_qkv_a_proj is None:
            source, query = hidden_states, parts.q_proj(hidden_states)[0]
            keys = parts.kv_a_proj_with_mqa(hidden_states)[0]
        else:
            both, key_size = (
                parts.fused_qkv_a_proj(hidden_states)[0],
                LATENT_SIZE + LATENT_ROPE_SIZE,
            )
            source, keys = parts.q_a_layernorm(both[:, :-key_size]), both[:, -key_size:]
            query = parts.q_b_proj(source)[0]
        return source, query.unflatten(1, (self._heads, -1)), keys

    def _padded(self, query: Tensor) -> Tensor:
        """Adds heads of zeros, since Ascend takes only a power of two."""
        missing = next_power_of_2(self._heads) - self._heads
        return nn.functional.pad(query, (0, 0, 0, missing)) if missing else query

    def _write(self, slots: Tensor, latents: Tensor, ropes: Tensor) -> None:
        if self.ropes is None:
            self.latents.write(slots, as_int8_rows(latents, ropes))
        else:
            self.latents.write(slots, latents)
            self.ropes.write(slots, ropes)

    def _attend_densely(
        self, query: Tensor, query_ropes: Tensor, metadata: AscendMetadata
    ) -> Tensor:
        assert self.ropes is not None
        # Only data-parallel ranks pad a step beyond its requests. Those rows must stay finite.
        is_whole = metadata.groups[-1].tokens.stop == len(query)
        output = torch.empty_like(query) if is_whole else torch.zeros_like(query)
        for group in metadata.groups:
            block_table, mask, sparse_mode, _, query_lens = group.arguments()
            result = attend_to_latents(
                group.rows_of(query),
                group.rows_of(query_ropes),
                self.latents.blocks,
                self.ropes.blocks,
                block_table,
                mask,
                sparse_mode,
                query_lens,
                self._scale,
                kv_lens=group.kv_lens,
                latest=group.latest,
            )
            group.store(result, output)
        return output

    def _attend_sparsely(
        self, query: Tensor, query_ropes: Tensor, metadata: SparseMetadata
    ) -> Tensor:
        others = self.topk_indices_buffer[: len(query), None], *metadata.batch, self._scale
        if self.ropes is None:
            whole = torch.cat([query, query_ropes], dim=2)
            return quant_sparse_attention(whole, self.latents.blocks, *others)
        return sparse_attention(query, query_ropes, self.latents.blocks, self.ropes.blocks, *others)
