"""Plans each step's draft lengths, and learns from its outcome.

The scheduler calls `plan` when it has scheduled a step. When that step's output arrives, it calls
`observe` for each request and then `record_step`. Several steps may be in flight at once.

The loops here run for every request in every step, so they do as little as they can.
"""

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from vllm_ascend_spec.speculation.backend import Backend
from vllm_ascend_spec.speculation.config import LengthControl, spec_config
from vllm_ascend_spec.speculation.protocol import (
    Agreement,
    LengthVote,
    StepPlan,
    Trimmed,
)
from vllm_ascend_spec.speculation.scheduler.drafter_cache import BlocksOf, DrafterCache
from vllm_ascend_spec.speculation.scheduler.lengths import batch_lengths, longest_by_batch_size
from vllm_ascend_spec.speculation.scheduler.report import Reason, Report
from vllm_ascend_spec.speculation.scheduler.request_plans import RequestPlan, RequestTerms
from vllm_ascend_spec.speculation.scheduler.stopwatch import Stopwatch
from vllm_ascend_spec.speculation.tuner.acceptance import (
    Acceptance,
)
from vllm_ascend_spec.speculation.tuner.prices import NO_PRICES
from vllm_ascend_spec.speculation.tuner.sources import FROM_THE_METHOD, Origin, Source
from vllm_ascend_spec.speculation.tuner.steps import Work, stopped_after
from vllm_ascend_spec.speculation.tuner.trimming import Trimming
from vllm_ascend_spec.speculation.tuner.tuner import LengthTuner, Outcome

# In a batch this small, a change in one request's confident matches is worth a decision.
_FEW_REQUESTS = 8
# A step is news if its confident match, or the lack of one, is so far from the recent count.
_SURPRISE = 0.5


@dataclass(slots=True)
class _Step:
    """A step in flight, which is kept until its output arrives."""

    work: Work
    decoding: dict[str, int | Reason]  # Request -> its planned length, or why it has none.
    sizes: tuple[int, int, int, int]  # The first arguments of `StepModel.shape`.
    is_tuned: bool  # It was not planned by following another rank's tuner.
    method_limits: dict[str, int]  # `Trimming` explains this.
    # Where the workers set the length: what this step was expected to verify, and then to draft.
    expected: tuple[int, int]
    # `observe` fills in the rest: the requests that decoded, their tokens, and their reasons.
    requests: int = 0
    tokens: int = 0
    copied: int = 0  # `Outcome` explains this.
    undrafted: list[Reason] = field(default_factory=list)


def _joins_as_a_decode(request: Request) -> bool:
    """Tells whether only a new request's last token is left to compute, as on a decode node. It
    then runs in a decode graph."""
    return 0 < request.num_computed_tokens == request.num_tokens - 1


