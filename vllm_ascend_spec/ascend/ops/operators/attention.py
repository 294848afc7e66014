"""Paged attention. Queries are BSND, [requests, rows, heads, head], or packed: TND."""

from functools import cache, partial
from itertools import accumulate, pairwise, product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_ascend_spec.ascend import limits
from vllm_ascend_spec.ascend.ops.operators.operator import (
    FLOATS,
    HALVES,
    Arguments,
    Contract,
    Operator,
    contiguous,
    random,
    same_type,
    within,
)
from vllm_ascend_spec.ascend.runtime.emulator.device import native
from vllm_ascend_spec.ascend.runtime.graph import Graph

NO_WINDOW = 2**31 - 1
# Sparse modes: the caller's own mask, or the fixed one as a triangle at the bottom right or a band.
OWN_MASK, CAUSAL, BAND = 0, 3, 4
NULL_BLOCK = 0  # vLLM's, for padding


@cache
def fixed_mask(where: torch.device) -> Tensor:
    size = limits.FIXED_MASK_SIZE
    return torch.ones(size, size, dtype=torch.bool, device=where).triu(1)


def _rows_each(query: Tensor, query_lens: list[int]) -> list[int]:
    packed = query.dim() == 3
    return [end - start for start, end in pairwise([0, *query_lens])] if packed else query_lens


def _attention(
    query: Tensor,
    keys: Tensor,  # [blocks, block, kv_heads * head]
    values: Tensor,
    block_table: Tensor,  # [requests, blocks], int32
    mask: Tensor,  # True hides; an own one is [requests, 1, rows, keys]
    sparse_mode: int,
    look_back: int,  # in a band, how many earlier tokens a query sees
    query_lens: list[int],  # cumulative in TND
    scale: float,
    *,
    actual_seq_lengths_kv: list[int],  # a graph updates it by this name, which is torch_npu's
) -> Tensor:
    output, rows_each = torch.zeros_like(query), _rows_each(query, query_lens)
    queries, outputs = (t if t.dim() == 4 else t.split(rows_each) for t in (query, output))
    for request, (rows, length) in enumerate(zip(rows_each, actual_seq_lengths_kv, strict=True)):
        k, v = (
            each[block_table[request]].flatten(0, 1)[:length].unflatten(1, (-1, query.shape[-1]))
            for each in (keys, values)
        )
        back = torch.arange(length - rows, length)[:, None] - torch.arange(length)
        seen = (back >= 0) & (back <= look_back)
        if sparse_mode == OWN_MASK:
            seen = ~mask[request, 0, :rows, :length]
        q, k, v = (t.transpose(0, 1) for t in (queries[request][:rows], k, v))
        outputs[request][:rows] = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, seen, scale=scale, enable_gqa=True
        ).transpose(0, 1)
    return output


def _call_npu(form: Any, query: Tensor, keys: Tensor, *others: Any, **named: Any) -> Any:
    values, block_table, mask, sparse_mode, look_back, query_lens, scale = others
    return form(
        *(query, keys, values),
        **named,
        atten_mask=mask,
        actual_seq_lengths=query_lens,
        block_table=block_table,
        num_heads=query.shape[-2],
        num_key_value_heads=keys.shape[-1] // query.shape[-1],
        scale=scale,
        pre_tokens=look_back,
        next_tokens=0 if sparse_mode == BAND else NO_WINDOW,
        input_layout="BSND" if query.dim() == 4 else "TND",
        sparse_mode=sparse_mode,
        block_size=keys.shape[1],
    )


def _on_npu(*arguments: Any, **named: Any) -> Tensor:
    operator = torch.ops.npu.npu_fused_infer_attention_score
    if "out" not in named:
        return _call_npu(operator, *arguments, **named)[0]
    _call_npu(operator.out, *arguments, **named)
    return named["out"][0]


def attend(query: Tensor, *others: Any, kv_lens: list[int]) -> Tensor:
    """`attention`, in a form whose lengths a graph under capture can change later."""
    named: Arguments = {"actual_seq_lengths_kv": kv_lens}
    if Graph.under_capture is None:
        return attention(query, *others, **named)
    if attention.calls_torch_npu:  # a call that is issued again must allocate nothing
        largest = torch.ops.npu._npu_fused_infer_attention_score_get_max_workspace
        named["workspace"] = _call_npu(largest, query, *others, **named)
        named["out"] = [torch.empty_like(query), query.new_empty(1)]
    keys, _, block_table, *_ = others
    call = partial(attention.body, query, *others, **named)
    return Graph.under_capture.add_attention(
        call, rows=query.shape[1], width=block_table.shape[1] * keys.shape[1]
    )


def _on_host(*arguments: Any, **lengths: Any) -> Tensor:
    *tensors, mask, sparse_mode, look_back, query_lens, scale = arguments
    own_mask = mask if sparse_mode == OWN_MASK else None
    return native().attention.default(*tensors, own_mask, query_lens, scale, look_back, **lengths)


