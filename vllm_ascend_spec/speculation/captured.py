"""A proposer whose drafting the runner may capture, all passes in one graph."""

from typing import Any

from torch import Tensor

from vllm_ascend_spec.speculation.proposer import Proposer, Step


class CapturedProposer(Proposer):
    """A replay runs none of `generate_token_ids`' Python, so that may read only the device's state
    and the batch's size. What else the host knows goes through the two hooks."""

    graphs: Any = None  # the runner's, once it has captured them

    @property
    def takes_graphs(self) -> bool:
        return not self.vllm_config.speculative_config.enforce_eager

    def rests(self, step: Step) -> bool:
        """Whether the step needs no work at all."""
        return step.num_speculative_tokens == 0

    def catch_up(self, step: Step) -> None:
        """Eager work that this step's drafts depend on."""

    def draft_eagerly(self, step: Step) -> Tensor:
        return super()._padded_drafts(step)

    def _padded_drafts(self, step: Step) -> Tensor:
        if step.dummy_run or not step.input_batch.num_reqs or self.rests(step):
            return self.draft_eagerly(step)
        self.catch_up(step)
        if graph := self.graphs and self.graphs.graph_of_drafts(step.num_speculative_tokens):
            return self.graphs.draft(graph, step)
        return self.draft_eagerly(step)
