"""Splits a step's requests into attention calls that Ascend accepts, without reading lengths back.

The operator takes its lengths from the host, but after verification only the device knows them.
So short queries pass the host's upper bounds, with a mask built on the device that hides the
excess. Long queries are prefills, whose lengths the host knows exactly.
"""

from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import accumulate, groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.utils.math_utils import cdiv
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)

from vllm_ascend_spec import device
from vllm_ascend_spec.device.base import (
    FIXED_MASK_SIZE,
    NO_WINDOW,
    PACKED_HEAD_SIZE,
    PagedBatch,
    SparseMode,
)


@cache
def causal_mask(where: torch.device) -> Tensor:
    return torch.ones(FIXED_MASK_SIZE, FIXED_MASK_SIZE, dtype=torch.bool, device=where).triu(1)


@dataclass
class Group:
    """Adjacent requests that share one attention call.

    Device tensors are made on first use, inside the forward pass: a graph then captures their
    making, and the layers share them.
    """

    tokens: slice
    query_lens: list[int]
    kv_lens: list[int]  # exact, unless there are seq_lens
    block_table: Tensor  # [requests, blocks]
    block_size: int
    seq_lens: Tensor | None = None  # [requests], on the device
    packed: bool = False
    _batches: dict[int | None, PagedBatch] = field(default_factory=dict)

    @cached_property
    def rows(self) -> int:
        return max(self.query_lens)

    @cached_property
    def ragged(self) -> bool:
        return min(self.query_lens) < self.rows

    @cached_property
    def _padded_rows(self) -> np.ndarray:
        """[requests, rows]: the request's own row at each place. Padding repeats its last."""
        return np.minimum(np.arange(self.rows), np.array(self.query_lens)[:, None] - 1)

    @cached_property
    def _padding_indices(self) -> tuple[Tensor, Tensor]:
        lens = np.array(self.query_lens)
        sources = self._padded_rows + (lens.cumsum() - lens)[:, None]
        live = np.flatnonzero(np.arange(self.rows) < lens[:, None])
        return self._to_device(sources.ravel()), self._to_device(live)

    def _to_device(self, values: np.ndarray) -> Tensor:
        return async_tensor_h2d(values, device=self.block_table.device)

    def pad(self, query: Tensor) -> Tensor:
        """From the step's [tokens, heads, head] to the operator's layout."""
        query = query[self.tokens]
        if self.packed:
            return query.contiguous()
        if self.ragged:
            query = query.index_select(0, self._padding_indices[0])
        return query.unflatten(0, (-1, self.rows)).contiguous()

    def unpad(self, output: Tensor) -> Tensor:
        if self.packed:
            return output
        output = output.flatten(0, 1)
        return output.index_select(0, self._padding_indices[1]) if self.ragged else output

    def batch(self, window: int | None) -> PagedBatch:
        if window not in self._batches:
            self._batches[window] = self._make_batch(window)
        return self._batches[window]

    def _make_batch(self, window: int | None) -> PagedBatch:
        table = self.block_table.contiguous()
        if self.seq_lens is not None:
            mask = self._mask(self.seq_lens, window)
            return PagedBatch("BSND", self.query_lens, self.kv_lens, table, SparseMode.MASK, mask)
        return PagedBatch(
            layout="TND" if self.packed else "BSND",
            query_lens=list(accumulate(self.query_lens)) if self.packed else self.query_lens,
            kv_lens=self.kv_lens,
            block_table=table,
            sparse_mode=SparseMode.BAND if window else SparseMode.CAUSAL,
            mask=causal_mask(table.device),
            look_back=window - 1 if window else NO_WINDOW,
        )

    def _mask(self, seq_lens: Tensor, window: int | None) -> Tensor:
        like: dict[str, Any] = {"dtype": torch.int32, "device": seq_lens.device}
        if self.ragged:
            from_end = np.array(self.query_lens)[:, None] - self._padded_rows
            steps_back = self._to_device(from_end.astype(np.int32))
        else:
            steps_back = torch.arange(self.rows, 0, -1, **like)
        # A padded request has length 0. It sees key 0, since Ascend mishandles a fully masked row.
        own_key = (seq_lens[:, None] - steps_back).clamp(min=0)[:, None, :, None]
        keys = torch.arange(self.block_table.shape[1] * self.block_size, **like)
        hidden = keys > own_key
        return hidden | (keys <= own_key - window) if window else hidden


@dataclass
class AscendMetadata:
    groups: list[Group]
    slot_mapping: Tensor  # [tokens]; -1 for a padded row

    @cached_property
    def slots(self) -> Tensor:
        # Ascend's documents allow no negative slot, so padding goes to vLLM's null block.
        return self.slot_mapping.clamp(min=0)


class AscendMetadataBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        # A draft model's first pass has one more row than the k + 1 that were verified.
        self.longest_decode = vllm_config.num_speculative_tokens + 2

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> AscendMetadata:
        return self._build(common_attn_metadata, fixed_width=False)

    def build_for_cudagraph_capture(
        self, common_attn_metadata: CommonAttentionMetadata
    ) -> AscendMetadata:
        return self._build(common_attn_metadata, fixed_width=True)

    def _build(self, common: CommonAttentionMetadata, fixed_width: bool) -> AscendMetadata:
        query_lens = np.diff(common.query_start_loc_cpu.numpy()).tolist()
        if query_lens[-1] == 0:  # padded for a graph: every request has the same number of rows
            query_lens = [query_lens[0]] * len(query_lens)
        bounds = common.seq_lens_cpu_upper_bound.tolist()
        kv_lens = [max(pair) for pair in zip(query_lens, bounds, strict=False)]
        device.current().staged_kv_lens = kv_lens

        block_size = self.kv_cache_spec.block_size
        packed = self.kv_cache_spec.head_size == PACKED_HEAD_SIZE

        def kind(rows: int) -> int:
            if rows <= self.longest_decode:
                return 0
            # Prefills that cannot be packed share a call with others of a similar length.
            return 1 if packed else rows.bit_length()

        groups, first_request, first_token = [], 0, 0
        for prefill, members in groupby(query_lens, kind):
            lens = list(members)
            requests = slice(first_request, first_request + len(lens))
            tokens = slice(first_token, first_token + sum(lens))
            width = None if fixed_width else cdiv(max(kv_lens[requests]), block_size)
            table = common.block_table_tensor[requests, :width]
            seq_lens = None if prefill else common.seq_lens[requests]
            is_packed = packed and bool(prefill)
            groups.append(
                Group(tokens, lens, kv_lens[requests], table, block_size, seq_lens, is_packed)
            )
            first_request, first_token = requests.stop, tokens.stop
        return AscendMetadata(groups, common.slot_mapping[:first_token])
