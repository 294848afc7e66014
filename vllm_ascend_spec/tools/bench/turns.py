"""Runs a load on several engines, which take short turns.

A machine's speed drifts by more than the differences to be measured. Engines that advance together
meet the same drift.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from vllm_ascend_spec.tools.bench.records import Load, Timing
from vllm_ascend_spec.tools.engine_process import Engine

_SETTLE_SECONDS = 0.025  # an engine's threads spin for a while after its turn
Lengths = Sequence[int | None]  # None: as the engine was started


@dataclass
class _Runner:
    engine: Engine
    lengths: Lengths
    timings: list[Timing] = field(default_factory=list)

    def turns(self, load: Load) -> Iterator[float]:
        """The share of its work that is done, after each turn."""
        for length in self.lengths:
            self.engine.begin(load, length)
            while (share := self.engine.turn()) < 1:
                yield (len(self.timings) + share) / len(self.lengths)
            self.timings.append(self.engine.finish())


def one_round(
    contenders: Sequence[tuple[Engine, Lengths]],
    load: Load,
    on_progress: Callable[[float], None] = lambda share: None,
) -> list[list[Timing]]:
    """Each engine runs the load once at each of its lengths. The one furthest behind goes next."""
    runners = [_Runner(*contender) for contender in contenders]
    done = dict.fromkeys((runner.turns(load) for runner in runners), 0.0)
    while (least := min(done.values())) < 1:
        behind = min(done, key=done.__getitem__)
        on_progress(least)
        time.sleep(_SETTLE_SECONDS * (len(done) > 1))
        done[behind] = next(behind, 1.0)
    return [runner.timings for runner in runners]


def warm_up(engine: Engine, load: Load, lengths: Lengths) -> None:
    short = load.sampling | {"max_tokens": min(load.sampling["max_tokens"], 16)}
    fields = {0: load.fields[0] | {"max_completion_tokens": 16}} if load.fields.get(0) else {}
    first = replace(load, prompts=load.prompts[:1], sampling=short, fields=fields)
    one_round([(engine, lengths)], first)
