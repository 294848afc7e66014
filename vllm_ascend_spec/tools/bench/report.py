"""Turns the timings of a comparison into results and a recommendation, and prints them."""

import json
import math
import shlex
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import mean, median
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text

from vllm_ascend_spec.speculation.catalog import DRAFT_VOCABULARY, WITH_LOOKUP
from vllm_ascend_spec.tools.bench import noise
from vllm_ascend_spec.tools.bench.comparison import PLAIN, Comparison, SetUp
from vllm_ascend_spec.tools.bench.records import Timing

_USEFUL_SPEEDUP = 1.1  # more rounds are advised if an interval reaches above this
_NAME_SUFFIXES = {WITH_LOOKUP: " + lookup", DRAFT_VOCABULARY: " + list"}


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
    tokens_a_second: float
    tokens_a_step: float
    first_token_ms: float  # the median
    between_tokens_ms: float | None  # the mean
    concurrency: float  # the mean number of requests that the engine held
    acceptance_by_position: list[float]
    outputs_matched: int  # prompts whose reply equalled plain decoding's in every round
    # None for plain decoding, and for a set-up whose draft vocabulary was not kept.
    speculative_config: dict[str, Any] | None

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
        spreads = [noise.PLAIN, *(result.spread for result in self.results)]
        unbeaten = [r for r in self.results if not any(other.beats(r.spread) for other in spreads)]
        gains = [r for r in unbeaten if r.spread.beats(noise.PLAIN) and r.speculative_config]
        # Among equals, a self-tuning length comes first because it also suits other loads.
        return sorted(gains, key=lambda r: (r.length is not None, -r.speedup))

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
        }


def _result(name: str, set_up: SetUp, prompts: int, speedup: noise.Speedup) -> Result:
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
        speedup=round(speedup.mean, 2),
        speedup_low=math.floor(100 * speedup.low) / 100,
        speedup_high=math.ceil(100 * speedup.high) / 100 if math.isfinite(speedup.high) else None,
        tokens_a_second=round(total("tokens") / total("seconds"), 1),
        tokens_a_step=round(decoded / total("decode_steps"), 2) if decoded else 1,
        first_token_ms=round(1e3 * median(waits), 1) if waits else 0,
        between_tokens_ms=round(1e3 * total("decode_seconds") / decoded, 2) if decoded else None,
        concurrency=round(mean(t.request_seconds / t.seconds for t in timings), 1),
        acceptance_by_position=[
            round(accepted / verified, 2) for accepted, verified in drafts if verified
        ],
        outputs_matched=sum(all(agree(*both, p) for both in set_up.rounds) for p in range(prompts)),
        speculative_config=set_up.spec,
    )


def _name(set_up: SetUp) -> str:
    spec = set_up.spec or {}
    name = f"{set_up.method}: {Path(spec['model']).name}" if spec.get("model") else set_up.method
    return name + "".join(suffix for key, suffix in _NAME_SUFFIXES.items() if spec.get(key))


