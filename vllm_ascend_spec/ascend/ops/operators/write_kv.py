"""Writes a step's keys and values into the paged caches."""

from types import SimpleNamespace

import torch
from torch import Tensor

from vllm_ascend_spec.ascend.ops.operators.operator import (
    Arguments,
    Contract,
    Operator,
    contiguous,
    random,
    same_dtype,
    within,
)
from vllm_ascend_spec.ascend.runtime.emulator.device import cpu_operator


def _write_kv(
    key: Tensor,  # [tokens, kv_heads, head]
    value: Tensor,
    keys: Tensor,  # [blocks, block, kv_heads, head]
    values: Tensor,
    slots: Tensor,  # [tokens]
) -> None:
    keys.flatten(0, 1)[slots] = key
    values.flatten(0, 1)[slots] = value


def _on_npu(key: Tensor, value: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> None:
    # The default mode would write Huawei's tiled NZ format.
    torch.ops.npu.npu_scatter_pa_kv_cache(key, value, keys, values, slots, cache_mode="Norm")


def _sample_inputs(dtype: torch.dtype) -> Arguments:
    rows = random(dtype, 2, 6, 3, 64)
    keys, values = random(dtype, 2, 3, 128, 3, 64)
    # The last two rows are padding and share a slot. They are equal, since either write may win.
    rows[:, -1] = rows[:, -2]
    slots = torch.tensor([130, 383, 128, 256, 0, 0])
    return {"key": rows[0], "value": rows[1], "keys": keys, "values": values, "slots": slots}


def _slots_are_distinct(c: SimpleNamespace) -> bool:
    # Padded rows all go to the null block, which no request reads.
    live = [slot for slot in c.slots.tolist() if slot >= c.keys.shape[1]]
    return len(set(live)) == len(live)


write_kv = Operator(
    _write_kv,
    on_npu=_on_npu,
    on_cpu=cpu_operator("write_kv"),
    mutates=("keys", "values"),
    sample_inputs={"": _sample_inputs},
    page="npu_scatter_pa_kv_cache",
    contracts=[
        Contract(
            "rows and caches have one type",
            holds=lambda c: same_dtype(c.key, c.value, c.keys, c.values),
            broken_by=lambda c: {"key": c.key.float()},
            section="constraints",
        ),
        Contract(
            "every input is contiguous",
            holds=lambda c: contiguous(c.key, c.value, c.keys, c.values, c.slots),
            broken_by=lambda c: {"key": c.key[:, :2]},
            section="constraints",
        ),
        Contract(
            "rows have 3 dimensions and caches have 4",
            holds=lambda c: (
                c.key.dim() == c.value.dim() == 3 and c.keys.dim() == c.values.dim() == 4
            ),
            broken_by=lambda c: {"keys": c.keys.flatten(2)},
        ),
        Contract(
            "slots are int32 or int64, one a row",
            holds=lambda c: (
                c.slots.dtype in (torch.int32, torch.int64) and len(c.slots) == len(c.key)
            ),
            broken_by=lambda c: {"slots": c.slots[1:]},
        ),
        Contract(
            "slots are in the cache",
            holds=lambda c: within(c.slots, 0, c.keys.shape[0] * c.keys.shape[1] - 1),
            broken_by=lambda c: {"slots": c.slots - 1},
            section="constraints",
            reads_values=True,
        ),
        Contract(
            "no slot is written twice",
            holds=_slots_are_distinct,
            broken_by=lambda c: {"slots": c.slots.clamp(max=130)},
            section="constraints",
            reads_values=True,
        ),
    ],
)
