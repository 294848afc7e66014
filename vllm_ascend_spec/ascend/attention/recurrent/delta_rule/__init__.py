"""The gated delta rule on a float32 state, in torch, Triton and C++.

Each row updates a head's state S from a decay g, a strength b (the paper's beta), and the head's
query q, key k and value v:

    S *= exp(g);  S += outer(k, b * (v - k @ S));  output = q @ S

The stored state never includes an unverified draft token. Instead, a step first replays the rows of
the previous step's accepted draft tokens, so a rejection has nothing to undo.
"""

from torch import Tensor

from vllm_ascend_spec.ascend.attention.recurrent.delta_rule import torch_body
from vllm_ascend_spec.ascend.attention.recurrent.delta_rule.batch import Batch, Span
from vllm_ascend_spec.ascend.ops.kernel import Kernel
from vllm_ascend_spec.ascend.runtime.emulator.device import native

__all__ = ["Batch", "Span", "delta_rule"]


def _in_triton(rows: Tensor, recent: Tensor, states: Tensor, batch: Batch) -> Tensor:
    from vllm_ascend_spec.ascend.attention.recurrent.delta_rule import ascend_body

    return ascend_body.delta_rule(rows, recent, states, batch)


def _on_cpu(rows: Tensor, recent: Tensor, states: Tensor, batch: Batch) -> Tensor:
    output = rows.new_empty(len(rows), states.shape[1], states.shape[3])
    native().delta_rule.default(rows, recent, states, batch.spans, output)
    return output


_KERNEL = Kernel(torch_body.delta_rule, in_triton=_in_triton, on_cpu=_on_cpu)


def delta_rule(
    rows: Tensor,  # [tokens, width]
    recent: Tensor,  # [slots, ring, width]
    states: Tensor,  # [slots, value heads, key size, value size]; updated in place
    batch: Batch,
) -> Tensor:
    """Returns [tokens, value heads, value size], with zeros in the rows of no request.

    A row holds the queries, keys, values, decays and strengths, each for all heads. `recent` is a
    ring buffer for each slot, which keeps an earlier row at its position modulo the ring's length.
    All three tensors are float32.
    """
    return _KERNEL.body_on(rows.device)(rows, recent, states, batch)