def _sample_inputs(
    dtype: Any,
    query_lens: list[int],
    masked: bool,
    size: int = 64,
    window: int | None = None,
    heads: tuple[int, int] = (6, 2),
) -> Arguments:
    """The requests share their first block, as after a hit in the prefix cache."""
    count, packed = len(query_lens), size == limits.PACKED_HEAD_SIZE and not masked
    if not packed:  # the vendor leaves rows of padding undefined
        query_lens = [max(query_lens)] * count
    lengths = torch.tensor(query_lens) + torch.randint(128, 256, (count,))
    table = torch.randperm(count * 4).view(count, 4).int() + 1
    table[:, 0] = table[0, 0]
    query = random(dtype, sum(query_lens), heads[0], size)
    keys, values = random(dtype, 2, count * 4 + 1, 128, heads[1] * size)
    mask, mode, look_back = fixed_mask(query.device), CAUSAL, NO_WINDOW
    if masked:
        own_keys = lengths.view(-1, 1, 1, 1) - torch.arange(query_lens[0], 0, -1)[:, None]
        back = own_keys - torch.arange(4 * 128)
        mask, mode = (back < 0) | (back >= (window or NO_WINDOW)), OWN_MASK
    elif window:
        mode, look_back = BAND, window - 1
    return {
        "query": query if packed else query.unflatten(0, (count, -1)),
        "keys": keys,
        "values": values,
        "block_table": table,
        "mask": mask,
        "sparse_mode": mode,
        "look_back": look_back,
        "query_lens": list(accumulate(query_lens)) if packed else query_lens,
        "scale": 0.2,
        "actual_seq_lengths_kv": (lengths + 4 * masked).tolist(),  # four drafts were rejected
    }


def _heads_fit(c: Any) -> bool:
    heads, size = c.query.shape[-2:]
    kv_heads, rest = divmod(c.keys.shape[-1], size)
    return not rest and heads <= 256 and heads % kv_heads == 0 and heads // kv_heads <= 64


def _query_lens_fit(c: Any) -> bool:
    lens = c.query_lens
    if c.query.dim() == 4:
        return len(lens) == len(c.query) <= 65536 and max(lens) <= c.query.shape[1]
    return len(lens) <= 4096 and min(_rows_each(c.query, lens)) >= 0 and lens[-1] == len(c.query)


def _table_fits(c: Any) -> bool:
    table, lens = c.block_table, c.actual_seq_lengths_kv
    shaped = table.dtype == torch.int32 and table.dim() == 2 and len(table) == len(lens)
    return shaped and table.shape[1] * c.keys.shape[1] >= max(lens)


def _mask_fits(c: Any) -> bool:
    if c.sparse_mode != OWN_MASK:
        return c.mask.shape == (limits.FIXED_MASK_SIZE, limits.FIXED_MASK_SIZE)
    wide = c.mask.shape[-1] >= c.block_table.shape[1] * c.keys.shape[1]
    return c.query.dim() == 4 and c.mask.shape[:-1] == (len(c.query), 1, c.query.shape[1]) and wide


def _array(tensor: Tensor) -> np.ndarray:
    return np.from_dlpack(tensor)  # after `numpy()`, the audit would take it for the host's


def _every_row_sees_a_key(c: Any) -> bool:
    lens = np.array(c.actual_seq_lengths_kv)
    if c.sparse_mode != OWN_MASK:
        return bool((lens >= _rows_each(c.query, c.query_lens)).all())
    hidden = _array(c.mask)[:, 0]
    return bool((hidden.argmin(axis=-1) < lens[:, None]).all()) and not hidden.all(axis=-1).any()


