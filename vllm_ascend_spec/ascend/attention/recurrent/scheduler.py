"""Prefix caching for a model with a recurrent state.

A cache hit needs both the prefix's KV blocks and the recurrent state at the prefix's end.
"""

from dataclasses import replace
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.kv_cache_utils import BlockHash
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_interface import get_reusable_prefix_length
from vllm.v1.request import Request

from vllm_ascend_spec.ascend.attention.recurrent.prefixes import KeptPrefixes
from vllm_ascend_spec.ascend.attention.recurrent.sizes import num_cached_states
from vllm_ascend_spec.speculation.protocol import StepPlan
from vllm_ascend_spec.speculation.scheduler.scheduler import SpeculationScheduler


class StateKeeper(Scheduler):
    """A scheduler that tells the workers which recurrent states to keep and to restore."""

    def __init__(self, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        super().__init__(vllm_config, *args, **kwargs)
        self.need_mamba_block_aligned_split = True
        self._prefixes = KeptPrefixes(num_cached_states(vllm_config))
        # Request -> the cached prefix that it began with.
        self._restored: dict[str, BlockHash | None] = {}
        # The step that is being scheduled will keep the states of these prefixes.
        self._about_to_keep: set[BlockHash | None] = set()

    def _prefix(self, request: Request, length: int) -> BlockHash | None:
        """Returns vLLM's hash of the first `length` tokens, which also covers the `cache_salt`."""
        return request.block_hashes[length // self.hash_block_size - 1] if length else None

    def _get_local_prefix_cache_hit(
        self, request: Request, max_cache_hit_length: int | None = None
    ) -> tuple[KVCacheBlocks, int, int, bool]:
        """Shortens vLLM's hit to the longest prefix whose recurrent state is kept."""
        look_up = super()._get_local_prefix_cache_hit
        blocks, length, boundary, _ = look_up(request, max_cache_hit_length)
        shared = boundary or length
        while length and self._prefix(request, length) not in self._prefixes:
            shorter = range(length - self.block_size, 0, -self.block_size)
            longest_kept = next(
                (n for n in shorter if self._prefix(request, n) in self._prefixes), 0
            )
            # The hit may be shorter still, if a sliding window's blocks are gone.
            blocks, length, *_ = look_up(request, longest_kept)
        return blocks, length, shared if shared > length else 0, False

    def _lengths_to_keep(self, request: Request, start: int) -> list[int]:
        """Returns the prefix lengths past `start` whose states are worth keeping and not yet kept.

        One is where the prompt diverges from an earlier prompt. The other is the end of its last
        whole block, from which a chat's next turn continues.
        """
        size = self.block_size
        lookahead = self.num_hash_lookahead_tokens
        last = get_reusable_prefix_length(request.num_tokens, lookahead, size)
        candidates = (request.shared_prefix_boundary // size * size, last)
        return [
            n for n in candidates if n > start and self._prefix(request, n) not in self._prefixes
        ]

    def _mamba_block_aligned_split(
        self,
        request: Request,
        num_new_tokens: int,
        num_new_local_computed_tokens: int = 0,
        num_external_computed_tokens: int = 0,
    ) -> int:
        """Ends a prefill chunk at the next length to keep, and returns the chunk's size.

        A request's slot holds only the state at the end of a chunk.
        """
        start = request.num_computed_tokens + num_new_local_computed_tokens
        if start >= request.num_tokens - 1:
            return num_new_tokens
        stops = {
            stop: self._prefix(request, stop) for stop in self._lengths_to_keep(request, start)
        }
        if not request.num_computed_tokens and not self._about_to_keep.isdisjoint(stops.values()):
            return 0  # The request waits one step, and then has a cache hit.
        end = min([start + num_new_tokens, *stops])
        if end in stops:
            self._about_to_keep.add(stops[end])
        return end - start

    def _update_after_schedule(self, scheduler_output: SchedulerOutput) -> None:
        """Adds the states to restore and to keep to the step's plan."""
        self._about_to_keep.clear()
        to_restore, to_keep = {}, {}
        for data in scheduler_output.scheduled_new_reqs:
            prefix = self._prefix(self.requests[data.req_id], data.num_computed_tokens)
            self._restored[data.req_id] = prefix
            if prefix is not None:
                to_restore[data.req_id] = self._prefixes.use(prefix)
        for request_id, tokens in scheduler_output.num_scheduled_tokens.items():
            request = self.requests[request_id]
            end = request.num_computed_tokens + tokens
            if end < request.num_tokens and end in self._lengths_to_keep(request, end - tokens):
                is_shared = end <= request.shared_prefix_boundary
                grown_from = None if is_shared else self._restored[request_id]
                prefix = self._prefix(request, end)
                to_keep[request_id] = self._prefixes.keep(prefix, is_shared, grown_from)
        plan = replace(
            StepPlan.of(scheduler_output), states_to_restore=to_restore, states_to_keep=to_keep
        )
        plan.send_with(scheduler_output)
        super()._update_after_schedule(scheduler_output)

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        self._restored.pop(request.request_id, None)
        return super()._free_request(request, *args, **kwargs)

    def reset_prefix_cache(self, *args: Any, **kwargs: Any) -> bool:
        if succeeded := super().reset_prefix_cache(*args, **kwargs):
            self._prefixes.clear()
        return succeeded


class AsyncStateKeeper(StateKeeper, AsyncScheduler):
    pass


class SpeculatingStateKeeper(SpeculationScheduler, StateKeeper):
    """Plans the speculation first, and then adds the copies of states to that plan."""


class AsyncSpeculatingStateKeeper(SpeculatingStateKeeper, AsyncScheduler):
    pass
