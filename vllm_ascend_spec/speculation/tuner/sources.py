"""The sources of draft tokens, and each one's record by the length of its match.

A *match* is the number of tokens before a draft that agree with the text that it is copied from.
Each accepted token lengthens it by one, so one table gives the chance of every token of a draft.
"""

from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from vllm_ascend_spec.speculation.tuner.acceptance import Rates

CONFIDENT_MATCH = 6  # From this length on, a match tends to be the start of a long copy.
LONGEST_MATCH = 15  # Longer matches count as this long.
MATCHES = LONGEST_MATCH + 1


class Source(IntEnum):
    """Where a request's draft tokens came from. The names are labels of our metrics."""

    METHOD = 0
    LOOKUP = 1
    PREDICTION = 2
    GRAMMAR = 3
    CORPUS = 4


class Origin(NamedTuple):
    """How one request's draft tokens were made."""

    source: Source = Source.METHOD
    is_confident: bool = False  # The match is long, or the method's tokens have made it so.
    method_tokens: int = 0  # So many of the first are the method's, which the source continued.
    match: int = 0  # It is 0 for a drafter, and for a lookup that does not tell.

    def entries(self, count: int) -> Iterator[int]:
        """Yields the place in a `Chances` of each of the draft's first `count` tokens."""
        first = self.source * MATCHES
        for index in range(count):
            if index < self.method_tokens or not self.match:
                yield Source.METHOD * MATCHES
            else:
                yield first + min(self.match + index, LONGEST_MATCH)


FROM_THE_METHOD = Origin()

# [sources, MATCHES], flat: the chance in 255ths that a token is accepted if those before it are.
Chances = bytes
CERTAIN = 255

# These are by match, from 1 on. The last holds for longer matches too.
_OF_A_LOOKUP = (0.2, 0.35, 0.48, 0.58, 0.67, 0.76, 0.81, 0.85, 0.88, 0.9, 0.91, 0.92, 0.93)
_FIRST_GUESSES = {
    Source.METHOD: _OF_A_LOOKUP,
    Source.LOOKUP: _OF_A_LOOKUP,
    Source.PREDICTION: (0.6, 0.6, 0.6, 0.6, 0.6, 0.93, 0.95, 0.96),
    Source.GRAMMAR: (0.6, 0.6, 0.6, 0.6, 0.6, 0.93, 0.95),
    Source.CORPUS: _OF_A_LOOKUP,
}
_OF_A_DRAFTER = 0.7
_OF_AN_UNTOLD_MATCH = 0.5
_GUESS_WEIGHT = 6.0  # A first guess counts for so many tokens.
# The past keeps these shares of its weight. The second lets a match that has fallen out of use
# drift back to its first guess, so that it is tried again.
_MEMORY_PER_TOKEN, _MEMORY_PER_STEP = 0.99, 0.999
_STEPS_PER_TABLE = 8  # A worker uploads each new table, so there is not one for every step.


def first_chances(has_a_drafter: bool) -> Chances:
    """Returns the chances of a server that has yet to verify a token."""
    unmatched = _OF_A_DRAFTER if has_a_drafter else _OF_AN_UNTOLD_MATCH
    chances = []
    for source in Source:
        guesses = (unmatched if source is Source.METHOD else 0.0, *_FIRST_GUESSES[source])
        chances += [guesses[min(match, len(guesses) - 1)] for match in range(MATCHES)]
    return bytes(round(CERTAIN * chance) for chance in chances)


class SourceRecords:
    """Learns the `Chances` from the verified draft tokens of all requests."""

    def __init__(self, has_a_drafter: bool) -> None:
        self.chances = self._guesses = first_chances(has_a_drafter)
        self._judged = [0.0] * len(self.chances)
        self._accepted = [0.0] * len(self.chances)
        self._steps = 0

    def chance(self, source: Source, match: int) -> float:
        return self.chances[source * MATCHES + match] / CERTAIN

    def rates_of(self, source: Source) -> Rates:
        """Returns what to expect of a request that brings such a source with it."""
        first, later = (self.chance(source, match) for match in (CONFIDENT_MATCH, LONGEST_MATCH))
        return first, first, later

    def observe(self, origin: Origin, verified: int, accepted: int) -> None:
        """Counts a draft's accepted tokens and its first rejected one. The rest were not judged."""
        for index, entry in enumerate(origin.entries(min(accepted + 1, verified))):
            self._judged[entry] = self._judged[entry] * _MEMORY_PER_TOKEN + 1
            self._accepted[entry] = self._accepted[entry] * _MEMORY_PER_TOKEN + (index < accepted)

    def end_step(self) -> None:
        self._steps += 1
        if self._steps % _STEPS_PER_TABLE:
            return
        memory = _MEMORY_PER_STEP**_STEPS_PER_TABLE
        self._judged = [count * memory for count in self._judged]
        self._accepted = [count * memory for count in self._accepted]
        self.chances = bytes(
            round((CERTAIN * accepted + _GUESS_WEIGHT * guess) / (judged + _GUESS_WEIGHT))
            for accepted, judged, guess in zip(
                self._accepted, self._judged, self._guesses, strict=True
            )
        )
