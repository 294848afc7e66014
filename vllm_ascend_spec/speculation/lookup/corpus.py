"""Drafts from the operator's corpus, beside any method."""

import hashlib

import torch
from vllm.distributed import get_tp_group
from vllm.v1.worker.gpu.states import RequestState

from vllm_ascend_spec.speculation.corpus.index import MAX_MATCH, Corpus
from vllm_ascend_spec.speculation.corpus.search import NO_TOKEN, CorpusSearch
from vllm_ascend_spec.speculation.lookup.source import Candidates, DraftSource
from vllm_ascend_spec.speculation.proposer import Step
from vllm_ascend_spec.speculation.ranks import from_all_ranks
from vllm_ascend_spec.speculation.tensors import read
from vllm_ascend_spec.speculation.tuner.sources import Source
from vllm_ascend_spec.upstream.carriers import SaltMarks


def _check_that_ranks_agree(corpus: Corpus) -> None:
    """Under --nnodes each machine reads its own files, and its ranks would verify other drafts."""
    digests = from_all_ranks(hashlib.sha256(corpus.packed_tokens).digest(), get_tp_group())
    if len(set(digests)) > 1:
        raise ValueError(
            "The tensor-parallel ranks have read different corpora. Give every machine the same "
            "files under the paths in the speculative setting 'corpus'."
        )


class CorpusSource(DraftSource):
    """Keeps nothing for a request, and learns nothing from one."""

    label = Source.CORPUS

    def __init__(self, corpus: Corpus, req_states: RequestState, max_k: int) -> None:
        _check_that_ranks_agree(corpus)
        self._states = req_states
        # Beside a lookup, `candidates` runs while the histories are marked with their salts.
        self._marks = SaltMarks(req_states.vocab_size)
        self._search = CorpusSearch(corpus, max_k, req_states.device)
        self._back = torch.arange(1, MAX_MATCH + 1, device=req_states.device)

    def candidates(self, step: Step) -> Candidates:
        slots = step.input_batch.idx_mapping.long()[:, None]
        # A request in the middle of its prefill is given an empty history.
        lengths = self._states.total_len.gpu[slots].where(step.num_sampled[:, None] > 0, 0)
        columns = lengths - self._back  # [requests, MAX_MATCH], newest first
        tails = self._marks.unmark(read(self._states.all_token_ids.gpu, slots, columns))
        return Candidates(*self._search.continuations(tails.where(columns >= 0, NO_TOKEN).long()))
