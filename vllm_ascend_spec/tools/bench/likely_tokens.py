"""Chooses a draft vocabulary from a few replies, so that it also suits those that were not seen."""

from collections import Counter
from itertools import chain

import numpy as np

_LEAST, _MOST = 1 / 8, 1 / 2  # of the vocabulary
_MISSES = 0.02  # the share of a new reply's tokens that may be unlisted. Each ends a draft
_BAND = 512  # neighbouring ids, which BPE gives to tokens of like frequency and language
_HEAD_START = 200  # the first band's, in tokens seen. The nth band's is an nth of it


def _by_likelihood(seen: list[int], vocab_size: int) -> np.ndarray:
    """The lowest ids first, unless the replies live elsewhere, as Chinese does in Qwen's."""
    bands = np.arange(vocab_size) // _BAND
    scores = np.bincount(bands[seen], minlength=bands[-1] + 1)[bands] + _HEAD_START / (bands + 1)
    return np.argsort(-scores, kind="stable")


def choose(
    others: list[list[int]], timed: list[list[int]], always: list[int], vocab_size: int
) -> list[int]:
    """From one reply to each prompt. The list will be measured on the prompts of `timed`, so it
    takes no token that only one of those replies has: it could not know that of a new prompt."""
    replies = others + timed
    counts = Counter(chain.from_iterable(map(set, replies)))
    fair = set(chain(*others))
    seen = [token for token, count in counts.most_common() if count > 1 or token in fair]
    filling = _by_likelihood(seen, vocab_size)
    # Had a reply been left out, only the filling would have had the tokens that are its alone.
    places = np.argsort(filling)
    needs = [places[token] * (counts[token] == 1) for token in chain(*replies)]
    size = len(seen) + np.quantile(needs, 1 - _MISSES)
    size = int(np.clip(size, vocab_size * _LEAST, vocab_size * _MOST))
    return sorted(list(dict.fromkeys(chain(always, seen, filling.tolist())))[:size])
