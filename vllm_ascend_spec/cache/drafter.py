"""Lets a draft model rest while its drafts are not wanted, and tracks what its KV cache misses."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class DrafterPlan:
    rests: bool = False
    catch_up_from: dict[str, int] = field(default_factory=dict)  # request -> first missing token


class DrafterCache:
    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self.first_missing: dict[str, int] = {}
        # The prefix cache hands such blocks on as if the drafter had filled them.
        self._incomplete_blocks: set[int] = set()

    def admit(self, request_id: str, blocks: Sequence[Any], cached_tokens: int) -> None:
        self.first_missing.pop(request_id, None)
        for index, block in enumerate(self._covering(blocks, 0, cached_tokens)):
            if block in self._incomplete_blocks:
                self.first_missing[request_id] = index * self._block_size
                return

    def skip(self, request_id: str, blocks: Sequence[Any], start: int, end: int) -> None:
        """The target computes these tokens, and the drafter does not, or not in order."""
        self.first_missing.setdefault(request_id, start)
        self._incomplete_blocks.update(self._covering(blocks, start, end))

    def fill(self, request_id: str, blocks: Sequence[Any], start: int, end: int) -> int | None:
        """The drafter computes these tokens. Returns where it must catch up from first."""
        missing = self.first_missing.pop(request_id, None)
        if self._incomplete_blocks:
            first = start if missing is None else missing
            self._incomplete_blocks.difference_update(self._covering(blocks, first, end))
        return missing

    def _covering(self, blocks: Sequence[Any], start: int, end: int) -> list[int]:
        size = self._block_size
        return [block.block_id for block in blocks[start // size : -(-end // size)]]
