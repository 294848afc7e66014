"""Tracks what a draft model's KV cache misses, so that the model can skip its forward pass.

While it skips, the target goes on filling blocks in which the drafter's layers hold nothing. Before
a request drafts again, a KV catch-up reads its tokens from the first that is missing.
"""

from collections.abc import Callable, Iterable, Sequence

from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.request import Request

# Returns a request's KV blocks in each full-attention group, given its id.
BlocksOf = Callable[[str], Sequence[Sequence[KVCacheBlock]]]


class DrafterCache:
    def __init__(self, block_size: int, blocks_of: BlocksOf) -> None:
        self._block_size = block_size
        self._blocks_of = blocks_of
        # Request -> the first token that the drafter has not read. Only those behind are listed.
        self.first_missing: dict[str, int] = {}
        # The prefix cache hands such blocks on as if the drafter had filled them.
        self._incomplete_blocks: set[int] = set()
        # Request -> the end, in tokens, of its last block that was marked complete or incomplete.
        self._marked_to: dict[str, int] = {}

    def admit(self, request: Request) -> None:
        """Starts to track a request, whose cached prefix may have incomplete blocks."""
        req_id = request.request_id
        self.first_missing.pop(req_id, None)
        self._marked_to[req_id] = 0
        if (missing := self._first_incomplete(request, 0)) is not None:
            self.first_missing[req_id] = missing

    def forget(self, request_id: str) -> None:
        self.first_missing.pop(request_id, None)
        self._marked_to.pop(request_id, None)

    def mark_complete(self, block_ids: Iterable[int]) -> None:
        self._incomplete_blocks.difference_update(block_ids)

    def plan(
        self, requests: list[Request], ends: list[int], needs_drafter: list[bool], new: set[str]
    ) -> dict[str, int]:
        """Marks the blocks of a step that computes each request up to its end. Returns the step's
        `StepPlan.catch_up_from`."""
        skips_forward = not any(needs_drafter)
        size = self._block_size
        catch_up_from: dict[str, int] = {}
        first_missing, marked_to = self.first_missing, self._marked_to
        for request, end, is_needed in zip(requests, ends, needs_drafter, strict=True):
            req_id = request.request_id
            if req_id in new:  # It is admitted again, as this very step may write its prefix.
                self.admit(request)
            behind = req_id in first_missing
            skips = skips_forward or (behind and not is_needed)
            if skips == behind and end <= marked_to[req_id]:
                continue  # Its state is the same, and it has entered no new block.
            marked_to[req_id] = -(-end // size) * size
            # Draft tokens in flight may yet be rejected, so only confirmed tokens count.
            start = min(request.num_computed_tokens, request.num_tokens - 1)
            if skips:
                first_missing.setdefault(req_id, start)
                self._incomplete_blocks.update(self._block_ids(req_id, start, end))
                continue
            if (
                behind
                and (gap := self._first_incomplete(request, first_missing[req_id])) is not None
            ):
                start = catch_up_from[req_id] = gap
            first_missing.pop(req_id, None)
            self.mark_complete(self._block_ids(req_id, start, end))
        # A KV catch-up fills a shared prefix for the requests that stay behind as well.
        for request in requests if catch_up_from else ():
            if (missing := first_missing.get(request.request_id)) is not None:
                gap = self._first_incomplete(request, missing)
                first_missing[request.request_id] = missing if gap is None else gap
        return catch_up_from

    def _first_incomplete(self, request: Request, start: int) -> int | None:
        """Returns the first computed token from `start` on that is in an incomplete block."""
        size = self._block_size
        groups = self._blocks_of(request.request_id)
        for index in range(start // size, -(-request.num_computed_tokens // size)):
            if any(blocks[index].block_id in self._incomplete_blocks for blocks in groups):
                return max(start, index * size)
        return None

    def _block_ids(self, request_id: str, start: int, end: int) -> list[int]:
        """Returns the ids of the blocks that hold the tokens from `start` to `end`."""
        span = slice(start // self._block_size, -(-end // self._block_size))
        return [block.block_id for blocks in self._blocks_of(request_id) for block in blocks[span]]
