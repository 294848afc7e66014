"""Which prefixes have their recurrent state kept, and where. The workers hold the states."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass


@dataclass
class _Kept:
    place: int
    uses: int


class KeptPrefixes:
    """Workers take steps in order, so a place may be given away while its copies are in flight."""

    def __init__(self, places: int) -> None:
        self._places = places
        self._kept: OrderedDict[Hashable, _Kept] = OrderedDict()  # the first gives way first

    def __contains__(self, prefix: Hashable) -> bool:
        return prefix in self._kept

    def use(self, prefix: Hashable) -> int:
        self._kept.move_to_end(prefix)
        self._kept[prefix].uses += 1
        return self._kept[prefix].place

    def keep(self, prefix: Hashable, is_shared: bool, grown_from: Hashable | None) -> int:
        """A chat's turn takes the place of its last, unless another request has used that too."""
        if grown_from in self._kept and self._kept[grown_from].uses == 1:
            self._kept.move_to_end(grown_from, last=False)
        place = len(self._kept)
        if place == self._places:
            place = self._kept.popitem(last=False)[1].place
        self._kept[prefix] = _Kept(place, uses=int(is_shared))
        return place

    def clear(self) -> None:
        self._kept.clear()
