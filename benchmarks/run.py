"""One run of the command: its options, its engines, and the rule for how many rounds a row gets."""

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from benchmarks.engines import Pool
from benchmarks.page import Row
from benchmarks.ratios import WIDEST, Ratio
from benchmarks.rounds import Rounds, Timed
from benchmarks.setups import setup_of
from tests.support.prompts import chat
from tests.support.references import tokenizer
from vllm_ascend_spec.tools.bench.records import Load

_QUICK_ROUNDS = 2


class LlamaCpp(NamedTuple):
    server: Path
    target: Path
    drafter: Path


@dataclass(frozen=True)
class Effort:
    """How many rounds a row gets. They go on until every interval in it is within `margin`, but
    none is begun past `seconds` and the time that earlier rows have left over."""

    seconds: float
    fewest_rounds: int = 4  # With fewer, an interval may be narrow by chance.
    margin: float = WIDEST
    sliced: bool = False  # `Rounds` explains this.


def encode(question: str) -> list[int]:
    return tokenizer().encode(chat(question))


def load_of(prompts: list[list[int]], concurrency: int = 1, **sampling: Any) -> Load:
    """Returns a round in which every prompt is decoded greedily to its end."""
    return Load(prompts, {"temperature": 0, **sampling}, concurrency, steady=False)


def one_by_one(questions: Sequence[str], **sampling: Any) -> list[Load]:
    """Returns a round for each question."""
    return [load_of([encode(question)], **sampling) for question in questions]


def log(message: str) -> None:
    print(f"  {message}", file=sys.stderr, flush=True)


class Run:
    def __init__(
        self,
        target: str = "1.7B",
        quick: bool = False,
        patience: float = 1.0,
        words: Sequence[str] = (),
        llama_cpp: LlamaCpp | None = None,
    ) -> None:
        self.quick = quick
        self.llama_cpp = llama_cpp
        self.pool = Pool(partial(setup_of, target), log)
        self.wrong_replies: list[str] = []  # the rows in which a reply was not plain decoding's
        self._patience = patience
        self._words = words
        self._spare_seconds = 0.0
        self._seen: WeakKeyDictionary[Timed, set[tuple[int, ...]]] = WeakKeyDictionary()

    def wants(self, row: str) -> bool:
        return not self._words or any(word.lower() in row.lower() for word in self._words)

    def compare(
        self,
        row: str,
        engines: Mapping[str, Timed],
        loads: Sequence[Load],
        effort: Effort,
        ratios: Callable[[Rounds], list[Ratio]],
    ) -> Rounds:
        """Runs a round for each load in turn, until the `ratios` are known well enough.

        Only the width of their intervals decides when to stop, and never their values.
        """
        rounds = Rounds(engines, effort.sliced)
        allowed = effort.seconds * self._patience + self._spare_seconds
        fewest = min(effort.fewest_rounds, _QUICK_ROUNDS) if self.quick else effort.fewest_rounds
        began, spent = time.monotonic(), 0.0
        for load in loads:
            self._refuse_repeats(engines, load)
            rounds.add(load)
            spent = time.monotonic() - began
            found = ratios(rounds)
            log(f"{row}, round {len(rounds)}, {spent:.0f} s: {'; '.join(map(str, found))}")
            is_narrow = all(each.margin <= effort.margin for each in found)
            is_late = spent + spent / len(rounds) > allowed
            if len(rounds) >= fewest and (self.quick or is_narrow or is_late):
                break
        self._spare_seconds = max(allowed - spent, 0)
        return rounds

    def lead_in(self, engines: Mapping[str, Timed], load: Load) -> None:
        """Runs an untimed round, so that the tuners leave behind what other work taught them."""
        self._refuse_repeats(engines, load)
        Rounds(engines).add(load)

    def plain_replies(self, loads: Sequence[Load], plain: str = "plain") -> list[list[int]]:
        """Returns plain decoding's replies. They come from one untimed batch, which is quicker."""
        prompts = [prompt for load in loads for prompt in load.prompts]
        params = [
            load.sampling | load.own_sampling.get(index, {})
            for load in loads
            for index in range(len(load.prompts))
        ]
        return self.pool.get(plain)[plain].replies(prompts, params)

    def same_replies(self, row: str, plain: list[list[int]], *others: list[list[int]]) -> Row:
        """Returns the cell that counts the prompts to which all gave plain decoding's reply."""
        same = sum(len(set(map(tuple, each))) == 1 for each in zip(plain, *others, strict=True))
        if same < len(plain):
            self.wrong_replies.append(row)
        return {"Same replies": f"{same} of {len(plain)}"}

    def gain(self, row: str, rounds: Rounds, name: str, plain: str = "plain") -> Row:
        """Returns the usual cells of an engine that was compared with plain decoding."""
        return {
            "Rounds": len(rounds),
            "Plain, tokens/s": f"{rounds.speed(plain):.1f}",
            "Times plain": rounds.ratio(name, plain),
            "Decoding only": rounds.decoding_ratio(name, plain),
            "Acceptance length": f"{rounds.acceptance_length(name):.1f}",
        } | self.same_replies(row, rounds.replies(plain), rounds.replies(name))

    def _refuse_repeats(self, engines: Mapping[str, Timed], load: Load) -> None:
        for name, engine in engines.items():
            seen = self._seen.setdefault(engine, set())
            for prompt in map(tuple, load.prompts):
                if prompt in seen:
                    raise ValueError(f"{name} has had this prompt: {tokenizer().decode(prompt)!r}")
                seen.add(prompt)


def over_first(rounds: Rounds) -> list[Ratio]:
    """Returns each other engine's ratio to the first."""
    baseline, *others = rounds.timings
    return [rounds.ratio(name, baseline) for name in others]


def over_first_also_decoding(rounds: Rounds) -> list[Ratio]:
    baseline, *others = rounds.timings
    return over_first(rounds) + [rounds.decoding_ratio(name, baseline) for name in others]
