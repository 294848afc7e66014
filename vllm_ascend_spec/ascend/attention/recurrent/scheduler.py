"""Prefix caching for a model with a recurrent state: a hit needs the blocks and a kept state."""

from dataclasses import replace
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_interface import get_reusable_prefix_length

from vllm_ascend_spec.ascend.attention.recurrent.prefixes import KeptPrefixes
from vllm_ascend_spec.ascend.attention.recurrent.sizes import num_cached_states
from vllm_ascend_spec.speculation.protocol import StepPlan
from vllm_ascend_spec.speculation.scheduler.scheduler import SpeculationScheduler


class StateKeeper(Scheduler):
    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(vllm_config, *args, **kwargs)
        self.need_mamba_block_aligned_split = True
        self._prefixes = KeptPrefixes(num_cached_states(vllm_config))
        self._restored: dict[str, Any] = {}  # request -> the prefix that it began with
        self._coming: set[Any] = set()  # prefixes that the step being scheduled will keep

    def _prefix(self, request: Any, length: int) -> Any:
        """vLLM's hash, which covers every earlier block and the `cache_salt`."""
        return request.block_hashes[length // self.hash_block_size - 1] if length else None

    def _get_local_prefix_cache_hit(
        self, request: Any, max_cache_hit_length: int | None = None
    ) -> tuple[Any, int, int, bool]:
        look_up = super()._get_local_prefix_cache_hit
        blocks, length, junction, _ = look_up(request, max_cache_hit_length)
        shared = junction or length
        while length and self._prefix(request, length) not in self._prefixes:
            shorter = range(length - self.block_size, 0, -self.block_size)
            most = next((n for n in shorter if self._prefix(request, n) in self._prefixes), 0)
            blocks, length, *_ = look_up(request, most)  # less, if a window's blocks are gone
        return blocks, length, shared if shared > length else 0, False

    def _stops(self, request: Any, start: int) -> list[int]:
        """The lengths ahead whose states are worth keeping: where the prompt parts from an earlier
        one, and its last whole block, from which a chat's next turn goes on."""
        size, lookahead = self.block_size, self.num_hash_lookahead_tokens
        last = get_reusable_prefix_length(request.num_tokens, lookahead, size)
        both = (request.shared_prefix_boundary // size * size, last)
        return [n for n in both if n > start and self._prefix(request, n) not in self._prefixes]

    def _mamba_block_aligned_split(
        self,
        request: Any,
        num_new_tokens: int,
        num_new_local_computed_tokens: int = 0,
        num_external_computed_tokens: int = 0,
    ) -> int:
        """A slot holds only the state at a chunk's end, so a chunk ends at each stop."""
        start = request.num_computed_tokens + num_new_local_computed_tokens
        if start >= request.num_tokens - 1:
            return num_new_tokens
        stops = {stop: self._prefix(request, stop) for stop in self._stops(request, start)}
        if not request.num_computed_tokens and not self._coming.isdisjoint(stops.values()):
            return 0  # it waits one step, and then has a hit
        end = min([start + num_new_tokens, *stops])
        if end in stops:
            self._coming.add(stops[end])
        return end - start

    def _update_after_schedule(self, scheduler_output: Any) -> None:
        self._coming.clear()
        to_restore, to_keep = {}, {}
        for data in scheduler_output.scheduled_new_reqs:
            prefix = self._prefix(self.requests[data.req_id], data.num_computed_tokens)
            self._restored[data.req_id] = prefix
            if prefix is not None:
                to_restore[data.req_id] = self._prefixes.use(prefix)
        for name, tokens in scheduler_output.num_scheduled_tokens.items():
            request = self.requests[name]
            end = request.num_computed_tokens + tokens
            if end < request.num_tokens and end in self._stops(request, end - tokens):
                is_shared = end <= request.shared_prefix_boundary
                grown_from = None if is_shared else self._restored[name]
                prefix = self._prefix(request, end)
                to_keep[name] = self._prefixes.keep(prefix, is_shared, grown_from)
        plan = replace(
            StepPlan.of(scheduler_output), states_to_restore=to_restore, states_to_keep=to_keep
        )
        plan.send_with(scheduler_output)
        super()._update_after_schedule(scheduler_output)

    def _free_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        self._restored.pop(request.request_id, None)
        return super()._free_request(request, *args, **kwargs)

    def reset_prefix_cache(self, *args: Any, **kwargs: Any) -> bool:
        if succeeded := super().reset_prefix_cache(*args, **kwargs):
            self._prefixes.clear()
        return succeeded


class AsyncStateKeeper(StateKeeper, AsyncScheduler):
    pass


class SpeculatingStateKeeper(SpeculationScheduler, StateKeeper):
    """The speculation's plan is made first, and the states' copies are added to it."""


class AsyncSpeculatingStateKeeper(SpeculatingStateKeeper, AsyncScheduler):
    pass
