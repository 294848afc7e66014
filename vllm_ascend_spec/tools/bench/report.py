"""Turns the timings of a comparison into results and a recommendation."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import mean, median
from typing import Any

import numpy as np

from vllm_ascend_spec.speculation.catalog import DRAFT_VOCABULARY
from vllm_ascend_spec.tools.bench import noise
from vllm_ascend_spec.tools.bench.comparison import PLAIN, Comparison, SetUp
from vllm_ascend_spec.tools.bench.names import distinct_names
from vllm_ascend_spec.tools.bench.records import Timing


@dataclass(frozen=True)
class KindResult:
    """The figures of one set-up on one kind of prompt. The names are those of `bench --json`."""

    kind: str
    prompts: int
    speedup: float
    speedup_low: float
    speedup_high: float | None  # None if there was only one round
    tokens_a_step: float
    share_of_time: float  # of this set-up's own time

    @property
    def spread(self) -> noise.Speedup:
        return noise.Speedup(self.speedup, self.speedup_low, self.speedup_high or math.inf)


@dataclass(frozen=True)
class Result:
    """The figures of one set-up. The field names are those of `bench --json`."""

    name: str  # the method, and what distinguishes this set-up from others of that method
    method: str
    length: int | None  # the draft length; None if it tunes itself, and 0 for plain decoding
    rounds: int
    speedup: float
    speedup_low: float
    speedup_high: float | None  # None if there was only one round
    seconds_to_finish: float  # the time for the work that plain decoding does in one round
    tokens_a_second: float
    tokens_a_step: float
    first_token_ms: float  # the median
    between_tokens_ms: float | None  # the mean
    concurrency: float  # the mean number of requests that the engine held
    acceptance_by_position: list[float]
    outputs_matched: int  # prompts whose reply equalled plain decoding's in every round
    # None for plain decoding, and for a set-up whose draft vocabulary was not kept.
    speculative_config: dict[str, Any] | None
    kinds: list[KindResult] = field(default_factory=list)  # by plain decoding's time, most first

    def on(self, kind: str) -> KindResult | None:
        """Returns the figures for a kind, or None if no round got as far as a token of it."""
        return next((each for each in self.kinds if each.kind == kind), None)

    @property
    def spread(self) -> noise.Speedup:
        return noise.Speedup(self.speedup, self.speedup_low, self.speedup_high or math.inf)

    @property
    def title(self) -> str:
        lengths = {None: " (self-tuning)", 0: ""}
        return self.name + lengths.get(self.length, f" (length {self.length})")


@dataclass(frozen=True)
class Report:
    """The outcome of a comparison. The field names are those of `bench --json`."""

    model: str
    device: str
    load: str
    prompts: int
    plain: Result
    results: list[Result]
    draft_vocabulary: str | None = None  # the path of the one that `bench` made, if it was faster

    @property
    def best(self) -> list[Result]:
        """The set-ups that beat plain decoding and that none beats, the recommended one first."""
        return _unbeaten([(result, result.spread) for result in self.results])

    def best_on(self, kind: str) -> list[Result]:
        """Returns what `best` would be if all the prompts were of this kind."""
        return _unbeaten([(r, own.spread) for r in self.results if (own := r.on(kind))])

    @property
    def kinds_disagree(self) -> bool:
        """Whether the advice for the whole load hides a clear difference between its kinds.

        That is so if the recommended set-up gains more on one kind than on another, or if some
        kind alone would get other advice.
        """
        if len(self.plain.kinds) < 2:
            return False
        spreads = [each.spread for each in self.best[0].kinds] if self.best else []
        return any(one.beats(other) for one in spreads for other in spreads) or any(
            self.better_on(each.kind) for each in self.plain.kinds
        )

    def better_on(self, kind: str) -> Result | None:
        """Returns the set-up, if any, that clearly beats the recommendation on this kind."""
        advised = self.best[0].on(kind) if self.best else self.plain.on(kind)
        for result in [*self.best_on(kind), self.plain]:
            if advised and (own := result.on(kind)) and own.spread.beats(advised.spread):
                return result
        return None

    @property
    def winner(self) -> Result | None:
        """The set-up that beats every other one and plain decoding, if there is one."""
        fastest = max(self.results, key=lambda result: result.speedup)
        others = [noise.PLAIN, *(r.spread for r in self.results if r is not fastest)]
        return fastest if all(map(fastest.spread.beats, others)) else None

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {
            "plain_tokens_a_second": self.plain.tokens_a_second,
            "winner": self.winner and self.winner.title,
            "recommended": self.best[0].speculative_config if self.best else None,
            "kinds_disagree": self.kinds_disagree,
            "recommended_by_kind": {
                each.kind: best[0].speculative_config if (best := self.best_on(each.kind)) else None
                for each in self.plain.kinds
            },
        }


def _unbeaten(spreads: list[tuple[Result, noise.Speedup]]) -> list[Result]:
    gains = [
        (result, own)
        for result, own in spreads
        if own.beats(noise.PLAIN) and result.speculative_config
        if not any(other.beats(own) for _, other in spreads)
    ]
    # Among equals, a self-tuning length comes first because it also suits other loads.
    gains.sort(key=lambda gain: (gain[0].length is not None, -gain[1].mean))
    return [result for result, _ in gains]


def _rounded(speedup: noise.Speedup) -> dict[str, Any]:
    """Returns the three fields of a speed-up. Rounding never narrows its interval."""
    is_bounded = math.isfinite(speedup.high)
    return {
        "speedup": round(speedup.mean, 2),
        "speedup_low": math.floor(100 * speedup.low) / 100,
        "speedup_high": math.ceil(100 * speedup.high) / 100 if is_bounded else None,
    }


def _tokens_a_step(timings: list[Timing]) -> float:
    steps = sum(timing.decode_steps for timing in timings)
    return round(sum(timing.decode_tokens for timing in timings) / steps, 2) if steps else 1


def _kind_results(
    set_up: SetUp, kinds: dict[str, set[int]], comparisons: int | None
) -> list[KindResult]:
    """Returns the set-up's figures for each kind, given the indices of each kind's prompts.

    `comparisons` is None for the baseline itself.
    """
    seconds = sum(own.seconds for own, _ in set_up.rounds)
    results = []
    for kind, prompts in kinds.items():
        parts = [
            (own.of_prompts(prompts), plain.of_prompts(prompts)) for own, plain in set_up.rounds
        ]
        if rounds := [(own, plain) for own, plain in parts if own.tokens and plain.tokens]:
            speedup = noise.speedup(rounds, comparisons) if comparisons else noise.PLAIN
            results.append(
                KindResult(
                    kind=kind,
                    prompts=len(prompts),
                    **_rounded(speedup),
                    tokens_a_step=_tokens_a_step([own for own, _ in parts]),
                    share_of_time=round(sum(own.seconds for own, _ in parts) / seconds, 3),
                )
            )
    return results


def _prompts_by_kind(comparison: Comparison, baselines: list[Timing]) -> dict[str, set[int]]:
    """Returns the indices of each kind's prompts. The kind that takes most time comes first."""
    kinds = defaultdict(set)
    for index, kind in enumerate(comparison.prompt_kinds()):
        kinds[kind].add(index)
    seconds = {
        kind: sum(t.of_prompts(own).seconds for t in baselines) for kind, own in kinds.items()
    }
    return {kind: kinds[kind] for kind in sorted(kinds, key=lambda kind: -seconds[kind])}


