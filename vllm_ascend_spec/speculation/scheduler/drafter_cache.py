"""Lets a draft model rest while its drafts are not wanted, and tracks what its KV cache misses."""

from collections.abc import Callable, Sequence
from typing import Any


class DrafterCache:
    def __init__(self, block_size: int, blocks_of: Callable[[str], Sequence[Any]]) -> None:
        """`blocks_of` gives a request's blocks in each group of the cache."""
        self._block_size, self._blocks_of = block_size, blocks_of
        self.first_missing: dict[str, int] = {}
        # The prefix cache hands such blocks on as if the drafter had filled them.
        self._incomplete_blocks: set[int] = set()
        self._noted: dict[str, int] = {}  # the end of the last block that was marked either way

    def admit(self, request: Any) -> None:
        name = request.request_id
        self.first_missing.pop(name, None)
        self._noted[name] = 0
        if (missing := self._first_incomplete(request, 0)) is not None:
            self.first_missing[name] = missing

    def forget(self, request_id: str) -> None:
        self.first_missing.pop(request_id, None)
        self._noted.pop(request_id, None)

    def plan(
        self, requests: list[Any], ends: list[int], lengths: list[int], new: set[str]
    ) -> dict[str, int]:
        """Returns `StepPlan.catch_up_from` for a step that computes each request up to its end, and
        then drafts its length."""
        rests, size, catch_up_from = not any(lengths), self._block_size, {}
        first_missing, noted = self.first_missing, self._noted
        for request, end, length in zip(requests, ends, lengths, strict=True):
            name = request.request_id
            if name in new:  # again, for its prefix may be of this very step
                self.admit(request)
            behind = name in first_missing
            skips = rests or (behind and not length)
            if skips == behind and end <= noted[name]:
                continue
            noted[name] = -(-end // size) * size
            # Drafts still in flight may be rejected; only confirmed tokens are certain.
            start = min(request.num_computed_tokens, request.num_tokens - 1)
            if skips:
                first_missing.setdefault(name, start)
                self._incomplete_blocks.update(self._covering(name, start, end))
                continue
            if behind and (gap := self._first_incomplete(request, first_missing[name])) is not None:
                start = catch_up_from[name] = gap
            first_missing.pop(name, None)
            self._incomplete_blocks.difference_update(self._covering(name, start, end))
        for request in requests if catch_up_from else ():  # a shared prefix is filled for all
            if (missing := first_missing.get(request.request_id)) is not None:
                gap = self._first_incomplete(request, missing)
                first_missing[request.request_id] = missing if gap is None else gap
        return catch_up_from

    def _first_incomplete(self, request: Any, start: int) -> int | None:
        size, groups = self._block_size, self._blocks_of(request.request_id)
        for index in range(start // size, -(-request.num_computed_tokens // size)):
            if any(blocks[index].block_id in self._incomplete_blocks for blocks in groups):
                return max(start, index * size)
        return None

    def _covering(self, request_id: str, start: int, end: int) -> list[int]:
        some = slice(start // self._block_size, -(-end // self._block_size))
        return [block.block_id for blocks in self._blocks_of(request_id) for block in blocks[some]]
