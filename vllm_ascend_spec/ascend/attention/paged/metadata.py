"""Splits a step's requests into attention calls that Ascend accepts, without reading lengths back.

The attention operator takes its KV lengths from the host, but after verification only the device
knows how many draft tokens were accepted. So short queries pass the host's upper bounds, with a
mask that is built on the device and hides the excess. Long queries are prefills, whose lengths the
host knows exactly.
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
from vllm.config import VllmConfig
from vllm.utils.math_utils import cdiv
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.kv_cache_interface import AttentionSpec

from vllm_ascend_spec.ascend import runtime
from vllm_ascend_spec.ascend.limits import (
    LARGEST_PACKED_HEAD_SIZE,
    PACKED_HEAD_SIZE,
    ROWS_FOR_SMALL_PIECES,
)
from vllm_ascend_spec.ascend.ops import forms
from vllm_ascend_spec.ascend.ops.operators.attention import (
    BAND,
    CAUSAL,
    NO_WINDOW,
    NULL_BLOCK,
    OWN_MASK,
    attend,
    fixed_mask,
)
from vllm_ascend_spec.ascend.runtime.graph import LatestBatch
from vllm_ascend_spec.speculation.tensors import spread

_graph_kv_len: ContextVar[int | None] = ContextVar("KV length of a graph", default=None)


@contextmanager
def metadata_for_graph(keys: int) -> Iterator[None]:
    """Makes the metadata that is built inside it fit for capture in a graph.

    Such metadata holds for any batch of the same size whose KV lengths are at most `keys`.
    """
    token = _graph_kv_len.set(keys)
    try:
        yield
    finally:
        _graph_kv_len.reset(token)


def is_for_a_graph() -> bool:
    return _graph_kv_len.get() is not None


def packs_prefills(head_size: int) -> bool:
    is_proven = head_size <= LARGEST_PACKED_HEAD_SIZE and forms.PREFILLS.is_at("packed")
    return head_size == PACKED_HEAD_SIZE or is_proven


def leaves_cores_idle(requests: int, kv_heads: int) -> bool:
    """Tells whether some matrix cores would get no work, unless the requests' keys were split."""
    return requests * kv_heads < runtime.current().matrix_cores()


def min_decode_rows(requests: int, kv_heads: int) -> int:
    is_padded = forms.FEW_REQUESTS.is_at("padded_rows") and leaves_cores_idle(requests, kv_heads)
    return ROWS_FOR_SMALL_PIECES if is_padded else 1


