"""Paged attention.

Queries come in one of two of Ascend's layouts: BSND is [requests, rows, heads, head], and the
packed TND is [tokens, heads, head].
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import accumulate, pairwise, product
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_ascend_spec.ascend import limits
from vllm_ascend_spec.ascend.ops.operators.operator import (
    Arguments,
    Contract,
    Operator,
    contiguous,
    random,
    same_half_type,
    within,
)
from vllm_ascend_spec.ascend.runtime.emulator.device import native
from vllm_ascend_spec.ascend.runtime.graph import Graph, LatestBatch

NO_WINDOW = 2**31 - 1
# These are values of torch_npu's `sparse_mode`. OWN_MASK takes the caller's mask. The other two
# take `fixed_mask`, as a causal triangle aligned to the bottom right or as a sliding window.
OWN_MASK, CAUSAL, BAND = 0, 3, 4
NULL_BLOCK = 0  # vLLM's null block, which padding uses


@cache
def fixed_mask(where: torch.device) -> Tensor:
    """Returns the triangular mask that CAUSAL and BAND take, whatever the lengths are."""
    size = limits.FIXED_MASK_SIZE
    return torch.ones(size, size, dtype=torch.bool, device=where).triu(1)


def rows_of_each(query: Tensor, query_lens: list[int]) -> list[int]:
    """Returns each request's number of query rows, in either layout."""
    packed = query.dim() == 3
    return [end - start for start, end in pairwise([0, *query_lens])] if packed else query_lens


def causal_keys(rows: int, kv_len: int, look_back: int = NO_WINDOW) -> Tensor:
    """Returns [rows, kv_len] of the keys that each of a request's last rows sees."""
    distance = torch.arange(kv_len - rows, kv_len)[:, None] - torch.arange(kv_len)
    return (distance >= 0) & (distance <= look_back)


def _attention(
    query: Tensor,
    keys: Tensor,  # [blocks, block, kv_heads * head]
    values: Tensor,
    block_table: Tensor,  # [requests, blocks], int32
    mask: Tensor,  # True hides a key; [requests, 1, rows, KV length] with OWN_MASK
    sparse_mode: int,
    look_back: int,  # with BAND, how many earlier tokens a query sees
    query_lens: list[int],  # cumulative in TND
    scale: float,
    *,
    actual_seq_lengths_kv: list[int],  # the KV lengths; a graph updates them by torch_npu's name
) -> Tensor:
    output = torch.zeros_like(query)
    rows_each = rows_of_each(query, query_lens)
    queries, outputs = (t if t.dim() == 4 else t.split(rows_each) for t in (query, output))
    for request, (rows, kv_len) in enumerate(zip(rows_each, actual_seq_lengths_kv, strict=True)):
        k, v = (
            each[block_table[request]].flatten(0, 1)[:kv_len].unflatten(1, (-1, query.shape[-1]))
            for each in (keys, values)
        )
        visible = causal_keys(rows, kv_len, look_back)
        if sparse_mode == OWN_MASK:
            visible = ~mask[request, 0, :rows, :kv_len]
        q, k, v = (t.transpose(0, 1) for t in (queries[request][:rows], k, v))
        outputs[request][:rows] = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, visible, scale=scale, enable_gqa=True
        ).transpose(0, 1)
    return output


