"""The draft mixer's graphs. Each source has its own, so a step replays only those that serve it.

A source's graph finds its candidates, keeps them in a buffer, and mixes them and those of the
sources before it with the method's tokens. So the last graph of a step leaves the result, and
mixing takes no launch of its own.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from vllm_ascend_spec.ascend.graphs.shapes import GraphShapes, work_sizes
from vllm_ascend_spec.speculation.lookup.mixer import DraftMixer
from vllm_ascend_spec.speculation.lookup.source import Candidates, DraftSource
from vllm_ascend_spec.speculation.proposer import NO_DRAFT, Step


class SourceGraph(NamedTuple):
    source: DraftSource
    work: int  # The most that it serves, in the units of the source's `select_work`.
    requests: int
    width: int


def _every_second(sizes: list[int]) -> list[int]:
    """Halves a rising list, and keeps its largest."""
    return sizes[::-2][::-1]


class SourceGraphs:
    """Decides which graphs the sources have, and holds what those pass to each other."""

    def __init__(
        self, mixer: DraftMixer, shapes: GraphShapes, method_tokens: Tensor, budget: int
    ) -> None:
        """The graphs read the method's tokens from `method_tokens`, [requests, ceiling]."""
        self._mixer = mixer
        self._shapes = shapes
        self._method_tokens = method_tokens
        self._mixed_tokens = method_tokens.clone()
        self._kept = {
            source: Candidates(method_tokens.clone(), torch.zeros_like(method_tokens[:, :1]))
            for source in mixer.sources
        }
        self._with_tokens: set[DraftSource] = set()  # The others' buffers hold none.
        self._sizes = {source: self._sizes_for(source) for source in mixer.sources}
        # A scan of the histories is the dearest to pad, and the budget has counted its graphs.
        cheap_to_pad = [source for source in mixer.sources if not source.scans_histories]
        while len(self.all) > budget:
            source = max(cheap_to_pad, key=lambda source: len(self._sizes[source]))
            if len(self._sizes[source]) == 1:
                break
            self._sizes[source] = _every_second(self._sizes[source])

    def _sizes_for(self, source: DraftSource) -> list[int]:
        if source.max_work:
            return work_sizes(source.max_work)
        by_requests = self._shapes.sizes[0]
        return by_requests if source.scans_histories else _every_second(by_requests)

    def _graph(self, source: DraftSource, work: int, width: int) -> SourceGraph:
        # Mixing is so cheap that the largest batch can serve where the work has other units.
        requests = self._shapes.sizes[0][-1] if source.max_work else work
        width = width if source.scans_histories else self._shapes.widths[0]
        return SourceGraph(source, work, requests, width)

    @property
    def groups(self) -> list[list[SourceGraph]]:
        """The graphs of each source and width, the largest first."""
        return [
            [self._graph(source, work, width) for work in sizes[::-1]]
            for source, sizes in self._sizes.items()
            for width in self._shapes.widths[::-1][: None if source.scans_histories else 1]
        ]

    @property
    def all(self) -> list[SourceGraph]:
        return [graph for group in self.groups for graph in group]

    def run(self, graph: SourceGraph, step: Step) -> None:
        """Does the work of one graph. It reads only the device's state."""
        source, rows = graph.source, slice(graph.requests)
        source.prepare(graph.work)
        for buffer, found in zip(self._kept[source], source.candidates(step), strict=True):
            buffer[rows] = found
        self._with_tokens.add(source)
        so_far = self._mixer.sources[: self._mixer.sources.index(source) + 1]
        kept = {each: Candidates._make(t[rows] for t in self._kept[each]) for each in so_far}
        self._mixed_tokens[rows] = self._mixer.mix_kept(step, self._method_tokens[rows], kept)

    def fit(self, works: dict[DraftSource, int], width: int) -> list[SourceGraph] | None:
        """Returns the graphs for a step in order of replay, or None if one source has none."""
        graphs = []
        for source, work in works.items():
            padded = next((size for size in self._sizes[source] if size >= work), None)
            if padded is None:
                return None
            graphs.append(self._graph(source, padded, width))
        return graphs

    def load(self, method_tokens: Tensor, sources: set[DraftSource]) -> Tensor:
        """Readies the buffers for these sources' graphs. Returns where the result will be."""
        requests = len(method_tokens)
        if method_tokens.data_ptr() != self._method_tokens.data_ptr():
            self._method_tokens[:requests] = method_tokens
        for source in self._with_tokens - sources:
            self._kept[source].tokens.fill_(NO_DRAFT)
        self._with_tokens = sources
        return self._mixed_tokens[:requests]
