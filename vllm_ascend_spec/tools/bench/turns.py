"""Runs a load on several engines, which take short turns.

A machine's speed drifts by more than the differences to be measured. Engines that advance together
see the same drift.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from vllm_ascend_spec.tools.bench.engine import BenchEngine
from vllm_ascend_spec.tools.bench.records import Load, Timing

_SETTLE_SECONDS = 0.025  # a pause, since an engine's threads spin for a while after its turn
Lengths = Sequence[int | None]  # draft lengths, where None is the one in the engine's config


@dataclass
class _Runner:
    """One engine's part in a round."""

    engine: BenchEngine
    lengths: Lengths
    timings: list[Timing] = field(default_factory=list)

    def turns(self, load: Load) -> Iterator[float]:
        """Runs one turn at a time, and yields the share of the engine's work that is done."""
        for length in self.lengths:
            self.engine.begin(load, length)
            while (share := self.engine.turn()) < 1:
                yield (len(self.timings) + share) / len(self.lengths)
            self.timings.append(self.engine.finish())


def one_round(
    engines: Sequence[tuple[BenchEngine, Lengths]],
    load: Load,
    on_progress: Callable[[float], None] = lambda share: None,
) -> list[list[Timing]]:
    """Runs the load on each engine, once at each of its lengths, and returns the timings.

    The engine that is furthest behind takes the next turn. So engines with as many lengths as each
    other are at the same place in the same run at all times, and their timings can be paired.
    """
    runners = [_Runner(engine, lengths) for engine, lengths in engines]
    done = dict.fromkeys((runner.turns(load) for runner in runners), 0.0)
    while (least := min(done.values())) < 1:
        furthest_behind = min(done, key=done.__getitem__)
        on_progress(least)
        time.sleep(_SETTLE_SECONDS if len(runners) > 1 else 0)
        done[furthest_behind] = next(furthest_behind, 1.0)
    return [runner.timings for runner in runners]


def warm_up(engine: BenchEngine, load: Load, lengths: Lengths) -> None:
    """Runs the load's first prompt, with a short reply, at each of the draft lengths."""
    short = {"max_tokens": min(load.sampling["max_tokens"], 16), "min_tokens": 0}
    own_sampling = {0: load.own_sampling.get(0, {}) | short}
    first = replace(load, prompts=load.prompts[:1], own_sampling=own_sampling)
    one_round([(engine, lengths)], first)
