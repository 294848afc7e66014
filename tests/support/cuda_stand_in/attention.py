"""Paged attention that takes its inputs as FlashAttention does, and is one launch in a graph.

Every length is read from the device's tensors. The host's two bounds are fixed by a capture, as a
kernel's grid is, so a replay that exceeds them is an error.
"""

import torch
from torch import Tensor
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    MultipleOf,
)


@torch.library.custom_op("cuda_stand_in::write_kv", mutates_args=["cache"])
def write_kv(key: Tensor, value: Tensor, cache: Tensor, slots: Tensor) -> None:
    """`cache` is [blocks, kv_heads, block, 2 * head]. A slot of -1 is skipped."""
    rows = (slots >= 0).nonzero()[:, 0]
    places, size = slots[rows], cache.shape[2]
    cache[places // size, :, places % size] = torch.cat([key[rows], value[rows]], dim=-1)


@torch.library.custom_op("cuda_stand_in::attend", mutates_args=["output"])
def attend(
    query: Tensor,
    cache: Tensor,
    output: Tensor,
    block_table: Tensor,
    starts: Tensor,
    kv_lens: Tensor,
    max_query_len: int,
    max_kv_len: int,
    scale: float,
    window: int | None,
    causal: bool,
) -> None:
    output.zero_()
    size, bounds = cache.shape[2], starts.tolist()
    for blocks, first, end, kv_len in zip(
        block_table, bounds, bounds[1:], kv_lens.tolist(), strict=False
    ):
        if first == end or not kv_len:  # padding
            continue
        assert end - first <= max_query_len and kv_len <= max_kv_len, "The launch is too small."
        places = torch.arange(kv_len)
        back = torch.arange(kv_len - (end - first), kv_len)[:, None] - places  # [rows, keys]
        seen = (back.abs() < (window or max_kv_len + max_query_len)) & ((back >= 0) | (not causal))
        entries = cache[blocks[places // size].long(), :, places % size].transpose(0, 1)
        output[first:end] = torch.nn.functional.scaled_dot_product_attention(
            query[first:end].transpose(0, 1),
            *entries.chunk(2, dim=-1),
            attn_mask=seen,
            scale=scale,
            enable_gqa=True,
        ).transpose(0, 1)


class Attention(AttentionImpl):
    def __init__(
        self,
        num_heads,
        head_size,
        scale,
        num_kv_heads=None,
        alibi_slopes=None,
        sliding_window=None,
        kv_cache_dtype="auto",
        logits_soft_cap=None,
        attn_type="decoder",
        kv_sharing_target_layer_name=None,
        sinks=None,
    ):
        assert not (alibi_slopes or logits_soft_cap) and sinks is None and attn_type == "decoder"
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale
        self.kv_cache_dtype, self.window = kv_cache_dtype, sliding_window

    def do_kv_cache_update(self, layer, key, value, kv_cache, slot_mapping):
        write_kv(key, value, kv_cache, slot_mapping)

    def forward(self, layer, query, key, value, kv_cache, attn_metadata, output, **scales):
        if (batch := attn_metadata) is None:  # memory profiling
            return output.zero_()
        attend(
            query,
            kv_cache,
            output,
            batch.block_table_tensor,
            batch.query_start_loc,
            batch.seq_lens,
            batch.max_query_len,
            batch.max_seq_len,
            self.scale,
            self.window,
            batch.causal,
        )
        return output


class MetadataBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH  # as FlashAttention 2

    def __init__(self, kv_cache_spec, layer_names, vllm_config, device):
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        return common_attn_metadata


class Backend(AttentionBackend):
    supported_dtypes = [torch.bfloat16, torch.float16, torch.float32]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name():
        return "CUSTOM"

    @staticmethod
    def get_impl_cls():
        return Attention

    @staticmethod
    def get_builder_cls():
        return MetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec=None):
        return [MultipleOf(16)]

    @classmethod
    def supports_sliding_window(cls):
        return True

    @classmethod
    def supports_non_causal(cls):
        return True
