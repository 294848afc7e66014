"""Latent attention (MLA) in its absorbed form, in which a token's latent is its key and its value.

It is torch_npu's paged attention with a rotary part beside each query and key, and takes the
layouts, masks and lengths that attention.py describes.
"""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from vllm_ascend_spec.ascend import limits
from vllm_ascend_spec.ascend.limits import LATENT_HEADS, LATENT_ROPE_SIZE, LATENT_SIZE
from vllm_ascend_spec.ascend.ops.operators import attention as paged
from vllm_ascend_spec.ascend.ops.operators.attention import NO_WINDOW, OWN_MASK
from vllm_ascend_spec.ascend.ops.operators.operator import (
    Arguments,
    Contract,
    Operator,
    contiguous,
    random,
    same_half_type,
)
from vllm_ascend_spec.ascend.runtime.emulator.device import native
from vllm_ascend_spec.ascend.runtime.graph import LatestBatch


def attend_to_visible(query: Tensor, keys: Tensor, visible: Tensor, scale: float) -> Tensor:
    """Returns [rows, heads, latent]. A row that sees no key gets zeros.

    `query` [rows, heads, size] and `keys` [KV length, size] are each a latent and then a rotary
    part. `visible` is [rows, KV length].
    """
    scores = (query.float() @ keys.float().T * scale).where(visible[:, None], -torch.inf)
    weights = scores.softmax(dim=-1).where(visible[:, None], 0)
    return (weights @ keys[:, :LATENT_SIZE].float()).to(query.dtype)


def _latent_attention(
    query: Tensor,  # [requests, rows, heads, latent], or packed [tokens, heads, latent]
    query_ropes: Tensor,
    keys: Tensor,  # [blocks, block, latent]
    key_ropes: Tensor,
    block_table: Tensor,
    mask: Tensor,
    sparse_mode: int,
    query_lens: list[int],
    scale: float,
    *,
    actual_seq_lengths_kv: list[int],
) -> Tensor:
    output, whole = torch.zeros_like(query), torch.cat([query, query_ropes], dim=-1)
    rows_each = paged.rows_of_each(query, query_lens)
    queries, outputs = (t if t.dim() == 4 else t.split(rows_each) for t in (whole, output))
    for request, (rows, kv_len) in enumerate(zip(rows_each, actual_seq_lengths_kv, strict=True)):
        own = torch.cat([each[block_table[request]] for each in (keys, key_ropes)], dim=-1)
        visible = paged.causal_keys(rows, kv_len)
        if sparse_mode == OWN_MASK:
            visible = ~mask[request, 0, :rows, :kv_len]
        outputs[request][:rows] = attend_to_visible(
            queries[request][:rows], own.flatten(0, 1)[:kv_len], visible, scale
        )
    return output


def _as_paged(
    function: Callable[..., Tensor],
    query: Tensor,
    query_ropes: Tensor,
    keys: Tensor,
    key_ropes: Tensor,
    block_table: Tensor,
    mask: Tensor,
    sparse_mode: int,
    query_lens: list[int],
    scale: float,
    **named: Any,
) -> Tensor:
    """Calls a function that takes the arguments of paged attention."""
    named |= {"query_rope": query_ropes, "key_rope": key_ropes}
    return function(
        query, keys, keys, block_table, mask, sparse_mode, NO_WINDOW, query_lens, scale, **named
    )


def _on_cpu(*arguments: Any, **lengths: Any) -> Tensor:
    *tensors, mask, sparse_mode, query_lens, scale = arguments
    own_mask = mask if sparse_mode == OWN_MASK else None
    return native().latent_attention.default(*tensors, own_mask, query_lens, scale, **lengths)


def attend_to_latents(*arguments: Any, kv_lens: list[int], latest: LatestBatch) -> Tensor:
    _, _, keys, _, block_table, *_ = arguments
    get_workspace = partial(_as_paged, paged.fused_workspace)
    width = block_table.shape[1] * keys.shape[1]
    return paged.call_updatably(latent_attention, get_workspace, arguments, kv_lens, latest, width)


