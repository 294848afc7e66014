"""Puts each of `bench`'s set-ups through rounds against plain decoding."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from vllm_ascend_spec.catalog.methods import ADAPTIVE_LENGTH
from vllm_ascend_spec.cli.prompts import Conversation
from vllm_ascend_spec.timing import turns
from vllm_ascend_spec.timing.engines import Engine, EngineFailure
from vllm_ascend_spec.timing.records import Load, Timing

PLAIN = "plain"


@dataclass
class SetUp:
    method: str
    length: int | None  # None: it tunes itself
    spec: dict[str, Any] | None  # what to serve with
    rounds: list[tuple[Timing, Timing]] = field(default_factory=list)  # its own, and plain's


@dataclass
class _Group:
    """The set-ups that one engine serves."""

    spec: dict[str, Any] | None
    set_ups: list[SetUp]

    def lengths(self, turn: int = 0) -> list[int | None]:
        """Each round starts with another, so that none always meets the same moment."""
        lengths = [set_up.length for set_up in self.set_ups]
        return lengths[turn % len(lengths) :] + lengths[: turn % len(lengths)]


def _plain() -> _Group:
    return _Group(None, [SetUp(PLAIN, 0, None)])


@dataclass
class Contest:
    model: str
    flags: list[str]
    prompts: list[Conversation]
    sampling: dict[str, Any]
    concurrency: int
    rounds: int
    say: Callable[[str, float], None]  # what goes on, and the share of all that is done
    device: str = ""
    _groups: list[_Group] = field(default_factory=list)
    _load: Load | None = None

    @property
    def set_ups(self) -> list[SetUp]:
        return [set_up for group in self._groups for set_up in group.set_ups]

    def enter(self, spec: dict[str, Any], lengths: list[int]) -> None:
        """Refuses bad settings before any engine starts."""
        if spec == {"method": PLAIN}:  # a control: the same as the baseline
            self._groups.append(_plain())
            return
        with Engine() as engine:
            plan = engine.plan(self.model, self.flags, self.concurrency, spec, lengths[-1])
        shared, ceiling = _Group(plan.spec, []), plan.spec["num_speculative_tokens"]
        fixed_lengths = sorted({min(length, ceiling) for length in lengths})
        if spec.keys() & {"num_speculative_tokens", ADAPTIVE_LENGTH}:  # it is tried as it is
            fixed_lengths = [] if plan.tunes else [ceiling]
        for length in fixed_lengths:
            fixed = plan.spec | {"num_speculative_tokens": length, ADAPTIVE_LENGTH: False}
            if length in plan.shared_lengths:
                shared.set_ups.append(SetUp(plan.method, length, fixed))
            else:
                self._groups.append(_Group(fixed, [SetUp(plan.method, length, fixed)]))
        if plan.tunes:
            shared.set_ups.append(SetUp(plan.method, None, plan.spec))
        if shared.set_ups:
            self._groups.append(shared)

    def run(self) -> None:
        try:
            self._side_by_side()
        except EngineFailure as error:
            if "memory" not in str(error).lower():
                raise
            cause = str(error).strip().splitlines()[-1]
            self.say(f"Two engines do not fit ({cause}). They will alternate.", self._done())
            self._apart()

    def _side_by_side(self) -> None:
        with self._started(_plain(), shares_device=True) as plain:
            for group in self._groups:
                with self._started(group, shares_device=True) as engine:
                    for turn in range(self.rounds):
                        contenders = [(engine, group.lengths(turn)), (plain, [None])]
                        own, (baseline,) = self._round(group, turn, contenders)
                        self._note(group, turn, own, baseline)

    def _apart(self) -> None:
        for group in self._groups:
            for turn in range(len(group.set_ups[0].rounds), self.rounds):
                with self._started(group, shares_device=False) as engine:
                    (own,) = self._round(group, turn, [(engine, group.lengths(turn))])
                with self._started(_plain(), shares_device=False) as plain:
                    ((baseline,),) = self._round(group, turn, [(plain, [None])])
                self._note(group, turn, own, baseline)

    @contextmanager
    def _started(self, group: _Group, shares_device: bool) -> Iterator[Engine]:
        self.say(f"starting {group.set_ups[0].method}", self._done())
        with Engine() as engine:
            place = (self.model, self.flags, self.concurrency)
            self.device = engine.start(*place, group.spec, shares_device)
            if self._load is None:
                self._load = Load(engine.encode(self.prompts), self.sampling, self.concurrency)
            turns.warm_up(engine, self._load, group.lengths())
            yield engine

    def _round(self, group: _Group, turn: int, contenders: Any) -> list[list[Timing]]:
        stage, done = f"{group.set_ups[0].method}, round {turn + 1} of {self.rounds}", self._done()
        weight = len(group.set_ups) / len(self.set_ups) / self.rounds
        assert self._load is not None
        return turns.one_round(
            contenders, self._load, lambda share: self.say(stage, done + weight * share)
        )

    def _note(self, group: _Group, turn: int, own: list[Timing], baseline: Timing) -> None:
        by_length = dict(zip(group.lengths(turn), own, strict=True))
        for set_up in group.set_ups:
            set_up.rounds.append((by_length[set_up.length], baseline))

    def _done(self) -> float:
        return sum(len(set_up.rounds) for set_up in self.set_ups) / len(self.set_ups) / self.rounds
