"""Builds the index of a corpus, on the host and once.

A *context* is a run of 1 to `MAX_MATCH` tokens of one document. Its *place* is where one of its
occurrences ends: the one that goes on, token by token, in the commonest way. The index maps the
hash of a context to its place. It leaves out a context that has the same place without its oldest
token, so it has about one entry for each token, however much of the text repeats.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

END = -1  # This follows each document.
MAX_MATCH = 16
# Occurrences are told apart by so many tokens, which covers the longest match and its draft.
_DEPTH = 32
# An entry is an int64 that holds a context's hash above its place.
NUM_PLACES, NUM_HASHES = 2**24, 2**39
MAX_TOKENS = 10_000_000  # Each END counts too.

ROW_WIDTH = 16  # The hash table has rows of so many entries.
# The mean number of entries for a row. At this load, under one entry in a million is pushed past
# the row after its own, where no lookup finds it.
_ENTRIES_PER_ROW = 10


def _constants(name: bytes, count: int) -> np.ndarray:
    """Returns pseudo-random numbers that are the same on every machine, whatever its NumPy."""
    return np.frombuffer(hashlib.shake_128(name).digest(8 * count), "<i8") % NUM_HASHES


# The hash of n tokens is `(MULTIPLIERS[n - 1] @ newest_first + OFFSETS[n - 1]) % NUM_HASHES`.
MULTIPLIERS = np.tril(_constants(b"multipliers", MAX_MATCH**2).reshape(MAX_MATCH, -1) | 1)
OFFSETS = _constants(b"offsets", MAX_MATCH)


@dataclass(frozen=True)
class Corpus:
    """It travels to the workers in vLLM's config. Copies of that share bytes, but not arrays."""

    num_documents: int
    packed_tokens: bytes = field(repr=False)
    packed_entries: bytes = field(repr=False)

    @property
    def tokens(self) -> np.ndarray:
        """All documents, each with its END."""
        return np.frombuffer(self.packed_tokens, np.int32)

    @property
    def entries(self) -> np.ndarray:
        """The index, in rising order."""
        return np.frombuffer(self.packed_entries, np.int64)

    @property
    def _num_rows(self) -> int:
        return len(self.entries) // _ENTRIES_PER_ROW + 1

    @property
    def hashes_per_row(self) -> int:
        return -(-NUM_HASHES // self._num_rows)

    def table(self) -> np.ndarray:
        """Returns the entries as [rows, ROW_WIDTH], with zeros between them. An entry is in row
        `hash // hashes_per_row`, or in the next if that is full."""
        order = np.arange(len(self.entries))
        first_cell = self.entries // NUM_PLACES // self.hashes_per_row * ROW_WIDTH
        cells = np.maximum.accumulate(first_cell - order) + order
        table = np.zeros((self._num_rows + 1, ROW_WIDTH), np.int64)
        is_within_reach = cells < first_cell + 2 * ROW_WIDTH
        table.flat[cells[is_within_reach]] = self.entries[is_within_reach]
        return table

    @property
    def device_bytes(self) -> int:
        return len(self.packed_tokens) + 8 * ROW_WIDTH * (self._num_rows + 1)

    def describe(self) -> str:
        documents = f"{self.num_documents:,} document{'s' * (self.num_documents != 1)}"
        count = len(self.tokens) - self.num_documents
        return f"{count:,} tokens in {documents}, {self.device_bytes / 2**20:,.1f} MiB a device"


def _sorted_starts(text: np.ndarray, count: int) -> np.ndarray:
    """Sorts the first `count` positions by the `_DEPTH` tokens from each, by prefix doubling."""
    ranks, width = text.astype(np.int64), 1
    while width < _DEPTH:
        pairs = ranks * (ranks.max() + 1)
        pairs[:-width] += ranks[width:]
        ranks, width = np.unique(pairs, return_inverse=True)[1], 2 * width
    return np.argsort(ranks[:count], kind="stable").astype(np.int32)


def _shared_lengths(text: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Returns how many tokens each of the sorted starts shares with the one before it."""
    shared = np.zeros(len(starts), np.int8)
    alike = np.arange(1, len(starts))
    for offset in range(_DEPTH):
        alike = alike[text[starts[alike] + offset] == text[starts[alike - 1] + offset]]
        shared[alike] += 1
    return shared


def _commonest(starts: np.ndarray, shared: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """For each length from `MAX_MATCH` down, yields it and an array by position. That gives, for
    the run of so many tokens from there, the start of its occurrence that goes on most commonly.

    The occurrences of a run are a *group* of neighbours among the sorted starts. A group takes its
    choice from the largest of the groups, one token longer, that it is made of.
    """
    count = len(starts)
    firsts = np.flatnonzero(shared < _DEPTH)
    choices = starts[firsts]  # [groups]
    for length in range(_DEPTH - 1, 0, -1):
        is_first = shared[firsts] < length
        # Among groups of equal size, the first has the lowest token.
        scores = np.diff(firsts, append=count) * count - np.arange(len(firsts))
        choices = choices[-np.maximum.reduceat(scores, np.flatnonzero(is_first)) % count]
        firsts = firsts[is_first]
        if length <= MAX_MATCH:
            by_position = np.empty(count, np.int32)
            by_position[starts] = choices.repeat(np.diff(firsts, append=count))
            yield length, by_position


def _entries(tokens: np.ndarray, starts: np.ndarray, length: int) -> np.ndarray:
    """Returns the entries of the contexts of this length whose chosen occurrences start there."""
    places = starts + length
    hashes = np.full(len(places), OFFSETS[length - 1])
    for back in range(length):
        hashes += tokens[places - 1 - back].astype(np.int64) * MULTIPLIERS[length - 1, back]
    return hashes % NUM_HASHES * NUM_PLACES + places


def build(tokens: np.ndarray) -> Corpus:
    """Indexes int32 `tokens`: at most `MAX_TOKENS`, with an END after each document."""
    count = len(tokens)
    ends = np.flatnonzero(tokens == END)
    # END sorts last, so that a document that goes on wins a tie with one that ends.
    last = tokens.max() + 1
    text = np.pad(np.where(tokens == END, last, tokens), (0, _DEPTH), constant_values=last)
    starts = _sorted_starts(text, count)
    positions = np.arange(count, dtype=np.int32)
    room = ends.repeat(np.diff(ends, prepend=-1)) - positions  # The tokens left in the document.

    entries = []
    # The starts of the chosen occurrences that are one token longer.
    longer = np.empty(0, dtype=np.intp)
    for length, chosen in _commonest(starts, _shared_lengths(text, starts)):
        if len(needed := longer[chosen[longer + 1] != longer + 1]):
            entries.append(_entries(tokens, needed, length + 1))
        longer = np.flatnonzero((chosen == positions) & (room >= length))
    entries.append(_entries(tokens, longer, 1))
    return Corpus(len(ends), tokens.tobytes(), np.sort(np.concatenate(entries)).tobytes())
