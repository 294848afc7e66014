"""vLLM's schedulers, with a planned draft length and exact counts of draft tokens.

The counts leave out padding, and tokens past the end of a reply.
"""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from vllm.config import VllmConfig
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.metrics.stats import RequestSpecDecodeMetrics
from vllm.v1.spec_decode.metrics import SpecDecodingStats

from vllm_ascend_spec import upstream
from vllm_ascend_spec.logs import logger
from vllm_ascend_spec.speculation.backend import current_backend
from vllm_ascend_spec.speculation.config import LengthControl, changes_length, length_control
from vllm_ascend_spec.speculation.grammar.follower import GrammarFollower
from vllm_ascend_spec.speculation.lookup.predicted_tokens import prediction_of
from vllm_ascend_spec.speculation.protocol import StepReport
from vllm_ascend_spec.speculation.scheduler.joiners import Joiners
from vllm_ascend_spec.speculation.scheduler.planner import Planner
from vllm_ascend_spec.speculation.scheduler.request_counts import (
    PredictionCounts,
    recount_last_step,
)
from vllm_ascend_spec.speculation.tuner.sources import FROM_THE_METHOD, Source
from vllm_ascend_spec.upstream import carriers

if TYPE_CHECKING:
    from vllm.v1.core.kv_cache_utils import KVCacheBlock
    from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
    from vllm.v1.core.sched.scheduler import Scheduler as _SchedulerBase
    from vllm.v1.engine import EngineCoreOutputs
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.metrics.stats import SchedulerStats
    from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
    from vllm.v1.request import Request
else:
    _SchedulerBase = object


def steer_speculation(engine: "EngineCore", ceiling: int | None) -> tuple[int, int]:
    """Sets the ceiling, if one is given. Returns the engine's data-parallel index and its ceiling.

    This becomes a method of `EngineCore`, which the steering route calls by name.
    """
    planner = engine.scheduler.planner
    # A probe at start-up may have fixed the length, which the front end does not know.
    is_fixed = length_control(engine.vllm_config) is LengthControl.COUNTED
    if ceiling not in (None, planner.ceiling) and not is_fixed:
        logger.info("The ceiling on drafts goes from %d to %d.", planner.ceiling, ceiling)
        planner.steer(ceiling)
    return engine.vllm_config.parallel_config.data_parallel_index, planner.ceiling


def _may_end_in_flight(request: "Request") -> bool:
    """Tells whether accepted draft tokens would bring a request to its `max_tokens`."""
    in_flight = request.num_output_placeholders
    return in_flight > 1 and request.num_output_tokens + in_flight >= request.max_tokens


@dataclass
class _Prediction:
    request: "Request"
    counts: PredictionCounts = field(default_factory=PredictionCounts)