def _hidden_keys_are_finite(c: Any) -> bool:
    lens, table = np.array(c.actual_seq_lengths_kv)[:, None], _array(c.block_table)
    places, block = np.arange(lens.max()), c.keys.shape[1]
    if c.sparse_mode == OWN_MASK:
        hidden = _array(c.mask)[:, 0, :, : len(places)].all(axis=1)
    else:
        hidden = places < lens - np.array(_rows_each(c.query, c.query_lens))[:, None] - c.look_back
    is_padding = (table == NULL_BLOCK).all(axis=1, keepdims=True)  # its output is thrown away
    requests, places = np.nonzero(hidden & (places < lens) & ~is_padding)
    slots = torch.from_numpy(table[requests, places // block] * block + places % block)
    caches = (c.keys, c.values) if len(slots) else ()
    return all(each.flatten(0, 1).index_select(0, slots).isfinite().all() for each in caches)


def _with_caches(*shape: int) -> Any:
    """They are never written, so that even huge ones cost nothing."""
    return lambda c: dict.fromkeys(("keys", "values"), c.keys.new_empty(shape))


_KINDS = {"decode": ([1, 1, 1], True), "verify": ([17, 17], True), "prefill": ([40, 33], False)}
_PAGED = "PageAttention constraints"

attention = Operator(
    _attention,
    on_npu=_on_npu,
    on_cpu=_on_host,
    sample_inputs={
        f"{kind}, head {size}{', window' * bool(window)}": partial(
            _sample_inputs, query_lens=lens, masked=masked, size=size, window=window
        )
        for (kind, (lens, masked)), size, window in product(_KINDS.items(), (64, 128), (None, 9))
    },
    page="npu_fused_infer_attention_score",
    contracts=[
        Contract(
            "query and caches are all float16 or all bfloat16",
            # Tests of equal output need float32, so the host alone is exempt.
            lambda c: same_type(
                c.query, c.keys, c.values, among=FLOATS if c.query.is_cpu else HALVES
            ),
            lambda c: {"query": c.query.float()},
        ),
        Contract(
            "query, caches, mask and block table are contiguous",
            lambda c: contiguous(c.query, c.keys, c.values, c.mask, c.block_table),
            lambda c: {"query": c.query[:, :, :2]},
        ),
        Contract(
            "lengths are lists of integers on the host",
            lambda c: all(type(n) is int for n in [*c.query_lens, *c.actual_seq_lengths_kv]),
            lambda c: {"query_lens": torch.tensor(c.query_lens)},
        ),
        Contract(
            "both caches are [blocks, block, kv_heads * head], at most 65,535 wide",
            lambda c: (
                c.keys.dim() == 3 and c.keys.shape == c.values.shape and c.keys.shape[2] < 2**16
            ),
            _with_caches(4, 2, 128, 64),
            _PAGED,
        ),
        Contract(
            "a cache has fewer than 2^31 elements",
            lambda c: c.keys.numel() <= limits.MAX_CACHE_ELEMENTS,
            _with_caches(2**17, 128, 128),
            "the _v2 page, Q_S = 1 constraints",
        ),
        Contract(
            f"the block size is one of {limits.BLOCK_SIZES}",
            lambda c: c.keys.shape[1] in limits.BLOCK_SIZES,
            _with_caches(4, 16, 128),
            _PAGED,
        ),
        Contract(
            f"the head size is a multiple of 16, at most {limits.LARGEST_HEAD_SIZE}",
            lambda c: c.query.shape[-1] in range(16, limits.LARGEST_HEAD_SIZE + 1, 16),
            lambda c: {"query": c.query.new_empty(3, 1, 6, 8)},
            "axis ranges",
        ),
        Contract(
            "at most 256 query heads, and 64 to a KV head",
            _heads_fit,
            lambda c: {"query": c.query.new_empty(3, 1, 130, 64)},
        ),
        Contract(
            f"the paged TND layout takes head size {limits.PACKED_HEAD_SIZE}",
            lambda c: c.query.dim() == 4 or c.query.shape[-1] == limits.PACKED_HEAD_SIZE,
            lambda c: {"query": c.query[:, 0]},
            "TND constraints",
        ),
        Contract(
            "query lengths are plain in BSND and cumulative in TND",
            _query_lens_fit,
            lambda c: {"query_lens": [1, 2, 3]},
        ),
        Contract(
            f"a request has at most {limits.MAX_KV_LEN:,} keys",
            lambda c: max(c.actual_seq_lengths_kv) <= limits.MAX_KV_LEN,
            lambda c: {"actual_seq_lengths_kv": [limits.MAX_KV_LEN + 1] * 3},
            "axis ranges",
        ),
        Contract(
            "the block table is int32 and covers each KV length",
            _table_fits,
            lambda c: {"actual_seq_lengths_kv": [513] * 3},
            _PAGED,
        ),
        Contract(
            "the mask is bool, int8 or uint8",
            lambda c: c.mask.dtype in (torch.bool, torch.int8, torch.uint8),
            lambda c: {"mask": c.mask.half()},
        ),
        Contract(
            "the mask is the fixed one, or as wide as the block table",
            _mask_fits,
            lambda c: {"mask": c.mask[..., :300].contiguous()},
            _PAGED,
        ),
        Contract(
            "block ids are in the cache",
            lambda c: within(c.block_table, 0, len(c.keys) - 1),
            lambda c: {"block_table": c.block_table + len(c.keys)},
            reads_values=True,
        ),
        Contract(
            "no row is fully masked",
            _every_row_sees_a_key,
            lambda c: {"mask": torch.ones_like(c.mask)},
            "inner_precise",
            reads_values=True,
        ),
        Contract(
            "a hidden key and its value are finite, since they are multiplied by zero, not skipped",
            _hidden_keys_are_finite,
            lambda c: {"values": c.values * torch.nan},
            "its kernel's source",
            reads_values=True,
        ),
    ],
)
