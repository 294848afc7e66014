"""What the draft mixer asks of a source of draft tokens."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor
from vllm.v1.core.sched.output import NewRequestData

from vllm_ascend_spec.speculation.proposer import Step
from vllm_ascend_spec.speculation.protocol import Source, StepPlan

CONFIDENT_MATCH = 6  # A match of so many tokens replaces whatever the method has drafted.


class Candidates(NamedTuple):
    tokens: Tensor  # [requests, max_k], with NO_DRAFT from where a request has no more
    match: Tensor  # [requests, 1]: the tokens that matched before them, or what the match is worth


class DraftSource:
    """Drafts beside the method. The hooks for requests are those of vLLM's speculators."""

    label: Source

    def begin_step(self, plan: StepPlan) -> None:
        """Runs before the step's requests are added or finished."""

    def add_request(self, slot: int, data: NewRequestData) -> None:
        """Gives a slot to a request. The slot may have had another before."""

    def on_requests_finished(self, finished: Iterable[str]) -> None:
        """Runs while the requests still have their slots."""

    def reset_state(self) -> None:
        """Forgets what it has learnt from earlier requests."""

    def candidates(self, step: Step) -> Candidates:
        """Reads only the device's state, so that a graph can hold it."""
        raise NotImplementedError