def build_report(
    comparison: Comparison, save_vocabulary: Callable[[Path], Path] = lambda path: path
) -> Report:
    """Returns the report on the set-ups that have finished at least one round.

    `save_vocabulary` is called with a draft vocabulary that proved faster, and returns the path at
    which it was saved.
    """
    timed = [each for each in comparison.set_ups if each.rounds]
    prompts = len(comparison.prompts)
    seen: Counter[tuple[str, int | None]] = Counter([(PLAIN, 0)])
    results = []
    kept = None
    for set_up in timed:
        name = _name(set_up)
        speedup = noise.speedup(set_up.rounds, len(timed))
        seen[name, set_up.length] += 1
        if (count := seen[name, set_up.length]) > 1:
            name += f" #{count}"
        if set_up.without_vocabulary and set_up.spec:
            # The vocabulary is offered only if its whole interval is above the speed-up without it.
            spec = None
            if speedup.low > max(noise.speedup(set_up.without_vocabulary.rounds).mean, 1):
                kept = kept or str(save_vocabulary(Path(set_up.spec[DRAFT_VOCABULARY])))
                spec = set_up.spec | {DRAFT_VOCABULARY: kept}
            set_up = replace(set_up, spec=spec)
        results.append(_result(name, set_up, prompts, speedup))
    # Where engines ran one at a time, set-ups share a baseline, which must count only once.
    baselines = {id(plain): (plain, plain) for each in timed for _, plain in each.rounds}
    plain = _result(PLAIN, SetUp(PLAIN, 0, None, list(baselines.values())), prompts, noise.PLAIN)
    temperature = comparison.sampling["temperature"]
    tokens = comparison.sampling["max_tokens"]
    load = f"{comparison.concurrency} at once, {prompts} prompts, up to {tokens} tokens, "
    load += f"temperature {temperature:g}" if temperature else "greedy"
    if predicted := sum(bool(prompt.prediction) for prompt in comparison.prompts):
        load += f", {predicted} predicted"
    return Report(comparison.model, comparison.device, load, prompts, plain, results, kept)


def _row(result: Result, prompts: int) -> list[str]:
    known = result.speedup_high is not None
    return [
        result.name,
        {None: "auto", 0: ""}.get(result.length, str(result.length)),
        f"{result.speedup:.2f}",
        f"{result.speedup_low:.2f} to {result.speedup_high:.2f}" if known else "unknown",
        str(result.tokens_a_second),
        str(result.first_token_ms),
        str(result.between_tokens_ms or ""),
        f"{result.tokens_a_step:.2f}",
        f"{result.outputs_matched}/{prompts}",
        " ".join(f"{100 * rate:.0f}" for rate in result.acceptance_by_position),
    ]


def show(report: Report) -> None:
    """Prints the table and the conclusion. The last line is the flag to serve with, if any."""
    print(f"{report.model} on {report.device}: {report.load}\n")
    headings = ["Method", "Length", "Speed-up", "Spread", "Tokens/s", "First\ntoken, ms"]
    headings += ["Between\ntokens, ms", "Tokens\na step", "Matched", "Accepted by\nposition, %"]
    table = Table(*headings, box=None)
    baseline = _row(report.plain, report.prompts)
    baseline[3] = baseline[8] = ""  # "Spread" and "Matched" are relative to the baseline itself
    for row in (baseline, *(_row(result, report.prompts) for result in report.results)):
        table.add_row(*map(Text, row))
    Console(width=150).print(table)
    if any(result.outputs_matched < report.prompts for result in report.results):
        print(
            "\nSome replies differ from plain decoding's. Unseeded ones do, and in 16 bits "
            "rounding can flip a near tie."
        )
    if report.draft_vocabulary:
        print(f"\nA list of likely tokens made drafting faster. It is in {report.draft_vocabulary}")
    elif any(result.method != PLAIN and not result.speculative_config for result in report.results):
        print("\nA list of likely tokens gained no more than the noise, and was not kept.")
    print(f"\n{conclusion(report)}")
    if report.best:
        print(f"--speculative-config {shlex.quote(json.dumps(report.best[0].speculative_config))}")


def conclusion(report: Report) -> str:
    if not report.best:
        advice = "Serve without speculation."
        if any(result.spread.high > _USEFUL_SPEEDUP for result in report.results):
            advice = "More --rounds, or a quieter machine, may tell."
        return f"No set-up beat plain decoding by more than the noise. {advice}"
    choice = report.best[0]
    if report.winner:
        return f"Fastest: {choice.title}, {choice.speedup:.2f} times plain decoding. Serve with:"
    return (
        f"No clear winner: the fastest set-ups are within the noise of each other. Of those, "
        f"{choice.title} beats plain decoding, by {choice.speedup:.2f} times. Serve with:"
    )
