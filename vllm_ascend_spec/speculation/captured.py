"""A proposer whose drafting the runner may capture, with all its forward passes in one graph."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.worker.gpu.input_batch import InputBatch

from vllm_ascend_spec.speculation.proposer import Proposer, Step


@dataclass(slots=True, kw_only=True)
class CapturedBatch(InputBatch):
    """The padded batch that a proposer is given while its graph is captured."""

    slots: Tensor  # [requests]: `idx_mapping` with -1 for padding, which has slot 0 there


class DraftingGraphs(Protocol):
    def replay_drafting(self, step: Step) -> Tensor | None:
        """Returns the draft tokens, or None if this step has no graph for them."""


class CapturedProposer(Proposer):
    """A replay runs none of the Python in `generate_token_ids`. So that may read only the device's
    state and the batch's size, and whatever else the host knows goes through the two hooks."""

    checks_draft_tokens = False  # Our own methods draft only tokens of the vocabulary.
    vllm_config: VllmConfig
    _graphs: DraftingGraphs | None = None

    @property
    def takes_graphs(self) -> bool:
        return not self.vllm_config.speculative_config.enforce_eager

    def use_graphs(self, graphs: DraftingGraphs) -> None:
        self._graphs = graphs

    def skips(self, step: Step) -> bool:
        """Tells whether the step needs no work at all."""
        return step.num_speculative_tokens == 0

    def catch_up(self, step: Step) -> None:
        """Does any eager work that this step's draft tokens depend on."""

    def draft_eagerly(self, step: Step) -> Tensor:
        return super()._padded_drafts(step)

    def _padded_drafts(self, step: Step) -> Tensor:
        if step.dummy_run or not step.input_batch.num_reqs or self.skips(step):
            return self.draft_eagerly(step)
        self.catch_up(step)
        replayed = self._graphs.replay_drafting(step) if self._graphs else None
        return self.draft_eagerly(step) if replayed is None else replayed
