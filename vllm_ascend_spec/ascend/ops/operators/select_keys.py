"""The indexer of sparse attention, which selects each row's best keys.

It and the other operators of sparse attention take packed rows, [tokens, heads, head], and all
their lengths as device tensors. Each row sees its request's keys up to its own.
"""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from vllm_ascend_spec.ascend.limits import INDEX_HEAD_SIZE, MAX_INDEX_HEADS, MAX_SELECTED_KEYS
from vllm_ascend_spec.ascend.ops.operators.attention import CAUSAL, causal_keys
from vllm_ascend_spec.ascend.ops.operators.operator import (
    Arguments,
    Contract,
    Operator,
    contiguous,
    random,
    same_dtype,
    same_half_type,
    within,
)
from vllm_ascend_spec.ascend.runtime.emulator.device import cpu_operator

NO_KEY = -1  # fills up a row that sees fewer keys than are to be selected


def each_request(
    cache: Tensor, block_table: Tensor, query_ends: Tensor, kv_lens: Tensor
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yields each request's rows, its tokens in the cache, and [rows, tokens] of which it sees."""
    spans = pairwise([0, *query_ends.tolist()])
    for (start, end), blocks, kv_len in zip(spans, block_table, kv_lens.tolist(), strict=True):
        own = cache[blocks].flatten(0, 1)[:kv_len]
        yield slice(start, end), own, causal_keys(end - start, kv_len)


def key_scores(query: Tensor, keys: Tensor, weights: Tensor, *batch: Tensor) -> Tensor:
    """Returns [tokens, the longest KV length], with -inf for a key that a row does not see."""
    scores = torch.full((len(query), int(batch[-1].max())), -torch.inf)
    for rows, own, visible in each_request(keys, *batch):
        by_head = (query[rows].float() @ own.float().T).relu() * weights[rows, :, None]
        scores[rows, : len(own)] = by_head.sum(dim=1).where(visible, -torch.inf)
    return scores


def best_keys(scores: Tensor, count: int) -> Tensor:
    padded = torch.nn.functional.pad(scores, (0, count), value=-torch.inf)
    best = padded.sort(dim=1, descending=True, stable=True)
    return best.indices.where(best.values > -torch.inf, NO_KEY)[:, None, :count].int()


def as_scores(scores: Tensor, chosen: Tensor) -> list[Tensor]:
    """Returns which places hold a key, and each row's chosen scores in order.

    Neither the order of the keys is defined, nor which of two nearly equal ones is taken.
    """
    chosen = chosen[:, 0].cpu().long()
    found = scores.gather(1, chosen.clamp(min=0)).where(chosen != NO_KEY, 0)
    # A key that the row does not see leaves a NaN, which equals nothing.
    return [(chosen != NO_KEY).float(), found.where(found.isfinite(), torch.nan).sort().values]


def _select_keys(
    query: Tensor,  # [tokens, heads, head]
    keys: Tensor,  # [blocks, block, head]
    weights: Tensor,  # [tokens, heads]
    block_table: Tensor,  # [requests, blocks]
    query_ends: Tensor,  # [requests]; where each request's rows end
    kv_lens: Tensor,  # [requests]
    count: int,
) -> Tensor:
    """Returns [tokens, 1, count]: the places of the best keys in the request, and then NO_KEY."""
    return best_keys(key_scores(query, keys, weights, block_table, query_ends, kv_lens), count)


def indexer_options(block_table: Tensor, query_ends: Tensor, kv_lens: Tensor, count: int) -> Any:
    """Returns the keyword arguments that both of torch_npu's indexers take."""
    return {
        "actual_seq_lengths_query": query_ends,
        "actual_seq_lengths_key": kv_lens,
        "block_table": block_table,
        "layout_query": "TND",
        "layout_key": "PA_BSND",
        "sparse_count": count,
        "sparse_mode": CAUSAL,
    }


def _on_npu(query: Tensor, keys: Tensor, weights: Tensor, *others: Any) -> Tensor:
    options = indexer_options(*others)
    return torch.ops.npu.npu_lightning_indexer(query, keys[:, :, None], weights, **options)[0]


def sample_batch(query_lens: list[int]) -> tuple[int, int, Arguments]:
    """Returns the numbers of tokens and of blocks, and the block table with both lengths.

    The requests share their first block, and the last but one is short. The last is the padding
    of a graph, which has rows but no keys.
    """
    rows = torch.tensor([*query_lens, 2])
    kv_lens = rows + torch.randint(128, 256, rows.shape)
    kv_lens[-2:] = torch.tensor([query_lens[-1] + 5, 0])
    table = torch.randperm(len(rows) * 3).view(-1, 3) + 1
    table[:, 0] = table[0, 0]
    batch = {"block_table": table, "query_ends": rows.cumsum(dim=0), "kv_lens": kv_lens}
    return int(rows.sum()), table.numel() + 1, {name: t.int() for name, t in batch.items()}


def sample_call(
    dtype: torch.dtype, query_lens: list[int], heads: int = 32, count: int = 64
) -> Arguments:
    tokens, blocks, batch = sample_batch(query_lens)
    return {
        "query": random(dtype, tokens, heads, INDEX_HEAD_SIZE),
        "keys": random(dtype, blocks, 128, INDEX_HEAD_SIZE),
        "weights": random(dtype, tokens, heads),
        **batch,
        "count": count,
    }


def _lengths_fit(c: SimpleNamespace) -> bool:
    is_typed = same_dtype(c.query_ends, c.kv_lens, c.block_table, among=(torch.int32,))
    return is_typed and c.query_ends.shape == c.kv_lens.shape == c.block_table.shape[:-1]


def _rows_are_covered(c: SimpleNamespace) -> bool:
    ends = [0, *c.query_ends.tolist()]
    return ends == sorted(ends) and ends[-1] == len(c.query)


def _keys_are_in_the_cache(c: SimpleNamespace) -> bool:
    room = c.block_table.shape[1] * c.keys.shape[1]
    return within(c.kv_lens, 0, room) and within(c.block_table, 0, len(c.keys) - 1)


SAMPLE_QUERY_LENS = {"decode": [1, 1, 1], "verify": [4, 1, 16], "prefill": [70, 33]}
# Every operator of sparse attention has these rules.
PACKED_CONTRACTS = [
    Contract(
        "both lengths and the block table are int32, with an entry for each request",
        holds=_lengths_fit,
        broken_by=lambda c: {"kv_lens": c.kv_lens.long()},
    ),
    Contract(
        "the query's ends rise to its number of rows, since no other row would be written",
        holds=_rows_are_covered,
        broken_by=lambda c: {"query_ends": c.query_ends - 1},
        reads_values=True,
    ),
    Contract(
        "the block table covers each KV length, with blocks of the cache",
        holds=_keys_are_in_the_cache,
        broken_by=lambda c: {"kv_lens": c.kv_lens + 384},
        reads_values=True,
    ),
]
# The indexer for int8 keys has these too.
INDEXER_CONTRACTS = [
    Contract(
        "query, keys, weights and the block table are contiguous",
        holds=lambda c: contiguous(c.query, c.keys, c.weights, c.block_table),
        broken_by=lambda c: {"weights": c.weights.T.contiguous().T},
    ),
    Contract(
        f"there are at most {MAX_INDEX_HEADS} heads of size {INDEX_HEAD_SIZE}, each with a weight",
        holds=lambda c: (
            c.query.shape == (*c.weights.shape, INDEX_HEAD_SIZE)
            and c.weights.shape[1] <= MAX_INDEX_HEADS
        ),
        broken_by=lambda c: {"query": c.query.repeat(1, 4, 1), "weights": c.weights.repeat(1, 4)},
    ),
    Contract(
        "a block holds one key for each of a multiple of 16 tokens, at most 1,024",
        holds=lambda c: (
            c.keys.shape[1] in range(16, 1025, 16) and c.keys.shape[2:] == (INDEX_HEAD_SIZE,)
        ),
        broken_by=lambda c: {"keys": c.keys.view(-1, 8, INDEX_HEAD_SIZE)},
    ),
    Contract(
        f"it selects 1 to {MAX_SELECTED_KEYS:,} keys",
        holds=lambda c: 1 <= c.count <= MAX_SELECTED_KEYS,
        broken_by=lambda c: {"count": MAX_SELECTED_KEYS + 1},
    ),
    *PACKED_CONTRACTS,
]

select_keys = Operator(
    _select_keys,
    on_npu=_on_npu,
    on_cpu=cpu_operator("select_keys"),
    sample_inputs={
        kind: partial(sample_call, query_lens=lens) for kind, lens in SAMPLE_QUERY_LENS.items()
    },
    defined=lambda c, results: as_scores(
        key_scores(c.query, c.keys, c.weights, c.block_table, c.query_ends, c.kv_lens), *results
    ),
    page="npu_lightning_indexer",
    contracts=[
        Contract(
            "query, keys and weights are all float16 or all bfloat16",
            holds=lambda c: same_half_type(c.query, c.keys, c.weights),
            broken_by=lambda c: {"keys": c.keys.float()},
            section="constraints",
        ),
        *INDEXER_CONTRACTS,
    ],
)
