"""Multiplies each expert's rows by that expert's packed weight.

torch_npu's page wants every row to be in a group, but under expert parallelism only the device
knows how many rows there are. CANN's pages for aclnnGroupedMatmul allow spare rows, and vllm-ascend
passes them.
"""

from functools import partial

import torch
from torch import Tensor

from vllm_ascend_spec.ascend.limits import MAX_LOCAL_EXPERTS
from vllm_ascend_spec.ascend.ops import forms
from vllm_ascend_spec.ascend.ops.operators.operator import (
    Arguments,
    Contract,
    Operator,
    random,
    same_dtype,
)
from vllm_ascend_spec.ascend.runtime.emulator.device import cpu_operator, native

# torch_npu's `group_list_type`, and its `expert_tokens_num_type`. vllm-ascend passes each expert's
# number of rows too, and W4A8's kernel reads nothing else.
COUNTS = 1
# These arguments divide the rows among the experts, and ask for a single output tensor.
BY_ROWS = {"split_item": 2, "group_type": 0, "group_list_type": COUNTS}


def expert_of_rows(rows: int, counts: Tensor) -> Tensor:
    """Returns [rows]: each sorted row's expert. Spare rows count as the last expert's."""
    ends = counts.float().cumsum(dim=0)[:-1]  # An NPU sums integers on its AICPU.
    return (torch.arange(rows, device=counts.device).float()[:, None] >= ends).sum(dim=1)


def _grouped_matmul(
    x: Tensor,  # [rows, inputs], sorted by expert
    weight: Tensor,  # [experts, outputs, inputs]
    counts: Tensor,  # [experts]; each expert's number of rows
    outputs: int,  # the CPU's packed weight is padded, so its shape does not tell
) -> Tensor:
    """Returns [rows, outputs]. Rows after the last expert's are undefined."""
    return torch.einsum("ri,roi->ro", x, weight[expert_of_rows(len(x), counts)])


def _on_npu(x: Tensor, weight: Tensor, counts: Tensor, outputs: int) -> Tensor:
    return torch.ops.npu.npu_grouped_matmul([x], [weight], group_list=counts, **BY_ROWS)[0]


def pack_experts(weight: Tensor) -> Tensor:
    """Returns a weight of [experts, outputs, inputs] in the layout that `grouped_matmul` takes."""
    if not grouped_matmul.calls_torch_npu:
        return native().pack_experts(weight)
    return weight.mT.contiguous() if forms.EXPERT_WEIGHTS.is_at("transposed") else weight.mT


def sample_counts(rows: int) -> Tensor:
    """Returns counts that add up to `rows` + 4. Some experts have no rows."""
    return torch.tensor([0, 1, 0, rows, 3, 0])


def _sample_inputs(
    dtype: torch.dtype, spare: int, rows: int = 13, inputs: int = 256, outputs: int = 96
) -> Arguments:
    counts = sample_counts(rows)
    x, weight = random(dtype, rows + 4 + spare, inputs), random(dtype, len(counts), outputs, inputs)
    return {"x": x, "weight": weight, "counts": counts, "outputs": outputs}


# These rules hold for every dtype, so the quantized products share them.
COUNT_CONTRACTS = [
    Contract(
        f"there is an int64 count for each of at most {MAX_LOCAL_EXPERTS:,} experts",
        holds=lambda c: (
            (c.counts.dtype, *c.counts.shape) == (torch.int64, len(c.weight))
            and len(c.counts) <= MAX_LOCAL_EXPERTS
        ),
        broken_by=lambda c: {"counts": c.counts[1:]},
        section="constraints",
    ),
    Contract(
        "the counts are not cumulative: they add up to at most the number of rows",
        holds=lambda c: c.counts.min() >= 0 and c.counts.sum() <= len(c.x),
        broken_by=lambda c: {"counts": c.counts.cumsum(dim=0)},
        reads_values=True,
    ),
]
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
    *COUNT_CONTRACTS,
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
    defined=lambda call, results: [each[: call.counts.sum()] for each in results],
    page="npu_grouped_matmul",
    contracts=[
        Contract(
            "x and the weight have one type",
            holds=lambda c: same_dtype(c.x, c.weight),
            broken_by=lambda c: {"x": c.x.float()},
        ),
        *GROUP_CONTRACTS,
    ],
)
