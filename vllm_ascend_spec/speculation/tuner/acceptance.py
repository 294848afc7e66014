"""How often drafts are found and kept, for each request and for all.

Three rates, learnt apart: that the method has a draft at all, that the first is accepted, and that
a later one is, given those before it.
"""

from collections.abc import Sequence
from math import fsum

Rates = tuple[float, float, float]  # in that order

_HOPEFUL = (0.7, 0.7, 0.8)  # assumed before anything is known
_SUREST = 0.96  # every run ends, however long it has lasted
_MATCH_MEMORY = 0.75  # the weight that the past keeps at each offer: matches come in bursts
_MEMORY = 0.97  # likewise, at each step
_OVERALL_MEMORIES = (0.998, 0.99, 0.99)  # the first outlasts the gaps between those bursts
_MATCH_PRIOR, _PRIOR = 1.5, 8.0  # what all requests' rates count for in one's own, in trials
_LEAST_WEIGHT, _MAX_WEIGHT = 3.0, 300.0  # of all requests' past, in trials


class Acceptance:
    """One request's. A step only counts; `Overall.update` does the arithmetic, far less often."""

    match_memory, match_prior = _MATCH_MEMORY, _MATCH_PRIOR

    def __init__(self) -> None:
        self.offers = self.matches = self.firsts = self.later_trials = self.laters = 0
        self.past = (0.0,) * 4  # of the last four, fading
        self.recent_offers = self.recent_matches = 0.0
        self.matched = True

    def observe(self, offered: int, matched: bool, accepted: int) -> bool:
        """Returns whether a burst of matches has begun or ended."""
        self.offers += 1
        self.recent_offers = self.recent_offers * self.match_memory + 1
        self.recent_matches = self.recent_matches * self.match_memory + matched
        if matched:
            self.matches += 1
            if accepted:
                self.firsts += 1
                self.laters += accepted - 1
                self.later_trials += accepted - (accepted >= offered)
        turned, self.matched = matched is not self.matched, matched
        return turned


class CopyAcceptance(Acceptance):
    """Here a match is a sure copy. Those come in long bursts, so the last few steps tell most."""

    match_memory, match_prior = 0.6, 0.5

    def __init__(self, is_predicted: bool) -> None:
        super().__init__()
        if not is_predicted:  # a reply has no long match until it has begun, whatever others had
            self.recent_offers, self.matched = 1.0, False


class Overall:
    def __init__(self) -> None:
        self.rates, self._weights = list(_HOPEFUL), [_LEAST_WEIGHT] * 3
        self.offers = 0.0  # ever

    def update(self, requests: Sequence[Acceptance], steps: int) -> list[Rates]:
        """Takes in what the last `steps` have counted. Returns each request's rates."""
        if not requests:
            return []
        counts: list[tuple[float, ...]] = [
            (r.offers, r.matches, r.firsts, r.later_trials, r.laters) for r in requests
        ]
        offers, matches, firsts, trials, laters = map(fsum, zip(*counts, strict=True))
        self.offers += offers
        for i, (hits, tries) in enumerate(((matches, offers), (firsts, matches), (laters, trials))):
            past = self._weights[i] * _OVERALL_MEMORIES[i] ** steps
            past = min(max(past, _LEAST_WEIGHT), _MAX_WEIGHT)
            self._weights[i] = past + tries
            self.rates[i] += (hits - tries * self.rates[i]) / self._weights[i]
        match, first, later = self.rates
        fading, rates = _MEMORY**steps, []
        for own, (offers, matches, firsts, trials, laters) in zip(requests, counts, strict=True):
            own.offers = own.matches = own.firsts = own.later_trials = own.laters = 0
            if not offers:
                own.recent_offers *= fading
                own.recent_matches *= fading
            matches = own.past[0] * fading + matches
            firsts = own.past[1] * fading + firsts
            trials = own.past[2] * fading + trials
            laters = own.past[3] * fading + laters
            own.past = matches, firsts, trials, laters
            own_later = (laters + _PRIOR * later) / (trials + _PRIOR)
            rates.append(
                (
                    (own.recent_matches + own.match_prior * match)
                    / (own.recent_offers + own.match_prior),
                    (firsts + _PRIOR * first) / (matches + _PRIOR),
                    own_later if own_later < _SUREST else _SUREST,
                )
            )
        return rates
