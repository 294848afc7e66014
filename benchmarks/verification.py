"""Times the fused verification kernel against torch operators, and against reading its input."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from statistics import mean, median
from typing import Any

import torch

from benchmarks.page import Row
from benchmarks.ratios import Sample, ratio
from benchmarks.run import Run
from tests.support.verification import even_rows, settings
from vllm_ascend_spec.ascend.ops.verify import Rows, Rule, Sampling, cpu_body, torch_body
from vllm_ascend_spec.ascend.runtime.emulator.device import native

VOCAB = 151_936
K = 4  # the draft length
CHANCE_OF_GOOD_TOKEN = 0.87  # for each draft token, so that about 70% of all are accepted
POOL = 384  # requests, or 580 MB of logits, so that no call finds its rows in a CPU cache
ROUNDS = 80
MODES: dict[str, dict[str, Any]] = {
    "Greedy": {"temperature": 0, "any_sampled": False, "any_filtered": False},
    "Temperature 1": {"any_filtered": False},
    "Top-k 50, top-p 0.9": {"top_k": 50, "top_p": 0.9},
}


def model_like_logits() -> torch.Tensor:
    """Returns [POOL, K + 1, VOCAB] logits in which a few tokens hold most of the probability."""
    logits = torch.empty(POOL, K + 1, VOCAB, dtype=torch.bfloat16)
    for request in logits:
        request.copy_(2 * torch.randn(request.shape))
    likely = torch.randint(VOCAB, (POOL, K + 1, 20))
    return logits.scatter_(2, likely, (13 + 2 * torch.randn(likely.shape)).bfloat16())


def batches(logits: torch.Tensor, requests: int, sampling: Sampling) -> list[Rows]:
    """Splits the pool into batches, whose draft tokens are the target's own, some made wrong."""
    found = []
    for part in logits.split(requests):
        draft_tokens = torch.zeros(requests, K, dtype=torch.int64)
        for step in range(K):
            draft_tokens[:, step] = cpu_body.verify(even_rows(part, draft_tokens), sampling).tokens[
                :, step
            ]
        wrong = torch.rand(draft_tokens.shape) > CHANCE_OF_GOOD_TOKEN
        found.append(even_rows(part, (draft_tokens + wrong) % VOCAB))
    return found


def seconds_a_call(calls: list[Callable[[], Any]]) -> float:
    start = time.perf_counter()
    for call in calls:
        call()
    return (time.perf_counter() - start) / len(calls)


def compare(logits: torch.Tensor, requests: int, mode: str) -> Row:
    sampling = replace(settings(requests, VOCAB, **MODES[mode]), rule=Rule.MATCH)
    pool = batches(logits, requests, sampling)
    outputs = [cpu_body.verify(rows, sampling) for rows in pool]
    assert torch.equal(outputs[0].tokens, torch_body.verify(pool[0], sampling).tokens)
    accepted = sum(int(v.num_tokens.sum()) - requests for v in outputs) / (POOL * K)
    rows_read = [
        (torch.arange(K + 1) < output.rows_read[:, None]).flatten().nonzero()[:, 0]
        for output in outputs
    ]
    calls: list[list[Callable[[], Any]]] = [
        [partial(torch_body.verify, rows, sampling) for rows in pool[: 4 // requests + 1]],
        [partial(cpu_body.verify, rows, sampling) for rows in pool],
        [partial(native().read_rows, r.logits, n) for r, n in zip(pool, rows_read, strict=True)],
    ]
    plain = median(seconds_a_call(calls[0]) for _ in range(3))
    rounds = [[Sample(1, seconds_a_call(each)) for each in calls[1:]] for _ in range(ROUNDS)]
    fused, read = zip(*rounds, strict=True)
    return {
        "Mode": mode,
        "Requests": requests,
        "Accepted": f"{accepted:.0%}",
        "Fused, ms": f"{1e3 * mean(each.seconds for each in fused):.3f}",
        "Torch, ms": f"{1e3 * plain:.1f}",
        "Fused, times read speed": ratio(fused, read),
    }


def kernel(run: Run) -> Iterator[Row]:
    torch.manual_seed(0)
    logits = model_like_logits()
    for mode in filter(run.wants, MODES):
        for requests in (1, 16):
            yield compare(logits, requests, mode)
