"""The paged caches of latent attention, and the metadata with which they are read.

Ascend needs the latents, their rotary parts and an indexer's keys each in contiguous memory. So
each is a layer of its own to vLLM, with one row for a token. A layer's caches are all in one KV
cache group, so the metadata of its latents serves the others too.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayerConfig, MLAAttentionSpec

from vllm_ascend_spec.ascend.attention.paged.backend import PagedBackend
from vllm_ascend_spec.ascend.attention.paged.metadata import AscendMetadataBuilder, is_for_a_graph
from vllm_ascend_spec.ascend.ops.operators.write_rows import write_rows


@dataclass
class SparseMetadata:
    """One step's requests for sparse attention, which needs nothing from the host.

    Derived tensors are computed on first use, inside the forward pass. A graph then captures that
    computation, and all layers share the result.
    """

    common: CommonAttentionMetadata
    may_have_spare_rows: bool  # after the last request's, as a graph's padding has

    @cached_property
    def slots(self) -> Tensor:
        # Ascend's documentation allows no negative slot, so padding goes to vLLM's null block.
        return self.common.slot_mapping.clamp(min=0)

    @cached_property
    def batch(self) -> tuple[Tensor, Tensor, Tensor]:
        """The operators' block table, query ends and KV lengths."""
        requests = self.common.num_reqs
        table = self.common.block_table_tensor[:requests]
        ends = self.common.query_start_loc[1 : requests + 1]
        kv_lens = self.common.seq_lens[:requests]
        if not self.may_have_spare_rows:
            return table.contiguous(), ends, kv_lens
        # The operators would leave spare rows unwritten. So these become one more request, with no
        # keys, for which they write zeros.
        pad = nn.functional.pad
        tokens = len(self.common.slot_mapping)
        return pad(table, (0, 0, 0, 1)), pad(ends, (0, 1), value=tokens), pad(kv_lens, (0, 1))


class _NoMetadata(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def build(self, *args: Any, **kwargs: Any) -> SparseMetadata | None:
        return None


class _SparseBuilder(_NoMetadata):
    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> SparseMetadata:
        common = common_attn_metadata
        is_padded = int(common.query_start_loc_cpu[-1]) < len(common.slot_mapping)
        return SparseMetadata(common, is_padded or is_for_a_graph())


class _DenseBuilder(AscendMetadataBuilder):
    packs_prefills = True

    def min_rows(self, requests: int) -> int:
        """Returns 1, since CANN has other kernels for latent attention."""
        return 1


class CompanionBackend(PagedBackend):
    """The backend of a cache that is read with the metadata of its layer's latents."""

    @staticmethod
    def get_builder_cls() -> type[Any]:
        return _NoMetadata

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        return replace(spec, num_head_slots=1)


class DenseBackend(CompanionBackend):
    @staticmethod
    def get_builder_cls() -> type[Any]:
        return _DenseBuilder


class SparseBackend(CompanionBackend):
    @staticmethod
    def get_builder_cls() -> type[Any]:
        return _SparseBuilder


class RowCache(nn.Module, AttentionLayerBase):
    """A paged cache of one row for each token, of which every tensor-parallel rank has a copy."""

    def __init__(
        self,
        name: str,
        width: int,
        dtype: torch.dtype,
        backend: type[CompanionBackend] = CompanionBackend,
        needs_zeroing: bool = False,  # paged/zeroing.py says why
    ) -> None:
        super().__init__()
        self.name = name
        self.needs_zeroing = needs_zeroing
        self._width = width
        self._dtype = dtype
        self._backend = backend
        self.kv_cache = torch.tensor([])  # vLLM binds [blocks, 1, block, width]
        get_current_vllm_config().compilation_config.static_forward_context[name] = self

    def get_attn_backend(self) -> type[CompanionBackend]:
        return self._backend

    def get_kv_cache_config(self, vllm_config: VllmConfig) -> KVCacheLayerConfig:
        spec = MLAAttentionSpec(
            block_size=vllm_config.cache_config.block_size,
            num_kv_heads=1,
            max_tp_shards=1,
            head_size=self._width,
            dtype=self._dtype,
        )
        return FullAttentionManager.layer_config(spec)

    @property
    def metadata(self) -> Any:
        """This step's metadata. It is None while memory is profiled, when there is no cache."""
        by_layer = get_forward_context().attn_metadata
        return by_layer[self.name] if by_layer else None

    @property
    def blocks(self) -> Tensor:
        """[blocks, block, width]"""
        return self.kv_cache[:, 0]

    def write(self, slots: Tensor, rows: Tensor) -> None:
        write_rows(self.blocks.view(-1, self._width), slots, rows[: len(slots)])
