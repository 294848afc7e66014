"""What `bench` measured, and what that is evidence for."""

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
from vllm_ascend_spec.tools.bench.contest import PLAIN, Contest, SetUp
from vllm_ascend_spec.tools.bench.records import Timing

_WORTH_HAVING = 1.1
_MARKS = {WITH_LOOKUP: " + lookup", DRAFT_VOCABULARY: " + list"}


@dataclass(frozen=True)
class Result:
    name: str  # the method, and what tells it from another of that method
    method: str
    length: int | None  # None: it tunes itself
    rounds: int
    speedup: float
    speedup_low: float
    speedup_high: float | None  # None after one round
    tokens_a_second: float
    tokens_a_step: float
    first_token_ms: float  # the median
    between_tokens_ms: float | None  # the mean
    concurrency: float  # the mean number of requests that the engine held
    acceptance_by_position: list[float]
    outputs_matched: int
    speculative_config: dict[str, Any] | None  # None for a control, or a list that was not kept

    @property
    def spread(self) -> noise.Speedup:
        return noise.Speedup(self.speedup, self.speedup_low, self.speedup_high or math.inf)

    @property
    def title(self) -> str:
        lengths = {None: " (self-tuning)", 0: ""}
        return self.name + lengths.get(self.length, f" (length {self.length})")


@dataclass(frozen=True)
class Verdict:
    model: str
    device: str
    load: str
    prompts: int
    plain: Result
    results: list[Result]
    draft_vocabulary: str | None = None  # the list that `bench` made, if it earned its keep

    @property
    def best(self) -> list[Result]:
        """Those that beat plain decoding, and that nothing beats. The one to serve comes first."""
        rivals = [noise.PLAIN, *(result.spread for result in self.results)]
        unbeaten = [r for r in self.results if not any(rival.beats(r.spread) for rival in rivals)]
        gains = [r for r in unbeaten if r.spread.beats(noise.PLAIN) and r.speculative_config]
        # Among equals, a length that tunes itself also suits other loads.
        return sorted(gains, key=lambda r: (r.length is not None, -r.speedup))

    @property
    def winner(self) -> Result | None:
        """Only one that beats every other."""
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
        """A reply that was open when the run ended is compared as far as it goes."""
        return all(a == b for a, b in zip(own.replies[prompt], plain.replies[prompt], strict=False))

    decoded, drafts = total("decode_tokens"), zip(total("accepted"), total("verified"), strict=True)
    waits = [seconds for timing in timings for seconds in timing.first_token_seconds]
    return Result(
        *(name, set_up.method, set_up.length, len(timings)),
        speedup=round(speedup.mean, 2),
        speedup_low=math.floor(100 * speedup.low) / 100,
        speedup_high=math.ceil(100 * speedup.high) / 100 if math.isfinite(speedup.high) else None,
        tokens_a_second=round(total("tokens") / total("seconds"), 1),
        tokens_a_step=round(decoded / total("decode_steps"), 2) if decoded else 1,
        first_token_ms=round(1e3 * median(waits), 1) if waits else 0,
        between_tokens_ms=round(1e3 * total("decode_seconds") / decoded, 2) if decoded else None,
        concurrency=round(mean(t.request_seconds / t.seconds for t in timings), 1),
        acceptance_by_position=[round(hits / tries, 2) for hits, tries in drafts if tries],
        outputs_matched=sum(all(agree(*both, p) for both in set_up.rounds) for p in range(prompts)),
        speculative_config=set_up.spec,
    )


def _name(set_up: SetUp) -> str:
    spec = set_up.spec or {}
    name = f"{set_up.method}: {Path(spec['model']).name}" if spec.get("model") else set_up.method
    return name + "".join(mark for key, mark in _MARKS.items() if spec.get(key))


