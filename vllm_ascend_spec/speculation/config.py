"""The speculative settings, as every process reads them once they have been resolved."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Protocol, runtime_checkable

from vllm.config import SpeculativeConfig, VllmConfig

from vllm_ascend_spec.speculation.catalog import EXTRACT_HIDDEN_STATES, Record, method_of, record_of
from vllm_ascend_spec.speculation.corpus.index import Corpus
from vllm_ascend_spec.speculation.tuner.steps import Timing
from vllm_ascend_spec.upstream import carriers


class LengthControl(Enum):
    """How much say our scheduler has over the draft length."""

    TUNED = auto()  # The tuner chooses it, step by step.
    STEERED = auto()  # Like FIXED, with graphs for any lower ceiling that an operator may set.
    FIXED = auto()  # It is the ceiling, unless a request asks for less.
    COUNTED = auto()  # Our scheduler plans what vLLM's would, and only adds the metrics.


@dataclass(frozen=True)
class SpecConfig:
    method: str
    # The most tokens that the method itself drafts in a step: the user's `num_speculative_tokens`.
    method_k: int
    # The most draft tokens that a step verifies: vLLM's `num_speculative_tokens`. It exceeds
    # `method_k` only if `outdrafts_the_drafter`.
    max_k: int
    with_lookup: bool = False
    grammar_drafts: bool = True  # A request's grammar drafts for it.
    share_replies: bool = False  # Requests with no `cache_salt` draft from each other's replies.
    draft_vocabulary: tuple[int, ...] | None = field(default=None, repr=False)
    corpus: Corpus | None = None
    length_control: LengthControl | None = None  # It is None where the scheduler is not ours.
    fixed_length_reason: str | None = None  # It says why the control is COUNTED.
    # vLLM's `cudagraph_capture_sizes`, before we added those of other lengths.
    platform_capture_sizes: tuple[int, ...] = field(default=(), repr=False)
    timings: tuple[Timing, ...] = field(default=(), repr=False)  # The engine adds them at start-up.
    users_worker_extension: str = (
        ""  # The `--worker-extension-cls` whose place a guest's has taken.
    )

    @classmethod
    def from_vllm(cls, spec: SpeculativeConfig) -> "SpecConfig":
        """Returns the settings that vLLM knows of, with none of our own."""
        k = spec.num_speculative_tokens
        return cls(method_of(spec), method_k=k, max_k=k)

    @property
    def record(self) -> Record | None:
        """The method's record, or None for a method of another package."""
        return record_of(self.method)

    @property
    def searches_text(self) -> bool:
        """Whether a lookup or a corpus offers draft tokens to every request, beside the method."""
        return self.with_lookup or self.corpus is not None

    @property
    def outdrafts_the_drafter(self) -> bool:
        """Whether such a search goes beside a drafter, and so may raise the ceiling."""
        has_drafter = self.record is not None and self.record.has_weights
        return self.with_lookup or (self.corpus is not None and has_drafter)

    def store_in(self, spec: SpeculativeConfig) -> None:
        carriers.attach(spec, self)

    def describe_length(self) -> str:
        if self.method == EXTRACT_HIDDEN_STATES:
            return "no draft tokens"
        bound = "up to" if self.length_control is LengthControl.TUNED else "exactly"
        length = f"{bound} {self.max_k} draft tokens a step"
        if self.outdrafts_the_drafter:
            length += f" by lookup, or {self.method_k} by the drafter"
        if self.corpus:
            length += f", with a corpus ({self.corpus.describe()})"
        if self.fixed_length_reason:
            length += f", with no tuning and no per-request cap: {self.fixed_length_reason}"
        return length


@runtime_checkable
class HasContextLimit(Protocol):
    """The `SpeculatorConfig` of each of our methods with weights. vLLM's own have no such limit."""

    @property
    def context_limit(self) -> int | None: ...


def spec_config(vllm_config: VllmConfig) -> SpecConfig:
    """Returns the settings of an engine that speculates."""
    spec = vllm_config.speculative_config
    return carriers.attached(spec) or SpecConfig.from_vllm(spec)


def length_control(vllm_config: VllmConfig) -> LengthControl | None:
    """Returns None if speculation is off, or if the scheduler is not ours."""
    if vllm_config.speculative_config is None:
        return None
    return spec_config(vllm_config).length_control


def changes_length(vllm_config: VllmConfig) -> bool:
    """Tells whether a whole batch's draft length may change, so that each length needs graphs."""
    return length_control(vllm_config) in (LengthControl.TUNED, LengthControl.STEERED)


def drafter_context_limit(vllm_config: VllmConfig) -> int | None:
    """Returns the longest request that gets draft tokens, if that is under the server's limit."""
    speculator = vllm_config.speculative_config.speculator_config
    return speculator.context_limit if isinstance(speculator, HasContextLimit) else None


def reason_for_no_drafter(vllm_config: VllmConfig) -> str | None:
    """Returns why there is no drafter that a lookup could go beside, or None if there is one."""
    spec = vllm_config.speculative_config
    if spec is None:
        return "speculation is off"
    if spec.draft_model_config is spec.target_model_config:
        return f"the method {method_of(spec)!r} has no drafter to put a lookup beside"
    return None
