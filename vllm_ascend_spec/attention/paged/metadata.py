"""Splits a step's requests into attention calls that Ascend accepts, without reading lengths back.

The operator takes its lengths from the host, but after verification only the device knows them.
So short queries pass the host's upper bounds, with a mask built on the device that hides the
excess. Long queries are prefills, whose lengths the host knows exactly.
"""

from dataclasses import dataclass, field
from functools import cached_property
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

from vllm_ascend_spec.device.graph import Graph
from vllm_ascend_spec.operators.attention import (
    BAND,
    CAUSAL,
    NO_WINDOW,
    NULL_BLOCK,
    OWN_MASK,
    attention,
    fixed_mask,
)
from vllm_ascend_spec.operators.limits import PACKED_HEAD_SIZE


@dataclass
class Group:
    """Adjacent requests that share one attention call.

    Device tensors are made on first use, inside the forward pass: a graph then captures their
    making, and the layers share them.
    """

    tokens: slice
    query_lens: list[int]
    kv_lens: list[int]  # exact, unless it is masked
    block_table: Tensor  # [requests, blocks]
    block_size: int
    seq_lens: Tensor  # [requests], on the device
    masked: bool
    packed: bool = False
    _arguments: dict[int | None, tuple[Any, ...]] = field(default_factory=dict)  # by window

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

    def attend(
        self, query: Tensor, keys: Tensor, values: Tensor, window: int | None, scale: float
    ) -> Tensor:
        """From the step's [tokens, heads, head] to this group's."""
        if window not in self._arguments:
            self._arguments[window] = self._make_arguments(window)
        query, padded = query[self.tokens].contiguous(), self.ragged and not self.packed
        if padded:
            query = query.index_select(0, self._padding_indices[0])
        output = attention(
            query if self.packed else query.unflatten(0, (-1, self.rows)),
            *(keys, values, *self._arguments[window], scale),
            actual_seq_lengths_kv=self.kv_lens,
        ).flatten(0, -3)
        return output.index_select(0, self._padding_indices[1]) if padded else output

    def _make_arguments(self, window: int | None) -> tuple[Any, ...]:
        table = self._own_blocks() if self.masked or window else self.block_table.contiguous()
        if self.masked:
            return table, self._mask(window), OWN_MASK, NO_WINDOW, self.query_lens
        lens = list(accumulate(self.query_lens)) if self.packed else self.query_lens
        mode, look_back = (BAND, window - 1) if window else (CAUSAL, NO_WINDOW)
        return table, fixed_mask(table.device), mode, look_back, lens

    def _own_blocks(self) -> Tensor:
        """The table, with a request's last block wherever it has none: below its window and past
        its end. Ascend reads hidden keys too, and another's block may hold a NaN."""
        table = self.block_table
        last = ((self.seq_lens.long() - 1).clamp(min=0) // self.block_size)[:, None]
        columns = torch.arange(table.shape[1], device=table.device)
        return table.where((table != NULL_BLOCK) & (columns < last), table.gather(1, last))

    def _mask(self, window: int | None) -> Tensor:
        seq_lens = self.seq_lens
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
        Graph.kv_lens = kv_lens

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
            where = (kv_lens[requests], table, block_size, common.seq_lens[requests])
            groups.append(Group(tokens, lens, *where, not prefill, packed and bool(prefill)))
            first_request, first_token = requests.stop, tokens.stop
        return AscendMetadata(groups, common.slot_mapping[:first_token])
