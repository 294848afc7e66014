"""The work on which each job's two forms are compared and timed. It runs the layers' own code."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.utils.math_utils import cdiv

from vllm_ascend_spec.ascend.attention.paged import metadata
from vllm_ascend_spec.ascend.attention.recurrent.delta_rule import delta_rule
from vllm_ascend_spec.ascend.attention.recurrent.sample_inputs import delta_rule_inputs
from vllm_ascend_spec.ascend.limits import BLOCK_SIZES, LARGEST_PACKED_HEAD_SIZE, PACKED_HEAD_SIZE
from vllm_ascend_spec.ascend.ops import choice, forms, verify
from vllm_ascend_spec.ascend.ops.choice import Kernels
from vllm_ascend_spec.ascend.ops.operators.grouped_matmul import grouped_matmul, pack_experts
from vllm_ascend_spec.ascend.ops.operators.quant_grouped_swiglu import takes_sizes
from vllm_ascend_spec.ascend.ops.operators.quant_matmul import pack_int8, quant_matmul
from vllm_ascend_spec.ascend.ops.verify.sample_inputs import mixed_batch
from vllm_ascend_spec.ascend.quantization.schemes.w8a8.experts import Int8Projection, int8_gate_up
from vllm_ascend_spec.ascend.runtime.graph import LatestBatch
from vllm_ascend_spec.ascend.trials.model_sizes import Heads, ModelSizes

Call = Callable[[], Tensor]

_BLOCK = BLOCK_SIZES[0]
_KV_LENS = (2048, 8192)  # of one request, as far as the model's context goes
_EXPERTS = 8  # the number of experts that a sample's rows are routed to
_PERIOD = 100_003  # A weight repeats after this prime number of values, so it is quick to make.


class Sample(NamedTuple):
    sizes: str  # in words
    # Puts fresh inputs on the device, in the job's present form. Returns the call that reads them.
    prepare: Callable[[torch.device], Call]
    bytes_read: int = 0  # by a call, if a step reads them only once and so never from a cache
    is_decode: bool = True  # A step would run it in a graph.


def _values(where: torch.device, dtype: torch.dtype, *shape: int) -> Tensor:
    """Returns random values, which are the same in every call with this shape."""
    count = math.prod(shape)
    generator = torch.Generator().manual_seed(count)
    period = torch.randn(min(count, _PERIOD), generator=generator)
    if dtype == torch.int8:
        period = (40 * period).clamp(-127, 127)
    return period.to(dtype).repeat(cdiv(count, len(period)))[:count].view(shape).to(where)


def _scales(where: torch.device, *shape: int) -> Tensor:
    return (1 + _values(where, torch.float32, *shape).abs()) / 256


def attention_call(
    heads: Heads, dtype: torch.dtype, lens: list[int], kv_len: int, where: torch.device
) -> Call:
    """Returns a call of paged attention: a decode if `lens` has one request, or else prefills."""
    requests, blocks, is_decode = len(lens), cdiv(kv_len, _BLOCK), len(lens) == 1
    table = torch.arange(1, 1 + requests * blocks).int().view(requests, blocks)
    group = metadata.Group(
        tokens=slice(0, sum(lens)),
        query_lens=lens,
        kv_lens=[kv_len] * requests,
        block_table=table.to(where),
        block_size=_BLOCK,
        seq_lens=torch.full((requests,), kv_len).int().to(where),
        starts=torch.tensor([0, *accumulate(lens)]).int().to(where),
        masked=is_decode,
        packed=not is_decode and metadata.packs_prefills(heads.size),
        ragged=not is_decode,
        latest=LatestBatch(np.full(requests, kv_len)),
        min_rows=metadata.min_decode_rows(requests, heads.kv_heads) if is_decode else 1,
    )
    query = _values(where, dtype, sum(lens), heads.heads, heads.size)
    caches = _values(where, dtype, 2, table.numel() + 1, _BLOCK, heads.kv_heads * heads.size)
    output = torch.empty_like(query)

    def call() -> Tensor:
        group.attend(query, caches[0], caches[1], heads.window, heads.size**-0.5, output)
        return output

    return call


def _few_requests(sizes: ModelSizes) -> Iterator[Sample]:
    for heads in sizes.attention[:1]:
        if metadata.leaves_cores_idle(1, heads.kv_heads):
            for kv_len in sorted({min(length, sizes.max_kv_len) for length in _KV_LENS}):
                yield Sample(
                    f"{sizes.rows} rows over {kv_len:,} keys",
                    partial(attention_call, heads, sizes.dtype, [sizes.rows], kv_len),
                    2 * kv_len * heads.kv_heads * heads.size * sizes.dtype.itemsize,
                )


def _prefills(sizes: ModelSizes) -> Iterator[Sample]:
    for heads in sizes.attention:
        if PACKED_HEAD_SIZE != heads.size <= LARGEST_PACKED_HEAD_SIZE:
            for window in dict.fromkeys((None, heads.window and 100)):
                windowed = heads._replace(window=window)
                prepare = partial(attention_call, windowed, sizes.dtype, [140, 70], 200)
                yield Sample(f"two prompts with heads of {heads.size}", prepare, is_decode=False)


def _int8_weights(sizes: ModelSizes) -> Iterator[Sample]:
    rows, inputs, outputs = sizes.rows, sizes.hidden, sizes.int8_outputs

    def prepare(where: torch.device) -> Call:
        x = _values(where, torch.int8, rows, inputs)
        weight = pack_int8(_values(where, torch.int8, outputs, inputs))
        scales = _scales(where, outputs), _scales(where, rows)
        return partial(quant_matmul, x, weight, *scales, None, sizes.dtype)

    if outputs:
        yield Sample(f"{rows} rows by {inputs:,} by {outputs:,}", prepare, inputs * outputs)


def _experts_sample(
    sizes: ModelSizes,
    outputs: int,
    dtype: torch.dtype,  # of the rows and the weight
    build: Callable[[Tensor, Tensor, Tensor], Call],  # takes the rows, the weight and the counts
) -> Iterator[Sample]:
    def prepare(where: torch.device) -> Call:
        # The last expert has no rows. That leaves spare ones, as another rank's experts do.
        counts = torch.tensor([sizes.rows] * (_EXPERTS - 1) + [0]).to(where)
        x = _values(where, dtype, _EXPERTS * sizes.rows, sizes.hidden)
        call = build(x, _values(where, dtype, _EXPERTS, outputs, sizes.hidden), counts)
        return lambda: call()[: -sizes.rows]

    if outputs:
        text = f"{sizes.rows} rows for each of {_EXPERTS - 1} experts of {sizes.hidden:,}"
        bytes_read = (_EXPERTS - 1) * outputs * sizes.hidden * dtype.itemsize
        yield Sample(f"{text} by {outputs:,}", prepare, bytes_read)


def _expert_weights(sizes: ModelSizes) -> Iterator[Sample]:
    def build(x: Tensor, weight: Tensor, counts: Tensor) -> Call:
        return partial(grouped_matmul, x, pack_experts(weight), counts, weight.shape[1])

    return _experts_sample(sizes, sizes.float_expert_outputs, sizes.dtype, build)


def _int8_experts(sizes: ModelSizes) -> Iterator[Sample]:
    def build(x: Tensor, weight: Tensor, counts: Tensor) -> Call:
        columns = {"weight_scale": _scales(x.device, *weight.shape[:2])}
        projection = Int8Projection(weight, columns, sizes.dtype)
        return partial(projection, x, _scales(x.device, len(x)), counts)

    return _experts_sample(sizes, sizes.int8_expert_outputs, torch.int8, build)


def _expert_activation(sizes: ModelSizes) -> Iterator[Sample]:
    def build(x: Tensor, weight: Tensor, counts: Tensor) -> Call:
        columns = {"weight_scale": _scales(x.device, *weight.shape[:2]) / sizes.hidden**0.5}
        gate_up, row_scales = int8_gate_up(weight, columns, sizes.dtype), _scales(x.device, len(x))

        def call() -> Tensor:
            rows, scales = gate_up.activated(x, row_scales, counts)
            return rows.float() * scales[:, None]

        return call

    if takes_sizes(sizes.hidden, sizes.int8_expert_outputs) and not sizes.has_static_experts:
        yield from _experts_sample(sizes, sizes.int8_expert_outputs, torch.int8, build)


def _cutoffs(sizes: ModelSizes) -> Iterator[Sample]:
    def prepare(where: torch.device) -> Call:
        rows, sampling = mixed_batch(verify.Rule.MATCH, where, sizes.vocab, sizes.dtype, None)
        sampling = replace(  # These are the defaults of Qwen's models.
            sampling,
            temperature=torch.full_like(sampling.temperature, 0.6),
            top_k=torch.full_like(sampling.top_k, min(20, sizes.vocab)),
            top_p=torch.full_like(sampling.top_p, 0.95),
            min_p=torch.zeros_like(sampling.min_p),
        )
        return lambda: verify.verify(rows, sampling).tokens

    titles = verify.VERIFICATION.title, verify.CUTOFFS
    if all(choice.for_kernel(title) is Kernels.TRITON for title in titles):
        yield Sample(f"4 requests of 4 rows of {sizes.vocab:,} logits", prepare)


def _prompts(sizes: ModelSizes) -> Iterator[Sample]:
    def prepare(where: torch.device) -> Call:
        assert sizes.recurrent is not None
        rows, recent, states, batch = delta_rule_inputs(where, sizes.recurrent, sizes.max_kv_len)
        return lambda: delta_rule(rows, recent, states.clone(), batch)

    if sizes.recurrent and choice.current() is Kernels.TRITON:
        yield Sample(f"a prompt of {sizes.max_kv_len:,} tokens", prepare, is_decode=False)


# Each yields nothing for a model that does not have the job.
SAMPLES: dict[str, Callable[[ModelSizes], Iterator[Sample]]] = {
    forms.FEW_REQUESTS.name: _few_requests,
    forms.INT8_WEIGHTS.name: _int8_weights,
    forms.INT8_EXPERTS.name: _int8_experts,
    forms.EXPERT_WEIGHTS.name: _expert_weights,
    forms.CUTOFFS.name: _cutoffs,
    forms.PREFILLS.name: _prefills,
    forms.EXPERT_ACTIVATION.name: _expert_activation,
    forms.PROMPTS.name: _prompts,
}
