"""Chooses a draft vocabulary from a few replies, so that it also covers replies not seen."""

from collections import Counter
from itertools import chain

import numpy as np

# The bounds on the draft vocabulary's size, as shares of the target's vocabulary.
_MIN_SHARE, _MAX_SHARE = 1 / 8, 1 / 2
# The share of a new reply's tokens that may be missing. Each missing token ends a draft.
_MISS_RATE = 0.02
# Tokens are ranked in bands of ids, since BPE gives neighbouring ids to tokens of similar frequency
# and language.
_BAND_SIZE = 512
# The prior score of the first band, in tokens seen. The nth band gets 1/n of it.
_FIRST_BAND_PRIOR = 200


def _by_likelihood(seen: list[int], vocab_size: int) -> np.ndarray:
    """Returns all token ids, with the bands that are most likely to be needed first.

    Low ids come first, unless the seen tokens lie elsewhere, as Chinese does in Qwen's vocabulary.
    """
    bands = np.arange(vocab_size) // _BAND_SIZE
    seen_per_band = np.bincount(bands[seen], minlength=bands[-1] + 1)
    scores = seen_per_band[bands] + _FIRST_BAND_PRIOR / (bands + 1)
    return np.argsort(-scores, kind="stable")


def choose(
    others: list[list[int]], timed: list[list[int]], always: list[int], vocab_size: int
) -> list[int]:
    """Returns the sorted token ids of a draft vocabulary, which includes `always`.

    `timed` has one reply to each prompt that the vocabulary will be timed on, and `others` one to
    each other prompt. A token does not count as seen if it is only in a single reply of `timed`,
    because the vocabulary could not know such a token for a new prompt.
    """
    replies = others + timed
    counts = Counter(chain.from_iterable(map(set, replies)))  # token -> replies that have it
    in_others = set(chain(*others))
    seen = [token for token, count in counts.most_common() if count > 1 or token in in_others]
    filling = _by_likelihood(seen, vocab_size)
    # The size is a leave-one-out estimate. Had a reply been left out, the tokens that only it has
    # would have been covered only if the filling reached their rank.
    ranks = np.argsort(filling)
    needed_ranks = [ranks[token] * (counts[token] == 1) for token in chain(*replies)]
    size = len(seen) + np.quantile(needed_ranks, 1 - _MISS_RATE)
    size = int(np.clip(size, vocab_size * _MIN_SHARE, vocab_size * _MAX_SHARE))
    return sorted(list(dict.fromkeys(chain(always, seen, filling.tolist())))[:size])
