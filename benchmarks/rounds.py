"""Runs rounds, in which several engines do the same work by turns, and keeps their timings."""

import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from benchmarks.ratios import Ratio, Sample, ratio
from vllm_ascend_spec.tools.bench.records import Load, Timing

# A slice of a round lasts at least this share of it, so that it holds several steps.
_SHORTEST_SLICE = 1 / 8


class Timed(Protocol):
    """An engine that works only during `turn`. `Bench` describes the methods."""

    def begin(self, load: Load, length: None) -> None: ...

    def turn(self) -> float: ...

    def finish(self) -> Timing: ...


@dataclass
class Progress:
    """The share of a round that an engine had done, and its seconds, after each of its turns."""

    shares: list[float] = field(default_factory=lambda: [0.0])
    seconds: list[float] = field(default_factory=lambda: [0.0])

    def cuts(self) -> list[float]:
        """Returns the shares at which to cut the round into slices of about equal time."""
        shortest = _SHORTEST_SLICE * self.seconds[-1]
        cuts, last_cut = [0.0], 0.0
        for share, seconds in zip(self.shares, self.seconds, strict=True):
            if share > cuts[-1] and last_cut + shortest <= seconds <= self.seconds[-1] - shortest:
                cuts.append(share)
                last_cut = seconds
        return [*cuts, 1.0]

    def slices(self, cuts: list[float], timing: Timing) -> list[Sample]:
        """Divides the round's tokens and seconds among the slices between the cuts."""
        shares, first = np.unique(self.shares, return_index=True)
        reached = np.interp(cuts, shares, np.array(self.seconds)[first]) / self.seconds[-1]
        tokens, seconds = np.diff(cuts) * timing.tokens, np.diff(reached) * timing.seconds
        return list(map(Sample, tokens, seconds))


class Rounds:
    """The timings of the rounds so far, by the engine's name.

    A round is one sample for an interval. If rounds are `sliced`, each gives several samples, which
    suits long rounds in which every engine takes about the same steps.
    """

    def __init__(self, engines: Mapping[str, Timed], sliced: bool = False) -> None:
        self._engines = engines
        self._sliced = sliced
        self._samples: dict[str, list[Sample]] = defaultdict(list)
        self.timings: dict[str, list[Timing]] = defaultdict(list)
        self.loads: list[Load] = []

    def __len__(self) -> int:
        return len(self.loads)

    def add(self, load: Load) -> None:
        """Runs one round. The engine that is furthest behind takes the next turn."""
        names = list(self._engines)
        first = len(self) % len(names)  # No engine is always the first to go.
        progress = {name: Progress() for name in names[first:] + names[:first]}
        for engine in self._engines.values():
            engine.begin(load, None)
        while unfinished := [name for name, each in progress.items() if each.shares[-1] < 1]:
            name = min(unfinished, key=lambda name: progress[name].shares[-1])
            start = time.perf_counter()
            progress[name].shares.append(self._engines[name].turn())
            progress[name].seconds.append(progress[name].seconds[-1] + time.perf_counter() - start)
        cuts = progress[names[0]].cuts() if self._sliced else [0.0, 1.0]
        for name, engine in self._engines.items():
            self.timings[name].append(timing := engine.finish())
            self._samples[name] += progress[name].slices(cuts, timing)
        self.loads.append(load)

    def speed(self, name: str) -> float:
        """Returns the tokens a second, prefill included."""
        return sum(t.tokens for t in self.timings[name]) / sum(
            t.seconds for t in self.timings[name]
        )

    def ratio(self, name: str, baseline: str) -> Ratio:
        return ratio(self._samples[name], self._samples[baseline])

    def decoding_ratio(self, name: str, baseline: str) -> Ratio:
        """Returns the ratio of the speeds from each request's first token on."""
        own, other = (
            [Sample(t.decode_tokens, t.decode_seconds) for t in self.timings[each]]
            for each in (name, baseline)
        )
        return ratio(own, other)

    def acceptance_length(self, name: str) -> float:
        timings = self.timings[name]
        return sum(t.decode_tokens for t in timings) / sum(t.decode_steps for t in timings)

    def replies(self, name: str) -> list[list[int]]:
        return [reply for timing in self.timings[name] for reply in timing.replies]
