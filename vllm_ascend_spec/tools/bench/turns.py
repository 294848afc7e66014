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
_GRAMMAR_SETTINGS = ("tools", "tool_choice", "response_format", "structured_outputs")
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


def warm_up(engine: BenchEngine, load: Load, lengths: Lengths) -> Timing:
    """Has the engine compile each grammar, and write a short reply at each of the draft lengths.

    Returns the timing of the last reply.
    """
    by_grammar = {_grammar(load, index): index for index in range(len(load.prompts))}
    by_grammar.pop(None, None)
    if by_grammar:
        one_round([(engine, lengths[:1])], _shortened(load.only([*by_grammar.values()]), 2))
    first = _shortened(load.only([0]), min(load.sampling["max_tokens"], 16))
    return one_round([(engine, lengths)], first)[0][-1]


def _grammar(load: Load, index: int) -> str | None:
    """Returns a key that is the same for prompts with the same grammar, or None if it has none."""
    settings = load.fields.get(index, {}) | load.own_sampling.get(index, {})
    values = [settings.get(name) for name in _GRAMMAR_SETTINGS]
    return repr(values) if any(values) else None


def _shortened(load: Load, max_tokens: int) -> Load:
    short = {"max_tokens": max_tokens, "min_tokens": 0}
    own = {index: load.own_sampling.get(index, {}) | short for index in range(len(load.prompts))}
    return replace(load, own_sampling=own)