class SpeculationMixin(_SchedulerBase):
    """What we add to any subclass of vLLM's `Scheduler`."""

    def __init__(self, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        super().__init__(vllm_config, *args, **kwargs)
        backend = current_backend()
        capabilities = backend.capabilities(vllm_config)
        self.planner = Planner(vllm_config, backend, self.block_size, self._blocks_of)
        upstream.add_engine_method(steer_speculation)
        if capabilities.pads_uneven_batches:
            # Our graphs pad a batch themselves. Given a schedule of lengths, vLLM stops padding a
            # new request to the ceiling.
            self.dynamic_sd_lookup: list[int] | None = self.dynamic_sd_lookup or (
                [self.num_spec_tokens] * (self.scheduler_config.max_num_seqs + 1)
            )
        evens_out = self.dynamic_sd_lookup is None and changes_length(vllm_config)
        evens_out &= not capabilities.workers_set_length
        self._joiners = Joiners(self.planner, self.requests) if evens_out else None
        self._predicts = capabilities.no_predictions_reason is None
        self._grammars = GrammarFollower(
            vllm_config,
            self.structured_output_manager,
            self.planner.report.count_unfollowed_grammar,
        )
        self._predicted: dict[str, _Prediction] = {}
        # The rest describe the output that `update_from_output` is reading.
        self._report = StepReport({}, 0, 0, None)
        self._arrived: float | None = None  # It is None once the step has been recorded.
        # The step's statistics, and the verified draft tokens of the request that is being read.
        self._verified: tuple[SpecDecodingStats | None, int] | None = None
        self._scheduled_drafts: dict[str, list[int]] = {}
        # The length to which the workers cut those drafts, where data-parallel ranks agree on one.
        self._cut_to: int | None = None

    def _blocks_of(self, request_id: str) -> list[Sequence["KVCacheBlock"]]:
        """Returns the request's KV blocks in each full-attention group."""
        groups = self.kv_cache_config.kv_cache_groups
        both = zip(groups, self.kv_cache_manager.get_blocks(request_id).blocks, strict=True)
        return [blocks for group, blocks in both if not group.sliding_window_reach]

    def _update_after_schedule(self, scheduler_output: "SchedulerOutput") -> None:
        if self._joiners:
            self._joiners.even_out(scheduler_output)
        for data in scheduler_output.scheduled_new_reqs:
            request = self.requests[data.req_id]
            if self._predicts and len(prediction_of(request.sampling_params)):
                if request.spec_decode_metrics is None:
                    request.spec_decode_metrics = RequestSpecDecodeMetrics.new(self.num_spec_tokens)
                self._predicted.setdefault(data.req_id, _Prediction(request))
        if scheduler_output.num_scheduled_tokens:
            plan = self.planner.plan(scheduler_output, self.requests, time.perf_counter())
            if plan.vote and self._leaves_a_draft_out(scheduler_output):
                plan = replace(plan, vote=plan.vote._replace(sits_out=True))
            plan.send_with(scheduler_output)
        super()._update_after_schedule(scheduler_output)
        if self.planner.is_uneven:
            self._cut_drafts(scheduler_output.num_scheduled_tokens)

    def _update_waiting_for_remote_kv(self, request: "Request") -> None:
        # What has arrived is not yet hashed, unlike a prefix that this node had in its own cache.
        groups = self._blocks_of(request.request_id)
        self.planner.note_received(b.block_id for g in groups for b in g if b.block_hash is None)
        super()._update_waiting_for_remote_kv(request)

    def should_schedule(self) -> bool:
        """Waits for the step in flight if it may end every reply, where a needless step after it
        would hold up its output. This is one of the CPU's short cuts, like trimming."""
        trims = self.planner.tuner.shapes.trims_missing_rows
        if trims and self.planner.stopwatch.is_inline and self.running and not self.waiting:
            return not all(map(_may_end_in_flight, self.running)) and super().should_schedule()
        return super().should_schedule()

    def _leaves_a_draft_out(self, output: "SchedulerOutput") -> bool:
        """Tells whether a request that is not in this step has a draft for a later one."""
        batch = output.num_scheduled_tokens
        return len(self.running) > len(batch) and any(
            not (request.is_prefill_chunk or self._needs_no_more_steps(request))
            for request in self.running
            if request.request_id not in batch
        )

    def update_draft_token_ids(self, draft_token_ids: "DraftTokenIds") -> None:
        super().update_draft_token_ids(draft_token_ids)
        self._cut_drafts(draft_token_ids.req_ids)

    def _cut_drafts(self, request_ids: Iterable[str]) -> None:
        """Cuts each request's draft to its own length. The worker drafts the longest for all."""
        for request_id in request_ids:
            if plan := self.planner.plans.get(request_id):
                request = self.requests[request_id]
                request.spec_token_ids = request.spec_token_ids[: self.planner.room_for(plan)]

    def get_grammar_bitmask(self, scheduler_output: "SchedulerOutput") -> "GrammarOutput | None":
        """Adds the table from which the workers take the next drafts of requests with a grammar."""
        masks = super().get_grammar_bitmask(scheduler_output)
        plans = self.planner.plans
        if masks is None:
            return None
        # A request that has just finished has no plan, though a KV connector may still hold it.
        names = [name for name in masks.structured_output_request_ids if name in plans]
        if served := [self.requests[name] for name in names if plans[name].has_grammar]:
            wanted = {name for name in names if self.planner.room_for(plans[name])}
            drafts = scheduler_output.scheduled_spec_decode_tokens
            table = self._grammars.table(served, wanted, drafts, masks)
            return carriers.with_draft_table(masks, table)
        return masks

    def update_from_output(
        self, scheduler_output: "SchedulerOutput", model_runner_output: "ModelRunnerOutput"
    ) -> dict[int, "EngineCoreOutputs"]:
        if not scheduler_output.num_scheduled_tokens:
            return super().update_from_output(scheduler_output, model_runner_output)
        self._arrived = time.perf_counter()
        self._report = StepReport.take_from(model_runner_output)
        self._scheduled_drafts = scheduler_output.scheduled_spec_decode_tokens
        self._cut_to = self.planner.observe_agreement(self._report.agreement)
        self.planner.report.count_faults(self._report)
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        self._record_step()
        if self._predicted:
            self._report_predictions(outputs)
        return outputs

    def _report_predictions(self, outputs: dict[int, "EngineCoreOutputs"]) -> None:
        """Sends a prediction's counts with the reply's last output. The engine does not know when a
        stop string ends a reply, so every output of a request that has one carries them."""
        for output in (output for client in outputs.values() for output in client.outputs):
            prediction = self._predicted.get(output.request_id)
            if prediction and (output.finished or prediction.request.sampling_params.stop):
                output.spec_decode_metrics = upstream.with_prediction_counts(
                    prediction.request.spec_decode_metrics, prediction.counts
                )
        self._predicted = {n: p for n, p in self._predicted.items() if not p.request.is_finished()}

    def _record_step(self) -> None:
        if self._arrived is not None:
            self.planner.record_step(self._arrived, self._report.agreement, self._report.trimmed)
            self._arrived = None

    def forget_step_times(self) -> None:
        """Leaves the steps in flight untimed, for a caller that has paused the engine."""
        self.planner.stopwatch.forget()

    def make_spec_decoding_stats(
        self,
        spec_decoding_stats: SpecDecodingStats | None,
        num_draft_tokens: int,
        num_accepted_tokens: int,
        num_verified_tokens: int,
    ) -> SpecDecodingStats | None:
        """Leaves the counting to `_update_request_with_output`, which knows where a reply stops."""
        if self.collect_stats and spec_decoding_stats is None:
            spec_decoding_stats = SpecDecodingStats.new(self.num_spec_tokens)
        self._verified = (spec_decoding_stats, num_verified_tokens)
        return spec_decoding_stats

    def _update_request_with_output(
        self, request: "Request", new_token_ids: list[int], is_stale: bool = False
    ) -> tuple[list[int], bool]:
        sampled = len(new_token_ids)  # vLLM cuts this list where the reply stops.
        request_id = request.request_id
        delivered, stopped = super()._update_request_with_output(request, new_token_ids, is_stale)
        stats, reported = self._verified or (None, 0)
        self._verified = None
        offered = len(self._scheduled_drafts.get(request_id, ()))
        origin = self._report.origins.get(request_id, FROM_THE_METHOD)
        rows, found = offered, reported
        if self._cut_to is not None:
            rows, found = min(offered, self._cut_to), min(reported, self._cut_to)
        if self._report.trimmed:  # vLLM reports no counts if every draft of the step was cut.
            found = min(found, self._report.trimmed.rows.get(request_id, found))
        verified = self.planner.observe(request_id, rows, found, sampled, len(delivered), origin)
        accepted = len(delivered) - 1
        # Draft tokens past the end of a reply were neither accepted nor rejected.
        judged = accepted if len(delivered) < sampled else verified
        if verified and stats is not None:
            stats.observe_draft_stats_per_req(judged, accepted, judged)
            self.planner.report.count_drafts(origin, judged, accepted)
        if prediction := self._predicted.get(request_id):
            was_predicted = origin.source is Source.PREDICTION
            prediction.counts = prediction.counts.after_step(accepted, judged, was_predicted)
        if offered and request.spec_decode_metrics is not None:
            recount_last_step(request.spec_decode_metrics, sampled - 1, reported, accepted, judged)
        return delivered, stopped

    def _free_request(self, request: "Request", *args: Any, **kwargs: Any) -> Any:
        self.planner.forget(request.request_id)
        self._grammars.forget(request.request_id)
        return super()._free_request(request, *args, **kwargs)

    def make_stats(self, *args: Any, **kwargs: Any) -> "SchedulerStats | None":
        # vLLM calls this at the end of `update_from_output`, and that step must be in the counts.
        self._record_step()
        stats = super().make_stats(*args, **kwargs)
        if stats is not None:
            upstream.attach_report(stats, self.planner.report.drain())
        return stats


class SpeculationScheduler(SpeculationMixin, Scheduler):
    pass


class AsyncSpeculationScheduler(SpeculationScheduler, AsyncScheduler):
    pass