def _result(
    name: str,
    set_up: SetUp,
    prompts: int,
    speedup: noise.Speedup,
    plain_seconds: float,
    kinds: list[KindResult],
) -> Result:
    timings = [own for own, _ in set_up.rounds]

    def total(figure: str) -> Any:
        return np.sum([getattr(timing, figure) for timing in timings], axis=0).tolist()

    def agree(own: Timing, plain: Timing, prompt: int) -> bool:
        """Compares two replies up to the shorter's end, since a run may cut a reply short."""
        return all(a == b for a, b in zip(own.replies[prompt], plain.replies[prompt], strict=False))

    decoded = total("decode_tokens")
    drafts = zip(total("accepted"), total("verified"), strict=True)
    waits = [seconds for timing in timings for seconds in timing.first_token_seconds]
    return Result(
        name=name,
        method=set_up.method,
        length=set_up.length,
        rounds=len(timings),
        **_rounded(speedup),
        # The set-up's own seconds would include the machine's drift since the other set-ups ran.
        seconds_to_finish=round(plain_seconds / speedup.mean, 3),
        tokens_a_second=round(total("tokens") / total("seconds"), 1),
        tokens_a_step=_tokens_a_step(timings),
        first_token_ms=round(1e3 * median(waits), 1) if waits else 0,
        between_tokens_ms=round(1e3 * total("decode_seconds") / decoded, 2) if decoded else None,
        concurrency=round(mean(t.request_seconds / t.seconds for t in timings), 1),
        acceptance_by_position=[
            round(accepted / verified, 2) for accepted, verified in drafts if verified
        ],
        outputs_matched=sum(all(agree(*both, p) for both in set_up.rounds) for p in range(prompts)),
        speculative_config=set_up.spec,
        kinds=kinds,
    )


def build_report(
    comparison: Comparison, save_vocabulary: Callable[[Path], Path] = lambda path: path
) -> Report:
    """Returns the report on the set-ups that have finished at least one round.

    `save_vocabulary` is called with a draft vocabulary that proved faster, and returns the path at
    which it was saved.
    """
    timed = [each for each in comparison.set_ups if each.rounds]
    prompts = len(comparison.prompts)
    # Where engines ran one at a time, set-ups share a baseline, which must count only once.
    baselines = list({id(plain): plain for each in timed for _, plain in each.rounds}.values())
    plain_seconds = mean(baseline.seconds for baseline in baselines)
    kinds = _prompts_by_kind(comparison, baselines)
    results = []
    kept = None
    for name, set_up in zip(distinct_names(timed), timed, strict=True):
        speedup = noise.speedup(set_up.rounds, len(timed))
        if set_up.without_vocabulary and set_up.spec:
            # The vocabulary is offered only if its whole interval is above the speed-up without it.
            spec = None
            if speedup.low > max(noise.speedup(set_up.without_vocabulary.rounds).mean, 1):
                kept = kept or str(save_vocabulary(Path(set_up.spec[DRAFT_VOCABULARY])))
                spec = set_up.spec | {DRAFT_VOCABULARY: kept}
            set_up = replace(set_up, spec=spec)
        by_kind = _kind_results(set_up, kinds, len(timed) * len(kinds))
        results.append(_result(name, set_up, prompts, speedup, plain_seconds, by_kind))
    baseline = SetUp(PLAIN, 0, None, [(timing, timing) for timing in baselines])
    by_kind = _kind_results(baseline, kinds, None)
    plain = _result(PLAIN, baseline, prompts, noise.PLAIN, plain_seconds, by_kind)
    temperature = comparison.sampling["temperature"]
    tokens = comparison.sampling["max_tokens"]
    load = f"{comparison.concurrency} at once, {prompts} prompts, up to {tokens} tokens, "
    load += f"temperature {temperature:g}" if temperature else "greedy"
    if predicted := sum(bool(prompt.prediction) for prompt in comparison.prompts):
        load += f", {predicted} predicted"
    return Report(comparison.model, comparison.device, load, prompts, plain, results, kept)
