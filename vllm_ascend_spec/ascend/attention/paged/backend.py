"""vLLM's attention backend for Ascend."""

from dataclasses import replace

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionLayer
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheSpec
from vllm.v1.kv_cache_layout import KVCacheLayout

from vllm_ascend_spec.ascend.attention.paged.metadata import AscendMetadata, AscendMetadataBuilder
from vllm_ascend_spec.ascend.families import SERVED
from vllm_ascend_spec.ascend.limits import BLOCK_SIZES
from vllm_ascend_spec.ascend.ops.operators.write_kv import write_kv


def _write_to_cache(
    key: Tensor, value: Tensor, kv_cache: Tensor, slots: Tensor
) -> tuple[Tensor, Tensor]:
    """Writes a step's keys and values to their slots, and returns the K cache and the V cache.

    Each of the two is [blocks, block, kv_heads * head].
    """
    keys, values = kv_cache.unbind(1)
    by_head = (*keys.shape[:2], *key.shape[1:])
    write_kv(
        key[: slots.shape[0]].contiguous(),
        value[: slots.shape[0]].contiguous(),
        keys.view(by_head),
        values.view(by_head),
        slots,
    )
    return keys, values


class AscendAttention(AttentionImpl):
    """One layer's attention: it writes the KV cache, and then attends for each `Group`."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        if (
            alibi_slopes
            or sinks is not None
            or logits_soft_cap
            or kv_sharing_target_layer_name
            or attn_type != "decoder"
        ):
            raise ValueError(
                "vllm-ascend-spec has only causal attention, with no ALiBi, soft cap, sinks or "
                f"shared KV layers. It serves {SERVED}."
            )
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads or num_heads
        self.head_size = head_size
        self.scale = scale
        self.kv_cache_dtype = kv_cache_dtype
        self.window = sliding_window
        self.causal = True  # ascend/models/blocks.py turns it off in some layers of a block drafter

    def do_kv_cache_update(
        self,
        layer: AttentionLayer,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
    ) -> None:
        """Writes keys and values outside a forward pass. Rows with slot -1 go to the null block."""
        _write_to_cache(key, value, kv_cache, slot_mapping.clamp(min=0))

    def forward(
        self,
        layer: AttentionLayer,
        query: Tensor,  # [tokens, heads, head]
        key: Tensor,  # [tokens, kv_heads, head]
        value: Tensor,  # [tokens, kv_heads, head]
        kv_cache: Tensor,  # [blocks, 2, block, kv_heads * head]
        attn_metadata: AscendMetadata | None,
        output: Tensor,  # [tokens, heads, head]
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if attn_metadata is None:  # memory profiling
            return output.zero_()
        keys, values = _write_to_cache(key, value, kv_cache, attn_metadata.slots)
        for group in attn_metadata.groups:
            group.attend(query, keys, values, self.window, self.scale, output, self.causal)
        return output


class PagedBackend(AttentionBackend):
    supported_dtypes = [torch.bfloat16, torch.float16, torch.float32]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[AscendAttention]:
        return AscendAttention

    @staticmethod
    def get_builder_cls() -> type[AscendMetadataBuilder]:
        return AscendMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: KVCacheSpec | None = None) -> list[int]:
        return list(BLOCK_SIZES)

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        """Gives each token two head slots, one for K and one for V, that each hold every head.

        Ascend's operators take K and V as separate tensors.
        """
        row_bytes = spec.num_kv_heads * spec.head_size * spec.dtype.itemsize
        return replace(spec, num_head_slots=2, state_content_bytes=row_bytes)

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        # Head slots lie outside blocks, so that a layer's K and its V are each contiguous.
        return (KVCacheLayout.LHBNC,)
