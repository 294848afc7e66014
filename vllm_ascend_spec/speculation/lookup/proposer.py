"""What n-gram and suffix share: both search each request's history, and have no weights."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from vllm.utils.math_utils import cdiv

from vllm_ascend_spec.speculation.captured import CapturedProposer
from vllm_ascend_spec.speculation.lookup.matching import best_scores
from vllm_ascend_spec.speculation.proposer import NO_DRAFT, Step
from vllm_ascend_spec.speculation.tensors import count_to


def best_matches(speculator: Any, batch: Any) -> Tensor:
    """[requests]: each one's best match in its own history, as upstream packs it.

    A guest asks this of upstream's own speculators too.
    """
    by_upstream = not (isinstance(speculator, LookupProposer) and speculator._narrows_search)
    return best_scores(speculator.scratch[: batch.num_reqs], speculator.n_blocks, by_upstream)


class LookupProposer(CapturedProposer):
    meets_other_ranks = False

    def __init__(self, vllm_config: Any, device: torch.device, req_states: Any) -> None:
        super().__init__(vllm_config, device, req_states)
        self._all_blocks: int = self.n_blocks
        # Upstream's kernels would be compiled anew for each number of blocks.
        self._narrows_search = self.capabilities.has_our_kernels

    @abstractmethod
    def count_found(self, batch: Any) -> Tensor:
        """[requests]: how many of upstream's drafts come from a match, and are not filler."""

    def reaches_the_end(self, batch: Any, found: Tensor) -> Tensor:
        """[requests, 1]: whether those drafts are the last tokens of the request's own history."""
        return found > 0

    def dummy_run(self, step: Step) -> None:
        self.n_blocks = self._all_blocks
        nothing = torch.zeros_like(step.num_sampled)
        self.upstream_propose(replace(step, dummy_run=False, num_sampled=nothing))

    def generate_token_ids(self, step: Step) -> Tensor:
        if step.num_speculative_tokens == 0 and self._narrows_search:
            return self.no_drafts(step)
        if self._narrows_search:  # under capture, the bound is the graph's width
            longest = int(step.input_batch.seq_lens_cpu_upper_bound.max()) + 1
            self.n_blocks = min(self._all_blocks, cdiv(longest, self.block_l))
        drafts = self.upstream_propose(step)
        found = self.count_found(step.input_batch).long()[:, None]
        places = count_to(drafts.shape[1], drafts)
        # Upstream's drafts stop at the end of the history. Text that repeats goes round again.
        repeats = self.reaches_the_end(step.input_batch, found)
        drafts = drafts.gather(1, places % found.clamp(min=1))
        return drafts.where((places < found) | repeats, NO_DRAFT)
