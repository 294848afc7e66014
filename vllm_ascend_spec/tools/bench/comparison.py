"""Turns the user's configs into set-ups, and times each against plain decoding in rounds."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vllm_ascend_spec.speculation.catalog import ADAPTIVE_LENGTH, DRAFT_VOCABULARY, WITH_LOOKUP
from vllm_ascend_spec.tools.bench import kinds, noise, turns
from vllm_ascend_spec.tools.bench.engine import BenchEngine
from vllm_ascend_spec.tools.bench.forecast import Work, guess_run_seconds
from vllm_ascend_spec.tools.bench.prompts import Prompt
from vllm_ascend_spec.tools.bench.records import Load, Plan, Timing
from vllm_ascend_spec.tools.engine_process import EngineFailure

PLAIN = "plain"
# A draft vocabulary is made from this many replies for each timed prompt, which is about as much
# work as the rounds of one set-up.
_VOCABULARY_REPLIES_PER_PROMPT = 4


@dataclass(eq=False)
class SetUp:
    """One speculative config at one draft length: a row of the report."""

    method: str
    length: int | None  # the draft length, or None if it tunes itself
    spec: dict[str, Any] | None  # the --speculative-config to serve with
    # Each round has this set-up's timing, and that of plain decoding in the same round.
    rounds: list[tuple[Timing, Timing]] = field(default_factory=list)
    # If `bench` added a draft vocabulary to make this set-up, the set-up that it started from.
    without_vocabulary: "SetUp | None" = None


@dataclass
class _EngineGroup:
    """Set-ups that differ only in their draft length, and can share one engine."""

    spec: dict[str, Any] | None
    set_ups: list[SetUp]
    # If given, the group is a placeholder until these have been timed. It then becomes the best of
    # them, with a draft vocabulary added.
    candidates: list[SetUp] = field(default_factory=list)

    def lengths(self, round_index: int = 0) -> list[int | None]:
        """Returns the draft lengths, rotated so that each round starts with a different one."""
        lengths = [set_up.length for set_up in self.set_ups]
        first = round_index % len(lengths)
        return lengths[first:] + lengths[:first]


def _is_tried_as_given(spec: dict[str, Any]) -> bool:
    """Returns whether the config sets its own draft length, so that `bench` must not vary it."""
    return bool(spec.keys() & {"num_speculative_tokens", ADAPTIVE_LENGTH})


def _encode(engine: BenchEngine, prompt: Prompt) -> list[int]:
    try:
        return engine.encode(prompt.messages, prompt.fields)
    except EngineFailure as error:
        raise ValueError(f"{prompt.where} cannot be run. {error}") from None


def _plain_group() -> _EngineGroup:
    return _EngineGroup(None, [SetUp(PLAIN, 0, None)])


@dataclass
class Comparison:
    """One run of `bench`. Call `add` for each config, then `run`, then read `set_ups`."""

    model: str
    flags: list[str]  # flags of `vllm serve`, for every engine
    prompts: list[Prompt]
    sampling: dict[str, Any]
    concurrency: int
    rounds: int
    # It takes the stage, and the share of the run that is done.
    on_progress: Callable[[str, float], None] = lambda stage, done: None
    device: str = ""  # the device's name, known once an engine has started
    spare_prompts: list[Prompt] = field(default_factory=list)  # not timed; for a draft vocabulary
    vocabulary_path: Path | None = None  # where to write a draft vocabulary, if one is tried
    _groups: list[_EngineGroup] = field(default_factory=list)
    _load: Load | None = None
    _starts: Work = field(default_factory=Work)  # of an engine, with its warm-up
    _runs: Work = field(default_factory=Work)  # of the load, on one engine at one length

    @property
    def set_ups(self) -> list[SetUp]:
        return [set_up for group in self._groups for set_up in group.set_ups]

    def seconds_left(self) -> float | None:
        """Returns an estimate of the time that `run` still needs, once an engine has started."""
        starts, runs = self._starts.seconds_left(), self._runs.seconds_left()
        return None if starts is None or runs is None else starts + runs

    def prompt_kinds(self) -> list[str]:
        """Returns each prompt's kind. Where its reply decides, that is plain decoding's longest."""
        replies: dict[int, list[int]] = {}
        for _, plain in (pair for set_up in self.set_ups for pair in set_up.rounds):
            for request in plain.requests:
                replies[request.prompt] = max(
                    replies.get(request.prompt, []), request.reply, key=len
                )
        encoded = dict(enumerate(self._load.prompts if self._load else []))
        return [
            kinds.known_kind(prompt)
            or kinds.kind_of_reply(encoded.get(index, []), replies.get(index, []))
            for index, prompt in enumerate(self.prompts)
        ]

    def add(self, spec: dict[str, Any], lengths: list[int], extras: Collection[str] = ()) -> None:
        """Adds the set-ups of one speculative config, or refuses it before any engine starts.

        `lengths` are the fixed draft lengths to try, in ascending order. `extras` are config keys,
        each of which gets one more set-up if the method takes it.
        """
        if spec == {"method": PLAIN}:  # a control, which is identical to the baseline
            self._groups.append(_plain_group())
            return
        num_earlier = len(self.set_ups)
        plan = self._plan(spec, lengths[-1])
        self._add_lengths(spec, plan, lengths)
        extras = () if _is_tried_as_given(spec) else plan.extras.intersection(extras)
        if WITH_LOOKUP in extras:
            self._add_with_lookup(plan.spec | {WITH_LOOKUP: True})
        if DRAFT_VOCABULARY in extras:
            candidates = self.set_ups[num_earlier:]
            self._groups.append(_EngineGroup(None, [SetUp(plan.method, None, None)], candidates))

    def _plan(self, spec: dict[str, Any], max_k: int) -> Plan:
        """Has vLLM resolve the config, in a child process that loads no weights."""
        with BenchEngine() as engine:
            return engine.plan(self.model, self.flags, self.concurrency, spec, max_k)

    def _add_with_lookup(self, spec: dict[str, Any]) -> None:
        try:
            plan = self._plan(spec, spec["num_speculative_tokens"])
        except EngineFailure as refusal:  # no error, since the user did not ask for this set-up
            self.on_progress(f"{WITH_LOOKUP} is left out. {refusal}", 0)
            return
        self._add_lengths(spec, plan, [])

    def _add_lengths(self, spec: dict[str, Any], plan: Plan, lengths: list[int]) -> None:
        """Adds a set-up for each fixed length, and one for the self-tuning length if it works."""
        shared = _EngineGroup(plan.spec, [])
        max_k = plan.spec["num_speculative_tokens"]
        fixed_lengths = sorted({min(length, max_k) for length in lengths})
        if _is_tried_as_given(spec):
            fixed_lengths = [] if plan.tunes else [max_k]
        for length in fixed_lengths:
            fixed = plan.spec | {"num_speculative_tokens": length, ADAPTIVE_LENGTH: False}
            if length in plan.shared_lengths:
                shared.set_ups.append(SetUp(plan.method, length, fixed))
            else:
                self._groups.append(_EngineGroup(fixed, [SetUp(plan.method, length, fixed)]))
        if plan.tunes:
            shared.set_ups.append(SetUp(plan.method, None, plan.spec))
        if shared.set_ups:
            self._groups.append(shared)

    def run(self) -> None:
        """Times every set-up. If two engines do not fit on the device, it runs one at a time."""
        try:
            self._run_side_by_side()
        except EngineFailure as error:
            if "memory" not in str(error).lower():
                raise
            cause = str(error).strip().splitlines()[-1]
            self.on_progress(
                f"Two engines do not fit ({cause}). They will alternate.", self._share_done()
            )
            self._run_one_at_a_time()

    def _run_side_by_side(self) -> None:
        """Keeps the baseline's engine up, and lets each other engine take short turns with it."""
        self._starts.left = 1 + len(self._groups)
        self._runs.left = 2 * len(self.set_ups) * self.rounds + self._vocabulary_runs_left()
        with self._started(_plain_group(), shares_device=True) as plain:
            for group in self._groups:
                if group.candidates:
                    self._add_vocabulary(group, plain)
                with self._started(group, shares_device=True) as engine:
                    for round_index in range(self.rounds):
                        lengths = group.lengths(round_index)
                        # Each length has a plain run of its own. A single one, spread over the
                        # round, would not see the drift that each length's run sees.
                        own, baselines = self._run_round(
                            group, round_index, [(engine, lengths), (plain, [None] * len(lengths))]
                        )
                        self._record_round(group, round_index, own, baselines)

    def _run_one_at_a_time(self) -> None:
        """Runs the remaining rounds, starting the two engines of each one after the other."""
        left = [(group, self.rounds - len(group.set_ups[0].rounds)) for group in self._groups]
        self._starts.left = sum(2 * rounds + bool(group.candidates) for group, rounds in left)
        self._runs.left = sum((len(group.set_ups) + 1) * rounds for group, rounds in left)
        self._runs.left += self._vocabulary_runs_left()
        for group in self._groups:
            if group.candidates and group.spec is None:
                with self._started(_plain_group(), shares_device=False) as plain:
                    self._add_vocabulary(group, plain)
            for round_index in range(len(group.set_ups[0].rounds), self.rounds):
                with self._started(group, shares_device=False) as engine:
                    (own,) = self._run_round(
                        group, round_index, [(engine, group.lengths(round_index))]
                    )
                with self._started(_plain_group(), shares_device=False) as plain:
                    ((baseline,),) = self._run_round(group, round_index, [(plain, [None])])
                self._record_round(group, round_index, own, [baseline] * len(own))

    def _vocabulary_runs_left(self) -> int:
        """Returns the work of making a draft vocabulary, in runs of the load, if it lies ahead."""
        is_made = self.vocabulary_path is not None and self.vocabulary_path.exists()
        is_needed = any(group.candidates for group in self._groups) and not is_made
        return _VOCABULARY_REPLIES_PER_PROMPT * is_needed

    def _add_vocabulary(self, group: _EngineGroup, plain: BenchEngine) -> None:
        """Fills in a placeholder group: its best candidate, with a draft vocabulary added.

        As in the report's recommendation, a self-tuning length is preferred to a fixed one.
        """
        assert self.vocabulary_path is not None
        if not self.vocabulary_path.exists():
            self.on_progress("listing the likely tokens", self._share_done())
            with self._runs.doing(_VOCABULARY_REPLIES_PER_PROMPT):
                self.vocabulary_path.write_text(self._make_vocabulary(plain))
        best = max(
            group.candidates,
            key=lambda each: (each.length is None, noise.speedup(each.rounds).mean),
        )
        group.spec = (best.spec or {}) | {DRAFT_VOCABULARY: str(self.vocabulary_path)}
        group.set_ups = [SetUp(best.method, best.length, group.spec, without_vocabulary=best)]

    def _make_vocabulary(self, plain: BenchEngine) -> str:
        """Returns the text of a draft vocabulary, made from the target model's replies.

        It uses the spare prompts first, and the timed prompts only if those are too few.
        """
        assert self._load is not None
        # The dicts serve as ordered sets of tokenized prompts.
        timed = dict.fromkeys(map(tuple, self._load.prompts))
        others: dict[tuple[int, ...], None] = {}
        num_replies = _VOCABULARY_REPLIES_PER_PROMPT * len(timed)
        for prompt in kinds.pick_evenly(self.spare_prompts, num_replies):
            with suppress(EngineFailure):  # a prompt that is too long is skipped
                others[tuple(plain.encode(prompt.messages, prompt.fields))] = None
        untimed = [list(ids) for ids in others if ids not in timed]
        top_up = [list(ids) for ids in timed][: num_replies - len(untimed)]
        return plain.make_draft_vocabulary(untimed, top_up, self.sampling["max_tokens"])

    @contextmanager
    def _started(self, group: _EngineGroup, shares_device: bool) -> Iterator[BenchEngine]:
        """Starts and warms up the group's engine. The first engine also tokenizes the load."""
        self.on_progress(f"starting {group.set_ups[0].method}", self._share_done())
        with BenchEngine() as engine:
            is_first = self._load is None
            with self._starts.doing(1):
                self.device = engine.start(
                    self.model, self.flags, self.concurrency, group.spec, shares_device
                )
                self._load = self._load or self._build_load(engine)
                warm_up = turns.warm_up(engine, self._load, group.lengths())
            if is_first and warm_up.tokens:
                self._runs.guess(guess_run_seconds(warm_up, self._load))
            yield engine

    def _build_load(self, engine: BenchEngine) -> Load:
        if unsent := engine.unsent([name for prompt in self.prompts for name in prompt.fields]):
            self.on_progress(
                f"These keys of the records are not sent: {', '.join(map(repr, unsent))}", 0
            )
        if any(prompt.fields.get("tools") for prompt in self.prompts) and not engine.parses_tools():
            self.on_progress(
                "Some requests have tools. Add your server's --enable-auto-tool-choice and "
                "--tool-call-parser, or a forced call is written as bare JSON.",
                0,
            )
        return Load(
            prompts=[_encode(engine, prompt) for prompt in self.prompts],
            sampling=self.sampling,
            concurrency=self.concurrency,
            predictions=dict(enumerate(prompt.prediction for prompt in self.prompts)),
            fields=dict(enumerate(p.fields | {"messages": p.messages} for p in self.prompts)),
        )

    def _run_round(
        self,
        group: _EngineGroup,
        round_index: int,
        engines: list[tuple[BenchEngine, turns.Lengths]],
    ) -> list[list[Timing]]:
        stage = f"{group.set_ups[0].method}, round {round_index + 1} of {self.rounds}"
        done = self._share_done()
        weight = len(group.set_ups) / len(self.set_ups) / self.rounds
        assert self._load is not None
        with self._runs.doing(sum(len(lengths) for _, lengths in engines)) as report:

            def on_progress(share: float) -> None:
                report(share)
                self.on_progress(stage, done + weight * share)

            return turns.one_round(engines, self._load, on_progress)

    def _record_round(
        self, group: _EngineGroup, round_index: int, own: list[Timing], baselines: list[Timing]
    ) -> None:
        pairs = zip(own, baselines, strict=True)
        by_length = dict(zip(group.lengths(round_index), pairs, strict=True))
        for set_up in group.set_ups:
            set_up.rounds.append(by_length[set_up.length])

    def _share_done(self) -> float:
        return sum(len(set_up.rounds) for set_up in self.set_ups) / len(self.set_ups) / self.rounds
