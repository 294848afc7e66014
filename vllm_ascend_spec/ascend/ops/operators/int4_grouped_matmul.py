"""Multiplies each expert's int8 rows by its int4 weight, and scales the result back to floats.

torch_npu's page leaves this form out. Its rules are CANN's, under A8W4 in gmm/grouped_matmul of
hicann/ops-transformer. The kernel splits each input into two halves of 4 bits, which takes 8 from
it, and needs a bias to undo that.
"""

from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor

from vllm_ascend_spec.ascend import runtime
from vllm_ascend_spec.ascend.limits import INT4S_IN_A_WORD, MAX_INT4_INPUTS
from vllm_ascend_spec.ascend.ops.operators.grouped_matmul import (
    BY_ROWS,
    COUNT_CONTRACTS,
    expert_of_rows,
    grouped_matmul,
    sample_counts,
)
from vllm_ascend_spec.ascend.ops.operators.operator import HALVES, Arguments, Contract, Operator
from vllm_ascend_spec.ascend.ops.operators.quant_grouped_matmul import TOKEN_SCALES_CONTRACT
from vllm_ascend_spec.ascend.ops.operators.quant_matmul import (
    decode_scales,
    encode_scales,
    random_int8,
)
from vllm_ascend_spec.ascend.runtime.emulator.device import cpu_operator, native

_INPUT_SHIFT = 8
_SPENT = -128  # The CPU back end fills x with this. Rounding to int8 never gives a row of it.
_CANN = "CANN's constraints of A8W4"


def _halves(pairs: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the signed values in the low and in the high half of each int8."""
    return pairs << 4 >> 4, pairs >> 4


def _int4_grouped_matmul(
    x: Tensor,  # [rows, inputs], int8, sorted by expert; it is overwritten
    weight: Tensor,  # [experts, inputs, outputs / 8], int32, with the first output lowest
    scales: Tensor,  # [experts, 1, outputs]; this and the bias are from `scales_and_bias`
    bias: Tensor,  # [experts, outputs]
    token_scales: Tensor,  # [rows]
    counts: Tensor,  # [experts]; each expert's number of rows
    dtype: torch.dtype,
) -> Tensor:
    """Rows after the last expert's are undefined."""
    expert = expert_of_rows(len(x), counts)
    steps = torch.stack(_halves(weight.view(torch.int8)), dim=3).flatten(2).mT
    sums = grouped_matmul.formula(x.double() - _INPUT_SHIFT, steps.double(), counts, bias.shape[1])
    shifted_back = sums * decode_scales(scales)[expert, 0] + bias[expert]
    return (shifted_back * token_scales[:, None]).to(dtype)


def _on_npu(
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    bias: Tensor,
    token_scales: Tensor,
    counts: Tensor,
    dtype: torch.dtype,
) -> Tensor:
    return torch.ops.npu.npu_grouped_matmul(
        [x],
        [weight],
        scale=[scales],
        bias=[bias],
        per_token_scale=[token_scales],
        group_list=counts,
        output_dtype=dtype,
        **BY_ROWS,
    )[0]


def scales_and_bias(weight: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Returns those two arguments, for an unpacked `weight` and its float32 [experts, outputs].

    The bias follows from the rounded scales and from this rank's own inputs.
    """
    # The sums are made on the CPU, an expert at a time, as an NPU's shifts run on its AICPU.
    halves = (_halves(own.cpu().view(torch.int8)) for own in weight)
    sums = [torch.stack([h.sum(dim=0, dtype=torch.int32) for h in pair], dim=1) for pair in halves]
    # Only the float's own 32 bits are kept, without the flag above them, as in vllm-ascend.
    encoded = encode_scales(scales.cpu().contiguous()) & 0xFFFFFFFF
    bias = (_INPUT_SHIFT * torch.stack(sums).flatten(1)) * decode_scales(encoded)
    return encoded[:, None].to(weight.device), bias.to(weight.device)


def pack_int4_experts(weight: Tensor) -> Tensor:
    """Returns a weight of [experts, inputs, outputs / 8] in `int4_grouped_matmul`'s layout."""
    if not int4_grouped_matmul.calls_torch_npu:
        return native().pack_int4(weight)
    return runtime.current().tiled(weight.view(torch.int8)).view(torch.int32)


def _sample_inputs(
    dtype: torch.dtype, spare: int, rows: int = 13, inputs: int = 256, words: int = 16
) -> Arguments:
    counts = sample_counts(rows)
    weight = random_int8(len(counts), inputs, 4 * words).view(torch.int32)
    scales, bias = scales_and_bias(weight, (1 + torch.rand(len(counts), 8 * words)) / 256)
    return {
        "x": random_int8(rows + 4 + spare, inputs).clamp(min=-127),
        "weight": weight,
        "scales": scales,
        "bias": bias,
        "token_scales": 0.5 + torch.rand(rows + 4 + spare),
        "counts": counts,
        "dtype": dtype,
    }


def _scales_fit(c: SimpleNamespace) -> bool:
    shaped = c.scales.dim() == 3 and c.scales.shape[:2] == (len(c.weight), 1)
    return shaped and c.scales.dtype == torch.int64


int4_grouped_matmul: Operator = Operator(
    _int4_grouped_matmul,
    on_npu=_on_npu,
    on_cpu=cpu_operator("int4_grouped_matmul"),
    mutates=("x",),
    packs={"weight": pack_int4_experts},
    sample_inputs={
        "": partial(_sample_inputs, spare=0),
        "spare rows": partial(_sample_inputs, spare=7),
    },
    defined=lambda call, results: grouped_matmul.defined(call, results[:1]),
    page="npu_grouped_matmul",
    contracts=[
        Contract(
            f"x is contiguous int8, with at most {MAX_INT4_INPUTS:,} inputs in a row",
            holds=lambda c: (
                (c.x.dtype, c.x.dim()) == (torch.int8, 2)
                and c.x.is_contiguous()
                and c.x.shape[1] <= MAX_INT4_INPUTS
            ),
            broken_by=lambda c: {"x": c.x.repeat(1, 73)},
            section=_CANN,
        ),
        Contract(
            "the weight is not transposed",
            holds=lambda c: c.weight.is_contiguous(),
            broken_by=lambda c: {"weight": c.weight.mT.contiguous().mT},
            section=_CANN,
        ),
        Contract(
            "the result is float16 or bfloat16",
            holds=lambda c: c.dtype in HALVES or (c.dtype == torch.float32 and c.x.is_cpu),
            broken_by=lambda c: {"dtype": torch.int32},
            section=_CANN,
        ),
        Contract(
            "the scales are int64 [experts, 1, outputs]. With two dimensions it reads too far",
            holds=_scales_fit,
            broken_by=lambda c: {"scales": c.scales[:, 0]},
            section=_CANN,
        ),
        Contract(
            f"each output has a float32 bias, and the outputs are a multiple of {INT4S_IN_A_WORD}",
            holds=lambda c: (
                (c.bias.dtype, c.bias.shape) == (torch.float32, c.scales.shape[::2])
                and c.bias.shape[1] % INT4S_IN_A_WORD == 0
            ),
            broken_by=lambda c: {"bias": c.bias.half()},
            section=_CANN,
        ),
        TOKEN_SCALES_CONTRACT,
        *COUNT_CONTRACTS,
        Contract(
            "x has not been through this operator before, which overwrites it",
            holds=lambda c: not (c.x[:1] == _SPENT).all(),
            broken_by=lambda c: {"x": torch.full_like(c.x, _SPENT)},
            section="its kernel's source",
            reads_values=True,
        ),
    ],
)
