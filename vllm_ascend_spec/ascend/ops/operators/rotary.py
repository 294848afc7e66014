"""The rotary embedding of queries and keys."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_ascend_spec.ascend.limits import ROTARY_BYTES
from vllm_ascend_spec.ascend.ops.operators.operator import (
    Arguments,
    Contract,
    Operator,
    random,
    same_type,
    within,
)
from vllm_ascend_spec.ascend.runtime.emulator.device import native_operator


def _rotary(
    positions: Tensor,  # [tokens]
    query: Tensor,  # [tokens, heads * head]
    key: Tensor,
    cos_sin: Tensor,  # [positions, rotated]
    head_size: int,
    interleaved: bool,
) -> tuple[Tensor, Tensor]:
    cos, sin = cos_sin[positions, None].chunk(2, dim=-1)

    def rotate(rows: Tensor) -> Tensor:
        heads = rows.unflatten(1, (-1, head_size)).clone()
        turned = heads[..., : cos_sin.shape[1]]
        a, b = (turned[..., 0::2], turned[..., 1::2]) if interleaved else turned.chunk(2, dim=-1)
        a[:], b[:] = a * cos - b * sin, b * cos + a * sin
        return heads.flatten(1)

    return rotate(query), rotate(key)


def _on_npu(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    cos_sin: Tensor,
    head_size: int,
    interleaved: bool,
) -> tuple[Tensor, Tensor]:
    # The page allows strided inputs, but only contiguous ones are known to work.
    return torch.ops.npu.npu_mrope(
        *(positions, query.contiguous(), key.contiguous(), cos_sin, head_size),
        mrope_section=[0, 0, 0],
        rotary_mode="interleave" if interleaved else "half",  # the page's spelling raises
    )


def _sample_inputs(
    dtype: Any, size: int = 64, rotated: int = 64, interleaved: bool = False
) -> Arguments:
    query, key = random(dtype, 5, 4 * size).split([3 * size, size], dim=1)
    rows = {"positions": torch.randint(40, (5,)), "query": query, "key": key}
    table = {"cos_sin": random(dtype, 40, rotated), "head_size": size}
    return rows | table | {"interleaved": interleaved}


def _sizes_fit(c: Any) -> bool:
    unit, rotated = ROTARY_BYTES // c.query.element_size(), c.cos_sin.shape[1]
    return c.head_size % unit == 0 and rotated % unit == 0 and rotated <= c.head_size


rotary = Operator(
    _rotary,
    on_npu=_on_npu,
    on_cpu=native_operator("rotary"),
    sample_inputs={"": _sample_inputs, "interleaved": partial(_sample_inputs, interleaved=True)},
    page="npu_mrope",
    contracts=[
        Contract(
            "query, key and table have one type",
            lambda c: same_type(c.query, c.key, c.cos_sin),
            lambda c: {"cos_sin": c.cos_sin.float()},
        ),
        Contract(
            "query and key are [tokens, heads * head]",
            lambda c: c.query.dim() == c.key.dim() == 2 and c.positions.shape == (len(c.key),),
            lambda c: {"query": c.query[:, None]},
        ),
        Contract(
            f"head and rotary sizes are multiples of {ROTARY_BYTES} bytes",
            _sizes_fit,
            lambda c: {"cos_sin": c.cos_sin[:, :48]},
            "constraints",
        ),
        Contract(
            "positions are in the table",
            lambda c: within(c.positions, 0, len(c.cos_sin) - 1),
            lambda c: {"positions": c.positions + len(c.cos_sin)},
            reads_values=True,
        ),
    ],
)
