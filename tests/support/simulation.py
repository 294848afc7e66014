"""The real planner and tuner under vLLM's real configuration, on a simulated device and clock.

Requests come and go, and are scheduled in vLLM's order: prefills in chunks, beside those that
decode, and one step ahead of the output where the device is asynchronous.
"""

import math
import os
import random
from collections import Counter, deque
from dataclasses import dataclass, replace
from functools import cache
from itertools import count, cycle
from typing import NamedTuple
from unittest.mock import patch

from vllm import EngineArgs, SamplingParams
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.core.sched.output import SchedulerOutput

from tests.support import tiny_heads
from tests.support.checkpoints import tiny
from tests.support.simulated_devices import DRAFTERS, NPU, Device, Drafter, busy_spell
from vllm_ascend_spec.ascend.graphs.shapes import GraphShapes
from vllm_ascend_spec.ascend.limits import MAX_DRAFT_TOKENS
from vllm_ascend_spec.speculation.backend import current_backend
from vllm_ascend_spec.speculation.lookup.predicted_tokens import pack_prediction
from vllm_ascend_spec.speculation.protocol import StepPlan, Trimmed
from vllm_ascend_spec.speculation.scheduler.lengths import batch_lengths, draft_lengths
from vllm_ascend_spec.speculation.scheduler.planner import Planner
from vllm_ascend_spec.speculation.tuner.sources import (
    CONFIDENT_MATCH,
    LONGEST_MATCH,
    Origin,
    Source,
)
from vllm_ascend_spec.speculation.tuner.trials import time_trials, wanted_trials
from vllm_ascend_spec.speculation.tuner.trimming import Draft, rows_to_keep

CEILING, BLOCK, CHUNK = 7, 128, 2048
_NOISE = 0.05  # Each launch's time varies by so much.
_DRIFT = 0.07  # The machine's speed swings by so much over 600 tokens of a request.
_LOOKUP_ACCEPTS = 0.96  # The chance that a token of a confident match is accepted.
_SHORTEST_NGRAM = 2
_STALLS = 0.002  # This share of the steps takes 100 ms more.


@dataclass(frozen=True)
class Text:
    accepts: float  # The chance that a draft token is accepted, if those before it were.
    # These two are shares of the reply's places, in runs of 20 or more.
    matches: float = 1.0  # The method has draft tokens.
    confident: float = 0.0  # A lookup beside the method has a confident match.
    predicted: bool = False  # The request brings a prediction, which is right throughout.


@dataclass(frozen=True)
class Load:
    """A new request replaces each that ends. The requests take texts and caps in turn."""

    method: str
    requests: int
    texts: tuple[Text, ...]
    caps: tuple[int | None, ...] = (None,)
    prompt: int = 300  # A prompt's length is from half to one and a half times this.
    reply: int = 400  # A reply's length varies in the same way.
    shared: int = 0  # The prefix cache holds so many blocks before each prompt.
    tokens: int = 3000  # A run generates so many tokens for each place in the batch.
    device: Device = NPU
    drafter: Drafter | None = None  # None is the method's usual one.
    seed: int = 0
    with_lookup: bool = False
    busy: bool = False  # The machine has slow spells and stalls, at start-up too.
    timing_budget: float = 3.0  # The seconds for timing steps at start-up.


