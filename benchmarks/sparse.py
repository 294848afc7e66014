"""Times sparse attention's operators at ten times the context, for one row of DeepSeek-V3.2."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import mean
from typing import Any

import torch

from benchmarks.page import Row
from benchmarks.ratios import Sample, ratio
from benchmarks.run import Run
from vllm_ascend_spec.ascend.ops.operators.dynamic_quant import dynamic_quant
from vllm_ascend_spec.ascend.ops.operators.quant_sparse_attention import as_int8_rows
from vllm_ascend_spec.ascend.runtime.emulator.device import native

CONTEXTS = (4096, 40960)
HEADS, INDEX_HEADS, CHOSEN, BLOCK = 128, 64, 2048, 128
BLOCKS = 4096  # of which each call reads others, so that it finds none in a CPU cache
ROUNDS = 200


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


class _Layer:
    """One layer's caches, in bfloat16 and in int8."""

    def __init__(self) -> None:
        self.latents, self.ropes, self.keys = (_random(BLOCKS, BLOCK, n) for n in (512, 64, 128))
        rows = as_int8_rows(self.latents.flatten(0, 1), self.ropes.flatten(0, 1))
        self.int8_rows = rows.unflatten(0, (BLOCKS, BLOCK))
        steps, scales = dynamic_quant(self.keys.flatten(0, 1))
        self.int8_keys, self.key_scales = (
            steps.view_as(self.keys),
            scales.half().view(BLOCKS, -1, 1),
        )

    def calls(self, context: int) -> dict[str, Callable[[], Any]]:
        def batch() -> tuple[torch.Tensor, ...]:
            table = torch.randperm(BLOCKS)[None, : context // BLOCK]
            return table.int(), torch.tensor([1]).int(), torch.tensor([context]).int()

        ops, caches = native(), (self.latents, self.ropes)
        query = _random(1, HEADS, 512), _random(1, HEADS, 64)
        chosen = torch.randperm(context)[:CHOSEN].sort().values.int()[None, None]
        index, weights = _random(1, INDEX_HEADS, 128), _random(1, INDEX_HEADS)
        in_int8 = (30 * index).char(), self.int8_keys, weights.half(), weights.abs().half()
        dense = *query, *caches, batch()[0], None, [1], 0.1
        return {
            "Dense attention, for comparison": partial(
                ops.latent_attention, *dense, actual_seq_lengths_kv=[context]
            ),
            "The indexer": partial(ops.select_keys, index, self.keys, weights, *batch(), CHOSEN),
            "Sparse attention": partial(
                ops.sparse_attention, *query, *caches, chosen, *batch(), 0.1
            ),
            "The indexer, int8 cache": partial(
                ops.quant_select_keys, *in_int8, self.key_scales, *batch(), CHOSEN
            ),
            "Sparse attention, int8 cache": partial(
                ops.quant_sparse_attention,
                torch.cat(query, 2),
                self.int8_rows,
                chosen,
                *batch(),
                0.1,
            ),
        }


def _timed(call: Callable[[], Any]) -> Sample:
    start = time.perf_counter()
    call()
    return Sample(1, time.perf_counter() - start)


def ten_times_the_context(run: Run) -> Iterator[Row]:
    torch.manual_seed(0)
    layer = _Layer()
    rounds = [
        [{name: _timed(call) for name, call in layer.calls(n).items()} for n in CONTEXTS]
        for _ in range(1 + ROUNDS)
    ][1:]
    for name in rounds[0][0]:
        by_context = [[each[name] for each in own] for own in zip(*rounds, strict=True)]
        yield {
            "Operator": name,
            **{
                f"{context:,} tokens, ms": f"{1e3 * mean(each.seconds for each in samples):.2f}"
                for context, samples in zip(CONTEXTS, by_context, strict=True)
            },
            "Growth": ratio(*by_context),
        }
