"""What the planner keeps for each request: its sources of draft tokens, and its cap on them."""

from dataclasses import dataclass

from vllm.config import VllmConfig
from vllm.sampling_params import SamplingParams
from vllm.v1.request import Request

from vllm_ascend_spec.logs import logger
from vllm_ascend_spec.speculation.backend import Capabilities
from vllm_ascend_spec.speculation.config import LengthControl, drafter_context_limit, spec_config
from vllm_ascend_spec.speculation.lookup.predicted_tokens import prediction_of
from vllm_ascend_spec.speculation.scheduler.cap import is_seeded, request_cap
from vllm_ascend_spec.speculation.scheduler.report import Reason
from vllm_ascend_spec.speculation.tuner.acceptance import LookupAcceptance, PooledAcceptance
from vllm_ascend_spec.speculation.tuner.forecast import Candidate
from vllm_ascend_spec.speculation.tuner.sources import Source
from vllm_ascend_spec.speculation.tuner.tuner import LengthTuner


@dataclass(slots=True)
class RequestPlan(Candidate):
    """What the planner keeps for a request, beside what the tuner does."""

    params: SamplingParams | None = None  # Each turn of a streamed input brings its own.
    has_grammar: bool = False  # Its grammar drafts for it.
    own_cap: int | None = None  # The cap that the request itself has set.
    ceilings: tuple[int, int] | None = None  # vLLM's and ours, when `cap` was worked out.
    unsteered_cap: int = 0  # Its cap, had no operator lowered the ceiling.
    length: int = 0  # The draft length of its next step.
    method_length: int = 0  # The method may make so many of those tokens.
    reason: Reason = Reason.NOT_WORTHWHILE  # The reason to report if that length is 0.


class RequestTerms:
    """Fills in the part of a `RequestPlan` that follows from the request and the settings."""

    def __init__(
        self, vllm_config: VllmConfig, capabilities: Capabilities, tuner: LengthTuner
    ) -> None:
        self._config = spec_config(vllm_config)
        self._capabilities = capabilities
        self._tuner = tuner
        self._applies_caps = self._config.length_control is not LengthControl.COUNTED
        self.context_limit = drafter_context_limit(vllm_config) if self._applies_caps else None

    def update(
        self,
        plan: RequestPlan,
        request: Request,
        ceilings: tuple[int, int],
        kv_length: int,
        is_steered_off: bool,
    ) -> None:
        """Works out the request's cap, and the reason to report if it gets no draft tokens."""
        if plan.params is not request.sampling_params:
            self._read_params(plan, request)
        cap = min(ceilings[0], self._tuner.shapes.method_k) if plan.pinned else ceilings[0]
        reason = Reason.STEERED if is_steered_off else Reason.NOT_WORTHWHILE
        if self.context_limit and (room := self.context_limit - kv_length) <= cap:
            cap = max(room, 0)
            reason = reason if room > 0 else Reason.DRAFTER_CONTEXT
        if plan.own_cap is not None:
            cap = min(cap, plan.own_cap)
            reason = reason if plan.own_cap else Reason.OPTED_OUT
        plan.unsteered_cap = cap
        cap = min(cap, ceilings[1])
        # A lower cap applies at once, but a higher one is used only after a decision.
        self._tuner.changes += plan.ceilings is not None and cap > plan.cap
        plan.ceilings = ceilings
        plan.cap = cap
        plan.reason = reason

    def _read_params(self, plan: RequestPlan, request: Request) -> None:
        plan.params, plan.own_cap = request.sampling_params, self._own_cap(request)
        plan.pinned = is_seeded(plan.params) and not self._capabilities.has_our_kernels
        sources = self._sources_of(request, plan.pinned)
        plan.has_grammar = Source.GRAMMAR in sources
        # These two come with the request, so other requests' matches say nothing of theirs.
        own = min(sources & {Source.PREDICTION, Source.GRAMMAR}, default=None)
        plan.prediction = PooledAcceptance(self._tuner.records.rates_of(own)) if own else None
        plan.lookup = LookupAcceptance(bool(own)) if sources else None

    def _sources_of(self, request: Request, is_pinned: bool) -> set[Source]:
        """Returns the sources that may draft for a request beside the method."""
        mixes = self._capabilities.no_predictions_reason is None
        # A seeded reply that depends on the drafts must stay what the platform makes of it.
        follows_grammar = self._config.grammar_drafts and not is_pinned
        serves = {
            Source.LOOKUP: self._config.with_lookup,
            Source.PREDICTION: mixes and len(prediction_of(request.sampling_params)),
            Source.GRAMMAR: mixes and follows_grammar and request.use_structured_output,
            Source.CORPUS: self._config.corpus is not None,
        }
        return {source for source, does in serves.items() if does}

    def _own_cap(self, request: Request) -> int | None:
        try:
            cap = request_cap(request.sampling_params)
        except ValueError as error:  # Only our own device refuses such a request.
            logger.warning("Ignored in request %s: %s", request.request_id, error)
            return None
        if cap is not None and not self._applies_caps:
            logger.warning_once("A request's cap on drafts is ignored: start-up said why.")
            return None
        return cap
