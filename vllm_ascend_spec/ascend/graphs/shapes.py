"""Decides which graph a decode step takes on our own device, and what it is padded to.

A graph has a *shape*, which is a number of requests and a draft length, and a *width*, which is the
longest KV length that it serves. Both depend only on the configuration, so the scheduler and every
worker agree on them.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

from vllm.config import VllmConfig
from vllm.config.compilation import decode_cudagraph_capture_max_tokens
from vllm.utils.math_utils import round_up

from vllm_ascend_spec.ascend import runtime
from vllm_ascend_spec.ascend.graphs.budget import max_graphs
from vllm_ascend_spec.ascend.ops.choice import verifies_with_ours
from vllm_ascend_spec.speculation.config import spec_config
from vllm_ascend_spec.speculation.lookup.predicted_tokens import max_prediction_tiles
from vllm_ascend_spec.speculation.scheduler.lengths import (
    asked_lengths,
    batch_lengths,
    ceilings_by_batch_size,
    scheduled_ceilings,
)

_VERIFICATIONS = 3  # The graphs of each shape that verification.py can count on.
_MIN_WIDTH = 2048  # tokens of KV length
# In a step with more rows, a draft length below the ceiling is not worth its graphs.
_MAX_ROWS_TO_TUNE = 1024
# When there are too many graphs, these draft lengths lose theirs, in this order.
_LENGTHS_TO_DROP = (11, 4, 5, 2, 7, 3, 1)
# A step with more of a source's work than this, such as tiles of predictions, mixes eagerly.
_MAX_WORK = 1024
# After a long lookup draft, these numbers of draft steps have graphs, as does the drafter's k.
_DRAFT_STEPS_AFTER_LOOKUP = (1, 2, 4)


class GraphShape(NamedTuple):
    """The shape of a graph, or of a batch in which every request has its longest draft."""

    requests: int
    drafts: int  # The draft tokens of each request.

    @property
    def tokens(self) -> int:
        return self.requests * (self.drafts + 1)


def captures_whole_steps(config: VllmConfig) -> bool:
    """Tells whether decode steps run on our graphs.

    If not, any graphs are vLLM's. Those hold only a model's forward pass, and take only batches
    whose requests all have the same draft length.
    """
    return verifies_with_ours() and config.compilation_config.cudagraph_mode.has_full_cudagraphs()


def _widths(longest: int, block: int) -> list[int]:
    """Returns up to three widths in a geometric series that ends at `longest`, in whole blocks."""
    count = sum(longest >= ratio * _MIN_WIDTH for ratio in (2, 16))
    narrower = (_MIN_WIDTH * (longest / _MIN_WIDTH) ** (place / count) for place in range(count))
    return [round_up(math.ceil(kv_len), block) for kv_len in (*narrower, longest)]


def work_sizes(most: int) -> list[int]:
    """Returns the sizes of graph for a source of draft tokens that has up to `most` work."""
    return [2**power for power in range((min(most, _MAX_WORK) - 1).bit_length() + 1)]


def _doubling(sizes: list[int]) -> list[int]:
    """Returns the fewest of these rising sizes that pad no batch to more than twice its size."""
    kept = sizes[:1]
    for size, following in zip(sizes[1:], [*sizes[2:], math.inf], strict=False):
        if following > 2 * (kept[-1] + 1):
            kept.append(size)
    return kept


class GraphShapes:
    """The shapes and widths that have graphs, reduced until they fit the budget."""

    def __init__(self, config: VllmConfig) -> None:
        compilation = config.compilation_config
        spec = config.speculative_config
        ours = spec_config(config) if spec else None
        record = ours and ours.record
        # On a CPU a padded row or draft step costs more than its graph saves.
        self.pads_drafts = not runtime.current().optimizes_for_cpu
        self.widths = _widths(config.model_config.max_model_len, config.cache_config.block_size)
        # A method with weights drafts by forward passes, so its graphs depend on the draft length.
        self.has_draft_steps = bool(record and record.has_weights)
        self._speculates = bool(spec)
        self._ceiling = max(scheduled_ceilings(config))
        self._with_lookup = bool(ours and ours.with_lookup)
        self._has_longer_copies = bool(ours and ours.outdrafts_the_drafter)
        self.method_k: int = min(ours.method_k, self._ceiling) if ours else 0
        scheduler = config.scheduler_config
        # vLLM lowers `max_num_active_seqs` until each request's block of draft tokens fits its
        # buffers.
        max_requests = scheduler.max_num_active_seqs or scheduler.max_num_seqs
        max_tokens = decode_cudagraph_capture_max_tokens(compilation)
        wanted = compilation.decode_cudagraph_capture_request_sizes or ()
        needed = {0, *asked_lengths(config)}
        ceilings = ceilings_by_batch_size(config)
        self.sizes: dict[int, list[int]] = {}  # Draft length -> the batch sizes that have graphs.
        for drafts in sorted({*needed, *batch_lengths(config)}):
            tokens = max_tokens if drafts in needed else min(max_tokens, _MAX_ROWS_TO_TUNE)
            # Under a schedule of lengths, no larger batch is given this draft length.
            largest = max(size for size, ceiling in enumerate(ceilings, 1) if ceiling >= drafts)
            sizes = {min(size, max_requests, largest) for size in wanted}
            if drafts in needed:
                sizes = {min(size, tokens // (drafts + 1)) for size in sizes}
            self.sizes[drafts] = sorted(n for n in sizes if 0 < n * (drafts + 1) <= tokens)
        tiles = max_requests * max_prediction_tiles(config.model_config.max_model_len)
        self._prediction_graphs = len(work_sizes(tiles)) if spec else 0
        self.budget = max_graphs(config)
        self.is_thinned = self.count > self.budget
        if self.is_thinned:
            for _ in self._reductions(needed):
                if self.count <= self.budget:
                    break

    def _reductions(self, needed: set[int]) -> Iterator[None]:
        """Drops a few more graphs on each iteration, first those whose loss costs a step the least.

        A wider mask or a few padding requests cost less than a padded draft length, which
        multiplies every request's rows. The `needed` lengths always keep a graph for their largest
        batch, even under a budget that is too small for those.
        """
        del self.widths[1:-1]
        yield
        for drafts in sorted(self.sizes, key=lambda drafts: (drafts in needed, -drafts)):
            self.sizes[drafts] = _doubling(self.sizes[drafts])
            yield
        for drafts in _LENGTHS_TO_DROP:
            if drafts not in needed:
                self.sizes.pop(drafts, None)
                yield
        del self.widths[:-1]
        yield
        while any(len(sizes) > 1 for sizes in self.sizes.values()):
            drafts = max(self.sizes, key=lambda drafts: (len(self.sizes[drafts]), drafts))
            self.sizes[drafts] = self.sizes[drafts][::-2][::-1]
            yield

    @property
    def all(self) -> list[GraphShape]:
        return [GraphShape(size, drafts) for drafts, sizes in self.sizes.items() for size in sizes]

    @property
    def count(self) -> int:
        """An upper bound on the graphs that the budget must hold. Optional ones get the rest."""
        drafting = sum(len(self.draft_steps_at(shape)) for shape in self.all) * self.has_draft_steps
        # Each batch size has a graph for a lookup method or for a drafter's later draft steps.
        by_requests = self._speculates * len(self.sizes[0])
        by_width = len(self.all) + drafting + by_requests
        verifying = len(self.all) * _VERIFICATIONS
        return 1 + verifying + by_width * len(self.widths) + self.mixing_count

    @property
    def mixing_count(self) -> int:
        """The part of `count` for the draft mixer. Its other sources share the predictions'."""
        lookup = self._with_lookup * len(self.sizes[0]) * len(self.widths)
        return self._prediction_graphs + lookup + self._speculates  # The last is for grammars.

    def draft_steps_at(self, shape: GraphShape) -> list[int]:
        """Returns the number of draft steps in each of the drafter's graphs of this shape.

        A graph normally makes as many draft tokens as the target has just verified. A lookup draft
        can be longer than the drafter's k. Such steps are all padded to the ceiling, so that shape
        has graphs for several numbers of draft steps.
        """
        if self._has_longer_copies and shape.drafts == self._ceiling:
            fewer = [steps for steps in _DRAFT_STEPS_AFTER_LOOKUP if steps < self.method_k]
            return [*fewer, self.method_k]
        return [shape.drafts] if shape.drafts <= self.method_k else []

    def draft_steps(self, shape: GraphShape, wanted: int) -> int:
        """Returns the draft steps of the graph that serves `wanted`, at a `fit_proposer` shape."""
        return next(steps for steps in self.draft_steps_at(shape) if steps >= wanted)

    def fit(self, requests: int, drafts: int) -> GraphShape | None:
        """Returns the shape for a batch whose longest draft is `drafts`, or None to run eagerly."""
        for length, sizes in self.sizes.items():
            suits = length == drafts or (length > drafts and self.pads_drafts)
            if suits and (place := bisect_left(sizes, requests)) < len(sizes):
                return GraphShape(sizes[place], length)
        return None

    def fit_proposer(self, requests: int, verified: int, wanted: int) -> GraphShape | None:
        """Returns the shape of the drafting graph, or None to draft eagerly.

        The batch has just verified up to `verified` draft tokens a request, and wants `wanted`
        more.
        """
        if not self.has_draft_steps:
            return self.fit(requests, 0)
        drafts = max(verified, wanted)
        shape = self.fit(requests, drafts)
        if self._has_longer_copies and shape:
            # Only the ceiling's shape has graphs that make fewer draft tokens than they read.
            needs_fewer_steps = wanted < verified or wanted == 1 < shape.drafts
            if needs_fewer_steps or shape.drafts > self.method_k:
                shape = self.fit(requests, self._ceiling)
        if shape and not self.pads_drafts:
            is_exact = shape.drafts == drafts and self.draft_steps(shape, wanted) == wanted
            return shape if is_exact else None
        return shape

    def width(self, kv_len: int) -> int:
        """Returns the width for KV lengths up to `kv_len`.

        It sizes the block table, the attention mask and a lookup's search.
        """
        return next((width for width in self.widths if width >= kv_len), self.widths[-1])