def judge(contest: Contest, keep: Callable[[Path], Path] = lambda made: made) -> Verdict:
    """`keep` saves a list that proved faster, and says where."""
    timed, prompts = [each for each in contest.set_ups if each.rounds], len(contest.prompts)
    seen: Counter[tuple[str, int | None]] = Counter([(PLAIN, 0)])
    results, kept = [], None
    for set_up in timed:
        name, speedup = _name(set_up), noise.speedup(set_up.rounds, len(timed))
        seen[name, set_up.length] += 1
        name += f" #{count}" if (count := seen[name, set_up.length]) > 1 else ""
        if set_up.unlisted and set_up.spec:
            spec = None
            if speedup.low > max(noise.speedup(set_up.unlisted.rounds).mean, 1):
                kept = kept or str(keep(Path(set_up.spec[DRAFT_VOCABULARY])))
                spec = set_up.spec | {DRAFT_VOCABULARY: kept}
            set_up = replace(set_up, spec=spec)
        results.append(_result(name, set_up, prompts, speedup))
    baselines = {id(plain): (plain, plain) for each in timed for _, plain in each.rounds}
    plain = _result(PLAIN, SetUp(PLAIN, 0, None, list(baselines.values())), prompts, noise.PLAIN)
    temperature, tokens = (contest.sampling[name] for name in ("temperature", "max_tokens"))
    load = f"{contest.concurrency} at once, {prompts} prompts, up to {tokens} tokens, "
    load += f"temperature {temperature:g}" if temperature else "greedy"
    if predicted := sum(bool(prompt.prediction) for prompt in contest.prompts):
        load += f", {predicted} predicted"
    return Verdict(contest.model, contest.device, load, prompts, plain, results, kept)


def _row(result: Result, prompts: int) -> list[str]:
    known = result.speedup_high is not None
    return [
        result.name,
        {None: "auto", 0: ""}.get(result.length, str(result.length)),
        f"{result.speedup:.2f}",
        f"{result.speedup_low:.2f} to {result.speedup_high:.2f}" if known else "unknown",
        *map(str, (result.tokens_a_second, result.first_token_ms, result.between_tokens_ms or "")),
        f"{result.tokens_a_step:.2f}",
        f"{result.outputs_matched}/{prompts}",
        " ".join(f"{100 * rate:.0f}" for rate in result.acceptance_by_position),
    ]


def show(found: Verdict) -> None:
    print(f"{found.model} on {found.device}: {found.load}\n")
    headings = ["Method", "Length", "Speed-up", "Spread", "Tokens/s", "First\ntoken, ms"]
    headings += ["Between\ntokens, ms", "Tokens\na step", "Matched", "Accepted by\nposition, %"]
    table, baseline = Table(*headings, box=None), _row(found.plain, found.prompts)
    baseline[3] = baseline[8] = ""
    for row in (baseline, *(_row(result, found.prompts) for result in found.results)):
        table.add_row(*map(Text, row))
    Console(width=150).print(table)
    if any(result.outputs_matched < found.prompts for result in found.results):
        print(
            "\nSome replies differ from plain decoding's. Unseeded ones do, and in 16 bits "
            "rounding can flip a near tie."
        )
    if found.draft_vocabulary:
        print(f"\nA list of likely tokens made drafting faster. It is in {found.draft_vocabulary}")
    elif any(result.method != PLAIN and not result.speculative_config for result in found.results):
        print("\nA list of likely tokens gained no more than the noise, and was not kept.")
    print(f"\n{conclusion(found)}")
    if found.best:
        print(f"--speculative-config {shlex.quote(json.dumps(found.best[0].speculative_config))}")


def conclusion(found: Verdict) -> str:
    if not found.best:
        advice = "Serve without speculation."
        if any(result.spread.high > _WORTH_HAVING for result in found.results):
            advice = "More --rounds, or a quieter machine, may tell."
        return f"No set-up beat plain decoding by more than the noise. {advice}"
    choice = found.best[0]
    if found.winner:
        return f"Fastest: {choice.title}, {choice.speedup:.2f} times plain decoding. Serve with:"
    return (
        f"No clear winner: the fastest set-ups are within the noise of each other. Of those, "
        f"{choice.title} beats plain decoding, by {choice.speedup:.2f} times. Serve with:"
    )
