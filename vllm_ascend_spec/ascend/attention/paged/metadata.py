"""Splits a step's requests into attention calls that Ascend accepts, without reading lengths back.

The operator takes its lengths from the host, but after verification only the device knows them.
So short queries pass the host's upper bounds, with a mask built on the device that hides the
excess. Long queries are prefills, whose lengths the host knows exactly.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.utils.math_utils import cdiv
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)

from vllm_ascend_spec.ascend.limits import PACKED_HEAD_SIZE
from vllm_ascend_spec.ascend.ops.operators.attention import (
    BAND,
    CAUSAL,
    NO_WINDOW,
    NULL_BLOCK,
    OWN_MASK,
    attend,
    fixed_mask,
)
from vllm_ascend_spec.ascend.runtime.graph import Graph
from vllm_ascend_spec.speculation.tensors import spread

_graph_width: ContextVar[int | None] = ContextVar("keys of a graph", default=None)


@contextmanager
def for_a_graph(keys: int) -> Iterator[None]:
    """Metadata built in here holds for any batch of its size whose requests have no more keys."""
    token = _graph_width.set(keys)
    try:
        yield
    finally:
        _graph_width.reset(token)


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
    starts: Tensor  # [requests + 1], on the device; each one's first token in the step
    masked: bool
    packed: bool
    ragged: bool  # in a graph, only the device knows whether the requests have equal rows
    _arguments: dict[Any, tuple[Any, ...]] = field(default_factory=dict)  # by window and causality

    @cached_property
    def rows(self) -> int:
        return max(self.query_lens)

    @cached_property
    def _steps_back(self) -> Tensor:
        """[requests or 1, rows]: from a request's end to each row. Padding repeats its last."""
        like: dict[str, Any] = {"dtype": torch.int32, "device": self.starts.device}
        if not self.ragged:
            return torch.arange(self.rows, 0, -1, **like)[None]
        return (self.starts.diff()[:, None] - torch.arange(self.rows, **like)).clamp(min=1)

    @cached_property
    def _padding_indices(self) -> tuple[Tensor, Tensor]:
        """From the group's tokens to [requests * rows], and back."""
        starts = self.starts - self.tokens.start
        request, row = spread(starts, self.tokens.stop - self.tokens.start)
        sources = (starts[1:, None] - self._steps_back).flatten()
        return sources, request * self.rows + row.clamp(max=self.rows - 1)

    def attend(
        self,
        query: Tensor,  # the step's [tokens, heads, head]
        keys: Tensor,
        values: Tensor,
        window: int | None,
        scale: float,
        output: Tensor,  # likewise; this group's part is written
        causal: bool = True,  # or a row also sees its request's later rows
    ) -> None:
        if (window, causal) not in self._arguments:
            self._arguments[window, causal] = self._make_arguments(window, causal)
        query = query[self.tokens].contiguous()
        if padded := self.ragged and not self.packed and len(self.query_lens) > 1:
            query = query.index_select(0, self._padding_indices[0])
        result = attend(
            query if self.packed else query.unflatten(0, (-1, self.rows)),
            *(keys, values, *self._arguments[window, causal], scale),
            kv_lens=self.kv_lens,
        ).flatten(0, -3)
        if padded:
            torch.index_select(result, 0, self._padding_indices[1], out=output[self.tokens])
        else:
            output[self.tokens] = result

    def _make_arguments(self, window: int | None, causal: bool) -> tuple[Any, ...]:
        table = self._own_blocks() if self.masked or window else self.block_table.contiguous()
        if self.masked:
            return table, self._mask(window, causal), OWN_MASK, NO_WINDOW, self.query_lens
        assert causal, "a block of drafts is never as long as a prefill"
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

    def _mask(self, window: int | None, causal: bool) -> Tensor:
        # A padded request may have length 0. It sees key 0: Ascend mishandles a fully masked row.
        own_key = (self.seq_lens[:, None] - self._steps_back).clamp(min=0)[:, None, :, None]
        width = self.block_table.shape[1] * self.block_size
        keys = torch.arange(width, dtype=torch.int32, device=own_key.device)
        hidden = keys > (own_key if causal else own_key[:, :, -1:].expand_as(own_key))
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
        return self._build(common_attn_metadata, _graph_width.get())

    def build_for_cudagraph_capture(
        self, common_attn_metadata: CommonAttentionMetadata
    ) -> AscendMetadata:
        keys = _graph_width.get() or self.vllm_config.model_config.max_model_len
        return self._build(common_attn_metadata, keys)

    def _build(self, common: CommonAttentionMetadata, graph_keys: int | None) -> AscendMetadata:
        starts = common.query_start_loc_cpu.numpy()
        sizes = starts[1:] - starts[:-1]
        if sizes[-1] == 0:  # padded for one of vLLM's graphs: every request has the same rows
            sizes[:] = sizes[0]
        bounds = common.seq_lens_cpu_upper_bound  # vLLM gives none as it captures a block's graph
        Graph.kv_lens = np.maximum(sizes, 0 if bounds is None else bounds.numpy()[: len(sizes)])
        query_lens, kv_lens = sizes.tolist(), Graph.kv_lens.tolist()
        if graph_keys:
            kv_lens = [min(length, graph_keys) for length in kv_lens]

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
            blocks = cdiv(graph_keys or max(kv_lens[requests]), block_size)
            groups.append(
                Group(
                    *(tokens, lens, kv_lens[requests]),
                    *(common.block_table_tensor[requests, :blocks], block_size),
                    common.seq_lens[requests],
                    common.query_start_loc[requests.start : requests.stop + 1],
                    masked=not prefill,
                    packed=packed and bool(prefill),
                    ragged=(1 if graph_keys else min(lens)) < max(lens),
                )
            )
            first_request, first_token = requests.stop, tokens.stop
        return AscendMetadata(groups, common.slot_mapping[:first_token])
