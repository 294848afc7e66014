"""The indexer of select_keys.py, on int8 queries and keys that have a scale each."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_ascend_spec.ascend.ops.operators import select_keys as indexer
from vllm_ascend_spec.ascend.ops.operators.dynamic_quant import dynamic_quant
from vllm_ascend_spec.ascend.ops.operators.operator import (
    Arguments,
    Contract,
    Operator,
    contiguous,
    same_dtype,
)
from vllm_ascend_spec.ascend.runtime.emulator.device import cpu_operator

_PER_TOKEN_AND_HEAD = 0  # the only mode of quantization that torch_npu takes


def _scores(
    query: Tensor,
    keys: Tensor,
    weights: Tensor,
    query_scales: Tensor,
    key_scales: Tensor,
    *batch: Tensor,
) -> Tensor:
    query, keys = query * query_scales[..., None].float(), keys * key_scales.float()
    return indexer.key_scores(query, keys, weights, *batch)


def _quant_select_keys(
    query: Tensor,
    keys: Tensor,
    weights: Tensor,
    query_scales: Tensor,  # [tokens, heads]
    key_scales: Tensor,  # [blocks, block, 1]
    block_table: Tensor,
    query_ends: Tensor,
    kv_lens: Tensor,
    count: int,
) -> Tensor:
    batch = block_table, query_ends, kv_lens
    return indexer.best_keys(_scores(query, keys, weights, query_scales, key_scales, *batch), count)


def _on_npu(
    query: Tensor,
    keys: Tensor,
    weights: Tensor,
    query_scales: Tensor,
    key_scales: Tensor,
    *others: Any,
) -> Tensor:
    return torch.ops.npu.npu_quant_lightning_indexer(
        query,
        keys[:, :, None],
        weights,
        query_scales,
        key_scales,
        _PER_TOKEN_AND_HEAD,
        _PER_TOKEN_AND_HEAD,
        **indexer.indexer_options(*others),
    )


def _sample_inputs(dtype: torch.dtype, **sizes: Any) -> Arguments:
    call = indexer.sample_call(dtype, **sizes)
    query, query_scales = dynamic_quant.formula(call.pop("query"))
    keys, key_scales = dynamic_quant.formula(call.pop("keys"))
    return {
        "query": query,
        "keys": keys,
        "weights": call.pop("weights").half(),
        "query_scales": query_scales.half(),
        "key_scales": key_scales[..., None].half(),
        **call,
    }


quant_select_keys = Operator(
    _quant_select_keys,
    on_npu=_on_npu,
    on_cpu=cpu_operator("quant_select_keys"),
    sample_inputs={
        kind: partial(_sample_inputs, query_lens=lens)
        for kind, lens in indexer.SAMPLE_QUERY_LENS.items()
    },
    defined=lambda c, results: indexer.as_scores(_scores(*list(vars(c).values())[:-1]), *results),
    page="npu_quant_lightning_indexer",
    contracts=[
        Contract(
            "query and keys are int8, and the weights and both scales float16",
            holds=lambda c: (
                same_dtype(c.query, c.keys, among=(torch.int8,))
                and same_dtype(c.weights, c.query_scales, c.key_scales, among=(torch.float16,))
            ),
            broken_by=lambda c: {"weights": c.weights.bfloat16()},
            section="constraints",
        ),
        *indexer.INDEXER_CONTRACTS,
        Contract(
            "each query and each key has a scale, and the scales are contiguous",
            holds=lambda c: (
                c.query_scales.shape == c.weights.shape
                and c.key_scales.shape == (*c.keys.shape[:2], 1)
                and contiguous(c.query_scales, c.key_scales)
            ),
            broken_by=lambda c: {"key_scales": c.key_scales[..., 0]},
        ),
        Contract(
            "a weight times its query's scale fits in float16",
            # A NaN can only be in a row of padding, or in one whose reply has failed already.
            holds=lambda c: not (c.weights * c.query_scales).isinf().any(),
            broken_by=lambda c: {"query_scales": torch.full_like(c.weights, 60_000)},
            section="constraints",
            reads_values=True,
        ),
    ],
)
