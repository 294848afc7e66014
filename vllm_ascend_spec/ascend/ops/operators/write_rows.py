"""Writes a step's rows into a paged cache that holds one row for each token."""

from functools import partial

import torch
from torch import Tensor

from vllm_ascend_spec.ascend.ops.operators.operator import (
    FLOATS,
    Arguments,
    Contract,
    Operator,
    same_dtype,
    within,
)
from vllm_ascend_spec.ascend.runtime.emulator.device import cpu_operator


def _write_rows(
    cache: Tensor,  # [slots, width]
    slots: Tensor,  # [tokens]; rows of padding share one, of which any may win
    rows: Tensor,  # [tokens, width]
) -> None:
    cache[slots] = rows


def _on_npu(cache: Tensor, slots: Tensor, rows: Tensor) -> None:
    torch.ops.npu.npu_scatter_nd_update_(cache, slots[:, None], rows)


def _sample_inputs(dtype: torch.dtype, width: int, is_int8: bool = False) -> Arguments:
    cache, rows = (
        torch.randint(-127, 128, (count, width)).to(torch.int8 if is_int8 else dtype)
        for count in (384, 6)
    )
    rows[-1] = rows[-2]
    return {"cache": cache, "slots": torch.tensor([130, 383, 128, 256, 0, 0]), "rows": rows}


write_rows = Operator(
    _write_rows,
    on_npu=_on_npu,
    on_cpu=cpu_operator("write_rows"),
    mutates=("cache",),
    sample_inputs={
        "latents": partial(_sample_inputs, width=512),
        "int8 latents": partial(_sample_inputs, width=656, is_int8=True),
        "scales": partial(_sample_inputs, width=1),
    },
    page="npu_scatter_nd_update_",
    contracts=[
        Contract(
            "rows and cache have one type, which is int8 or a float",
            holds=lambda c: same_dtype(c.cache, c.rows, among=(*FLOATS, torch.int8)),
            broken_by=lambda c: {"cache": c.cache.int(), "rows": c.rows.int()},
        ),
        Contract(
            "each int32 or int64 slot has a row of the cache's width",
            holds=lambda c: (
                c.slots.dtype in (torch.int32, torch.int64)
                and c.rows.shape == c.slots.shape + c.cache.shape[1:]
            ),
            broken_by=lambda c: {"slots": c.slots[1:]},
            section="constraints",
        ),
        Contract(
            "slots are in the cache",
            holds=lambda c: within(c.slots, 0, len(c.cache) - 1),
            broken_by=lambda c: {"slots": c.slots - 1},
            reads_values=True,
        ),
    ],
)