def _call_npu(
    function: Callable[..., Any],
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    block_table: Tensor,
    mask: Tensor,
    sparse_mode: int,
    look_back: int,
    query_lens: list[int],
    scale: float,
    **named: Any,
) -> Any:
    """Calls torch_npu's operator, its `out` overload or its workspace query with our arguments."""
    return function(
        query,
        keys,
        values,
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


def fused_attention(*arguments: Any, **named: Any) -> Tensor:
    """Calls torch_npu with the arguments of `attention`. It takes any others by their names."""
    operator = torch.ops.npu.npu_fused_infer_attention_score
    if "out" not in named:
        return _call_npu(operator, *arguments, **named)[0]
    _call_npu(operator.out, *arguments, **named)
    return named["out"][0]


def fused_workspace(*arguments: Any, **named: Any) -> Tensor:
    """Returns the memory that the same call of `fused_attention` needs at any KV lengths."""
    get_max_workspace = torch.ops.npu._npu_fused_infer_attention_score_get_max_workspace
    return _call_npu(get_max_workspace, *arguments, **named)


def _host_arguments(kv_lens: list[int]) -> Arguments:
    return {"actual_seq_lengths_kv": kv_lens}


def _workspace(
    graph: Graph, get_workspace: Callable[..., Tensor], arguments: Sequence[Any], named: Arguments
) -> Tensor:
    """Returns memory for a call. CANN is asked for its size once for all like layers of a graph."""
    kind = repr([(a.shape, a.dtype) if isinstance(a, Tensor) else a for a in arguments])
    if kind in graph.workspaces:
        shape, dtype = graph.workspaces[kind]
        return arguments[0].new_empty(shape, dtype=dtype)
    workspace = get_workspace(*arguments, **named)
    graph.workspaces[kind] = workspace.shape, workspace.dtype
    return workspace


def call_updatably(
    operator: Operator,
    get_workspace: Callable[..., Tensor],
    arguments: Sequence[Any],
    kv_lens: list[int],
    latest: LatestBatch,
    width: int,  # the largest KV length that the call's block table covers
) -> Tensor:
    """Calls an operator that takes its KV lengths on the host, and its query first.

    A graph under capture takes its later KV lengths from `latest`.
    """
    named, query = _host_arguments(kv_lens), arguments[0]
    if Graph.under_capture is None:
        return operator(*arguments, **named)
    if operator.calls_torch_npu:
        # Updating the graph issues the call again, and it must not allocate then.
        named["workspace"] = _workspace(Graph.under_capture, get_workspace, arguments, named)
        named["out"] = [torch.empty_like(query), query.new_empty(1)]
    return Graph.under_capture.add_attention(
        partial(operator.body, *arguments, **named),
        _host_arguments,
        latest,
        requests=len(kv_lens),
        rows=query.shape[1],
        width=width,
    )


def attend(*arguments: Any, kv_lens: list[int], latest: LatestBatch) -> Tensor:
    _, keys, _, block_table, *_ = arguments
    width = block_table.shape[1] * keys.shape[1]
    return call_updatably(attention, fused_workspace, arguments, kv_lens, latest, width)


def _on_cpu(*arguments: Any, **lengths: Any) -> Tensor:
    *tensors, mask, sparse_mode, look_back, query_lens, scale = arguments
    own_mask = mask if sparse_mode == OWN_MASK else None
    return native().attention.default(*tensors, own_mask, query_lens, scale, look_back, **lengths)


def sample_call(
    dtype: torch.dtype,
    query_lens: list[int],
    masked: bool,
    size: int = 64,
    window: int | None = None,
    heads: tuple[int, int] = (6, 2),
) -> Arguments:
    """Builds requests that share their first block, as after a hit in the prefix cache."""
    requests = len(query_lens)
    packed = size == limits.PACKED_HEAD_SIZE and not masked
    if not packed:  # the vendor leaves rows of padding undefined
        query_lens = [max(query_lens)] * requests
    kv_lens = torch.tensor(query_lens) + torch.randint(128, 256, (requests,))
    table = torch.randperm(requests * 4).view(requests, 4).int() + 1
    table[:, 0] = table[0, 0]
    query = random(dtype, sum(query_lens), heads[0], size)
    keys, values = random(dtype, 2, requests * 4 + 1, 128, heads[1] * size)
    mask = fixed_mask(query.device)
    mode = CAUSAL
    look_back = NO_WINDOW
    if masked:
        positions = kv_lens.view(-1, 1, 1, 1) - torch.arange(query_lens[0], 0, -1)[:, None]
        distance = positions - torch.arange(4 * 128)
        mask = (distance < 0) | (distance >= (window or NO_WINDOW))
        mode = OWN_MASK
    elif window:
        mode = BAND
        look_back = window - 1
    return {
        "query": query if packed else query.unflatten(0, (requests, -1)),
        "keys": keys,
        "values": values,
        "block_table": table,
        "mask": mask,
        "sparse_mode": mode,
        "look_back": look_back,
        "query_lens": list(accumulate(query_lens)) if packed else query_lens,
        "scale": 0.2,
        # With a mask the host's KV lengths overshoot, as if four draft tokens had been rejected.
        "actual_seq_lengths_kv": (kv_lens + 4 * masked).tolist(),
    }


def _heads_fit(c: SimpleNamespace) -> bool:
    heads, size = c.query.shape[-2:]
    kv_heads, rest = divmod(c.keys.shape[-1], size)
    return not rest and heads <= 256 and heads % kv_heads == 0 and heads // kv_heads <= 64


def _query_lens_fit(c: SimpleNamespace) -> bool:
    lens = c.query_lens
    if c.query.dim() == 4:
        return len(lens) == len(c.query) <= 65536 and max(lens) <= c.query.shape[1]
    return len(lens) <= 4096 and min(rows_of_each(c.query, lens)) >= 0 and lens[-1] == len(c.query)


def _table_fits(c: SimpleNamespace) -> bool:
    table, lens = c.block_table, c.actual_seq_lengths_kv
    shaped = table.dtype == torch.int32 and table.dim() == 2 and len(table) == len(lens)
    return shaped and table.shape[1] * c.keys.shape[1] >= max(lens)


def _mask_fits(c: SimpleNamespace) -> bool:
    if c.sparse_mode != OWN_MASK:
        return c.mask.shape == (limits.FIXED_MASK_SIZE, limits.FIXED_MASK_SIZE)
    wide = c.mask.shape[-1] >= c.block_table.shape[1] * c.keys.shape[1]
    return c.query.dim() == 4 and c.mask.shape[:-1] == (len(c.query), 1, c.query.shape[1]) and wide


def _array(tensor: Tensor) -> np.ndarray:
    # After `tensor.numpy()`, the CPU back end's audit would treat the tensor as host memory.
    return np.from_dlpack(tensor)


def _every_row_sees_a_key(c: SimpleNamespace) -> bool:
    lens = np.array(c.actual_seq_lengths_kv)
    if c.sparse_mode != OWN_MASK:
        return bool((lens >= rows_of_each(c.query, c.query_lens)).all())
    hidden = _array(c.mask)[:, 0]
    return bool((hidden.argmin(axis=-1) < lens[:, None]).all()) and not hidden.all(axis=-1).any()


def hidden_keys_are_finite(c: SimpleNamespace, caches: Sequence[Tensor], look_back: int) -> bool:
    """Checks the cached tokens within a request's KV length that none of its query rows sees."""
    kv_lens = np.array(c.actual_seq_lengths_kv)[:, None]
    table = _array(c.block_table)
    positions = np.arange(kv_lens.max())
    block_size = c.keys.shape[1]
    if c.sparse_mode == OWN_MASK:
        hidden = _array(c.mask)[:, 0, :, : len(positions)].all(axis=1)
    else:
        hidden = (
            positions < kv_lens - np.array(rows_of_each(c.query, c.query_lens))[:, None] - look_back
        )
    # A request of padding is exempt, because its output is thrown away.
    is_padding = (table == NULL_BLOCK).all(axis=1, keepdims=True)
    requests, positions = np.nonzero(hidden & (positions < kv_lens) & ~is_padding)
    slots = torch.from_numpy(
        table[requests, positions // block_size] * block_size + positions % block_size
    )
    caches = caches if len(slots) else ()
    # A NaN or an infinity shows in the extremes, which are far quicker to find than `isfinite`.
    extremes = (each.flatten(0, 1).index_select(0, slots).aminmax() for each in caches)
    return all(math.isfinite(value) for pair in extremes for value in pair)


def _with_caches(*shape: int) -> Callable[[SimpleNamespace], Arguments]:
    """Returns a `broken_by` that swaps in caches of this shape.

    The caches are never written, so even huge ones cost nothing.
    """
    return lambda c: dict.fromkeys(("keys", "values"), c.keys.new_empty(shape))


# Each kind of sample has its query lengths, and says whether it brings its own mask.
SAMPLE_KINDS = {
    "decode": ([1, 1, 1], True),
    "verify": ([17, 17], True),
    "prefill": ([40, 33], False),
}
_PAGED = "PageAttention constraints"

# These rules concern only the lengths, the block table and the mask, so latent attention shares
# them. Its cache of latents is `keys`.
BATCH_CONTRACTS = [
    Contract(
        "lengths are lists of integers on the host",
        holds=lambda c: all(type(n) is int for n in [*c.query_lens, *c.actual_seq_lengths_kv]),
        broken_by=lambda c: {"query_lens": torch.tensor(c.query_lens)},
    ),
    Contract(
        "query lengths are plain in BSND and cumulative in TND",
        holds=_query_lens_fit,
        broken_by=lambda c: {"query_lens": [1, 2, 3]},
    ),
    Contract(
        f"a request has at most {limits.MAX_KV_LEN:,} keys",
        holds=lambda c: max(c.actual_seq_lengths_kv) <= limits.MAX_KV_LEN,
        broken_by=lambda c: {"actual_seq_lengths_kv": [limits.MAX_KV_LEN + 1] * 3},
        section="axis ranges",
    ),
    Contract(
        "the block table is int32 and covers each KV length",
        holds=_table_fits,
        broken_by=lambda c: {"actual_seq_lengths_kv": [513] * 3},
        section=_PAGED,
    ),
    Contract(
        "the mask is bool, int8 or uint8",
        holds=lambda c: c.mask.dtype in (torch.bool, torch.int8, torch.uint8),
        broken_by=lambda c: {"mask": c.mask.half()},
    ),
    Contract(
        "the mask is the fixed one, or as wide as the block table",
        holds=_mask_fits,
        broken_by=lambda c: {"mask": c.mask[..., :300].contiguous()},
        section=_PAGED,
    ),
    Contract(
        "block ids are in the cache",
        holds=lambda c: within(c.block_table, 0, len(c.keys) - 1),
        broken_by=lambda c: {"block_table": c.block_table + len(c.keys)},
        reads_values=True,
    ),
    Contract(
        "no row is fully masked",
        holds=_every_row_sees_a_key,
        broken_by=lambda c: {"mask": torch.ones_like(c.mask)},
        section="inner_precise",
        reads_values=True,
    ),
]

attention: Operator = Operator(
    _attention,
    on_npu=fused_attention,
    on_cpu=_on_cpu,
    sample_inputs={
        f"{kind}, head {size}{', window' * bool(window)}": partial(
            sample_call, query_lens=lens, masked=masked, size=size, window=window
        )
        for (kind, (lens, masked)), size, window in product(
            SAMPLE_KINDS.items(), (64, 128), (None, 9)
        )
    },
    page="npu_fused_infer_attention_score",
    contracts=[
        Contract(
            "query and caches are all float16 or all bfloat16",
            holds=lambda c: same_half_type(c.query, c.keys, c.values),
            broken_by=lambda c: {"query": c.query.float()},
        ),
        Contract(
            "query, caches, mask and block table are contiguous",
            holds=lambda c: contiguous(c.query, c.keys, c.values, c.mask, c.block_table),
            broken_by=lambda c: {"query": c.query[:, :, :2]},
        ),
        Contract(
            "both caches are [blocks, block, kv_heads * head], at most 65,535 wide",
            holds=lambda c: (
                c.keys.dim() == 3 and c.keys.shape == c.values.shape and c.keys.shape[2] < 2**16
            ),
            broken_by=_with_caches(4, 2, 128, 64),
            section=_PAGED,
        ),
        Contract(
            "a cache has fewer than 2^31 elements",
            holds=lambda c: c.keys.numel() <= limits.MAX_CACHE_ELEMENTS,
            broken_by=_with_caches(2**17, 128, 128),
            section="the _v2 page, Q_S = 1 constraints",
        ),
        Contract(
            f"the block size is one of {limits.BLOCK_SIZES}",
            holds=lambda c: c.keys.shape[1] in limits.BLOCK_SIZES,
            broken_by=_with_caches(4, 16, 128),
            section=_PAGED,
        ),
        Contract(
            f"the head size is a multiple of 16, at most {limits.LARGEST_HEAD_SIZE}",
            holds=lambda c: c.query.shape[-1] in range(16, limits.LARGEST_HEAD_SIZE + 1, 16),
            broken_by=lambda c: {"query": c.query.new_empty(3, 1, 6, 8)},
            section="axis ranges",
        ),
        Contract(
            "at most 256 query heads, and 64 to a KV head",
            holds=_heads_fit,
            broken_by=lambda c: {"query": c.query.new_empty(3, 1, 130, 64)},
        ),
        Contract(
            f"the paged TND layout takes heads of at most {limits.LARGEST_PACKED_HEAD_SIZE}",
            holds=lambda c: (
                c.query.dim() == 4 or c.query.shape[-1] <= limits.LARGEST_PACKED_HEAD_SIZE
            ),
            broken_by=lambda c: (
                {"query": c.query.new_empty(3, 1, 512)} | _with_caches(4, 128, 512)(c)
            ),
            section="its tiling's source",
        ),
        *BATCH_CONTRACTS,
        Contract(
            "a hidden key and its value are finite, since they are multiplied by zero, not skipped",
            holds=lambda c: hidden_keys_are_finite(c, (c.keys, c.values), c.look_back),
            broken_by=lambda c: {"values": c.values * torch.nan},
            section="its kernel's source",
            reads_values=True,
        ),
    ],
)