class _Request:
    use_structured_output = False

    def __init__(self, load, number, text, cap, cached):
        rng = random.Random(f"{load.seed} {number}")
        self.request_id = self.req_id = str(number)
        self.num_tokens = load.shared * BLOCK + int(load.prompt * rng.uniform(0.5, 1.5))
        self.prompt, self.num_computed_tokens = self.num_tokens, cached
        self.reply = int(load.reply * rng.uniform(0.5, 1.5))
        self.sampling_params, self.cache_salt = _params(cap, text.predicted), None
        self.shares = load.shared > 0
        self.is_prefill_chunk, self.is_new, self.drafts = False, True, 0
        own = range(1000 * number, 1000 * number + (self.prompt + self.reply) // BLOCK + 2)
        self.blocks = [KVCacheBlock(block) for block in (*range(-load.shared, 0), *own)]
        places = self.reply + 3 * CEILING + 3 + 3 * MAX_DRAFT_TOKENS * load.with_lookup
        self.runs = _runs(rng, self.reply + 3 * CEILING + 3, text.matches, text.accepts)
        self.runs += [0] * (places - len(self.runs))
        self.lookup_runs = _runs(rng, places, text.confident * load.with_lookup, _LOOKUP_ACCEPTS)
        self._is_predicted = text.predicted
        if text.predicted:
            self.lookup_runs = [places] * places
        self._looks_up = load.method == "ngram"
        is_cut = load.device.kind == "cpu" and not self._looks_up
        self._chances = _chances(rng, self.runs, text.accepts) if is_cut else None
        # These are the device's state. The second is how many tokens the method has drafted.
        self.written, self.draft_steps, self.drafter_missed = 0, 0, False

    @property
    def draft(self):
        """Its origin, and how many of its planned draft tokens are real."""
        if self._is_predicted:
            return Draft(Origin(Source.PREDICTION, True, match=CONFIDENT_MATCH), self.drafts)
        if self.lookup_runs[self.written] >= 0:
            match = self._match(self.lookup_runs, CONFIDENT_MATCH)
            return Draft(Origin(Source.LOOKUP, is_confident=True, match=match), self.drafts)
        found = min(self.drafts, self.draft_steps) * (self.runs[self.written] >= 0)
        match = self._match(self.runs, _SHORTEST_NGRAM) if self._looks_up and found else 0
        return Draft(Origin(match=match), found)

    def _match(self, runs, shortest):
        match, place = shortest, self.written - 1
        while match < LONGEST_MATCH and place >= 0 and runs[place] > 0:
            match, place = match + 1, place - 1
        return match

    def chance(self, tokens):
        """What a well calibrated drafter expects of its next so many tokens, all together."""
        return math.prod(self._chances[self.written : self.written + tokens])


def _chances(rng, runs, accepts):
    """Returns a drafter's confidence at each place. It has a beta distribution around `accepts`,
    and is drawn given the outcome, so that the text is the same with it and without."""
    if accepts in (0, 1):
        return [accepts] * len(runs)
    right, wrong = 3 * accepts, 3 * (1 - accepts)
    return [rng.betavariate(right + (run > 0), wrong + (run <= 0)) for run in runs]


def _runs(rng, places, matches, accepts):
    """Returns how many draft tokens would be accepted at each place of a reply, or -1 for no match.

    They go by place, so that every simulation meets the same text.
    """
    runs, run, matching = [], 0, True
    for _ in range(places):
        if rng.random() < 0.05 or not runs:
            matching = rng.random() < matches
        run = run + 1 if matching and rng.random() < accepts else 0
        runs.append(run if matching else -1)
    return runs[::-1]


class _Launched(NamedTuple):
    # The three counts are the draft tokens offered, those found, and the tokens sampled.
    outcomes: list[tuple[_Request, int, int, int, Origin]]
    ready: float
    trimmed: Trimmed | None


@cache
def _params(cap, predicted):
    own = {"num_speculative_tokens": cap, "prediction": pack_prediction([1] * predicted)}
    return SamplingParams(temperature=0, extra_args=own)


def _taken_for(device):
    return patch.dict(os.environ, ASCEND_SPEC_REHEARSAL=str(int(device.kind != "cpu")))


@cache
def _config(method, device, with_lookup):
    spec = tiny_heads.spec(method) | {"num_speculative_tokens": CEILING, "adaptive_length": True}
    spec |= {"with_lookup": True} if with_lookup else {}
    options = {"max_num_seqs": 128, "async_scheduling": device.asynchronous}
    args = EngineArgs(tiny("small-vocabulary"), speculative_config=spec, **options)
    config = args.create_engine_config()
    config.device_config.device_type = device.kind
    config.parallel_config.distributed_executor_backend = device.executor
    return config


class Simulation:
    """Runs a load under the tuner, or at a fixed `length`. At 0 there is no drafter at all."""

    def __init__(self, load, length=None):
        self.load, self.counts = load, Counter()
        self.stalls = {}  # Step -> milliseconds.
        self.lengths = []  # The longest draft of each step in which some request decodes.
        self.drafts = Counter()  # Request -> the draft tokens that it had rows for.
        self.accepted = Counter()  # Request -> those that it accepted.
        self.requests = requests = {}
        with _taken_for(load.device):
            config = _config(load.method, load.device, load.with_lookup)
            self._shapes, self._ceiling = GraphShapes(config), config.num_speculative_tokens
            self.planner = Planner(
                config, current_backend(), BLOCK, lambda name: [requests[name].blocks]
            )
        if length is not None:
            self.planner.fix_length(length)
        self._drafter = (load.drafter or DRAFTERS[load.method]) if length != 0 else None
        self._rng, self._drift, self._numbers = random.Random(load.seed), 0.0, count()
        self.now = self._host = self._device = 0.0  # The first is the scheduler's clock.
        self._queue, self._prefix_cached, self._prefix_missed = deque(), False, False
        if length is None and load.timing_budget:
            self._start_up(batch_lengths(config))

    def _start_up(self, lengths):
        """Times steps with no context to speak of, and without the host's launches of graphs."""
        load, device, planner = self.load, self.load.device, self.planner
        rng, places = random.Random(f"{load.seed} start-up"), count(step=3)
        trials = wanted_trials(planner.tuner.shapes, lengths, planner.longest_by_batch_size)

        def run(trial):
            forward, drafting = trials[trial].shape
            work = device.forward(forward.rows + trial.prefills, 0)
            if drafting.draft_steps:
                first_rows = 1 if load.method == "ngram" else forward.rows
                later = device.draft_step(self._drafter, drafting.requests, 0)
                work += device.draft_step(self._drafter, first_rows, 0)
                work += (drafting.draft_steps - 1) * later
            eager = forward.eager + drafting.eager_steps * self._drafter.launches
            host = eager * device.eager_launches
            work = host + work if device.kind == "cpu" else max(host, work)
            slowness = load.busy * busy_spell(f"{load.seed} start-up", next(places))
            stall = 100 * (rng.random() < _STALLS)
            return (work * math.exp(slowness + rng.gauss(0, _NOISE)) + stall) / 1e3

        planner.tuner.start_from(time_trials(run, trials, load.timing_budget))

    def run(self, to_beat=0.0, **changes):
        """Returns tokens a millisecond, or 0 as soon as that cannot reach `to_beat`.

        The changes hold for requests that arrive from now on.
        """
        load = self.load = replace(self.load, **changes)
        began, tokens, texts, caps = self.now, 0, cycle(load.texts), cycle(load.caps)
        most_tokens = (load.tokens + self._ceiling + 1) * load.requests  # The last step overshoots.
        while tokens < load.tokens * load.requests:
            if to_beat * (self.now - began) > most_tokens:
                return 0.0
            # The first to bring a shared prefix comes alone.
            at_once = 1 if load.shared and not self._prefix_cached else load.requests
            while len(self.requests) < at_once:
                cached = load.shared * BLOCK * self._prefix_cached
                request = _Request(load, next(self._numbers), next(texts), next(caps), cached)
                request.drafter_missed = bool(cached) and self._prefix_missed
                self.requests[request.request_id] = request
            self._drift = _DRIFT * math.sin(math.tau * tokens / load.requests / 600)
            self._drift += load.busy and busy_spell(load.seed, tokens // load.requests)
            self._queue.append(self._execute(self._schedule()))
            if len(self._queue) > load.device.asynchronous:
                tokens += self._deliver(self._queue.popleft())
        return tokens / (self.now - began)

    def _schedule(self):
        output, budget = SchedulerOutput.make_empty(), CHUNK
        output.num_spec_tokens_to_schedule = self._ceiling
        for name, request in self.requests.items():
            if (left := request.prompt - request.num_computed_tokens) <= 0:
                output.num_scheduled_tokens[name] = 1 + request.drafts
                if request.drafts:
                    output.scheduled_spec_decode_tokens[name] = [-1] * request.drafts
            elif budget:
                output.num_scheduled_tokens[name] = min(left, budget)
                budget -= min(left, budget)
                output.scheduled_new_reqs += [request] * request.is_new
                request.is_new = False
        self.planner.plan(output, self.requests, self.now / 1e3).send_with(output)
        return output

    def _deliver(self, launched):
        planner, delivered = self.planner, 0
        self.now = max(self.now, launched.ready)
        for request, offered, found, sampled, origin in launched.outcomes:
            if (name := request.request_id) in self.requests:
                tokens = min(sampled, left := request.prompt + request.reply - request.num_tokens)
                planner.observe(name, offered, found, sampled, tokens, origin)
                request.num_computed_tokens -= offered + 1 - sampled
                request.num_tokens += tokens
                delivered += tokens
                self.accepted[name] += tokens - 1
                if tokens == left:
                    planner.forget(name)
                    del self.requests[name]
        planner.record_step(self.now / 1e3, trimmed=launched.trimmed)
        if not self.load.device.asynchronous:
            self.now = max(self.now, self._device)  # The host reads the draft tokens.
        return delivered

    def _launch(self, host, device, stall=0):
        """Returns when the work ends."""
        pace = math.exp(self._drift + self._rng.gauss(0, _NOISE))
        began = max(self._host, self.now)
        self._host = began + host * pace + stall
        if self.load.device.kind == "cpu":
            self._host += device * pace
        self._device = max(max(self._device, began) + device * pace, self._host)
        if self.load.device.executor == "uni":
            self.now = self._host
        return self._device

    def _execute(self, output):
        device, scheduled, outcomes = self.load.device, output.num_scheduled_tokens, []
        plans, caught_up = self.planner.plans, 0
        for name, start in StepPlan.of(output).catch_up_from.items():
            caught_up += self.requests[name].num_computed_tokens - start
        plan = StepPlan.of(output)
        drafts = {name: self.requests[name].draft for name in output.scheduled_spec_decode_tokens}
        kept = _trimmed(plan, drafts, len(scheduled))
        prefills, decodes, most, kv_len = False, False, 0, 0
        for name, rows in scheduled.items():
            request = self.requests[name]
            prefilling = request.num_computed_tokens < request.prompt
            prefills, decodes = prefills or prefilling, decodes or not prefilling
            request.num_computed_tokens += rows
            kv_len += request.num_computed_tokens
            request.is_prefill_chunk = request.num_computed_tokens < request.prompt
            if request.is_prefill_chunk:
                continue
            offered, (origin, found, *_) = request.drafts, drafts.get(name, (Origin(), 0))
            found = min(found, verified := kept.get(name, offered))
            lookup_run = request.lookup_runs[request.written]
            run = request.runs[request.written] if lookup_run < 0 else lookup_run
            sampled = 1 + min(max(run, 0), found)
            outcomes.append((request, offered, found, sampled, origin))
            assert not (found and origin.source is Source.METHOD and request.drafter_missed)
            request.written, request.drafts = request.written + sampled, plans[name].length
            request.draft_steps = plan.draft_steps
            most = max(most, verified)
            self.drafts[name] += verified
        self.lengths += [most] * decodes
        padded = None if prefills else self._shapes.fit(len(scheduled), most)
        planned = output.scheduled_spec_decode_tokens
        real_rows = sum(scheduled.values()) - sum(len(planned[n]) - kept[n] for n in kept)
        rows = padded.tokens if padded else real_rows
        host = device.graph_launch if padded else device.eager_launches
        stall = self.stalls.get(self.counts["steps"], 100 * (self._rng.random() < _STALLS))
        mean_drafts = sum(kept.get(name, len(planned.get(name, ()))) for name in scheduled)
        mean_drafts /= len(scheduled)
        ready = self._launch(host, device.forward(rows, kv_len, mean_drafts), stall)
        made = 0
        if self._drafter:
            made = self._propose(output, prefills, most, real_rows, kv_len, caught_up)
        self._prefix_cached |= any(request.shares for request, *_ in outcomes)
        self.counts["steps"] += 1
        self.counts["prefills" if prefills else "decodes alone"] += 1
        return _Launched(outcomes, ready, plan.trimming and Trimmed(kept, made))

    def _cut_by_confidence(self, plan, names, wanted):
        """Returns the draft steps that the drafter makes before it stops."""
        requests = [r for name in names if not (r := self.requests[name]).is_prefill_chunk]
        mean, made = self.load.texts[0].accepts, 1
        while made < wanted:
            chances = [c for r in requests if (c := r.chance(made)) >= plan.min_chance]
            if not chances or mean * sum(chances) < plan.min_chance_to_draft:
                break
            made += 1
        for r in requests:
            r.draft_steps = sum(r.chance(n + 1) >= plan.min_chance for n in range(made))
        return made

    def _propose(self, output, prefills, verified, real_rows, kv_len, caught_up):
        """Returns the number of draft steps."""
        device, drafter, plan = self.load.device, self._drafter, StepPlan.of(output)
        scheduled, wanted = output.num_scheduled_tokens, output.num_spec_tokens_to_schedule
        wanted = min(wanted, plan.draft_steps)
        eager_step = drafter.launches * device.eager_launches
        if plan.skips_drafter:
            for name in scheduled:
                self._prefix_missed |= self.requests[name].shares and not self._prefix_cached
                self.requests[name].drafter_missed = True
            return 0
        if plan.catch_up_from:
            self._prefix_missed &= min(plan.catch_up_from.values()) >= self.load.shared * BLOCK
            self.counts.update(caught_up=caught_up)
            chunks = math.ceil(caught_up / CHUNK)
            self._launch(chunks * eager_step, device.draft_step(drafter, max(caught_up, 1), 0))
        for name in plan.catch_up_from:
            self.requests[name].drafter_missed = False
        padded = None if prefills else self._shapes.fit_proposer(len(scheduled), verified, wanted)
        if self.load.method == "ngram":
            draft_steps, rows = min(wanted, 1), 1
        else:
            draft_steps = max(self._shapes.draft_steps(padded, wanted) if padded else wanted, 1)
            rows = padded.tokens if padded else real_rows
            if wanted and (plan.min_chance or plan.min_chance_to_draft):
                draft_steps = self._cut_by_confidence(plan, scheduled, wanted)
        self.counts["draft steps"] += draft_steps
        if draft_steps:
            later = device.draft_step(
                drafter, padded.requests if padded else len(scheduled), kv_len
            )
            work = device.draft_step(drafter, rows, kv_len) + (draft_steps - 1) * later
            host = a_graph = device.graph_launch / 3
            if not padded:
                later_on_graphs = self._shapes.fit(len(scheduled), 0)
                host = eager_step + (draft_steps - 1) * (a_graph if later_on_graphs else eager_step)
            self._launch(host, work)
        return min(draft_steps, wanted)


def _trimmed(plan, drafts, requests):
    """Returns the rows that each request's draft keeps, where the worker trims."""
    if not plan.trimming:
        return {}
    seconds, limits = plan.trimming
    limited = [
        Draft(origin, min(n, limits.get(name, n)) if origin.source is Source.METHOD else n)
        for name, (origin, n, *_) in drafts.items()
    ]
    return dict(zip(drafts, rows_to_keep(limited, requests, plan.chances, seconds), strict=True))


class Comparison(NamedTuple):
    over_best: float  # The tuner's speed, over that of the best fixed length.
    over_plain: float
    best: int
    mean_length: float  # The mean of the tuner's longest draft in a step.


@cache
def fixed_speed(load, length):
    """Returns tokens a millisecond at a fixed length. A load's seed decides the whole run."""
    return Simulation(load, length).run()


def compare(load):
    fixed = {0: fixed_speed(load, 0)}
    for length in draft_lengths(CEILING)[1:]:
        fixed[length] = Simulation(load, length).run(to_beat=max(fixed.values()))
    tuned, best = (simulation := Simulation(load)).run(), max(fixed, key=fixed.get)
    mean = sum(simulation.lengths) / len(simulation.lengths)
    return Comparison(tuned / fixed[best], tuned / fixed[0], best, mean)
