"""Puts each of `bench`'s set-ups through rounds against plain decoding."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vllm_ascend_spec.speculation.catalog import ADAPTIVE_LENGTH, DRAFT_VOCABULARY, WITH_LOOKUP
from vllm_ascend_spec.tools.bench import noise, turns
from vllm_ascend_spec.tools.bench.prompts import Prompt, evenly
from vllm_ascend_spec.tools.bench.records import Load, Plan, Timing
from vllm_ascend_spec.tools.engine_process import Engine, EngineFailure

PLAIN = "plain"
_REPLIES_A_PROMPT = 4  # that make the list, for each that is timed: about one set-up's rounds


@dataclass(eq=False)
class SetUp:
    method: str
    length: int | None  # None: it tunes itself
    spec: dict[str, Any] | None  # what to serve with
    rounds: list[tuple[Timing, Timing]] = field(default_factory=list)  # its own, and plain's
    unlisted: "SetUp | None" = None  # the same without the list that `bench` made, if it has that


@dataclass
class _Group:
    """The set-ups that one engine serves."""

    spec: dict[str, Any] | None
    set_ups: list[SetUp]
    rivals: list[SetUp] = field(default_factory=list)  # it will be the best of these, with a list

    def lengths(self, turn: int = 0) -> list[int | None]:
        """Each round starts with another, so that none always meets the same moment."""
        lengths = [set_up.length for set_up in self.set_ups]
        return lengths[turn % len(lengths) :] + lengths[: turn % len(lengths)]


def _is_tried_as_given(spec: dict[str, Any]) -> bool:
    return bool(spec.keys() & {"num_speculative_tokens", ADAPTIVE_LENGTH})


def _plain() -> _Group:
    return _Group(None, [SetUp(PLAIN, 0, None)])


@dataclass
class Contest:
    model: str
    flags: list[str]
    prompts: list[Prompt]
    sampling: dict[str, Any]
    concurrency: int
    rounds: int
    say: Callable[[str, float], None]  # what goes on, and the share of all that is done
    device: str = ""
    spare_prompts: list[Prompt] = field(default_factory=list)  # which are not timed
    vocabulary: Path | None = None  # where to keep the list, if one is to be tried
    _groups: list[_Group] = field(default_factory=list)
    _load: Load | None = None

    @property
    def set_ups(self) -> list[SetUp]:
        return [set_up for group in self._groups for set_up in group.set_ups]

    def enter(self, spec: dict[str, Any], lengths: list[int], extras: Collection[str] = ()) -> None:
        """Refuses bad settings before any engine starts. `extras` are keys to try adding."""
        if spec == {"method": PLAIN}:  # a control: the same as the baseline
            self._groups.append(_plain())
            return
        earlier, plan = len(self.set_ups), self._plan(spec, lengths[-1])
        self._enter_lengths(spec, plan, lengths)
        extras = () if _is_tried_as_given(spec) else plan.extras.intersection(extras)
        if WITH_LOOKUP in extras:
            self._enter_with_lookup(plan.spec | {WITH_LOOKUP: True})
        if DRAFT_VOCABULARY in extras:
            rivals = self.set_ups[earlier:]
            self._groups.append(_Group(None, [SetUp(plan.method, None, None)], rivals))

    def _plan(self, spec: dict[str, Any], longest: int) -> Plan:
        with Engine() as engine:
            return engine.plan(self.model, self.flags, self.concurrency, spec, longest)

    def _enter_with_lookup(self, spec: dict[str, Any]) -> None:
        try:
            plan = self._plan(spec, spec["num_speculative_tokens"])
        except EngineFailure as refusal:  # the user did not ask for this one
            return self.say(f"{WITH_LOOKUP} is left out. {refusal}", 0)
        self._enter_lengths(spec, plan, [])

    def _enter_lengths(self, spec: dict[str, Any], plan: Plan, lengths: list[int]) -> None:
        shared, ceiling = _Group(plan.spec, []), plan.spec["num_speculative_tokens"]
        fixed_lengths = sorted({min(length, ceiling) for length in lengths})
        if _is_tried_as_given(spec):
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
                if group.rivals:
                    self._add_list(group, plain)
                with self._started(group, shares_device=True) as engine:
                    for turn in range(self.rounds):
                        contenders = [(engine, group.lengths(turn)), (plain, [None])]
                        own, (baseline,) = self._round(group, turn, contenders)
                        self._note(group, turn, own, baseline)

    def _apart(self) -> None:
        for group in self._groups:
            if group.rivals and group.spec is None:
                with self._started(_plain(), shares_device=False) as plain:
                    self._add_list(group, plain)
            for turn in range(len(group.set_ups[0].rounds), self.rounds):
                with self._started(group, shares_device=False) as engine:
                    (own,) = self._round(group, turn, [(engine, group.lengths(turn))])
                with self._started(_plain(), shares_device=False) as plain:
                    ((baseline,),) = self._round(group, turn, [(plain, [None])])
                self._note(group, turn, own, baseline)

    def _add_list(self, group: _Group, plain: Engine) -> None:
        """To the fastest of its rivals, with the verdict's preference for a self-tuning length."""
        assert self.vocabulary is not None
        if not self.vocabulary.exists():
            self.say("listing the likely tokens", self._done())
            self.vocabulary.write_text(self._likely_tokens(plain))
        best = max(group.rivals, key=lambda r: (r.length is None, noise.speedup(r.rounds).mean))
        group.spec = (best.spec or {}) | {DRAFT_VOCABULARY: str(self.vocabulary)}
        group.set_ups = [SetUp(best.method, best.length, group.spec, unlisted=best)]

    def _likely_tokens(self, plain: Engine) -> str:
        assert self._load is not None
        timed = dict.fromkeys(map(tuple, self._load.prompts))
        others: dict[tuple[int, ...], None] = {}
        most = _REPLIES_A_PROMPT * len(timed)
        for prompt in evenly(self.spare_prompts, most):
            with suppress(EngineFailure):  # one that is too long
                others[tuple(plain.encode(prompt.messages, prompt.fields))] = None
        new = [list(ids) for ids in others if ids not in timed]
        rest = [list(ids) for ids in timed][: most - len(new)]
        return plain.list_tokens(new, rest, self.sampling["max_tokens"])

    @contextmanager
    def _started(self, group: _Group, shares_device: bool) -> Iterator[Engine]:
        self.say(f"starting {group.set_ups[0].method}", self._done())
        with Engine() as engine:
            place = (self.model, self.flags, self.concurrency)
            self.device = engine.start(*place, group.spec, shares_device)
            if self._load is None:
                self._load = self._load_for(engine)
            turns.warm_up(engine, self._load, group.lengths())
            yield engine

    def _load_for(self, engine: Engine) -> Load:
        if unsent := engine.unsent([name for prompt in self.prompts for name in prompt.fields]):
            self.say(f"These keys of the records are not sent: {', '.join(map(repr, unsent))}", 0)
        return Load(
            prompts=[engine.encode(prompt.messages, prompt.fields) for prompt in self.prompts],
            sampling=self.sampling,
            concurrency=self.concurrency,
            predictions=dict(enumerate(prompt.prediction for prompt in self.prompts)),
            fields=dict(enumerate(prompt.fields for prompt in self.prompts)),
        )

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
