"""Plans each step's drafts, and learns from its outcome."""

from dataclasses import dataclass, field
from typing import Any

from vllm_ascend_spec import device
from vllm_ascend_spec.catalog.control import Control, control_of
from vllm_ascend_spec.catalog.methods import method_of
from vllm_ascend_spec.graphs.lengths import batch_lengths
from vllm_ascend_spec.kernels.choice import verifies_with_ours
from vllm_ascend_spec.logs import logger
from vllm_ascend_spec.scheduling.cap import request_cap
from vllm_ascend_spec.scheduling.costs import Shape
from vllm_ascend_spec.scheduling.report import Reason, Report
from vllm_ascend_spec.scheduling.tuner import Candidate, LengthTuner


@dataclass
class RequestPlan(Candidate):
    params: Any = None  # each turn of a streamed input brings its own
    own_cap: int | None = None
    length: int = 0  # for its next step
    reason: Reason | None = None  # if that length is 0


@dataclass
class StepRecord:
    """A scheduled step, kept until its output arrives."""

    shape: Shape | None  # None unless it only decodes, so that its time means something
    context: int
    undrafted: dict[str, Reason | None] = field(default_factory=dict)  # for those that decode
    tokens: int = 0
    seconds: float | None = None
    finished: bool = False


class Planner:
    def __init__(self, vllm_config: Any) -> None:
        spec = vllm_config.speculative_config
        self.plans: dict[str, RequestPlan] = {}
        # Another platform's step outside its graphs is too slow to be worth trying.
        graphed = vllm_config.compilation_config.cudagraph_mode.has_full_cudagraphs()
        self.tuner = LengthTuner(
            batch_lengths(vllm_config), keeps_even=graphed and not device.is_active()
        )
        self.report = Report(method_of(spec))
        self.ceiling: int = spec.num_speculative_tokens  # an operator may lower it
        self.adaptive = self._learns = control_of(vllm_config) is Control.TUNES
        self._caps = control_of(vllm_config) is not Control.COUNTS
        self._context_limit = self._caps and getattr(spec.speculator_config, "context_limit", None)

    def admit(self, request: Any) -> RequestPlan:
        if (plan := self.plans.get(request.request_id)) is None:
            plan = self.plans[request.request_id] = RequestPlan()
        if plan.params is not (params := request.sampling_params):
            plan.params, plan.own_cap = params, self._own_cap(request)
            # Under vLLM's rejection sampler, a seed's tokens depend on the draft lengths.
            seeded = params.seed is not None and params.temperature > 0
            plan.pinned = seeded and not verifies_with_ours()
        return plan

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

    def plan(self, ends: dict[str, int], ceiling: int) -> int:
        """Sets the next length of each request, given where its scheduled tokens end.

        Returns how many drafts the proposer has to make.
        """
        plans = [self.plans[request_id] for request_id in ends]
        for plan, end in zip(plans, ends.values(), strict=True):
            limits = {Reason.NOT_WORTHWHILE: ceiling, Reason.STEERED: self.ceiling}
            if self._context_limit:
                limits[Reason.DRAFTER_CONTEXT] = max(self._context_limit - end, 0)
            if plan.own_cap is not None:
                limits[Reason.OPTED_OUT] = plan.own_cap
            plan.cap = min(limits.values())
            forbidding = [reason for reason, limit in limits.items() if limit == 0]
            plan.reason = forbidding[-1] if forbidding else Reason.NOT_WORTHWHILE
        lengths = [plan.cap for plan in plans]
        if self.adaptive:
            lengths = self.tuner.choose(list(plans), sum(ends.values()))
        for plan, length in zip(plans, lengths, strict=True):
            plan.length = length
            plan.reason = None if length else plan.reason
        self.report.draft_length = sum(lengths) / len(lengths)
        return max(lengths)

    def settle(self, record: StepRecord) -> None:
        """Learns from a step once both its time and its tokens are known."""
        if not self._learns or record.shape is None or not record.seconds or not record.finished:
            return
        costs, requests = self.tuner.costs, record.shape.requests
        costs.record(record.shape, record.context, record.seconds)
        if self.adaptive:  # a fixed length never measures a plain step
            # Both from the fit, so that a pause of the machine is not blamed on speculation.
            taken, plain = (
                float(costs.predict(shape, record.context)[0])
                for shape in (record.shape, Shape(requests, 0, 0, False))
            )
            self.report.time_step(taken, plain * record.tokens / requests)
