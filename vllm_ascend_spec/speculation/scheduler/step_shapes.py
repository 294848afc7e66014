"""What a step makes the device run: which graphs, padded to what."""

from bisect import bisect_left
from functools import lru_cache
from typing import Any, NamedTuple

from vllm.config.compilation import (
    decode_cudagraph_capture_max_tokens,
    decode_cudagraph_capture_shapes,
)

from vllm_ascend_spec.ascend import runtime
from vllm_ascend_spec.ascend.graphs.shapes import (
    GraphShapes,
    Padded,
    captures_whole_steps,
    drafter_shares_experts,
)
from vllm_ascend_spec.speculation.catalog import method_of, record_of
from vllm_ascend_spec.speculation.config import changes_length
from vllm_ascend_spec.speculation.lookup.predicted_tokens import most_passes
from vllm_ascend_spec.speculation.scheduler.lengths import fewer_shapes


class Forward(NamedTuple):
    """The target's part, with its padding."""

    requests: int
    rows: int
    eager: bool


class Drafting(NamedTuple):
    """The proposer's part, likewise."""

    requests: int = 0
    passes: int = 0
    eager_passes: int = 0


Shape = tuple[Forward, Drafting]


class Work(NamedTuple):
    shape: Shape
    context: int  # tokens, over all requests
    requests: int = 0
    prefilled: int = 0  # tokens
    caught_up: int = 0  # tokens that a rested draft model reads first, in an eager pass
    longest: int | None = None  # of the drafts that it verifies. None if no request decodes


def drafter_can_rest(config: Any) -> bool:
    spec = config.speculative_config
    record = record_of(method_of(spec))
    return (
        runtime.is_active()
        and bool(record and record.can_skip_forward)
        and not drafter_shares_experts(config)
        and not spec.draft_model_config.get_sliding_window()  # it frees what catching up would need
    )


def _even_graphs(config: Any) -> dict[int, list[int]]:
    """vLLM's own graphs: drafts -> the request counts that have one."""
    compilation, sizes = config.compilation_config, dict[int, list[int]]()
    if compilation.cudagraph_mode.has_full_cudagraphs():
        thinned = changes_length(config) and not runtime.is_active()
        widest = config.uniform_decode_query_len
        for requests, rows in sorted(
            (fewer_shapes(config) if thinned else decode_cudagraph_capture_shapes)(
                compilation.decode_cudagraph_capture_request_sizes or (),
                config.get_decode_cudagraph_query_lens(widest),
                decode_cudagraph_capture_max_tokens(compilation),
            )
        ):
            sizes.setdefault(rows - widest + config.num_speculative_tokens, []).append(requests)
    return sizes


class StepShapes:
    def __init__(self, config: Any) -> None:
        spec, ours = config.speculative_config, runtime.is_active()
        record = record_of(method_of(spec))
        self._whole = GraphShapes(config) if captures_whole_steps(config) else None
        self._even = {} if self._whole else _even_graphs(config)
        self._looks_up = bool(record and not record.has_weights)
        self._eager_drafter = bool(spec.enforce_eager) and not self._looks_up
        self._one_pass = self._looks_up or bool(record and record.one_pass)
        self.can_skip_forward = drafter_can_rest(config)
        self.most_passes = most_passes(config)
        # Whether a step with copied drafts may ask fewer of the method. Ranks agree on one length.
        self.saves_passes = bool(record and record.has_weights) and not drafter_shares_experts(
            config
        )
        # A drafter with a KV cache makes its first pass even when no draft is wanted. A block's
        # cache takes no pass, and costs every step the same.
        has_cache = bool(record.has_weights and not record.stages) if record else not ours
        self._keeps_cache = has_cache and not self.can_skip_forward
        self._has_later_graphs = has_cache and not self._eager_drafter
        # Another platform's step outside its graphs is too slow to be worth trying.
        self.keeps_even = bool(self._even) and not ours
        self.rows_are_dear = ours and runtime.current().optimizes_for_cpu
        # Whether the rows of missing drafts are left out: see the runner's take_draft_token_ids.
        self.trims = self.rows_are_dear and not config.scheduler_config.async_scheduling
        self.of = lru_cache(maxsize=4096)(self._of)

    def favours_even(self, requests: int, drafts: int) -> bool:
        """Whether a request with fewer drafts than the others saves nothing."""
        return self.keeps_even or bool(self._whole and self._whole.fit(requests, drafts))

    def _of(self, requests: int, most: int, drafts: int, wanted: int, prefills: bool) -> Shape:
        """A step verifies `drafts`, `most` of one request, and then drafts `wanted` for each."""
        target = proposer = None
        if self._whole and not prefills:
            target = self._whole.fit(requests, most)
            proposer = self._whole.fit_proposer(requests, most, wanted)
        elif not prefills and drafts == requests * most:
            sizes = self._even.get(most, [])
            if (place := bisect_left(sizes, requests)) < len(sizes):
                target, proposer = Padded(sizes[place], most), Padded(sizes[place], wanted)
        forward = Forward(requests, requests + drafts, True)
        if target:
            forward = Forward(target.requests, target.tokens, False)
        if not wanted and not self._keeps_cache:
            return forward, Drafting()
        passes = 1 if self._one_pass else max(wanted, 1)
        if proposer and not self._eager_drafter:
            made = proposer.drafts
            if self._whole and self._whole.drafts_in_passes:
                made = self._whole.passes(proposer, wanted)
            padded = 1 if self._one_pass else max(made, passes)
            return forward, Drafting(proposer.requests, padded)
        # Passes after the first have graphs of their own: see ascend/graphs/later_passes.py.
        later = self._has_later_graphs and self._whole and self._whole.fit(requests, 0)
        return forward, Drafting(requests, passes, 1 if later else passes)
