"""Latent attention over the keys that an indexer has chosen for each row (see select_keys.py)."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_ascend_spec.ascend.limits import LATENT_ROPE_SIZE, LATENT_SIZE
from vllm_ascend_spec.ascend.ops.operators import select_keys as indexer
from vllm_ascend_spec.ascend.ops.operators.attention import CAUSAL
from vllm_ascend_spec.ascend.ops.operators.latent_attention import (
    LATENT_CONTRACTS,
    attend_to_visible,
)
from vllm_ascend_spec.ascend.ops.operators.operator import Arguments, Contract, Operator, random
from vllm_ascend_spec.ascend.runtime.emulator.device import cpu_operator

_ABSORBED = 2  # torch_npu's `attention_mode` in which the keys are also the values


def _sparse_attention(
    query: Tensor,  # [tokens, heads, latent]
    query_ropes: Tensor,
    keys: Tensor,  # [blocks, block, latent]
    key_ropes: Tensor,
    chosen: Tensor,  # [tokens, 1, count]
    block_table: Tensor,
    query_ends: Tensor,
    kv_lens: Tensor,
    scale: float,
) -> Tensor:
    """A chosen key that the row does not see is left out."""
    output, query = torch.zeros_like(query), torch.cat([query, query_ropes], dim=-1)
    cache = torch.cat([keys, key_ropes], dim=-1)
    for rows, own, visible in indexer.each_request(cache, block_table, query_ends, kv_lens):
        is_chosen = (chosen[rows] == torch.arange(len(own))[:, None]).any(dim=2)
        output[rows] = attend_to_visible(query[rows], own, visible & is_chosen, scale)
    return output


def sparse_options(block_table: Tensor, query_ends: Tensor, kv_lens: Tensor) -> dict[str, Any]:
    """Returns the keyword arguments that both of torch_npu's sparse attentions take."""
    return {
        "block_table": block_table,
        "actual_seq_lengths_query": query_ends,
        "actual_seq_lengths_kv": kv_lens,
        "layout_query": "TND",
        "layout_kv": "PA_BSND",
        "sparse_mode": CAUSAL,
        "attention_mode": _ABSORBED,
    }


def _on_npu(
    query: Tensor, query_ropes: Tensor, keys: Tensor, key_ropes: Tensor, chosen: Tensor, *rest: Any
) -> Tensor:
    *batch, scale = rest
    keys, ropes = keys[:, :, None], {"query_rope": query_ropes, "key_rope": key_ropes[:, :, None]}
    return torch.ops.npu.npu_sparse_flash_attention(
        query, keys, keys, chosen, scale, **ropes, **sparse_options(*batch)
    )[0]


def sample_call(
    dtype: torch.dtype, query_lens: list[int], heads: int = 4, count: int = 64
) -> Arguments:
    selection = indexer.sample_call(dtype, query_lens, heads=1, count=count)
    tokens, slots = len(selection["query"]), selection["keys"].shape[:2]
    return {
        "query": random(dtype, tokens, heads, LATENT_SIZE),
        "query_ropes": random(dtype, tokens, heads, LATENT_ROPE_SIZE),
        "keys": random(dtype, *slots, LATENT_SIZE),
        "key_ropes": random(dtype, *slots, LATENT_ROPE_SIZE),
        "chosen": indexer.select_keys.formula(**selection),
        **{name: selection[name] for name in ("block_table", "query_ends", "kv_lens")},
        "scale": 0.1,
    }


# Sparse attention over an int8 cache has these rules too.
CHOICE_CONTRACTS = [
    Contract(
        "the chosen keys are contiguous int32, [tokens, 1, count]",
        holds=lambda c: (
            (c.chosen.dtype, *c.chosen.shape[:-1]) == (torch.int32, len(c.query), 1)
            and c.chosen.is_contiguous()
        ),
        broken_by=lambda c: {"chosen": c.chosen[:, 0]},
    ),
    Contract(
        "a row's keys come before its empty places",
        holds=lambda c: not ((c.chosen[..., :-1] < 0) & (c.chosen[..., 1:] >= 0)).any(),
        broken_by=lambda c: {"chosen": c.chosen.flip(2)},
        reads_values=True,
    ),
    *indexer.PACKED_CONTRACTS,
]

sparse_attention = Operator(
    _sparse_attention,
    on_npu=_on_npu,
    on_cpu=cpu_operator("sparse_attention"),
    sample_inputs={
        kind: partial(sample_call, query_lens=lens)
        for kind, lens in indexer.SAMPLE_QUERY_LENS.items()
    },
    page="npu_sparse_flash_attention",
    contracts=[*LATENT_CONTRACTS, *CHOICE_CONTRACTS],
)
