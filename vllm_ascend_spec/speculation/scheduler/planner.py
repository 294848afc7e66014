"""Plans each step's drafts, and learns from its outcome.

Its loops run for every request in every step, so they do as little as they can.
"""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from vllm_ascend_spec.logs import logger
from vllm_ascend_spec.speculation.backend import Backend
from vllm_ascend_spec.speculation.config import LengthControl, drafter_context_limit, spec_config
from vllm_ascend_spec.speculation.lookup.predicted_tokens import prediction_of
from vllm_ascend_spec.speculation.protocol import (
    FROM_THE_METHOD,
    Agreement,
    Origin,
    Source,
    StepPlan,
)
from vllm_ascend_spec.speculation.scheduler.cap import request_cap
from vllm_ascend_spec.speculation.scheduler.drafter_cache import DrafterCache
from vllm_ascend_spec.speculation.scheduler.lengths import batch_lengths
from vllm_ascend_spec.speculation.scheduler.report import Reason, Report
from vllm_ascend_spec.speculation.scheduler.stopwatch import Stopwatch
from vllm_ascend_spec.speculation.tuner.acceptance import Acceptance, CopyAcceptance, Overall
from vllm_ascend_spec.speculation.tuner.forecast import Candidate
from vllm_ascend_spec.speculation.tuner.steps import Work
from vllm_ascend_spec.speculation.tuner.tuner import LengthTuner, Outcome

_FEW_REQUESTS, _SURPRISE = 8, 0.5


@dataclass(slots=True)
class RequestPlan(Candidate):
    params: Any = None  # each turn of a streamed input brings its own
    own_cap: int | None = None
    ceilings: tuple[int, int] | None = None  # that the cap was worked out for
    length: int = 0  # for its next step
    reason: Reason = Reason.NOT_WORTHWHILE  # for when that length is 0


@dataclass(slots=True)
class _Step:
    """Kept until its output arrives."""

    work: Work
    decoding: dict[str, Any]  # request -> its planned length, or the Reason that it has none
    sizes: tuple[int, int, int, int]  # that its shape is of
    is_tuned: bool
    passes: int  # the most drafts of the method's own that it verifies
    requests: int = 0  # that were delivered tokens
    tokens: int = 0
    undrafted: list[Reason] = field(default_factory=list)


