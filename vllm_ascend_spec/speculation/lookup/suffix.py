"""Suffix decoding: the longest match in a request's history or in earlier replies."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from vllm.v1.worker.gpu.spec_decode.suffix.speculator import SuffixSpeculator

from vllm_ascend_spec.ascend.ops import choice
from vllm_ascend_spec.ascend.ops.fallbacks.corpus import longest_reply
from vllm_ascend_spec.speculation.catalog import Method
from vllm_ascend_spec.speculation.lookup.predicted_tokens import looks_up_too
from vllm_ascend_spec.speculation.lookup.proposer import LookupProposer, best_matches
from vllm_ascend_spec.speculation.lookup.salts import SaltedHistory
from vllm_ascend_spec.speculation.proposer import NO_DRAFT, Step
from vllm_ascend_spec.speculation.tensors import count_to


def hedged(drafts: Tensor, match: Tensor) -> Tensor:
    """Few drafts after a short match, which seldom goes on. For where a row has a price."""
    return drafts.where(count_to(drafts.shape[1], drafts) < 2 * match - 1, NO_DRAFT)


class SuffixProposer(LookupProposer, SuffixSpeculator):
    name = Method.SUFFIX
    max_model_len: int

    def __init__(self, vllm_config: Any, device: torch.device, req_states: Any) -> None:
        super().__init__(vllm_config, device, req_states)
        self.salted = SaltedHistory(self)
        self._rows_are_dear = choice.current() is choice.Kernels.CPP and not looks_up_too(
            vllm_config
        )

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        self.salted.add_request(super().add_request, req_index, new_req_data)

    def on_requests_finished(self, finished_req_ids: Iterable[str]) -> None:
        self.salted.on_requests_finished(self._ingest, finished_req_ids)

    def _ingest(self, finished: Iterable[str]) -> None:
        # Upstream takes max_model_len for the longest reply, and for nothing else here.
        whole = self.max_model_len
        self.max_model_len = min(whole, longest_reply(self.req_states, finished, self.most_drafts))
        try:
            super().on_requests_finished(finished)
        finally:
            self.max_model_len = whole

    def _padded_drafts(self, step: Step) -> Tensor:
        unsalted = super()._padded_drafts
        return self.salted.propose(
            lambda batch, dummy_run: unsalted(step), step.input_batch, dummy_run=step.dummy_run
        )

    def generate_token_ids(self, step: Step) -> Tensor:
        drafts = super().generate_token_ids(step)
        if not (self._rows_are_dear and drafts.shape[1]):
            return drafts
        return hedged(drafts, self.match_sizes(step.input_batch)[:, None])

    def count_found(self, batch: Any) -> Tensor:
        return self.num_valid[: batch.num_reqs]

    def match_sizes(self, batch: Any) -> Tensor:
        """[requests], after drafting. Only our own kernels leave them."""
        return self.last_bucket[: batch.num_reqs]

    def reaches_the_end(self, batch: Any, found: Tensor) -> Tensor:
        own_match = best_matches(self, batch)[:, None]
        lengths = self.req_states.total_len.gpu[batch.idx_mapping, None]
        return (own_match > 0) & (own_match % (self.max_model_len + 1) + found == lengths)
