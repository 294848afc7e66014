"""Keeps the times of measured steps in windows, within which the machine's speed is taken as one.

A window is a short run of consecutive steps. It holds two kinds of sample:

- A *steady* step only decodes, and its time is known to be its own. A window's steady steps of one
  shape are represented by their median, so that a pause among them does not count at all.
- A *span* is a short run of other steps, whose work and times are summed.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from vllm_ascend_spec.speculation.tuner.steps import Shape, Work

_MAX_SPAN_STEPS = 6
_WINDOW_STEPS = 24
# So many samples are in the next window too, so that a change of shape at the edge is not lost.
_OVERLAP = 3
_WINDOWS_PER_KIND, _MAX_KINDS = 3, 24
_NEWS_AT_SAMPLES = (2, 5)  # A shape or a kind of span is news when it has had so many samples.
_MAX_COUNTED = 128


class Window(NamedTuple):
    features: np.ndarray  # [samples, features]
    seconds: list[float]
    repeats: list[int]  # How many steady steps each sample represents, or 1 for a span.
    shapes: list[Shape | None]  # It is None for a span.


class _Sample(NamedTuple):
    works: tuple[Work, ...]
    seconds: float
    shape: Shape | None


class Windows:
    """An accelerator's host works ahead of it, and hands over a step's output before it drafts.
    There `steps_overlap`: the time between two outputs may hold work of the step before or after,
    so a step is steady only between two others of its shape."""

    def __init__(self, steps_overlap: bool, features: Callable[[Work], np.ndarray]) -> None:
        self._steps_overlap = steps_overlap
        self._features = features
        # Windows are kept by kind, so that the usual ones do not crowd out the rare ones.
        self._closed: dict[Hashable, deque[Window]] = {}
        self._open: list[_Sample] = []
        self._open_steps = 0
        self._open_span: list[tuple[Work, float]] = []
        # Where steps overlap, one is held until the next is known, beside the shape before it.
        self._held: tuple[Work, float] | None = None
        self._shape_before: Shape | None = None
        self._counts: dict[Hashable, int] = {}  # The samples of each shape and kind of span.
        self.has_news = False  # The reader resets this.
        self.catch_ups = 0  # Spans that had a KV catch-up.
        self.longest_read = 0  # The most tokens that the drafter has read in a measured step.

    def __iter__(self) -> Iterator[Window]:
        for kind in self._closed.values():
            yield from kind
        if self._open:
            yield self._summary()

    def record(self, work: Work, seconds: float) -> None:
        shape = _decode_shape(work)
        if not self._steps_overlap:
            self._add_step(work, seconds, shape is not None)
            self._close_span()
            return
        if self._held:
            held, held_seconds = self._held
            steady = shape is not None and self._shape_before == shape == _decode_shape(held)
            self._add_step(held, held_seconds, steady)
            self._shape_before = _decode_shape(held)
        self._held = work, seconds

    def interrupt(self) -> None:
        """Notes that a step went by untimed."""
        self._close_span()
        self._shape_before = self._held = None

    def _add_step(self, work: Work, seconds: float, steady: bool) -> None:
        if steady:
            self._close_span()
            self._add_sample(_Sample((work,), seconds, work.shape), work.shape)
        else:
            self._open_span.append((work, seconds))
            if len(self._open_span) >= _MAX_SPAN_STEPS:
                self._close_span()

    def _close_span(self) -> None:
        if not self._open_span:
            return
        works, times = zip(*self._open_span, strict=True)
        self._open_span = []
        if any(work.caught_up for work in works):
            self.catch_ups += 1
            self.has_news |= self.catch_ups == 2
        self.longest_read = max(self.longest_read, *map(drafter_read, works))
        self._add_sample(_Sample(works, sum(times), None), _kind(works))

    def _add_sample(self, sample: _Sample, counted_as: Hashable) -> None:
        count = self._counts[counted_as] = self._counts.pop(counted_as, 0) + 1
        _drop_oldest(self._counts, _MAX_COUNTED)
        self.has_news |= count in _NEWS_AT_SAMPLES
        self._open.append(sample)
        self._open_steps += len(sample.works)
        if self._open_steps >= _WINDOW_STEPS:
            self._close_window()

    def _close_window(self) -> None:
        kind = _kind([work for sample in self._open for work in sample.works])
        others = self._closed.pop(kind, None) or deque(maxlen=_WINDOWS_PER_KIND)
        others.append(self._summary())
        self._closed[kind] = others
        _drop_oldest(self._closed, _MAX_KINDS)
        last = self._open[-_OVERLAP:]
        self._open = [sample for sample in last if sample.shape] or last[-1:]
        self._open_steps = 0

    def _summary(self) -> Window:
        """Returns the open window's spans, and its median steady step of each shape."""
        by_shape: dict[Shape | None, list[_Sample]] = defaultdict(list)
        for sample in self._open:
            by_shape[sample.shape].append(sample)
        kept = by_shape.pop(None, [])
        repeats = [1] * len(kept)
        for alike in by_shape.values():
            kept.append(sorted(alike, key=lambda sample: sample.seconds)[(len(alike) - 1) // 2])
            repeats.append(len(alike))
        return Window(
            features=np.array([sum(map(self._features, sample.works)) for sample in kept]),
            seconds=[sample.seconds for sample in kept],
            repeats=repeats,
            shapes=[sample.shape for sample in kept],
        )


def drafter_read(work: Work) -> int:
    """Returns how many prompt tokens and missed tokens the drafter read."""
    return (work.shape[1].draft_steps > 0) * work.prefilled + work.caught_up


def _decode_shape(work: Work) -> Shape | None:
    """Returns the step's shape, or None if it did more than decode."""
    return None if work.prefilled or work.caught_up else work.shape


def _kind(works: Sequence[Work]) -> Hashable:
    lengths = [(work.longest or 0, work.shape[1].draft_steps) for work in works]
    # Prompt tokens are grouped by powers of 8, and requests by powers of 2.
    prefills = (sum(work.prefilled for work in works).bit_length() + 2) // 3
    size = (works[0].requests - 1).bit_length()
    return size, min(lengths), max(lengths), any(work.caught_up for work in works), prefills


def _drop_oldest(table: dict[Hashable, Any], size: int) -> None:
    if len(table) > size:
        del table[next(iter(table))]
