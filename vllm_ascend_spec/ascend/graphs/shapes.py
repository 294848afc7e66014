"""Which graph a decode step takes on our own device, and what it is padded to.

A pure function of the configuration, so that the scheduler and every worker agree.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator
from typing import Any, NamedTuple

from vllm.config.compilation import decode_cudagraph_capture_max_tokens
from vllm.utils.math_utils import round_up

from vllm_ascend_spec.ascend import runtime
from vllm_ascend_spec.ascend.limits import MAX_GRAPHS
from vllm_ascend_spec.ascend.ops.choice import verifies_with_ours
from vllm_ascend_spec.speculation.config import spec_config
from vllm_ascend_spec.speculation.lookup.predicted_tokens import max_prediction_tiles
from vllm_ascend_spec.speculation.scheduler.lengths import (
    asked_lengths,
    batch_lengths,
    ceilings_by_batch_size,
    scheduled_ceilings,
)

_WAYS_TO_VERIFY = 3  # greedy, sampled, and sampled with a filter
_NARROWEST = 2048  # keys
_MAX_ROWS_TO_TUNE = 1024  # in a larger step, a length under the ceiling is not worth its graphs
_FIRST_TO_GO = (11, 4, 5, 2, 7, 3, 1)
_MAX_PREDICTION_TILES = 1024  # of a graph. A step with more follows its predictions eagerly
_PASSES_AFTER_A_COPY = (1, 2, 4)  # with graphs, beside the drafter's most


class Padded(NamedTuple):
    requests: int
    drafts: int  # of each

    @property
    def tokens(self) -> int:
        return self.requests * (self.drafts + 1)


def captures_whole_steps(config: Any) -> bool:
    """Otherwise any graphs are vLLM's, which hold a model alone and take only even batches."""
    return verifies_with_ours() and config.compilation_config.cudagraph_mode.has_full_cudagraphs()


def _widths(longest: int, block: int) -> list[int]:
    """At most three, in even ratios."""
    count = sum(longest >= ratio * _NARROWEST for ratio in (2, 16))
    narrower = (_NARROWEST * (longest / _NARROWEST) ** (place / count) for place in range(count))
    return [round_up(math.ceil(keys), block) for keys in (*narrower, longest)]


def _doubling(sizes: list[int]) -> list[int]:
    """The fewest of these rising sizes that pad no batch to more than twice its own."""
    kept = sizes[:1]
    for size, following in zip(sizes[1:], [*sizes[2:], math.inf], strict=False):
        if following > 2 * (kept[-1] + 1):
            kept.append(size)
    return kept


