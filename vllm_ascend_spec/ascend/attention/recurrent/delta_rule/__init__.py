"""The gated delta rule on a float32 state: one function with three bodies.

For each row, with a decay g, a strength b, and a head's query, key and value:

    S *= exp(g);  S += outer(k, b * (v - k @ S));  output = q @ S

The stored state takes in no draft. A step first repeats the rows of the last step's drafts that
were accepted, so a rejection has nothing to undo.
"""

from torch import Tensor

from vllm_ascend_spec.ascend import runtime
from vllm_ascend_spec.ascend.attention.recurrent.delta_rule import torch_body
from vllm_ascend_spec.ascend.attention.recurrent.delta_rule.batch import Batch, Span
from vllm_ascend_spec.ascend.ops import choice
from vllm_ascend_spec.ascend.runtime.emulator.device import native

__all__ = ["Batch", "Span", "delta_rule"]


def delta_rule(rows: Tensor, recent: Tensor, states: Tensor, batch: Batch) -> Tensor:
    """Returns [tokens, value heads, value size], with zeros in a row that no request has.

    `rows` is [tokens, width]: the queries, keys, values, decays and strengths, each of all heads.
    `recent` is [slots, ring, width], with an earlier row at its position modulo the ring.
    `states` is [slots, value heads, key size, value size]. All are float32.
    """
    kernels = choice.current()
    if rows.device.type != runtime.current().torch_type:  # a reference run beside the device
        return torch_body.delta_rule(rows, recent, states, batch)
    if kernels is choice.Kernels.CPP:
        output = rows.new_empty(len(rows), states.shape[1], states.shape[3])
        native().delta_rule.default(rows, recent, states, batch.spans, output)
        return output
    if kernels is choice.Kernels.TRITON:
        from vllm_ascend_spec.ascend.attention.recurrent.delta_rule import (
            ascend_body,  # needs Triton
        )

        return ascend_body.delta_rule(rows, recent, states, batch)
    return torch_body.delta_rule(rows, recent, states, batch)
