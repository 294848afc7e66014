"""Finds the longest match in a corpus, on the device, in the same work whatever its size."""

import numpy as np
import torch
from torch import Tensor

from vllm_ascend_spec.speculation.corpus import index
from vllm_ascend_spec.speculation.corpus.index import END, MAX_MATCH, NUM_HASHES, NUM_PLACES, Corpus
from vllm_ascend_spec.speculation.tensors import leading_count

NO_TOKEN = -2  # This stands before the start of a history, and matches nothing.


class CorpusSearch:
    """Holds a corpus and its index. Nothing writes to them."""

    def __init__(self, corpus: Corpus, max_k: int, device: torch.device) -> None:
        def upload(array: np.ndarray) -> Tensor:
            return torch.tensor(array, device=device)

        self._tokens = upload(np.pad(corpus.tokens, (MAX_MATCH, max_k), constant_values=END))
        self._table = upload(corpus.table())  # [rows, ROW_WIDTH]
        self._hashes_per_row = corpus.hashes_per_row
        self._multipliers = upload(index.MULTIPLIERS)  # [lengths, MAX_MATCH]
        self._offsets = upload(index.OFFSETS)  # [lengths]
        self._two_rows = upload(np.arange(2))
        self._precedence = upload(np.arange(MAX_MATCH) * NUM_PLACES)  # [lengths]
        self._columns = upload(np.arange(max_k))
        # From a place to the tokens before it, newest first, and then to those after it.
        self._around = upload(np.r_[np.arange(MAX_MATCH)[::-1], MAX_MATCH + np.arange(max_k)])

    def continuations(self, tails: Tensor) -> tuple[Tensor, Tensor]:
        """Returns [requests, max_k] of draft tokens, and [requests, 1] of their matches' lengths.

        `tails` is [requests, MAX_MATCH] of each history's last tokens, newest first. The draft
        tokens are END, which is NO_DRAFT, from where a document ends, and where nothing matches.
        """
        window = self._tokens[self._places(tails) + self._around].long()
        # The index may hold only the end of the match, and two contexts may share a hash.
        match = leading_count(window[:, :MAX_MATCH] == tails)[:, None]
        tokens = window[:, MAX_MATCH:]
        count = leading_count(tokens != END)[:, None].where(match > 0, 0)
        return tokens.where(self._columns < count, END), match

    def _places(self, tails: Tensor) -> Tensor:
        """Returns [requests, 1]: the place of the longest context in the index, or else 0."""
        # A running sum of integers would run on the AICPU, so each length has a sum of its own.
        sums = (tails[:, None] * self._multipliers).sum(dim=2) + self._offsets
        hashes = (sums & (NUM_HASHES - 1))[..., None]  # [requests, lengths, 1]
        entries = self._table[hashes // self._hashes_per_row + self._two_rows].flatten(2)
        # This leaves only the place of an entry with the same hash, and more of any other.
        places = (entries ^ (hashes * NUM_PLACES)).amin(dim=2)  # [requests, lengths]
        ranked = (places + self._precedence).where(places < NUM_PLACES, 0)
        return ranked.amax(dim=1, keepdim=True) & (NUM_PLACES - 1)
