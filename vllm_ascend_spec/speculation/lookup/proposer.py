"""The base of n-gram and suffix decoding, which search a request's history and have no weights."""

from abc import abstractmethod
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.utils.math_utils import cdiv
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.states import RequestState

from vllm_ascend_spec.speculation.captured import CapturedProposer
from vllm_ascend_spec.speculation.lookup.matching import best_scores
from vllm_ascend_spec.speculation.proposer import NO_DRAFT, Step
from vllm_ascend_spec.speculation.tensors import count_to, put_where
from vllm_ascend_spec.speculation.tuner.sources import LONGEST_MATCH

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.spec_decode.ngram.speculator import NgramGPUSpeculator
    from vllm.v1.worker.gpu.spec_decode.suffix.speculator import SuffixSpeculator


def best_matches(speculator: "NgramGPUSpeculator | SuffixSpeculator", batch: InputBatch) -> Tensor:
    """Returns [requests] of each request's best match in its own history, after drafting.

    A match's length and position are packed into one integer, as vLLM's kernels leave them. A guest
    calls this on vLLM's own speculators too.
    """
    by_upstream = not (isinstance(speculator, LookupProposer) and speculator._narrows_search)
    return best_scores(speculator.scratch[: batch.num_reqs], speculator.n_blocks, by_upstream)


class LookupProposer(CapturedProposer):
    """Runs one of vLLM's lookup speculators, and replaces its filler tokens with NO_DRAFT."""

    meets_other_ranks = False

    def __init__(
        self, vllm_config: VllmConfig, device: torch.device, req_states: RequestState
    ) -> None:
        super().__init__(vllm_config, device, req_states)
        self._all_blocks: int = self.n_blocks
        # Our kernels search only the blocks of the history that the batch has filled. vLLM's would
        # be compiled anew for each number of blocks.
        self._narrows_search = self.capabilities.has_our_kernels
        # [slots]: the match behind each request's draft tokens, for the tuner and the draft mixer.
        self.matches: Tensor | None = None
        if self.capabilities.has_our_kernels:
            self.matches = torch.zeros(req_states.max_num_reqs, dtype=torch.int32, device=device)

    @abstractmethod
    def count_found(self, batch: InputBatch) -> Tensor:
        """Returns [requests] of how many of vLLM's draft tokens are from a match, not filler."""

    @abstractmethod
    def match_sizes(self, batch: InputBatch) -> Tensor:
        """Returns [requests] of how many tokens matched, after drafting."""

    def reaches_the_end(self, batch: InputBatch, found: Tensor) -> Tensor:
        """Returns [requests, 1] of whether the `found` tokens end the request's own history."""
        return found > 0

    def blocks_in_use(self, batch: InputBatch) -> int:
        """Returns how many blocks the longest history may fill. During a capture, the bound is the
        graph's KV length."""
        longest = int(batch.seq_lens_cpu_upper_bound.max()) + 1
        return min(self._all_blocks, cdiv(longest, self.block_l))

    def dummy_run(self, step: Step) -> None:
        self.n_blocks = self._all_blocks
        # vLLM's dummy run launches no kernel, so this is a real run in which nothing was sampled.
        none_sampled = torch.zeros_like(step.num_sampled)
        self.upstream_propose(replace(step, dummy_run=False, num_sampled=none_sampled))

    def generate_token_ids(self, step: Step) -> Tensor:
        if step.num_speculative_tokens == 0 and self._narrows_search:
            return self.no_drafts(step)
        if self._narrows_search:
            self.n_blocks = self.blocks_in_use(step.input_batch)
        drafts = self.upstream_propose(step)
        found = self.count_found(step.input_batch).long()[:, None]
        if self.matches is not None:
            sizes = self.match_sizes(step.input_batch).clamp(max=LONGEST_MATCH)
            put_where(self.matches, step.input_batch.idx_mapping, sizes, step.num_sampled > 0)
        places = count_to(drafts.shape[1], drafts)
        # vLLM's draft tokens stop at the end of the history. A match that runs up to there is text
        # that repeats, so its tokens are cycled to fill the draft.
        repeats = self.reaches_the_end(step.input_batch, found)
        drafts = drafts.gather(1, places % found.clamp(min=1))
        return drafts.where((places < found) | repeats, NO_DRAFT)
