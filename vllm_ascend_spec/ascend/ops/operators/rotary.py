"""Applies the rotary position embedding to queries and keys."""

from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor

from vllm_ascend_spec.ascend.limits import ROTARY_BYTES
from vllm_ascend_spec.ascend.ops.operators.operator import (
    Arguments,
    Contract,
    Operator,
    random,
    same_dtype,
    within,
)
from vllm_ascend_spec.ascend.runtime.emulator.device import cpu_operator


def _rotary(
    positions: Tensor,  # [tokens]
    query: Tensor,  # [tokens, heads * head]
    key: Tensor,  # [tokens, kv_heads * head]
    cos_sin: Tensor,  # [positions, rotary size]; the cosines, then the sines
    head_size: int,
    interleaved: bool,
) -> tuple[Tensor, Tensor]:
    cos, sin = cos_sin[positions, None].chunk(2, dim=-1)

    def rotate(rows: Tensor) -> Tensor:
        heads = rows.unflatten(1, (-1, head_size)).clone()
        rotated = heads[..., : cos_sin.shape[1]]
        a, b = (rotated[..., 0::2], rotated[..., 1::2]) if interleaved else rotated.chunk(2, dim=-1)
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
    # torch_npu's page allows strided inputs, but only contiguous ones are known to work.
    return torch.ops.npu.npu_mrope(
        positions,
        query.contiguous(),
        key.contiguous(),
        cos_sin,
        head_size,
        mrope_section=[0, 0, 0],
        # The operator raises an error on the spelling that its page gives for this mode.
        rotary_mode="interleave" if interleaved else "half",
    )


def _sample_inputs(
    dtype: torch.dtype, size: int = 64, rotated: int = 64, interleaved: bool = False, heads: int = 3
) -> Arguments:
    query, key = random(dtype, 5, (heads + 1) * size).split([heads * size, size], dim=1)
    return {
        "positions": torch.randint(40, (5,)),
        "query": query,
        "key": key,
        "cos_sin": random(dtype, 40, rotated),
        "head_size": size,
        "interleaved": interleaved,
    }


def _sizes_fit(c: SimpleNamespace) -> bool:
    unit = ROTARY_BYTES // c.query.element_size()
    rotated = c.cos_sin.shape[1]
    return c.head_size % unit == 0 and rotated % unit == 0 and rotated <= c.head_size


rotary = Operator(
    _rotary,
    on_npu=_on_npu,
    on_cpu=cpu_operator("rotary"),
    sample_inputs={
        "": _sample_inputs,
        "interleaved": partial(_sample_inputs, interleaved=True),
        # Older releases of CANN could not hold more than 42 heads of 128.
        "64 heads": partial(_sample_inputs, size=128, heads=64),
    },
    page="npu_mrope",
    contracts=[
        Contract(
            "query, key and table have one type",
            holds=lambda c: same_dtype(c.query, c.key, c.cos_sin),
            broken_by=lambda c: {"cos_sin": c.cos_sin.float()},
        ),
        Contract(
            "query and key are [tokens, heads * head]",
            holds=lambda c: (
                c.query.dim() == c.key.dim() == 2 and c.positions.shape == (len(c.key),)
            ),
            broken_by=lambda c: {"query": c.query[:, None]},
        ),
        Contract(
            f"head and rotary sizes are multiples of {ROTARY_BYTES} bytes",
            holds=_sizes_fit,
            broken_by=lambda c: {"cos_sin": c.cos_sin[:, :48]},
            section="constraints",
        ),
        Contract(
            "positions are in the table",
            holds=lambda c: within(c.positions, 0, len(c.cos_sin) - 1),
            broken_by=lambda c: {"positions": c.positions + len(c.cos_sin)},
            reads_values=True,
        ),
    ],
)
