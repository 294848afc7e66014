"""Tells the tuner which of vLLM's graphs a step takes. A back end with its own overrides that."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

from vllm.config import VllmConfig
from vllm.config.compilation import decode_cudagraph_capture_max_tokens

from vllm_ascend_spec.speculation.config import reason_for_no_drafter, spec_config
from vllm_ascend_spec.speculation.scheduler.lengths import Shapes
from vllm_ascend_spec.speculation.tuner.steps import Drafting, Forward, Shape


@dataclass(frozen=True, kw_only=True)
class RunnerTraits:
    """What only the back end knows about its steps. `StepModel` explains the other fields."""

    keeps_kv_cache: bool  # The drafter has a KV cache that a forward pass fills.
    can_skip_forward: bool = False
    rows_are_expensive: bool = False
    trims_missing_rows: bool = False
    workers_set_length: bool = False  # `Capabilities` explains this.


class StepShapes(ABC):
    """The part of a `StepModel` that follows from the method. That class explains the fields."""

    def __init__(self, config: VllmConfig, traits: RunnerTraits, keeps_even: bool) -> None:
        ours = spec_config(config)
        looks_up = ours.record is not None and not ours.record.has_weights
        self.method_k = ours.method_k
        self.can_skip_forward = traits.can_skip_forward
        self.keeps_even = keeps_even or traits.workers_set_length
        self.rows_are_expensive = traits.rows_are_expensive
        self.trims_missing_rows = traits.trims_missing_rows
        self.has_a_drafter = reason_for_no_drafter(config) is None
        # Data-parallel ranks that share the drafter's experts must all take the same draft steps.
        # A platform may split other parts of a drafter between them too, such as its output layer.
        self.saves_draft_steps = bool(
            ours.record
            and ours.record.has_weights
            and not (traits.workers_set_length or drafter_shares_experts(config))
        )
        self._drafts_eagerly = bool(config.speculative_config.enforce_eager) and not looks_up
        self._drafts_in_one_pass = looks_up or bool(ours.record and ours.record.one_pass)
        self.stops_when_unsure = (
            self.trims_missing_rows and self.saves_draft_steps and not self._drafts_in_one_pass
        )
        self._always_makes_a_pass = traits.keeps_kv_cache and not traits.can_skip_forward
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
        traits: RunnerTraits,
        capture_shapes: Callable[..., Shapes],
        stays_on_graphs: bool,
    ) -> None:
        """`capture_shapes` is vLLM's `decode_cudagraph_capture_shapes`, or what replaces it.

        With `stays_on_graphs`, the tuner gives all of a batch's requests one draft length, unless
        the runner has no graphs at all.
        """
        self._sizes = _sizes_with_graphs(config, capture_shapes)
        super().__init__(config, traits, keeps_even=stays_on_graphs and bool(self._sizes))

    def _target_graph(self, requests: int, longest: int, total: int) -> Forward | None:
        sizes = self._sizes.get(longest, [])
        place = bisect_left(sizes, requests)
        if total != requests * longest or place == len(sizes):
            return None
        return Forward(sizes[place], sizes[place] * (longest + 1), eager=False)

    def _drafter_graph(
        self, requests: int, longest: int, total: int, next_k: int
    ) -> Drafting | None:
        target = self._target_graph(requests, longest, total)
        return target and Drafting(target.requests, next_k)


def _sizes_with_graphs(
    config: VllmConfig, capture_shapes: Callable[..., Shapes]
) -> dict[int, list[int]]:
    """Returns the batch sizes that have one of vLLM's graphs, for each draft length."""
    compilation = config.compilation_config
    if not compilation.cudagraph_mode.has_full_cudagraphs():
        return {}
    widest = config.uniform_decode_query_len  # A request's rows at the ceiling.
    captured = capture_shapes(
        compilation.decode_cudagraph_capture_request_sizes or (),
        config.get_decode_cudagraph_query_lens(widest),
        decode_cudagraph_capture_max_tokens(compilation),
    )
    sizes: dict[int, list[int]] = {}
    for requests, rows in sorted(captured):
        sizes.setdefault(rows - widest + config.num_speculative_tokens, []).append(requests)
    return sizes


def drafter_shares_experts(config: VllmConfig) -> bool:
    """Tells whether data-parallel ranks share the drafter's experts. Under a dense target, vLLM
    tells each rank that it is alone."""
    drafter = config.speculative_config.draft_model_config
    return config.parallel_config.data_parallel_size > 1 and drafter.is_moe
