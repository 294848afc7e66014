"""Tracks which prefixes have their recurrent state kept, and where. Workers hold the states."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass


@dataclass
class _Kept:
    place: int
    uses: int


class KeptPrefixes:
    """A least-recently-used map from a prefix's hash to the place that holds its state.

    Workers run steps in order, so a place may be reassigned while copies to or from it are in
    flight.
    """

    def __init__(self, places: int) -> None:
        self._places = places
        self._kept: OrderedDict[Hashable, _Kept] = OrderedDict()  # The first is evicted first.

    def __contains__(self, prefix: Hashable) -> bool:
        return prefix in self._kept

    def use(self, prefix: Hashable) -> int:
        """Counts a cache hit, and returns the place of the prefix's state."""
        self._kept.move_to_end(prefix)
        self._kept[prefix].uses += 1
        return self._kept[prefix].place

    def keep(self, prefix: Hashable, is_shared: bool, grown_from: Hashable | None) -> int:
        """Returns a place for a new prefix's state, and evicts another if all places are taken.

        `grown_from` is the prefix that the request began with, such as a chat's previous turn. It
        is evicted first, unless another request has used it too.
        """
        if grown_from in self._kept and self._kept[grown_from].uses == 1:
            self._kept.move_to_end(grown_from, last=False)
        place = len(self._kept)
        if place == self._places:
            place = self._kept.popitem(last=False)[1].place
        self._kept[prefix] = _Kept(place, uses=int(is_shared))
        return place

    def clear(self) -> None:
        self._kept.clear()