class Planner:
    def __init__(
        self,
        vllm_config: VllmConfig,
        backend: Backend,
        block_size: int,
        blocks_of: BlocksOf,
    ) -> None:
        ours = spec_config(vllm_config)
        self._capabilities = backend.capabilities(vllm_config)
        self._shapes = backend.step_model(vllm_config)
        self.plans: dict[str, RequestPlan] = {}
        self.stopwatch = Stopwatch(vllm_config)
        self.report = Report(ours.method)
        self.tuner = LengthTuner(
            batch_lengths(vllm_config),
            self._shapes,
            self.stopwatch.steps_overlap,
            self.report.time_step,
        )
        self.tuner.start_from(ours.timings)
        self.ceiling = self._max_k = ours.max_k  # An operator may lower the ceiling.
        self._lengths = batch_lengths(vllm_config)
        self._longest_allowed = ours.max_k  # The ceiling, or the next length that has graphs.
        self.longest_by_batch_size = longest_by_batch_size(vllm_config, self._capabilities.max_rows)
        self.adaptive = self._learns = ours.length_control is LengthControl.TUNED
        self.last_k = ours.method_k  # The longest draft of the last plan.
        self.is_uneven = False  # Whether the last plan gave some request less room than the step.
        self._workers_set_length = self._capabilities.workers_set_length
        self._terms = RequestTerms(vllm_config, self._capabilities, self.tuner)
        self._drafter_cache = (
            DrafterCache(block_size, blocks_of) if self._shapes.can_skip_forward else None
        )
        transfer = vllm_config.kv_transfer_config
        self._sends_kv_cache = transfer is not None and transfer.is_kv_producer
        # Where rows are cheap, or the workers cut them, a burst of matches needs no decision.
        self._bursts_are_news = (
            self._shapes.rows_are_expensive and not self._shapes.trims_missing_rows
        )
        self._in_flight: deque[_Step] = deque()
        self._rank = vllm_config.parallel_config.data_parallel_rank
        self._leader_k: int | None = None  # It is set while another rank's tuner leads.

    def fix_length(self, k: int | None) -> None:
        """Sets the tuner aside and drafts k tokens a step, or with None goes back to tuning."""
        self.adaptive = self._learns and k is None
        self.ceiling = self._longest_allowed = self._max_k if k is None else k

    def forget_acceptance(self) -> None:
        """Drops what was learnt of acceptance, also of the requests that are still running."""
        self.tuner.forget_acceptance()
        for plan in self.plans.values():
            plan.acceptance = Acceptance()
            plan.params = None  # Its other sources are then set up anew.

    def steer(self, ceiling: int) -> None:
        """Sets the ceiling. Where only some lengths have graphs, drafts keep to those."""
        self.ceiling = self._longest_allowed = ceiling
        if self._shapes.keeps_even:
            self._longest_allowed = max((k for k in self._lengths if k <= ceiling), default=ceiling)

    def plan(self, output: SchedulerOutput, known: Mapping[str, Request], now: float) -> StepPlan:
        """Chooses each scheduled request's next draft length, and puts the longest in `output`,
        or in a vote where the workers set the length."""
        new = {data.req_id for data in output.scheduled_new_reqs}
        fitting = self.longest_by_batch_size[len(output.num_scheduled_tokens)]
        ceilings = (min(output.num_spec_tokens_to_schedule, fitting), self._longest_allowed)
        limited = self._terms.context_limit  # Under such a limit, a cap may change at every step.
        requests, plans, ends = [], [], []  # An end is the request's KV length after this step.
        decoding: dict[str, int | Reason] = {}
        method_limits: dict[str, int] = {}
        prefilled = 0
        for req_id, count in output.num_scheduled_tokens.items():
            request = known[req_id]
            plan = self.plans.get(req_id) or self.plans.setdefault(req_id, RequestPlan())
            end = request.num_computed_tokens + count
            if req_id in new:
                prefilled += 0 if _joins_as_a_decode(request) else count
            elif request.is_prefill_chunk:
                prefilled += count
            else:
                decoding[req_id] = plan.length or plan.reason
                if plan.method_length < plan.length:
                    method_limits[req_id] = plan.method_length
            if plan.params is not request.sampling_params or plan.ceilings != ceilings or limited:
                self._terms.update(plan, request, ceilings, end, is_steered_off=not self.ceiling)
            requests.append(request)
            plans.append(plan)
            ends.append(end)
        if self._drafter_cache:
            self._count_missed_tokens(self._drafter_cache, requests, plans, new)

        context = sum(ends)
        caps = [plan.cap for plan in plans]
        draft_steps = self._shapes.method_k
        prices = NO_PRICES
        if not self.adaptive:
            lengths = caps
        elif (leader_k := self._leader_k) is not None:
            lengths = [min(cap, leader_k) for cap in caps]
        else:
            self.tuner.traffic.prefills_now = prefilled > 0
            lengths = self.tuner.choose(plans, context)
            draft_steps, prices = self.tuner.draft_steps, self.tuner.prices()
        for plan, length in zip(plans, lengths, strict=True):
            plan.length = length
            plan.method_length = length if length < draft_steps else draft_steps
        if prices.copy_room:
            # A copy's room costs nothing, because the worker cuts the rows that it does not need.
            draft_steps = max(plan.method_length for plan in plans)
            for plan in plans:
                plan.length = min(plan.cap, prices.copy_room) if plan.lookup else plan.length
            lengths = [plan.length for plan in plans]
        next_k = max(lengths)
        last_k, self.last_k = self.last_k, next_k
        mean = sum(lengths) / len(lengths)
        if not prices.copy_room:
            self.report.draft_length = mean
        verified = list(map(len, output.scheduled_spec_decode_tokens.values()))
        vote = None
        if self._workers_set_length:
            vote = self._vote(plans, prefilled)
            verified = [min(length, last_k) for length in verified]
            self.is_uneven = min(plan.unsteered_cap for plan in plans) < ceilings[0]
        else:
            output.num_spec_tokens_to_schedule = next_k
            self.is_uneven = mean < next_k

        skips_drafter = False
        catch_up_from: dict[str, int] = {}
        caught_up = 0
        if self._drafter_cache:
            needs_drafter = [
                plan.method_length > 0 or self._is_to_be_sent(request)
                for request, plan in zip(requests, plans, strict=True)
            ]
            skips_drafter = not any(needs_drafter)
            catch_up_from = self._drafter_cache.plan(requests, ends, needs_drafter, new)
            for req_id, start in catch_up_from.items():
                caught_up += known[req_id].num_computed_tokens - start
                self.plans[req_id].missed_tokens = 0

        longest, total = max(verified, default=0), sum(verified)
        # Where vLLM skips drafting, a drafter still reads the step's tokens in one pass.
        next_k = min(next_k, 1) if output.skip_drafts else next_k
        sizes = len(plans), longest, total, min(next_k, draft_steps)
        shape = self._shapes.shape(*sizes, prefilled > 0)
        work = Work(shape, context, len(plans), prefilled, caught_up, longest if decoding else None)
        is_tuned = self._leader_k is None
        expected = (last_k, self.last_k)
        self._in_flight.append(_Step(work, decoding, sizes, is_tuned, method_limits, expected))
        self.stopwatch.start(now, bool(decoding))
        trims = self._shapes.trims_missing_rows
        return StepPlan(
            request_max_k=max(caps),
            vote=vote,
            draft_steps=draft_steps,
            min_chance=prices.min_chance,
            min_chance_to_draft=prices.min_chance_to_draft,
            chances=prices.chances,
            trimming=Trimming(prices.of_rows, method_limits) if trims else None,
            skips_drafter=skips_drafter,
            catch_up_from=catch_up_from,
            cache_salts={req_id: known[req_id].cache_salt for req_id in new},
        )

    def room_for(self, plan: RequestPlan) -> int:
        """Returns for how many of a request's draft tokens the next step is to have rows."""
        return plan.unsteered_cap if self._workers_set_length else plan.length

    def _vote(self, plans: list[RequestPlan], prefilled: int) -> LengthVote:
        # Steering reaches the ranks in different steps, so it too must go through their vote.
        return LengthVote(
            requests=len(plans),
            prefilled=prefilled,
            k=self.last_k,
            request_max_k=max(plan.cap for plan in plans),
            min_k=max((plan.cap for plan in plans if plan.pinned), default=0),
            max_k=self._longest_allowed,
        )

    def _is_to_be_sent(self, request: Request) -> bool:
        """Tells whether a connector may send the KV cache that this step computes. The decode node
        could not know if the drafter's part were missing, and would draft from nothing."""
        return self._sends_kv_cache and request.num_computed_tokens < request.num_prompt_tokens

    def note_received(self, block_ids: Iterable[int]) -> None:
        """Records that these blocks came from a prefill node, with the drafter's KV cache."""
        if self._drafter_cache:
            self._drafter_cache.mark_complete(block_ids)

    def _count_missed_tokens(
        self, cache: DrafterCache, requests: list[Request], plans: list[RequestPlan], new: set[str]
    ) -> None:
        """Sets each request's `missed_tokens`, by which the tuner prices a KV catch-up."""
        if new or cache.first_missing:
            for request, plan in zip(requests, plans, strict=True):
                if request.request_id in new:
                    cache.admit(request)
                start = request.num_computed_tokens
                plan.missed_tokens = start - cache.first_missing.get(request.request_id, start)

    def observe_agreement(self, agreed: Agreement | None) -> int | None:
        """Takes in what the ranks agreed for the oldest step, before its output is observed.

        Returns the length to which the workers cut that step's drafts, or None if they cut none.
        """
        if agreed is None or not self._workers_set_length:
            return None
        step, verified = self._in_flight[0], agreed.max_verified
        # The time of a step with another shape than the planned one would mislead the tuner.
        step.is_tuned &= step.expected == (verified, agreed.k)
        if verified != step.expected[0]:
            for req_id in step.decoding.keys() & self.plans.keys():
                plan = self.plans[req_id]
                step.decoding[req_id] = min(verified, plan.unsteered_cap) or plan.reason
        return verified

    def observe(
        self,
        req_id: str,
        offered: int,
        found: int,
        sampled: int,
        delivered: int,
        origin: Origin = FROM_THE_METHOD,
    ) -> int:
        """Takes in one request's part of the oldest step's output. Returns how many real draft
        tokens it had.

        The step had rows for `offered` draft tokens, of which the worker says that `found` were
        real. It `sampled` tokens, of which `delivered` came before the end of the reply.
        """
        step = self._in_flight[0]
        accepted = sampled - 1
        # Padding and filler are not draft tokens, unless they turn out to be right.
        if (planned := step.decoding.get(req_id)) is None:
            return accepted
        step.requests += 1
        step.tokens += delivered
        plan = self.plans[req_id]
        plan.steps_since_copy = 0 if origin.is_confident and accepted else plan.steps_since_copy + 1
        if origin.source is not Source.METHOD:
            step.copied += delivered - 1
        if accepted > found:
            found = accepted
        if isinstance(planned, int):
            if found and self._learns:
                self.tuner.records.observe(origin, found, accepted)
            if offered and plan.lookup:
                is_copied = origin.is_confident and found > 0
                # A copy that was cut short has not been rejected.
                rows = found if self._shapes.trims_missing_rows else offered
                self._observe_lookup(plan.lookup, rows, accepted, is_copied)
            offered = min(offered, step.method_limits.get(req_id, offered))
            offered *= origin.source is Source.METHOD
            if offered and plan.acceptance.observe(offered, found > 0, accepted):
                self.tuner.changes += self._bursts_are_news
            planned = Reason.NO_MATCH
        if not found:
            step.undrafted.append(planned)
        return found

    def _observe_lookup(
        self, lookup: Acceptance, offered: int, accepted: int, is_copied: bool
    ) -> None:
        # The best number of draft steps keeps changing for a while after a burst begins or ends.
        is_news = abs(is_copied * lookup.recent_offers - lookup.recent_matches) > _SURPRISE
        is_news |= lookup.observe(offered, is_copied, accepted)
        if is_news and (self._shapes.rows_are_expensive or len(self.plans) <= _FEW_REQUESTS):
            self.tuner.changes += 1

    def record_step(
        self, now: float, agreed: Agreement | None = None, trimmed: Trimmed | None = None
    ) -> None:
        """Closes the oldest step, whose output came at `now` and has been observed."""
        step = self._in_flight.popleft()
        seconds = self.stopwatch.stop(now)
        work, sizes = step.work, step.sizes
        if trimmed:
            rows = trimmed.rows.values()
            sizes = sizes[0], max(rows, default=0), sum(rows), sizes[3]
            shape = self._shapes.shape(*sizes, work.prefilled > 0)
            shape = stopped_after(shape, trimmed.draft_steps)
            if self.adaptive:  # The room that was offered says nothing here.
                self.report.draft_length = sizes[2] / sizes[0]
            work = work._replace(shape=shape, longest=work.longest and sizes[1])
        if agreed:
            self._leader_k = None if agreed.leader == self._rank else agreed.k
            # Another rank's prefill slows this rank just as much.
            if agreed.max_prefilled > work.prefilled:
                shape = self._shapes.shape(*sizes, True)
                work = work._replace(shape=shape, prefilled=agreed.max_prefilled)
        if self._learns and step.is_tuned and self._leader_k is None:
            self.tuner.note(Outcome(work, step.requests, step.tokens, seconds, step.copied))
        if step.requests:
            self.report.count_step(step.requests, step.tokens, step.undrafted)

    def forget(self, request_id: str) -> None:
        if plan := self.plans.pop(request_id, None):
            self.tuner.retire(plan)
            if plan.prediction:
                # The draft steps may have been cut for its sake, so this forces a decision.
                self.tuner.changes += len(self.plans) + 1
        if self._drafter_cache:
            self._drafter_cache.forget(request_id)
