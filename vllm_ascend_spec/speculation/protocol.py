"""What the scheduler tells the workers about a step, and what it hears back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from vllm.v1.outputs import ModelRunnerOutput

from vllm_ascend_spec.speculation.tuner.sources import Chances, Origin, Source
from vllm_ascend_spec.speculation.tuner.trimming import Trimming
from vllm_ascend_spec.upstream import carriers

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput


class LengthVote(NamedTuple):
    """One data-parallel rank's step, as its host knows it. The defaults are an idle rank's."""

    requests: int = 0
    verified: int = 0  # The longest draft that this step verifies.
    prefilled: int = 0  # Prompt tokens.
    k: int = 0  # The draft length that its tuner wants for the next step.
    request_max_k: int = 0  # The longest draft that any of its requests would take.
    # The rest bind the leader. They are for ranks that must all verify the same length.
    min_k: int = 0  # A seeded request needs this length.
    max_k: int = 2**31 - 1  # An operator has steered the ceiling to this.
    # A request is not in this step, and will come back with the draft that it has.
    sits_out: bool = False


@dataclass(frozen=True)
class StepPlan:
    """What vLLM's `SchedulerOutput` has no field for. The draft length itself is in its
    `num_spec_tokens_to_schedule`.

    The defaults hold for a step that our scheduler has not planned, such as one of warm-up.
    """

    # The longest draft that any request of the batch would take. Data-parallel ranks vote by it.
    request_max_k: int | None = None
    # The rank's vote, where the workers cut each step's drafts to the length that was agreed.
    vote: LengthVote | None = None
    # The most tokens that the method drafts itself, where a lookup or a prediction may draft more.
    draft_steps: int | None = None
    # A drafter keeps a token only while the chance that it and all before it are accepted is at
    # least this. It is 0 wherever a missing token's row costs as much as a real one's.
    min_chance: float = 0.0
    # Where reading the device is free, a drafter makes a further draft step only if the chances
    # that it expects of that step's tokens add up to this.
    min_chance_to_draft: float = 0.0
    # The record by which the draft mixer ranks its sources. None stands for the first guesses.
    chances: Chances | None = None
    # It is set where the workers cut the rows of draft tokens that are missing or unlikely.
    trimming: Trimming | None = None
    # A draft model skips its forward pass while no request wants its tokens.
    skips_drafter: bool = False
    # Request -> the first token that the draft model has missed and must now read. The order
    # matters: a later request may read blocks that an earlier one fills.
    catch_up_from: Mapping[str, int] = field(default_factory=dict)
    # New request -> its `cache_salt`, which vLLM does not send to the workers.
    cache_salts: Mapping[str, str | None] = field(default_factory=dict)
    # Request -> the place of a cached prefix's recurrent state. The first are copied to the
    # request's slot before the forward pass, and the second from its slot afterwards.
    states_to_restore: Mapping[str, int] = field(default_factory=dict)
    states_to_keep: Mapping[str, int] = field(default_factory=dict)

    def send_with(self, output: "SchedulerOutput") -> None:
        carriers.attach(output, self)

    @staticmethod
    def of(output: "SchedulerOutput") -> "StepPlan":
        return carriers.attached(output) or UNPLANNED


UNPLANNED = StepPlan()


def origin_from(parts: tuple[int, bool, int, int]) -> Origin:
    return Origin(Source(parts[0]), *parts[1:])


class Trimmed(NamedTuple):
    """What is left of a step that the workers have trimmed."""

    rows: Mapping[str, int]  # Request -> the draft tokens that it verified, if it had any room.
    draft_steps: int  # A drafter then made so many, which may be fewer than planned. Otherwise, 0.


class Agreement(NamedTuple):
    """What data-parallel ranks that share experts have agreed for one step."""

    leader: int = 0  # The rank whose tuner the others follow.
    k: int = 0  # The length of the next drafts.
    max_requests: int = 0  # Every rank's graph must hold so many requests,
    max_verified: int = 0  # with so many draft tokens each.
    max_prefilled: int = 0  # Prompt tokens. If any rank has some, all ranks run eagerly.


@dataclass(frozen=True)
class StepReport:
    """What a worker says of a step, beside vLLM's `ModelRunnerOutput`."""

    origins: Mapping[str, Origin]  # A request that is not listed had the method's draft tokens.
    unusable_rows: int  # Requests with a row of logits that has no finite maximum.
    dropped_tokens: int  # Draft tokens that were dropped for being outside the vocabulary.
    agreement: Agreement | None
    trimmed: Trimmed | None = None

    @classmethod
    def take_from(cls, output: ModelRunnerOutput) -> "StepReport":
        """Leaves `output` as vLLM expects it, so this must run before vLLM reads it."""
        origins = {
            request: origin_from(parts) for request, parts in carriers.take_origins(output).items()
        }
        dropped_tokens = carriers.take_dropped_tokens(output)
        unusable_rows = sum(map(bool, (output.num_nans_in_logits or {}).values()))
        return cls(origins, unusable_rows, dropped_tokens, *carriers.remarks_in(output))