class Planner:
    def __init__(
        self,
        vllm_config: VllmConfig,
        backend: Backend,
        block_size: int,
        blocks_of: Callable[[str], Sequence[Any]],
    ) -> None:
        """`blocks_of` gives a request's KV blocks in each full-attention group."""
        ours = spec_config(vllm_config)
        self._capabilities = backend.capabilities(vllm_config)
        self._uses_predictions = self._capabilities.no_predictions_reason is None
        self._shapes = backend.step_model(vllm_config)
        self.plans: dict[str, RequestPlan] = {}
        self.stopwatch = Stopwatch(vllm_config)
        self.report = Report(ours.method)
        self.tuner = LengthTuner(
            batch_lengths(vllm_config), self._shapes, self.stopwatch.blurs, self.report.time_step
        )
        self.ceiling = self._max_k = ours.max_k  # An operator may lower the ceiling.
        self.adaptive = self._learns = ours.length_control is LengthControl.TUNED
        self.is_uneven = False  # Whether the last plan gave some request less than the longest.
        self._caps = ours.length_control is not LengthControl.COUNTED
        self._context_limit = drafter_context_limit(vllm_config) if self._caps else None
        self._cache = DrafterCache(block_size, blocks_of) if self._shapes.can_skip_forward else None
        self._in_flight: deque[_Step] = deque()
        self._looks_up, self._passes = ours.with_lookup, 0
        self._rank = vllm_config.parallel_config.data_parallel_rank
        self._followed: int | None = None  # the length, while another rank's tuner leads

    def fix_length(self, k: int | None) -> None:
        """Sets the tuner aside and drafts k tokens a step, or with None goes back to tuning."""
        self.adaptive = self._learns and k is None
        self.ceiling = self._max_k if k is None else k

    def plan(self, output: SchedulerOutput, known: Mapping[str, Request], now: float) -> StepPlan:
        """Chooses each scheduled request's next draft length, and puts the longest in `output`."""
        new = {data.req_id for data in output.scheduled_new_reqs}
        ceilings, limited = (output.num_spec_tokens_to_schedule, self.ceiling), self._context_limit
        requests, plans, ends, decoding, prefilled = [], [], [], {}, 0
        for name, count in output.num_scheduled_tokens.items():
            request = known[name]
            plan = self.plans.get(name) or self.plans.setdefault(name, RequestPlan())
            end = request.num_computed_tokens + count
            if request.is_prefill_chunk or name in new:
                prefilled += count
            else:
                decoding[name] = plan.length or plan.reason
            if plan.params is not request.sampling_params or plan.ceilings != ceilings or limited:
                self._limit(plan, request, ceilings, end)
            requests.append(request)
            plans.append(plan)
            ends.append(end)
        if self._cache:
            self._note_missing(self._cache, requests, plans, new)

        context = sum(ends)
        caps = [plan.cap for plan in plans]
        passes = self._shapes.method_k
        if not self.adaptive:
            lengths = caps
        elif (followed := self._followed) is not None:
            lengths = [min(cap, followed) for cap in caps]
        else:
            self.tuner.traffic.prefills_now = prefilled > 0
            lengths, passes = self.tuner.choose(plans, context), self.tuner.passes
        for plan, length in zip(plans, lengths, strict=True):
            plan.length = length
        wanted = output.num_spec_tokens_to_schedule = max(lengths)
        self.report.draft_length = mean = sum(lengths) / len(lengths)
        self.is_uneven = mean < wanted
        verified_passes, self._passes = self._passes, passes
        skips_drafter, catch_up_from, caught_up = False, {}, 0
        if self._cache:
            own = lengths if passes else [0] * len(lengths)
            skips_drafter = not any(own)
            catch_up_from = self._cache.plan(requests, ends, own, new)
            for name, start in catch_up_from.items():
                caught_up += known[name].num_computed_tokens - start
                self.plans[name].behind = 0

        drafts = output.scheduled_spec_decode_tokens.values()
        most, total = max(map(len, drafts), default=0), sum(map(len, drafts))
        wanted = min(wanted, 1) if output.skip_drafts else wanted  # a drafter still reads the step
        sizes = len(plans), most, total, min(wanted, passes)
        shape = self._shapes.shape(*sizes, prefilled > 0)
        work = Work(shape, context, len(plans), prefilled, caught_up, most if decoding else None)
        is_tuned = self._followed is None
        self._in_flight.append(_Step(work, decoding, sizes, is_tuned, verified_passes))
        self.stopwatch.start(work, now, bool(decoding))
        return StepPlan(
            request_max_k=max(caps),
            draft_steps=passes,
            skips_drafter=skips_drafter,
            catch_up_from=catch_up_from,
            cache_salts={name: known[name].cache_salt for name in new},
        )

    def _limit(self, plan: RequestPlan, request: Any, ceilings: tuple[int, int], end: int) -> None:
        if plan.params is not (params := request.sampling_params):
            plan.params, plan.own_cap = params, self._own_cap(request)
            # Under vLLM's rejection sampler, a seed's tokens depend on the draft lengths.
            seeded = params.seed is not None and params.temperature > 0
            plan.pinned = seeded and not self._capabilities.has_our_kernels
            is_predicted = self._uses_predictions and len(prediction_of(params))
            plan.prediction = Overall() if is_predicted else None
            copies = plan.prediction or self._looks_up
            plan.copies = CopyAcceptance(bool(plan.prediction)) if copies else None
        cap, reason = min(ceilings), Reason.NOT_WORTHWHILE if self.ceiling else Reason.STEERED
        if self._context_limit and (room := self._context_limit - end) <= cap:
            cap, reason = max(room, 0), reason if room > 0 else Reason.DRAFTER_CONTEXT
        if plan.own_cap is not None:
            cap, reason = min(cap, plan.own_cap), reason if plan.own_cap else Reason.OPTED_OUT
        self.tuner.changes += plan.ceilings is not None and cap > plan.cap
        plan.ceilings, plan.cap, plan.reason = ceilings, cap, reason

    def _own_cap(self, request: Any) -> int | None:
        try:
            cap = request_cap(request.sampling_params)
        except ValueError as error:  # only our own device refuses the request
            logger.warning("Ignored in request %s: %s", request.request_id, error)
            return None
        if cap is not None and not self._caps:
            logger.warning_once("A request's cap on drafts is ignored: start-up said why.")
            return None
        return cap

    def _note_missing(
        self, cache: DrafterCache, requests: list[Any], plans: list[RequestPlan], new: set[str]
    ) -> None:
        if new or cache.first_missing:
            for request, plan in zip(requests, plans, strict=True):
                if request.request_id in new:
                    cache.admit(request)
                start = request.num_computed_tokens
                plan.behind = start - cache.first_missing.get(request.request_id, start)

    def observe(
        self,
        name: str,
        offered: int,
        found: int,
        sampled: int,
        delivered: int,
        origin: Origin = FROM_THE_METHOD,
    ) -> int:
        """One request's part of the oldest output. Returns how many of its drafts were real."""
        step, accepted = self._in_flight[0], sampled - 1
        # Padding and filler are no drafts, unless they turn out to be right.
        if (planned := step.decoding.get(name)) is None:
            return accepted
        step.requests += 1
        step.tokens += delivered
        if accepted > found:
            found = accepted
        if isinstance(planned, int):
            if self._shapes.trims:
                offered = planned
            plan = self.plans[name]
            if offered and plan.copies:
                self._observe_copy(plan.copies, offered, accepted, origin)
            offered = min(offered, step.passes) if origin.source is Source.METHOD else 0
            if offered and plan.acceptance.observe(offered, found > 0, accepted):
                # Where rows are cheap, a burst of matches is not worth a decision of its own.
                self.tuner.changes += self._shapes.rows_are_expensive
            planned = Reason.NO_MATCH
        if not found:
            step.undrafted.append(planned)
        return found

    def _observe_copy(self, copies: Acceptance, offered: int, accepted: int, by: Origin) -> None:
        # For some steps after a burst has begun or ended, the best number of passes keeps changing.
        is_news = abs(by.is_confident * copies.recent_offers - copies.recent_matches) > _SURPRISE
        is_news |= copies.observe(offered, by.is_confident, accepted)
        if is_news and (self._shapes.rows_are_expensive or len(self.plans) <= _FEW_REQUESTS):
            self.tuner.changes += 1

    def record_step(self, now: float, agreed: Agreement | None = None) -> None:
        """The oldest step's output came at this time, and has been observed."""
        step, (timed, seconds) = self._in_flight.popleft(), self.stopwatch.stop(now)
        work = step.work
        if agreed:
            self._followed = None if agreed.leader == self._rank else agreed.k
            if agreed.max_prefilled > work.prefilled:  # another rank's prefill slows this one alike
                shape = self._shapes.shape(*step.sizes, True)
                work = work._replace(shape=shape, prefilled=agreed.max_prefilled)
                timed = work if timed is step.work else None
        if self._learns and step.is_tuned and self._followed is None:
            self.tuner.note(Outcome(work, step.requests, step.tokens, timed, seconds))
        if step.requests:
            self.report.count_step(step.requests, step.tokens, step.undrafted)

    def forget(self, request_id: str) -> None:
        if (plan := self.plans.pop(request_id, None)) and plan.prediction:
            self.tuner.changes += len(self.plans) + 1  # the passes may have been cut for its sake
        if self._cache:
            self._cache.forget(request_id)
