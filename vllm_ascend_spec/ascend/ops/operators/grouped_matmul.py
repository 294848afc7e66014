"""Multiplies each expert's rows by that expert's packed weight.

torch_npu's page wants every row to be in a group, but under expert parallelism only the device
knows how many rows there are. CANN's pages for aclnnGroupedMatmul allow spare rows, and vllm-ascend
passes them.
"""

from functools import partial

import torch
from torch import Tensor

from vllm_ascend_spec.ascend import runtime
from vllm_ascend_spec.ascend.limits import MAX_LOCAL_EXPERTS
from vllm_ascend_spec.ascend.ops.operators.operator import (
    Arguments,
    Contract,
    Operator,
    random,
    same_dtype,
)
from vllm_ascend_spec.ascend.runtime.emulator.device import cpu_operator, native


def _grouped_matmul(
    x: Tensor,  # [rows, inputs], sorted by expert
    weight: Tensor,  # [experts, outputs, inputs]
    ends: Tensor,  # [experts]; where each expert's rows end
    outputs: int,  # the CPU's packed weight is padded, so its shape does not tell
) -> Tensor:
    """Returns [rows, outputs]. Rows after the last end are undefined."""
    expert = (torch.arange(len(x), device=x.device)[:, None] >= ends[:-1]).sum(dim=1)
    return torch.einsum("ri,roi->ro", x, weight[expert])


def _on_npu(x: Tensor, weight: Tensor, ends: Tensor, outputs: int) -> Tensor:
    modes = {"split_item": 2, "group_type": 0}  # gives one result, and groups by rows
    return torch.ops.npu.npu_grouped_matmul([x], [weight.mT], group_list=ends, **modes)[0]


def pack_experts(weight: Tensor) -> Tensor:
    """Returns a weight of [experts, outputs, inputs] in the layout that `grouped_matmul` takes."""
    packs = runtime.current().name == "host" and not grouped_matmul.calls_torch_npu
    return native().pack_experts(weight) if packs else weight


def _sample_inputs(
    dtype: torch.dtype, spare: int, rows: int = 13, inputs: int = 256, outputs: int = 96
) -> Arguments:
    ends = torch.tensor([0, 1, 1, rows + 1, rows + 4, rows + 4])  # some experts have no rows
    x, weight = random(dtype, rows + 4 + spare, inputs), random(dtype, len(ends), outputs, inputs)
    return {"x": x, "weight": weight, "ends": ends, "outputs": outputs}


# These rules hold for every dtype, so `quant_grouped_matmul` shares them.
GROUP_CONTRACTS = [
    Contract(
        "x has 2 dimensions, and is not transposed",
        holds=lambda c: c.x.dim() == 2 and c.x.is_contiguous(),
        broken_by=lambda c: {"x": c.x.T.contiguous().T},
        section="constraints",
    ),
    Contract(
        "a row has fewer than 65,536 inputs",
        holds=lambda c: c.x.shape[1] < 65_536,
        broken_by=lambda c: {"x": c.x.repeat(1, 256)},
        section="constraints",
    ),
    Contract(
        f"there is an end for each of at most {MAX_LOCAL_EXPERTS:,} experts",
        holds=lambda c: c.ends.shape == c.weight.shape[:1] and len(c.ends) <= MAX_LOCAL_EXPERTS,
        broken_by=lambda c: {"ends": c.ends[1:]},
        section="constraints",
    ),
    Contract(
        "the ends rise from 0, to at most the number of rows",
        holds=lambda c: c.ends[0] >= 0 and c.ends.diff().ge(0).all() and c.ends[-1] <= len(c.x),
        broken_by=lambda c: {"ends": c.ends.flip(0)},
        reads_values=True,
    ),
]

grouped_matmul: Operator = Operator(
    _grouped_matmul,
    on_npu=_on_npu,
    on_cpu=cpu_operator("grouped_matmul"),
    packs={"weight": pack_experts},
    sample_inputs={
        "": partial(_sample_inputs, spare=0),
        "spare rows": partial(_sample_inputs, spare=7),
    },
    defined=lambda call, results: [results[0][: call.ends[-1]]],
    page="npu_grouped_matmul",
    contracts=[
        Contract(
            "x and the weight have one type, and the ends are int64",
            holds=lambda c: same_dtype(c.x, c.weight) and c.ends.dtype == torch.int64,
            broken_by=lambda c: {"ends": c.ends.int()},
        ),
        *GROUP_CONTRACTS,
    ],
)
