"""Carries our values between processes inside vLLM's objects, which have no field for a plugin.

`SpecConfig` goes from the front end to the engine and the workers, `StepPlan` and `DraftTable` from
the scheduler to the workers, and the parts of `StepReport` back. A request's salt goes into vLLM's
suffix kernels. No other module knows how they travel.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

from vllm.utils.math_utils import next_power_of_2
from vllm.v1.core.sched.output import GrammarOutput
from vllm.v1.outputs import ModelRunnerOutput

if TYPE_CHECKING:
    from numpy import ndarray
    from torch import Tensor
    from vllm.config import SpeculativeConfig
    from vllm.v1.core.sched.output import SchedulerOutput

_ATTRIBUTE = "_ascend_spec"
# A worker learns some values only on the device. They ride in the high bits of two counts that
# vLLM copies back anyway, so that they cost no launch and no wait. These are their lowest bits.
_SOURCE, _CONFIDENT, _MATCH, _METHOD_TOKENS = 2**8, 2**11, 2**12, 2**16  # in the count of drafts
_DROPPED = 2**24  # in the count of NaNs


def attach(carrier: "SpeculativeConfig | SchedulerOutput", value: object) -> None:
    """Adds a value to an object that vLLM pickles with its `__dict__`.

    No declared field would do for the settings. vLLM's own methods refuse `speculator_options`,
    and vllm-ascend refuses an unknown key in `additional_config` and overwrites `scheduler_cls`.
    """
    vars(carrier)[_ATTRIBUTE] = value


def attached(carrier: "SpeculativeConfig | SchedulerOutput") -> Any:
    """Returns the value that was attached, or None."""
    return vars(carrier).get(_ATTRIBUTE)


def pack_origins(
    source: "Tensor", is_confident: "Tensor", method_tokens: "Tensor", match: "Tensor"
) -> "Tensor":
    """Returns what `add_origins` takes. It is 0 where all the arguments are."""
    packed = source * _SOURCE + is_confident * _CONFIDENT + method_tokens * _METHOD_TOKENS
    return packed + pack_match(match)


def pack_match(match: "Tensor") -> "Tensor":
    """Returns the origins of a lookup method's own draft tokens. `match` must be below 16."""
    return match * _MATCH


def unpack_origin(packed: int) -> tuple[int, bool, int, int]:
    """Returns what `pack_origins` was given."""
    source, match = packed % _CONFIDENT // _SOURCE, packed % _METHOD_TOKENS // _MATCH
    return source, bool(packed & _CONFIDENT), packed // _METHOD_TOKENS, match


def add_origins(num_drafted: "Tensor", origins: "Tensor") -> "Tensor":
    return num_drafted + origins


def take_origins(output: ModelRunnerOutput) -> dict[str, tuple[int, bool, int, int]]:
    """Restores vLLM's counts of draft tokens. Returns what `pack_origins` was given, by request."""
    counts = output.num_drafted_tokens_per_req
    if not counts or max(counts) < _SOURCE:
        return {}
    output.num_drafted_tokens_per_req = [count % _SOURCE for count in counts]
    return {
        request: unpack_origin(count)
        for request, count in zip(output.req_ids, counts, strict=True)
        if count >= _SOURCE
    }


def add_dropped_tokens(num_nans: "Tensor", num_dropped: "Tensor") -> "Tensor":
    return num_nans.clamp(max=_DROPPED - 1) + num_dropped * _DROPPED


def take_dropped_tokens(output: ModelRunnerOutput) -> int:
    """Restores vLLM's counts of NaNs. Returns the number of draft tokens that were dropped."""
    counts = output.num_nans_in_logits
    if not counts or max(counts.values()) < _DROPPED:
        return 0
    output.num_nans_in_logits = {request: count % _DROPPED for request, count in counts.items()}
    return sum(count // _DROPPED for count in counts.values())


class SaltMarks:
    """Marks token ids with a salt's number, so that tokens under different salts never match.

    The suffix kernels of vLLM and of vllm-ascend take no salt, and a guest cannot replace them.
    They only compare, hash and copy int32 ids, so the number rides in an id's spare high bits.
    """

    def __init__(self, vocab_size: int) -> None:
        self._stride = next_power_of_2(vocab_size)
        self.max_number = 2**31 // self._stride - 1  # Salts are numbered from 1 to this.

    def of(self, numbers: "ndarray") -> "ndarray":
        """Returns the mark of each salt's number. This runs on the host, to save a launch."""
        return numbers * self._stride

    @contextmanager
    def applied(self, tokens: "Tensor", places: "Tensor", marks: "Tensor") -> Iterator[None]:
        """Marks `tokens[places]` in place, and takes the marks off afterwards."""
        marks = marks.int()
        tokens.index_add_(0, places, marks)
        yield
        tokens.index_add_(0, places, -marks)

    def unmark(self, tokens: "Tensor") -> "Tensor":
        """Returns the ids of tokens that may be marked. None of them may be negative."""
        return tokens & (self._stride - 1)

    def unmark_drafts(self, drafts: "Tensor") -> "Tensor":
        """Like `unmark`, but a missing draft token stays negative."""
        return drafts.where(drafts < 0, self.unmark(drafts))


@dataclass(slots=True)
class _OutputWithRemarks(ModelRunnerOutput):
    """vLLM's class has slots, so nothing can be attached to it."""

    agreement: Any = None
    trimmed: Any = None


def with_remarks(output: ModelRunnerOutput, **remarks: object) -> ModelRunnerOutput:
    """Returns a copy of `output` that also has an `agreement`, or how it was `trimmed`."""
    values = {field.name: getattr(output, field.name) for field in fields(output)}
    return _OutputWithRemarks(**values | remarks)


def remarks_in(output: ModelRunnerOutput) -> tuple[Any, Any]:
    if isinstance(output, _OutputWithRemarks):
        return output.agreement, output.trimmed
    return None, None


@dataclass(slots=True)
class _MasksWithTable(GrammarOutput):
    """This class of vLLM's has slots too."""

    draft_table: Any = None


def with_draft_table(masks: GrammarOutput, table: object) -> GrammarOutput:
    values = {field.name: getattr(masks, field.name) for field in fields(masks)}
    return _MasksWithTable(**values, draft_table=table)


def draft_table_in(masks: GrammarOutput | None) -> Any:
    return masks.draft_table if isinstance(masks, _MasksWithTable) else None
