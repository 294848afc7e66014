"""Tells the tuner which of vLLM's graphs a step takes. A back end with its own overrides that."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable
from functools import lru_cache

from vllm.config import VllmConfig
from vllm.config.compilation import decode_cudagraph_capture_max_tokens

from vllm_ascend_spec.speculation.config import spec_config
from vllm_ascend_spec.speculation.scheduler.lengths import Shapes
from vllm_ascend_spec.speculation.tuner.steps import Drafting, Forward, Shape


class StepShapes(ABC):
    """The part of a `StepModel` that follows from the method. That class explains the fields."""

    keeps_even = rows_are_expensive = trims_missing_rows = False

    def __init__(self, config: VllmConfig, keeps_kv_cache: bool, can_skip_forward: bool) -> None:
        """`keeps_kv_cache` tells whether the drafter has a KV cache that a forward pass fills."""
        ours = spec_config(config)
        looks_up = ours.record is not None and not ours.record.has_weights
        self.method_k = ours.method_k
        self.can_skip_forward = can_skip_forward
        self.has_drafter = bool(ours.record and ours.record.has_weights)
        self._drafts_eagerly = bool(config.speculative_config.enforce_eager) and not looks_up
        self._drafts_in_one_pass = looks_up or bool(ours.record and ours.record.one_pass)
        self._always_makes_a_pass = keeps_kv_cache and not can_skip_forward
        self._cached_shape = lru_cache(maxsize=4096)(self._shape)

    def shape(self, requests: int, longest: int, total: int, next_k: int, prefills: bool) -> Shape:
        return self._cached_shape(requests, longest, total, next_k, prefills)

    def favours_even(self, requests: int, k: int) -> bool:
        return self.keeps_even

    @abstractmethod
    def _target_graph(self, requests: int, longest: int, total: int) -> Forward | None:
        """Returns the graph that verifies a batch with no prefill, or None if it runs eagerly."""

    @abstractmethod
    def _drafter_graph(
        self, requests: int, longest: int, total: int, next_k: int
    ) -> Drafting | None:
        """Returns the graph that drafts after such a batch, or None if that runs eagerly."""

    def _eager_steps(self, requests: int, draft_steps: int) -> int:
        """Returns how many of its draft steps run eagerly when the step has no graph."""
        return draft_steps

    def _shape(self, requests: int, longest: int, total: int, next_k: int, prefills: bool) -> Shape:
        forward = None if prefills else self._target_graph(requests, longest, total)
        forward = forward or Forward(requests, requests + total, eager=True)
        if not next_k and not self._always_makes_a_pass:
            return forward, Drafting()
        draft_steps = 1 if self._drafts_in_one_pass else max(next_k, 1)
        may_use_a_graph = not prefills and not self._drafts_eagerly
        if may_use_a_graph and (graph := self._drafter_graph(requests, longest, total, next_k)):
            padded_steps = 1 if self._drafts_in_one_pass else max(graph.draft_steps, draft_steps)
            return forward, Drafting(graph.requests, padded_steps)
        return forward, Drafting(requests, draft_steps, self._eager_steps(requests, draft_steps))


class EvenGraphShapes(StepShapes):
    """vLLM's graphs, which take only a batch whose requests all have the same draft length."""

    def __init__(
        self,
        config: VllmConfig,
        capture_shapes: Callable[..., Shapes],
        keeps_kv_cache: bool,
        can_skip_forward: bool,
    ) -> None:
        """`capture_shapes` is vLLM's `decode_cudagraph_capture_shapes`, or what replaces it."""
        super().__init__(config, keeps_kv_cache, can_skip_forward)
        self.sizes: dict[int, list[int]] = {}  # draft length -> the batch sizes with a graph
        compilation = config.compilation_config
        widest = config.uniform_decode_query_len  # A request's rows at the ceiling.
        if not compilation.cudagraph_mode.has_full_cudagraphs():
            return
        captured = capture_shapes(
            compilation.decode_cudagraph_capture_request_sizes or (),
            config.get_decode_cudagraph_query_lens(widest),
            decode_cudagraph_capture_max_tokens(compilation),
        )
        for requests, rows in sorted(captured):
            k = rows - widest + config.num_speculative_tokens
            self.sizes.setdefault(k, []).append(requests)

    def _target_graph(self, requests: int, longest: int, total: int) -> Forward | None:
        sizes = self.sizes.get(longest, [])
        place = bisect_left(sizes, requests)
        if total != requests * longest or place == len(sizes):
            return None
        return Forward(sizes[place], sizes[place] * (longest + 1), eager=False)

    def _drafter_graph(
        self, requests: int, longest: int, total: int, next_k: int
    ) -> Drafting | None:
        target = self._target_graph(requests, longest, total)
        return target and Drafting(target.requests, next_k)


def drafter_shares_experts(config: VllmConfig) -> bool:
    """Tells whether data-parallel ranks share the drafter's experts. Under a dense target, vLLM
    tells each rank that it is alone."""
    drafter = config.speculative_config.draft_model_config
    return config.parallel_config.data_parallel_size > 1 and drafter.is_moe
