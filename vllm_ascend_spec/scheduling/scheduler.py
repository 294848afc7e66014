"""vLLM's schedulers, with a planned draft length and true counts."""

import time
from collections import deque
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.spec_decode.metrics import SpecDecodingStats

from vllm_ascend_spec import device, upstream
from vllm_ascend_spec.cache.drafter import DrafterCache, DrafterPlan
from vllm_ascend_spec.catalog.control import changes_length
from vllm_ascend_spec.catalog.methods import method_of, record_of
from vllm_ascend_spec.logs import logger
from vllm_ascend_spec.scheduling.planner import Planner, StepRecord
from vllm_ascend_spec.scheduling.report import Reason


def steer_speculation(engine: Any, ceiling: int | None) -> tuple[int, int]:
    """Sets the ceiling, if one is given. Returns the engine's number and its ceiling."""
    planner = engine.scheduler.planner
    if ceiling not in (None, planner.ceiling):
        logger.info("The ceiling on drafts goes from %d to %d.", planner.ceiling, ceiling)
        planner.ceiling = ceiling
    return engine.vllm_config.parallel_config.data_parallel_index, planner.ceiling


class SpeculationScheduler(Scheduler):
    def __new__(cls, vllm_config: Any, *args: Any, **kwargs: Any) -> "SpeculationScheduler":
        if vllm_config.scheduler_config.async_scheduling:
            return super().__new__(type(f"Async{cls.__name__}", (cls, AsyncScheduler), {}))
        return super().__new__(cls)

    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(vllm_config, *args, **kwargs)
        self.planner = Planner(vllm_config)
        upstream.add_engine_method(steer_speculation)
        if device.is_active() or changes_length(vllm_config):
            # Given a schedule of lengths, vLLM stops padding new requests to the ceiling.
            self.dynamic_sd_lookup: list[int] = self.dynamic_sd_lookup or (
                [self.num_spec_tokens] * (self.scheduler_config.max_num_seqs + 1)
            )
        self._drafter_cache = DrafterCache(self.block_size) if self._drafter_can_rest() else None
        self._on_cpu = vllm_config.device_config.device_type == "cpu"
        # An executor in this process runs a CPU step to its end as soon as it is scheduled.
        self._inline = self._on_cpu and self.parallel_config.distributed_executor_backend == "uni"
        self._in_flight: deque[StepRecord] = deque()
        self._steps_since_output = 0
        self._step_began = 0.0
        self._last_drafting = (0, 0)  # the drafter's passes, and the tokens that it caught up on
        self._verified: tuple[Any, int] | None = None
        self._scheduled_drafts: dict[str, list[int]] = {}

    def _drafter_can_rest(self) -> bool:
        spec = self.vllm_config.speculative_config
        # A sliding window frees blocks that catching up would write to.
        models = (spec.target_model_config, spec.draft_model_config)
        record = record_of(method_of(spec))
        return (
            device.is_active()
            and bool(record and record.can_rest)
            and not any(model.get_sliding_window() for model in models)
        )

    def _update_after_schedule(self, scheduler_output: Any) -> None:
        if scheduler_output.num_scheduled_tokens:
            if self._inline:  # the caller may have paused since the last step
                self._step_began = time.perf_counter()
            self._plan(scheduler_output)
        super()._update_after_schedule(scheduler_output)
        self._cut_drafts(scheduler_output.num_scheduled_tokens)

    def update_draft_token_ids(self, draft_token_ids: Any) -> None:
        super().update_draft_token_ids(draft_token_ids)
        self._cut_drafts(draft_token_ids.req_ids)

    def _cut_drafts(self, request_ids: Any) -> None:
        for request_id in request_ids:
            if plan := self.planner.plans.get(request_id):
                request = self.requests[request_id]
                request.spec_token_ids = request.spec_token_ids[: plan.length]

    def _plan(self, output: Any) -> None:
        planner, cache = self.planner, self._drafter_cache
        for data in output.scheduled_new_reqs:
            data.cache_salt = self.requests[data.req_id].cache_salt  # for proposers/salts.py
        new = {data.req_id for data in output.scheduled_new_reqs}
        record, ends, lengths = StepRecord(None, 0), {}, []
        for request_id, count in output.num_scheduled_tokens.items():
            request = self.requests[request_id]
            plan, start = planner.admit(request), request.num_computed_tokens
            ends[request_id] = start + count
            lengths.append(len(output.scheduled_spec_decode_tokens.get(request_id, ())))
            if request_id not in new and not request.is_prefill_chunk:
                record.undrafted[request_id] = plan.reason
            if cache:
                plan.behind = start - cache.first_missing.get(request_id, start)
        passes = planner.plan(ends, output.num_spec_tokens_to_schedule)
        output.num_spec_tokens_to_schedule = passes
        output.drafter_plan = self._plan_drafter(cache, ends, new) if cache else DrafterPlan()

        catching_up = output.drafter_plan.catch_up_from
        drafting = passes, sum(planner.plans[request_id].behind for request_id in catching_up)
        if len(record.undrafted) == len(ends) and not output.skip_drafts:
            # An accelerator hands over a step's output before it drafts for the next.
            timed = drafting if self._on_cpu else self._last_drafting
            record.shape = planner.tuner.shape_of(lengths, *timed)
            record.context = sum(ends.values())
        self._last_drafting = drafting
        self._in_flight.append(record)
        self._steps_since_output += 1

    def _plan_drafter(
        self, cache: DrafterCache, ends: dict[str, int], new: set[str]
    ) -> DrafterPlan:
        plans = self.planner.plans
        rests = not any(plans[request_id].length for request_id in ends)
        catch_up_from = {}
        for request_id, end in ends.items():
            request = self.requests[request_id]
            (blocks,) = self.kv_cache_manager.get_blocks(request_id).blocks
            if request_id in new:
                cache.admit(request_id, blocks, request.num_computed_tokens)
            # Drafts still in flight may be rejected; only confirmed tokens are certain.
            start = min(request.num_computed_tokens, request.num_tokens - 1)
            if rests or (request_id in cache.first_missing and not plans[request_id].length):
                cache.skip(request_id, blocks, start, end)
            elif (missing := cache.fill(request_id, blocks, start, end)) is not None:
                catch_up_from[request_id] = missing
        return DrafterPlan(rests, catch_up_from)

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        if not scheduler_output.num_scheduled_tokens:
            return super().update_from_output(scheduler_output, model_runner_output)
        now, record = time.perf_counter(), self._in_flight[0]
        timed = self._in_flight[-1] if self._inline else record
        if not self._inline or self._steps_since_output == 1:
            timed.seconds = now - self._step_began
        self._step_began, self._steps_since_output = now, 0

        self._scheduled_drafts = scheduler_output.scheduled_spec_decode_tokens
        self.planner.report.count_faults(model_runner_output.num_nans_in_logits or {})
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        self._in_flight.popleft().finished = True
        self.planner.settle(record)
        return outputs

    def forget_step_times(self) -> None:
        """For a caller that has paused the engine with steps in flight."""
        for record in self._in_flight:
            record.shape = None
        self._step_began = time.perf_counter()

    def make_spec_decoding_stats(
        self,
        spec_decoding_stats: Any,
        num_draft_tokens: int,
        num_accepted_tokens: int,
        num_verified_tokens: int,
    ) -> Any:
        """Counts later, in the next method, once it is known where the reply stops."""
        if self.collect_stats and spec_decoding_stats is None:
            spec_decoding_stats = SpecDecodingStats.new(self.num_spec_tokens)
        self._verified = (spec_decoding_stats, num_verified_tokens)
        return spec_decoding_stats

    def _update_request_with_output(
        self, request: Any, new_token_ids: list[int], is_stale: bool = False
    ) -> tuple[list[int], bool]:
        sampled, request_id = len(new_token_ids), request.request_id
        delivered, stopped = super()._update_request_with_output(request, new_token_ids, is_stale)
        (stats, reported), self._verified = self._verified or (None, 0), None
        record, offered = self._in_flight[0], len(self._scheduled_drafts.get(request_id, ()))
        # Padding and filler are no drafts, unless they turn out to be right.
        verified = max(reported if request_id in record.undrafted else 0, sampled - 1)
        accepted = len(delivered) - 1
        # Drafts past the end of a reply were neither accepted nor rejected.
        judged = accepted if len(delivered) < sampled else verified
        if verified and stats is not None:
            stats.observe_draft_stats_per_req(judged, accepted, judged)
        if offered and request.spec_decode_metrics is not None:
            _recount(request.spec_decode_metrics, sampled - 1, reported, accepted, judged)
        if request_id in record.undrafted:
            record.tokens += sampled
            if offered:
                self.planner.tuner.observe(self.planner.plans[request_id], offered, sampled - 1)
            reason = None if verified else record.undrafted[request_id] or Reason.NO_MATCH
            self.planner.report.count_step(len(delivered), reason)
        return delivered, stopped

    def _free_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        self.planner.plans.pop(request.request_id, None)
        if self._drafter_cache:
            self._drafter_cache.first_missing.pop(request.request_id, None)
        return super()._free_request(request, *args, **kwargs)

    def make_stats(self, *args: Any, **kwargs: Any) -> Any:
        stats = super().make_stats(*args, **kwargs)
        if stats is not None:
            upstream.attach_report(stats, self.planner.report.drain())
        return stats


class FixedLengthScheduler(SpeculationScheduler):
    """Its name tells the planner and the workers how much to do: see control.py."""


class SteeredScheduler(SpeculationScheduler):
    """Likewise."""


class CountingScheduler(SpeculationScheduler):
    """Likewise."""


def _recount(metrics: Any, counted: int, verified: int, accepted: int, judged: int) -> None:
    """Corrects the step that vLLM has just added to a request's own figures."""
    metrics.histogram[counted] -= 1
    metrics.histogram[accepted] += 1
    metrics.num_verified_tokens += judged - verified
    metrics.num_draft_tokens = metrics.num_verified_tokens
    if metrics.per_step_accepted:
        metrics.per_step_accepted[-1] = accepted
        metrics.per_step_drafted[-1] = metrics.per_step_verified[-1] = judged
