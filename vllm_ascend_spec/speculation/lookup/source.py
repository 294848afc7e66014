"""What the draft mixer asks of a source of draft tokens."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.worker.gpu.input_batch import InputBatch

from vllm_ascend_spec.speculation.proposer import Step
from vllm_ascend_spec.speculation.protocol import StepPlan
from vllm_ascend_spec.speculation.tuner.sources import Source


class Candidates(NamedTuple):
    tokens: Tensor  # [requests, max_k], with NO_DRAFT from where a request has no more
    # [requests, 1]: the tokens that matched before them. A source that does not match text gives
    # CONFIDENT_MATCH where it is sure, and from 1 up to that where it is not.
    match: Tensor


class DraftSource:
    """Drafts beside the method. The hooks for requests are those of vLLM's speculators.

    A step that it `serves` calls `select_work` on the host, and then `prepare` and `candidates`. On
    our own device those two are a graph of the source's own, which other steps do not replay.
    """

    label: Source
    # The most that `select_work` returns, if that is not the number of requests.
    max_work: int | None = None
    scans_histories = False  # If so, it gets a graph for each batch size and each width.

    @property
    def is_idle(self) -> bool:
        """Whether no slot has anything from this source, so that the mixer can stand aside."""
        return False

    def begin_step(self, plan: StepPlan) -> None:
        """Runs before the step's requests are added or finished."""

    def add_request(self, slot: int, data: NewRequestData) -> None:
        """Gives a slot to a request. The slot may have had another before."""

    def on_requests_finished(self, finished: Iterable[str]) -> None:
        """Runs while the requests still have their slots."""

    def reset_state(self) -> None:
        """Forgets what it has learnt from earlier requests."""

    def serves(self, batch: InputBatch) -> bool:
        """Tells from the host's state whether any of these requests may get tokens from it."""
        return True

    def select_work(self, batch: InputBatch) -> int:
        """Uploads what the step needs, and returns the amount of work, which picks the graph."""
        return batch.num_reqs

    def prepare(self, work: int) -> None:
        """Does at least so much work for `candidates`. It too reads only the device's state."""

    def candidates(self, step: Step) -> Candidates:
        """Reads only the device's state, so that a graph can hold it."""
        raise NotImplementedError