class GraphShapes:
    def __init__(self, config: Any) -> None:
        compilation, spec = config.compilation_config, config.speculative_config
        ours = spec_config(config) if spec else None
        record = ours and ours.record
        # On a CPU a padded row or pass costs more than its graph saves.
        self.pads_drafts = not runtime.current().optimizes_for_cpu
        self.widths = _widths(config.model_config.max_model_len, config.cache_config.block_size)
        self.drafts_in_passes = bool(record and record.has_weights)
        self._speculates = bool(spec)
        self._ceiling = max(scheduled_ceilings(config))
        self._looks_up = bool(ours and ours.with_lookup)
        self.method_k: int = min(ours.method_k, self._ceiling) if ours else 0
        # vLLM lowers the first until a block of drafts for each request fits its buffers.
        scheduler = config.scheduler_config
        most_requests = scheduler.max_num_active_seqs or scheduler.max_num_seqs
        most_tokens = decode_cudagraph_capture_max_tokens(compilation)
        wanted = compilation.decode_cudagraph_capture_request_sizes or ()
        needed, ceilings = {0, *asked_lengths(config)}, ceilings_by_batch_size(config)
        self.sizes: dict[int, list[int]] = {}  # drafts -> the request counts that have graphs
        for drafts in sorted({*needed, *batch_lengths(config)}):
            tokens = most_tokens if drafts in needed else min(most_tokens, _MAX_ROWS_TO_TUNE)
            # Under a schedule of lengths, no larger batch is given so many drafts.
            largest = max(size for size, ceiling in enumerate(ceilings, 1) if ceiling >= drafts)
            sizes = {min(size, most_requests, largest) for size in wanted}
            if drafts in needed:
                sizes = {min(size, tokens // (drafts + 1)) for size in sizes}
            self.sizes[drafts] = sorted(n for n in sizes if 0 < n * (drafts + 1) <= tokens)
        tiles = most_requests * max_prediction_tiles(config.model_config.max_model_len)
        doublings = (min(tiles, _MAX_PREDICTION_TILES) - 1).bit_length()
        self.prediction_tiles = [2**power for power in range(doublings + 1) if spec]
        self.is_thinned, economies = self.count > MAX_GRAPHS, self._economies(needed)
        while self.count > MAX_GRAPHS:
            next(economies)

    def _economies(self, needed: set[int]) -> Iterator[None]:
        """Gives up a few more graphs at each step, those first whose loss costs a step the least.

        A wider mask or a few padded requests cost less than a padded length, which multiplies every
        request's rows. The `needed` lengths keep a graph for their largest batch to the end.
        """
        del self.widths[1:-1]
        yield
        for drafts in sorted(self.sizes, key=lambda drafts: (drafts in needed, -drafts)):
            self.sizes[drafts] = _doubling(self.sizes[drafts])
            yield
        for drafts in _FIRST_TO_GO:
            if drafts not in needed:
                self.sizes.pop(drafts, None)
                yield
        del self.widths[:-1]
        yield
        while True:
            drafts = max(self.sizes, key=lambda drafts: (len(self.sizes[drafts]), drafts))
            self.sizes[drafts] = self.sizes[drafts][::-2][::-1]
            yield

    @property
    def all(self) -> list[Padded]:
        return [Padded(size, drafts) for drafts, sizes in self.sizes.items() for size in sizes]

    @property
    def count(self) -> int:
        """Of graphs, at most."""
        drafting = sum(len(self.passes_at(shape)) for shape in self.all) * self.drafts_in_passes
        # Each size of batch has a graph for the method's lookup or for its later passes, and one
        # more for a lookup beside a drafter.
        by_requests = (self._speculates + self._looks_up) * len(self.sizes[0])
        by_width = len(self.all) + drafting + by_requests
        verifying = len(self.all) * _WAYS_TO_VERIFY
        return 1 + verifying + by_width * len(self.widths) + len(self.prediction_tiles)

    def passes_at(self, shape: Padded) -> list[int]:
        """The drafts that each of a drafter's graphs of this shape makes. It reads as many as it
        makes, except after long copies, which all take the widest shape."""
        if self._looks_up and shape.drafts == self._ceiling:
            fewer = [passes for passes in _PASSES_AFTER_A_COPY if passes < self.method_k]
            return [*fewer, self.method_k]
        return [shape.drafts] if shape.drafts <= self.method_k else []

    def passes(self, shape: Padded, wanted: int) -> int:
        """Of the graph that serves `wanted`, at a shape from `fit_proposer`."""
        return next(passes for passes in self.passes_at(shape) if passes >= wanted)

    def fit(self, requests: int, drafts: int) -> Padded | None:
        """For a batch in which no request has more drafts. None if it runs eagerly."""
        for length, sizes in self.sizes.items():
            suits = length == drafts or (length > drafts and self.pads_drafts)
            if suits and (place := bisect_left(sizes, requests)) < len(sizes):
                return Padded(sizes[place], length)
        return None

    def fit_proposer(self, requests: int, verified: int, wanted: int) -> Padded | None:
        """For the drafts after such a batch."""
        if not self.drafts_in_passes:
            return self.fit(requests, 0)
        shape = self.fit(requests, drafts := max(verified, wanted))
        if self._looks_up and shape:
            # Only the widest shape has graphs that make fewer passes than they read drafts.
            needs_fewer_passes = wanted < verified or wanted == 1 < shape.drafts
            if needs_fewer_passes or shape.drafts > self.method_k:
                shape = self.fit(requests, self._ceiling)
        if shape and not self.pads_drafts:
            return shape if (shape.drafts, self.passes(shape, wanted)) == (drafts, wanted) else None
        return shape

    def width(self, keys: int) -> int:
        """Of the block table, the mask and a lookup's search, when no request is longer."""
        return next((width for width in self.widths if width >= keys), self.widths[-1])
