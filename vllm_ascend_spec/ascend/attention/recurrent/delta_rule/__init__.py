"""The gated delta rule on a float32 state, in torch, Triton and C++.

Each row updates a head's state S from a decay g, a strength b (the paper's beta), and the head's
query q, key k and value v:

    S *= exp(g);  S += outer(k, b * (v - k @ S));  output = q @ S

The stored state never includes an unverified draft token. Instead, a step first replays the rows of
the previous step's accepted draft tokens, so a rejection has nothing to undo.

A decode's few rows go through the state one by one. A prompt's first row does too, with any that
are to be replayed, and then its other rows go in chunks, as matrix products.
"""

from torch import Tensor

from vllm_ascend_spec.ascend.attention.recurrent.delta_rule import torch_body
from vllm_ascend_spec.ascend.attention.recurrent.delta_rule.batch import Batch, Span
from vllm_ascend_spec.ascend.ops import choice, forms
from vllm_ascend_spec.ascend.ops.choice import Kernels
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


def _chunks_in_triton(rows: Tensor, states: Tensor, batch: Batch, output: Tensor) -> None:
    from vllm_ascend_spec.ascend.attention.recurrent.delta_rule import ascend_chunks

    ascend_chunks.finish_prompts(rows, states, batch, output)


BY_ROW = Kernel(torch_body.delta_rule, in_triton=_in_triton, on_cpu=_on_cpu, title="delta rule")
IN_CHUNKS = Kernel(
    torch_body.finish_prompts, in_triton=_chunks_in_triton, title="chunked delta rule"
)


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
    by_row = BY_ROW.body_on(rows.device)
    # The C++ kernel takes prompts too, so that a row's bits do not depend on its step.
    if not batch.prompts or choice.current() is Kernels.CPP or forms.PROMPTS.is_at("rows"):
        return by_row(rows, recent, states, batch)
    output = by_row(rows, recent, states, batch.with_prompts_cut)
    IN_CHUNKS.body_on(rows.device)(rows, states, batch, output)
    return output
