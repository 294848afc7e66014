"""What a gated delta net layer does before and after the delta rule, in torch and in Triton.

Each of the two takes one launch in Triton, and together they take about forty in torch.
"""

from typing import Any

from torch import Tensor

from vllm_ascend_spec.ascend.attention.recurrent.gating import torch_body
from vllm_ascend_spec.ascend.attention.recurrent.gating.weights import GateWeights
from vllm_ascend_spec.ascend.attention.recurrent.state import LayerState, RecurrentStep
from vllm_ascend_spec.ascend.ops.kernel import Kernel

__all__ = ["GateWeights", "gate_output", "prepare_rows"]

FUSED_TAPS = 4  # The Triton kernel has a convolution of this size, as every published model does.


def _prepare_in_triton(*arguments: Any) -> Tensor:
    from vllm_ascend_spec.ascend.attention.recurrent.gating import ascend_body

    return ascend_body.prepare_rows(*arguments)


def _gate_in_triton(*arguments: Any) -> Tensor:
    from vllm_ascend_spec.ascend.attention.recurrent.gating import ascend_body

    return ascend_body.gate_output(*arguments)


CONVOLUTION = Kernel(
    torch_body.prepare_rows, in_triton=_prepare_in_triton, title="convolution and gates"
)
OUTPUT_GATE = Kernel(torch_body.gate_output, in_triton=_gate_in_triton, title="output gate")


def prepare_rows(
    mixed: Tensor,  # [tokens, channels]; the queries, keys and values before the convolution
    strength: Tensor,  # [tokens, value heads]; before its sigmoid
    decay: Tensor,  # [tokens, value heads]; before its softplus
    weights: GateWeights,
    memory: LayerState,
    step: RecurrentStep,
) -> Tensor:
    """Returns the delta rule's rows, [tokens, width] in float32, and updates `memory.inputs`.

    The rows of no request are undefined.
    """
    is_fused = step.sizes.taps == FUSED_TAPS
    body = CONVOLUTION.body_on(mixed.device) if is_fused else CONVOLUTION.formula
    return body(mixed, strength, decay, weights, memory, step)


def gate_output(
    output: Tensor,  # [tokens, value heads, value size], float32; the delta rule's
    gate: Tensor,  # the same shape, in the model's dtype; before its SiLU
    weight: Tensor,  # [value size]; the RMS norm's
    epsilon: float,
) -> Tensor:
    """Returns [tokens, value heads * value size] in the model's dtype: normed, and then gated."""
    return OUTPUT_GATE.body_on(output.device)(output, gate, weight, epsilon)
