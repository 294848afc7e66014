"""The attention of sparse_attention.py, over a cache of int8 latents.

A token's row in that cache holds its latent, then its rotary part in the query's type, and then a
float32 scale for each tile of the latent. In 16 bits that is 656 bytes.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_ascend_spec.ascend.limits import LATENT_HEADS, LATENT_ROPE_SIZE, LATENT_SIZE, LATENT_TILE
from vllm_ascend_spec.ascend.ops.operators import sparse_attention as sparse
from vllm_ascend_spec.ascend.ops.operators.dynamic_quant import dynamic_quant
from vllm_ascend_spec.ascend.ops.operators.operator import (
    Arguments,
    Contract,
    Operator,
    contiguous,
    same_half_type,
)
from vllm_ascend_spec.ascend.ops.operators.select_keys import SAMPLE_QUERY_LENS
from vllm_ascend_spec.ascend.runtime.emulator.device import cpu_operator

_SCALE_BYTES = LATENT_SIZE // LATENT_TILE * torch.float32.itemsize
_PER_TILE = 2  # the only mode of quantization that torch_npu takes


def row_bytes(dtype: torch.dtype) -> int:
    return LATENT_SIZE + LATENT_ROPE_SIZE * dtype.itemsize + _SCALE_BYTES


def as_int8_rows(
    latents: Tensor, ropes: Tensor, quantize: Callable[[Tensor], Any] = dynamic_quant
) -> Tensor:
    """Returns the cache's rows for contiguous latents [tokens, latent] and their rotary parts."""
    steps, scales = quantize(latents.view(-1, LATENT_TILE))
    # The parts are joined as int32, for which Ascend's concatenation is known to be fast.
    words = [part.view(len(latents), -1).view(torch.int32) for part in (steps, ropes, scales)]
    return torch.cat(words, dim=1).view(torch.int8)


def _quant_sparse_attention(
    query: Tensor,  # [tokens, heads, latent + rotary part]
    keys: Tensor,  # [blocks, block, row], int8
    chosen: Tensor,
    block_table: Tensor,
    query_ends: Tensor,
    kv_lens: Tensor,
    scale: float,
) -> Tensor:
    """Returns [tokens, heads, latent]."""
    steps, ropes = keys[..., :LATENT_SIZE], keys[..., LATENT_SIZE:-_SCALE_BYTES].contiguous()
    scales = keys[..., -_SCALE_BYTES:].contiguous().view(torch.float32)
    latents = (steps.unflatten(2, (-1, LATENT_TILE)) * scales[..., None]).flatten(2)
    return sparse.sparse_attention.formula(
        *query.split([LATENT_SIZE, LATENT_ROPE_SIZE], dim=2),
        latents,
        ropes.view(query.dtype).float(),
        chosen,
        block_table,
        query_ends,
        kv_lens,
        scale,
    )


def _on_npu(query: Tensor, keys: Tensor, chosen: Tensor, *rest: Any) -> Tensor:
    *batch, scale = rest
    keys = keys[:, :, None]
    return torch.ops.npu.npu_kv_quant_sparse_flash_attention(
        query, keys, keys, chosen, scale, _PER_TILE, _PER_TILE, **sparse.sparse_options(*batch)
    )


def _sample_inputs(dtype: torch.dtype, **sizes: Any) -> Arguments:
    call = sparse.sample_call(dtype, **sizes)
    query = torch.cat([call.pop("query"), call.pop("query_ropes")], dim=2)
    latents, ropes = call.pop("keys"), call.pop("key_ropes")
    rows = as_int8_rows(latents.flatten(0, 1), ropes.flatten(0, 1), dynamic_quant.formula)
    return {"query": query, "keys": rows.unflatten(0, latents.shape[:2]), **call}


quant_sparse_attention = Operator(
    _quant_sparse_attention,
    on_npu=_on_npu,
    on_cpu=cpu_operator("quant_sparse_attention"),
    sample_inputs={
        kind: partial(_sample_inputs, query_lens=lens) for kind, lens in SAMPLE_QUERY_LENS.items()
    },
    keeps_type=("query",),
    page="npu_kv_quant_sparse_flash_attention",
    contracts=[
        Contract(
            "the query is float16 or bfloat16, and the cache int8",
            holds=lambda c: same_half_type(c.query) and c.keys.dtype == torch.int8,
            broken_by=lambda c: {"keys": c.keys.byte()},
        ),
        Contract(
            "query, cache and block table are contiguous",
            holds=lambda c: contiguous(c.query, c.keys, c.block_table),
            broken_by=lambda c: {"keys": c.keys[:, ::2]},
        ),
        Contract(
            f"a query is a latent and its rotary part, in one of {LATENT_HEADS} heads",
            holds=lambda c: (
                c.query.shape[2:] == (LATENT_SIZE + LATENT_ROPE_SIZE,)
                and c.query.shape[1] in LATENT_HEADS
            ),
            broken_by=lambda c: {"query": c.query[:, :3].contiguous()},
        ),
        Contract(
            "a block holds a whole row for each of a multiple of 16 tokens, at most 1,024",
            holds=lambda c: (
                c.keys.shape[1] in range(16, 1025, 16)
                and c.keys.shape[2:] == (row_bytes(c.query.dtype),)
            ),
            broken_by=lambda c: {"keys": c.keys[..., :-_SCALE_BYTES].contiguous()},
        ),
        *sparse.CHOICE_CONTRACTS,
    ],
)
