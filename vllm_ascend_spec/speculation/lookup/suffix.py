"""Suffix decoding, which continues the longest match in a request's history or in past replies."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.suffix.speculator import SuffixSpeculator
from vllm.v1.worker.gpu.states import RequestState

from vllm_ascend_spec import upstream
from vllm_ascend_spec.speculation.catalog import Method
from vllm_ascend_spec.speculation.lookup.matching import longest_reply
from vllm_ascend_spec.speculation.lookup.proposer import LookupProposer, best_matches
from vllm_ascend_spec.speculation.lookup.salts import SaltedHistory
from vllm_ascend_spec.speculation.lookup.source import Candidates, DraftSource
from vllm_ascend_spec.speculation.proposer import Step
from vllm_ascend_spec.speculation.protocol import StepPlan
from vllm_ascend_spec.speculation.tuner.sources import Source

# vLLM sorts match lengths into 9 buckets, of which the first 6 hold the lengths 1 to 6. A match in
# the corpus of earlier replies has 9 added to its bucket.
_MATCH_BUCKETS = 9


class SuffixProposer(LookupProposer, SuffixSpeculator):
    name = Method.SUFFIX
    max_model_len: int

    def __init__(
        self, vllm_config: VllmConfig, device: torch.device, req_states: RequestState
    ) -> None:
        super().__init__(vllm_config, device, req_states)
        self.salted = SaltedHistory(self)

    def begin_step(self, plan: StepPlan) -> None:
        self.salted.begin_step(plan)

    def add_request(self, req_index: int, new_req_data: NewRequestData) -> None:
        self.salted.add_request(super().add_request, req_index, new_req_data)

    def on_requests_finished(self, finished_req_ids: Iterable[str]) -> None:
        self.salted.on_requests_finished(self._ingest, finished_req_ids)

    def _ingest(self, finished: Iterable[str]) -> None:
        """Adds the replies of finished requests to the corpus."""
        # vLLM sizes the kernel's grid by max_model_len, and uses that for nothing else here.
        longest = longest_reply(self.req_states, finished, self.max_k)
        with upstream.temporarily(self, max_model_len=min(self.max_model_len, longest)):
            super().on_requests_finished(finished)

    def _padded_drafts(self, step: Step) -> Tensor:
        if step.dummy_run or not self.salted.applies_to(step.input_batch):
            return super()._padded_drafts(step)
        with self.salted.marking(step.input_batch):
            drafts = super()._padded_drafts(step)
        return self.salted.marks.unmark_drafts(drafts)

    def count_found(self, batch: InputBatch) -> Tensor:
        return self.num_valid[: batch.num_reqs]

    def match_sizes(self, batch: InputBatch) -> Tensor:
        """Returns [requests] of match lengths, after drafting. vLLM's kernels store them only
        when asked to, and then as buckets that are exact up to a confident match."""
        if self.capabilities.has_our_kernels:
            return self.last_bucket[: batch.num_reqs]
        return self.last_bucket[batch.idx_mapping].long() % _MATCH_BUCKETS + 1

    def reaches_the_end(self, batch: InputBatch, found: Tensor) -> Tensor:
        own_match = best_matches(self, batch)[:, None]
        lengths = self.req_states.total_len.gpu[batch.idx_mapping, None]
        return (own_match > 0) & (own_match % (self.max_model_len + 1) + found == lengths)


class SuffixSource(DraftSource):
    """Makes lookup drafts by suffix decoding beside a drafter, for the setting `with_lookup`."""

    label = Source.LOOKUP
    scans_histories = True

    def __init__(self, vllm_config: VllmConfig, req_states: RequestState) -> None:
        self.proposer = SuffixProposer(vllm_config, req_states.device, req_states)
        self.proposer.fills_missing_tokens = False
        self.proposer.matches = None  # The mixer keeps those that it uses.

    def begin_step(self, plan: StepPlan) -> None:
        self.proposer.begin_step(plan)

    def add_request(self, slot: int, data: NewRequestData) -> None:
        self.proposer.add_request(slot, data)

    def on_requests_finished(self, finished: Iterable[str]) -> None:
        self.proposer.on_requests_finished(finished)

    def reset_state(self) -> None:
        self.proposer.reset_state()

    def salting(self, batch: InputBatch) -> AbstractContextManager[None]:
        """Must surround `candidates`, or the replay of its graph, to keep the salts apart."""
        return self.proposer.salted.marking(batch)

    def candidates(self, step: Step) -> Candidates:
        proposer = self.proposer
        with ExitStack() as stack:
            if not proposer.capabilities.has_our_kernels:
                batch = step.input_batch
                blocks = proposer.blocks_in_use(batch)
                stack.enter_context(upstream.reporting_suffix_matches(proposer))
                stack.enter_context(upstream.scanning_only(proposer, batch.num_reqs, blocks))
            marked = proposer.draft_eagerly(replace(step, num_speculative_tokens=proposer.max_k))
        tokens = proposer.salted.marks.unmark_drafts(marked)
        return Candidates(tokens, proposer.match_sizes(step.input_batch)[:, None].long())
