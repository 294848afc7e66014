"""Estimates how often draft tokens are found and accepted, for each request and for all.

Three rates are learnt separately:

- `match`: the method has any draft tokens. A lookup may find none, which is not a rejection.
- `first`: the first draft token is accepted, given a match.
- `later`: a later draft token is accepted, given that all before it were.

A request's rates are its own recent counts, with the rates of all requests as a prior. A *memory*
is the share of its weight that the past keeps at each step or observation.
"""

from collections.abc import Sequence
from math import fsum

Rates = tuple[float, float, float]  # match, first, later

_INITIAL_RATES = (0.7, 0.7, 0.8)
_MAX_LATER_RATE = 0.96  # Every run of accepted tokens ends, however long it has lasted.
_MATCH_MEMORY = 0.75  # Per offer. It is short because matches come in bursts.
_REQUEST_MEMORY = 0.97  # Per step.
_POOLED_MEMORIES = (0.998, 0.99, 0.99)  # Per step. The first outlasts the gaps between bursts.
# The pooled rates count for so many observations in a request's own.
_MATCH_PRIOR = 1.5
_PRIOR = 8.0
# The past counts for between so many observations in the pooled rates.
_MIN_WEIGHT, _MAX_WEIGHT = 3.0, 300.0


class Acceptance:
    """One request's counts. A step only adds to them, and `PooledAcceptance.update` does the
    arithmetic far less often."""

    match_memory = _MATCH_MEMORY
    match_prior = _MATCH_PRIOR

    def __init__(self) -> None:
        # These five count since the last update.
        self.offers = 0  # Steps in which the request was allowed draft tokens.
        self.matches = 0  # Those in which it had some.
        self.first_accepted = 0
        self.later_judged = 0
        self.later_accepted = 0
        self.past = (0.0,) * 4  # Decaying sums of the last four, as of the last update.
        self.recent_offers = self.recent_matches = 0.0  # These decay by `match_memory`.
        self.matched = True  # The last offer had a match.

    def observe(self, offered: int, matched: bool, accepted: int) -> bool:
        """Counts a step that allowed `offered` draft tokens. Returns whether a burst of matches has
        begun or ended."""
        self.offers += 1
        self.recent_offers = self.recent_offers * self.match_memory + 1
        self.recent_matches = self.recent_matches * self.match_memory + matched
        if matched:
            self.matches += 1
            if accepted:
                self.first_accepted += 1
                self.later_accepted += accepted - 1
                # Those accepted after the first, and the one that was rejected, if any.
                self.later_judged += accepted - (accepted >= offered)
        has_changed = matched is not self.matched
        self.matched = matched
        return has_changed


class LookupAcceptance(Acceptance):
    """The counts of a lookup or a prediction beside the method. Only a confident match counts as a
    match. Those come in long bursts, so the last few steps tell most."""

    match_memory = 0.6
    match_prior = 0.5

    def __init__(self, is_predicted: bool) -> None:
        super().__init__()
        # A reply has no long match until it has begun, whatever other replies had.
        if not is_predicted:
            self.recent_offers = 1.0
            self.matched = False


class PooledAcceptance:
    """The rates of a group of requests, which are the prior of each one's own."""

    def __init__(self, rates: Rates = _INITIAL_RATES) -> None:
        self.rates = list(rates)
        self._weights = [_MIN_WEIGHT] * 3  # The observations behind each rate.
        self.offers = 0.0  # This total never decays.

    def update(self, requests: Sequence[Acceptance], steps: int) -> list[Rates]:
        """Takes in and resets the counts of the last `steps`. Returns each request's rates."""
        if not requests:
            return []
        counts: list[tuple[float, ...]] = [
            (r.offers, r.matches, r.first_accepted, r.later_judged, r.later_accepted)
            for r in requests
        ]
        offers, matches, firsts, judged, laters = map(fsum, zip(*counts, strict=True))
        self.offers += offers
        for i, (hits, tries) in enumerate(((matches, offers), (firsts, matches), (laters, judged))):
            past = self._weights[i] * _POOLED_MEMORIES[i] ** steps
            past = min(max(past, _MIN_WEIGHT), _MAX_WEIGHT)
            self._weights[i] = past + tries
            self.rates[i] += (hits - tries * self.rates[i]) / self._weights[i]

        match, first, later = self.rates
        decay = _REQUEST_MEMORY**steps
        rates = []
        for own, (offers, matches, firsts, judged, laters) in zip(requests, counts, strict=True):
            own.offers = own.matches = 0
            own.first_accepted = own.later_judged = own.later_accepted = 0
            if not offers:  # With no new evidence, its match rate drifts back to the prior.
                own.recent_offers *= decay
                own.recent_matches *= decay
            matches = own.past[0] * decay + matches
            firsts = own.past[1] * decay + firsts
            judged = own.past[2] * decay + judged
            laters = own.past[3] * decay + laters
            own.past = matches, firsts, judged, laters
            own_later = (laters + _PRIOR * later) / (judged + _PRIOR)
            rates.append(
                (
                    (own.recent_matches + own.match_prior * match)
                    / (own.recent_offers + own.match_prior),
                    (firsts + _PRIOR * first) / (matches + _PRIOR),
                    own_later if own_later < _MAX_LATER_RATE else _MAX_LATER_RATE,
                )
            )
        return rates
