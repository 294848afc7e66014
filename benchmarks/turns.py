"""Times engines on the same work, a step at a time in turns.

A shared machine's speed drifts by far more than the differences to be measured. Engines that
advance together meet the same drift.
"""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from tests.support import inside
from tests.support.engines import Engine

_SETTLE_SECONDS = 0.025  # an engine's threads spin for a while after its step


@dataclass
class Timing:
    seconds: float = 0.0  # prefill included
    replies: list[list[int]] = field(default_factory=list)
    decode_seconds: float = 0.0  # after the first token
    decode_steps: int = 0  # summed over the requests; 0 for a peer, whose steps are hidden

    @property
    def tokens(self) -> int:
        return sum(map(len, self.replies))


@contextmanager
def start(model: str, specs: dict[str, Any]) -> Iterator[dict[str, Engine]]:
    """An engine for each spec, without the prefix cache, which would answer repeated prompts."""
    options = {"dtype": "bfloat16", "enable_prefix_caching": False, "max_num_seqs": 32}
    options["max_num_batched_tokens"] = 2048
    with ExitStack() as stack:
        yield {
            name: stack.enter_context(Engine(model, spec, **options))
            for name, spec in specs.items()
        }


def _submit(llm: Any, prompts: list[list[int]], options: dict[str, Any]) -> None:
    from vllm import SamplingParams

    if speculator := inside.runner(llm).speculator:
        speculator.reset_state()  # suffix decoding must not know the answer from a round before
    for index, prompt in enumerate(prompts):
        params = SamplingParams(temperature=0, **options)
        llm.llm_engine.add_request(str(index), {"prompt_token_ids": prompt}, params)


def _step(llm: Any) -> tuple[float, dict[int, list[int]], bool]:
    """Its seconds, the replies that grew, and whether all are finished."""
    began = time.perf_counter()
    outputs = llm.llm_engine.step()
    seconds = time.perf_counter() - began
    replies = {int(output.request_id): list(output.outputs[0].token_ids) for output in outputs}
    return seconds, replies, not llm.llm_engine.has_unfinished_requests()


def take_turns(
    engines: dict[str, Engine], prompts: list[list[int]], **options: Any
) -> dict[str, Timing]:
    """Decodes greedily; `options` go to SamplingParams. Whoever is furthest behind steps next."""
    timings = {name: Timing(replies=[[] for _ in prompts]) for name in engines}
    for engine in engines.values():
        engine.run(_submit, prompts, options)
    waiting = list(engines)
    while waiting:
        name = min(waiting, key=lambda name: timings[name].tokens)
        time.sleep(_SETTLE_SECONDS)
        seconds, replies, finished = engines[name].run(_step)
        timing = timings[name]
        timing.seconds += seconds
        timing.decode_seconds += seconds * bool(timing.tokens)
        for index, reply in replies.items():
            timing.decode_steps += bool(timing.replies[index])
            timing.replies[index] = reply
        waiting.remove(name)
        if not finished:
            waiting.append(name)
    return timings


def speed(timings: list[Timing]) -> float:
    return sum(t.tokens for t in timings) / sum(t.seconds for t in timings)


def ratio(timings: list[Timing], plain: list[Timing], rounds: int) -> str:
    """Times plain decoding's speed over all rounds, then in the worst and in the best."""
    size = len(plain) // rounds
    each = [
        speed(timings[first : first + size]) / speed(plain[first : first + size])
        for first in range(0, len(plain), size)
    ]
    return f"{speed(timings) / speed(plain):.2f} ({min(each):.2f} to {max(each):.2f})"
