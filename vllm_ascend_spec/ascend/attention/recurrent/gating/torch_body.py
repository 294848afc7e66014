"""The convolution, norms and gates in plain operators: the definition, and the torch fallback."""

import torch
from torch import Tensor

from vllm_ascend_spec.ascend.attention.recurrent.gating.weights import L2_EPSILON, GateWeights
from vllm_ascend_spec.ascend.attention.recurrent.state import LayerState, RecurrentStep
from vllm_ascend_spec.ascend.ops.operators.rms_norm import rms_norm
from vllm_ascend_spec.ascend.ops.operators.swiglu import swiglu


def prepare_rows(
    mixed: Tensor,
    strength: Tensor,
    decay: Tensor,
    weights: GateWeights,
    memory: LayerState,
    step: RecurrentStep,
) -> Tensor:
    sizes = step.sizes
    mixed = memory.convolve(mixed, weights.taps, step)
    mixed *= mixed.sigmoid()  # SiLU
    qk, values = mixed.tensor_split([2 * sizes.key_heads * sizes.key_size], dim=1)
    # Queries and keys are normalized to unit length, and then the queries are scaled.
    qk = qk.unflatten(1, (-1, sizes.key_size)).contiguous()
    qk = rms_norm(qk, weights.l2_weight, L2_EPSILON / sizes.key_size)
    qk[:, : sizes.key_heads] *= sizes.key_size**-0.5
    # Softplus and sigmoid are written out, because on a CPU torch's own round the last elements
    # of a tensor differently from the rest.
    decay = decay + weights.decay_bias
    decay = weights.decay_rate * (decay.clamp(min=0) + decay.abs().neg_().exp_().log1p_())
    strength = weights.max_strength / (1 + strength.float().neg().exp_())
    return torch.cat([qk.flatten(1), values, decay, strength], dim=1)


def gate_output(output: Tensor, gate: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    normed = rms_norm(output.to(gate.dtype), weight, epsilon)
    return swiglu(torch.cat([gate, normed], dim=2).flatten(0, 1)).view(len(output), -1)
