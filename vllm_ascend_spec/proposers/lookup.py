"""What n-gram and suffix share: both search each request's history, and have no weights."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from vllm.utils.math_utils import cdiv

from vllm_ascend_spec.kernels import choice
from vllm_ascend_spec.kernels.rows import count_to
from vllm_ascend_spec.proposers.interface import NO_DRAFT, Proposer, Step


class LookupProposer(Proposer):
    def __init__(self, vllm_config: Any, device: torch.device, req_states: Any) -> None:
        super().__init__(vllm_config, device, req_states)
        self._all_blocks: int = self.n_blocks
        # Upstream's kernels would be compiled anew for each number of blocks.
        self._narrows_search = choice.verifies_with_ours()

    @abstractmethod
    def count_found(self, batch: Any) -> Tensor:
        """[requests]: how many of upstream's drafts come from a match, and are not filler."""

    def dummy_run(self, step: Step) -> None:
        self.n_blocks = self._all_blocks
        nothing = torch.zeros_like(step.num_sampled)
        self.upstream_propose(replace(step, dummy_run=False, num_sampled=nothing))

    def generate_token_ids(self, step: Step) -> Tensor:
        if step.num_speculative_tokens == 0 and self._narrows_search:
            return self.no_drafts(step)
        if self._narrows_search:
            longest = int(step.input_batch.seq_lens_cpu_upper_bound.max()) + 1
            self.n_blocks = min(self._all_blocks, cdiv(longest, self.block_l))
        drafts = self.upstream_propose(step)
        found = count_to(drafts.shape[1], drafts) < self.count_found(step.input_batch)[:, None]
        return drafts.where(found, NO_DRAFT)