@dataclass
class Group:
    """Adjacent requests that share one attention call.

    Derived device tensors are computed on first use, inside the forward pass. A graph then captures
    that computation, and all layers share the result.
    """

    tokens: slice  # the group's part of the step's tokens
    query_lens: list[int]
    kv_lens: list[int]  # upper bounds if `masked`, and otherwise exact
    block_table: Tensor  # [requests, blocks]
    block_size: int
    seq_lens: Tensor  # [requests], on the device; the exact KV lengths
    starts: Tensor  # [requests + 1], on the device; each request's first token in the step
    masked: bool  # short queries, which get a mask of their own in place of a fixed one
    packed: bool  # the query stays [tokens, heads, head] (TND), and is not padded to equal rows
    ragged: bool  # the query lengths may differ; in a graph, only the device knows if they do
    latest: LatestBatch  # the builder's, for a graph that captures this group's calls
    min_rows: int = 1  # each request's query is padded to at least so many rows
    # The results of `_make_arguments`, by (window, causal).
    _arguments: dict[tuple[int | None, bool], tuple[Any, ...]] = field(default_factory=dict)

    @cached_property
    def rows(self) -> int:
        """The query length to which every request is padded."""
        return max(*self.query_lens, self.min_rows)

    @cached_property
    def _is_lengthened(self) -> bool:
        return self.rows > max(self.query_lens)

    @cached_property
    def _distances_from_end(self) -> Tensor:
        """[requests or 1, rows]: each row's distance from its request's end, 1 for the last.

        Rows of padding repeat the request's last row.
        """
        options: dict[str, Any] = {"dtype": torch.int32, "device": self.starts.device}
        if not (self.ragged or self._is_lengthened):
            return torch.arange(self.rows, 0, -1, **options)[None]
        return (self.starts.diff()[:, None] - torch.arange(self.rows, **options)).clamp(min=1)

    @cached_property
    def _padding_indices(self) -> tuple[Tensor, Tensor]:
        """The indices that pad the group's tokens to [requests * rows], and those that undo it."""
        starts = self.starts - self.tokens.start
        request, row = spread(starts, self.tokens.stop - self.tokens.start)
        sources = (starts[1:, None] - self._distances_from_end).flatten()
        return sources, request * self.rows + row.clamp(max=self.rows - 1)

    def attend(
        self,
        query: Tensor,  # the step's [tokens, heads, head]
        keys: Tensor,  # the K cache, [blocks, block, kv_heads * head]
        values: Tensor,  # the V cache, of the same shape
        window: int | None,
        scale: float,
        output: Tensor,  # the step's [tokens, heads, head]
        causal: bool = True,  # if False, a row also sees its request's later rows
    ) -> None:
        """Runs attention for the group's tokens, and writes their part of `output`."""
        result = attend(
            self.rows_of(query),
            keys,
            values,
            *self.arguments(window, causal),
            scale,
            kv_lens=self.kv_lens,
            latest=self.latest,
        )
        self.store(result, output)

    @property
    def _is_padded(self) -> bool:
        return self._is_lengthened or (self.ragged and not self.packed and len(self.query_lens) > 1)

    def rows_of(self, query: Tensor) -> Tensor:
        """Returns the group's part of the step's [tokens, heads, head], in the call's layout."""
        query = query[self.tokens].contiguous()
        if self._is_padded:
            query = query.index_select(0, self._padding_indices[0])
        return query if self.packed else query.unflatten(0, (-1, self.rows))

    def store(self, result: Tensor, output: Tensor) -> None:
        """Writes the call's result to the group's part of the step's [tokens, heads, head]."""
        result = result.flatten(0, -3)
        if self._is_padded:
            torch.index_select(result, 0, self._padding_indices[1], out=output[self.tokens])
        else:
            output[self.tokens] = result

    def arguments(self, window: int | None = None, causal: bool = True) -> tuple[Any, ...]:
        """Returns the operator's block table, mask, sparse mode, look-back and query lengths."""
        if (window, causal) not in self._arguments:
            self._arguments[window, causal] = self._make_arguments(window, causal)
        return self._arguments[window, causal]

    def _make_arguments(self, window: int | None, causal: bool) -> tuple[Any, ...]:
        table = self._own_blocks() if self.masked or window else self.block_table.contiguous()
        if self.masked:
            lens = [self.rows] * len(table) if self._is_lengthened else self.query_lens
            return table, self._mask(window, causal), OWN_MASK, NO_WINDOW, lens
        assert causal, "a block of drafts is never as long as a prefill"
        lens = list(accumulate(self.query_lens)) if self.packed else self.query_lens
        mode, look_back = (BAND, window - 1) if window else (CAUSAL, NO_WINDOW)
        return table, fixed_mask(table.device), mode, look_back, lens

    def _own_blocks(self) -> Tensor:
        """Returns a block table in which each request has only blocks of its own.

        The request's last block fills the entries below its window and past its end. Ascend reads
        masked keys too, and the null block or another request's block may hold a NaN.
        """
        table = self.block_table
        last = ((self.seq_lens.long() - 1).clamp(min=0) // self.block_size)[:, None]
        columns = torch.arange(table.shape[1], device=table.device)
        return table.where((table != NULL_BLOCK) & (columns < last), table.gather(1, last))

    def _mask(self, window: int | None, causal: bool) -> Tensor:
        """Returns [requests, 1, rows, KV length], which is True where a key is hidden."""
        # A padding request may have length 0. It still sees key 0, because Ascend mishandles a
        # fully masked row.
        own_key = (self.seq_lens[:, None] - self._distances_from_end).clamp(min=0)[:, None, :, None]
        width = self.block_table.shape[1] * self.block_size
        keys = torch.arange(width, dtype=torch.int32, device=own_key.device)
        hidden = keys > (own_key if causal else own_key[:, :, -1:].expand_as(own_key))
        return hidden | (keys <= own_key - window) if window else hidden


@dataclass
class AscendMetadata:
    """The attention metadata of one step, for one KV cache group."""

    groups: list[Group]
    slot_mapping: Tensor  # [tokens]; -1 for a padded row

    @cached_property
    def slots(self) -> Tensor:
        # Ascend's documentation allows no negative slot, so padding goes to vLLM's null block.
        return self.slot_mapping.clamp(min=0)


class AscendMetadataBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        # A draft model's first draft step has one more row than the k + 1 that were verified.
        self.max_decode_query_len = vllm_config.num_speculative_tokens + 2
        self._latest = LatestBatch()

    @property
    def packs_prefills(self) -> bool:
        return packs_prefills(self.kv_cache_spec.head_size)

    def min_rows(self, requests: int) -> int:
        return min_decode_rows(requests, self.kv_cache_spec.num_kv_heads)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> AscendMetadata:
        return self._build(common_attn_metadata, _graph_kv_len.get())

    def build_for_cudagraph_capture(
        self, common_attn_metadata: CommonAttentionMetadata
    ) -> AscendMetadata:
        max_kv_len = _graph_kv_len.get() or self.vllm_config.model_config.max_model_len
        return self._build(common_attn_metadata, max_kv_len)

    def _build(self, common: CommonAttentionMetadata, graph_kv_len: int | None) -> AscendMetadata:
        """Groups the requests, and leaves their KV lengths for a graph that replays them.

        `graph_kv_len` is the largest KV length of the graph that is being captured, if one is.
        """
        starts = common.query_start_loc_cpu.numpy()
        sizes = starts[1:] - starts[:-1]
        if sizes[-1] == 0:
            # The batch is padded for one of vLLM's own graphs, where all query lengths are equal.
            sizes[:] = sizes[0]
        # vLLM gives no bounds while it captures the graph of a block drafter.
        bounds = common.seq_lens_cpu_upper_bound
        latest = self._latest
        latest.kv_lens = np.maximum(sizes, 0 if bounds is None else bounds.numpy()[: len(sizes)])
        query_lens, kv_lens = sizes.tolist(), latest.kv_lens.tolist()
        if graph_kv_len:
            kv_lens = [min(length, graph_kv_len) for length in kv_lens]

        block_size = self.kv_cache_spec.block_size
        packed = self.packs_prefills

        def length_class(rows: int) -> int:
            """Returns 0 for a decode. Adjacent requests of one class share a call."""
            if rows <= self.max_decode_query_len:
                return 0
            # Prefills that cannot be packed share a call with others of a similar length.
            return 1 if packed else rows.bit_length()

        groups = []
        first_request = first_token = 0
        for group_class, members in groupby(query_lens, length_class):
            is_prefill = group_class != 0
            lens = list(members)
            requests = slice(first_request, first_request + len(lens))
            tokens = slice(first_token, first_token + sum(lens))
            blocks = cdiv(graph_kv_len or max(kv_lens[requests]), block_size)
            groups.append(
                Group(
                    tokens=tokens,
                    query_lens=lens,
                    kv_lens=kv_lens[requests],
                    block_table=common.block_table_tensor[requests, :blocks],
                    block_size=block_size,
                    seq_lens=common.seq_lens[requests],
                    starts=common.query_start_loc[requests.start : requests.stop + 1],
                    masked=not is_prefill,
                    packed=packed and is_prefill,
                    # A replay may give a request as little as one row.
                    ragged=(1 if graph_kv_len else min(lens)) < max(lens),
                    latest=latest,
                    min_rows=1 if is_prefill else self.min_rows(len(lens)),
                )
            )
            first_request, first_token = requests.stop, tokens.stop
        return AscendMetadata(groups, common.slot_mapping[:first_token])