def _sample_inputs(
    dtype: torch.dtype, query_lens: list[int], masked: bool, heads: int = 4
) -> Arguments:
    call = paged.sample_call(dtype, query_lens, masked, limits.PACKED_HEAD_SIZE, heads=(heads, 1))
    rows, slots = call["query"].shape[:-1], call["keys"].shape[:-1]
    return {
        "query": random(dtype, *rows, LATENT_SIZE),
        "query_ropes": random(dtype, *rows, LATENT_ROPE_SIZE),
        "keys": random(dtype, *slots, LATENT_SIZE),
        "key_ropes": random(dtype, *slots, LATENT_ROPE_SIZE),
        **{name: call[name] for name in ("block_table", "mask", "sparse_mode")},
        "query_lens": call["query_lens"] if masked else list(accumulate(query_lens)),
        "scale": 0.1,
        "actual_seq_lengths_kv": call["actual_seq_lengths_kv"],
    }


def _sizes_fit(c: SimpleNamespace) -> bool:
    pairs = (c.query, c.query_ropes), (c.keys, c.key_ropes)
    return c.keys.dim() == 3 and all(
        latents.shape[-1] == LATENT_SIZE and ropes.shape == (*latents.shape[:-1], LATENT_ROPE_SIZE)
        for latents, ropes in pairs
    )


def _with_caches(blocks: int, block_size: int) -> Callable[[SimpleNamespace], Arguments]:
    return lambda c: {
        "keys": c.keys.new_empty(blocks, block_size, LATENT_SIZE),
        "key_ropes": c.keys.new_empty(blocks, block_size, LATENT_ROPE_SIZE),
    }


# Sparse attention has these rules too.
LATENT_CONTRACTS = [
    Contract(
        "queries and caches are all float16 or all bfloat16",
        holds=lambda c: same_half_type(c.query, c.query_ropes, c.keys, c.key_ropes),
        broken_by=lambda c: {"query_ropes": c.query_ropes.float()},
    ),
    Contract(
        "queries, caches and the block table are contiguous",
        holds=lambda c: contiguous(c.query, c.query_ropes, c.keys, c.key_ropes, c.block_table),
        broken_by=lambda c: {"key_ropes": c.keys[..., :LATENT_ROPE_SIZE]},
    ),
    Contract(
        f"each latent has {LATENT_SIZE} values, and a rotary part of {LATENT_ROPE_SIZE}",
        holds=_sizes_fit,
        broken_by=lambda c: {"query_ropes": c.query},
    ),
    Contract(
        f"the number of heads is one of {LATENT_HEADS}",
        holds=lambda c: c.query.shape[-2] in LATENT_HEADS,
        broken_by=lambda c: {
            name: vars(c)[name][..., :3, :].contiguous() for name in ("query", "query_ropes")
        },
    ),
    Contract(
        "a block holds a multiple of 16 tokens, at most 1,024",
        holds=lambda c: c.keys.shape[1] in range(16, 1025, 16),
        broken_by=_with_caches(4, 2048),
    ),
]

latent_attention: Operator = Operator(
    _latent_attention,
    on_npu=partial(_as_paged, paged.fused_attention),
    on_cpu=_on_cpu,
    sample_inputs={
        kind: partial(_sample_inputs, query_lens=lens, masked=masked)
        for kind, (lens, masked) in paged.SAMPLE_KINDS.items()
    },
    page=paged.attention.page,
    contracts=[
        *LATENT_CONTRACTS,
        Contract(
            "a cache has fewer than 2^31 elements",
            holds=lambda c: c.keys.numel() <= limits.MAX_CACHE_ELEMENTS,
            broken_by=_with_caches(2**15, 128),
            section="the _v2 page, Q_S = 1 constraints",
        ),
        *paged.BATCH_CONTRACTS,
        Contract(
            "a hidden latent is finite, since it is multiplied by zero, not skipped",
            holds=lambda c: paged.hidden_keys_are_finite(c, (c.keys, c.key_ropes), NO_WINDOW),
            broken_by=lambda c: {"keys": c.keys * torch.nan},
            section="its kernel's source",
            reads_values=True,
        ),
    ],
)
