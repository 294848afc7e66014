"""Predicts a step's time from the steps measured so far."""

from collections import deque
from functools import lru_cache
from typing import Any

import numpy as np
from scipy.optimize import nnls

from vllm_ascend_spec.speculation.tuner.steps import Shape, Work

# Rows are nearly free while memory is the limit, and cost ever more after that.
_ROW_KNOTS = (0, 2, 4, 8, 16, 32, 64, 128, 256, 512)
# The features that are no part of a shape. They come last.
_CONTEXT, _DRAFTER_CONTEXT, _PREFILLED, _DRAFTER_READ, _WOKEN = range(-5, 0)
_SAMPLES_A_SHAPE, _MAX_SHAPES = 9, 48
_SPELLS_A_KIND, _MAX_KINDS = 6, 24
_LONGEST_SPELL = 6
_NEWS = (2, 5)  # with so many samples of its own, a shape or kind asks for a fit
_STEPS_A_FIT, _MAX_FITS_SAVED = 48, 12  # on average; and how many may come sooner
_OLDEST_FIT = 128  # steps
_TOKENS_READ_IN_A_STEP = 1024  # by a drafter; assumed


@lru_cache(maxsize=1024)
def _features(shape: Shape, prefills: bool) -> np.ndarray:
    (_, rows, eager), (drafted, passes, eager_passes) = shape
    target = (1, eager, prefills, *(max(rows - knot, 0) for knot in _ROW_KNOTS))
    proposer = (passes > 0, max(passes - 1, 0), passes * drafted, eager_passes)
    return np.array([*target, *proposer, *[0] * -_CONTEXT], dtype=float)


def _recent(table: dict[Any, deque[Any]], key: Any, samples: int, keys: int) -> deque[Any]:
    """Forgets the key that has gone unused for longest."""
    found = table[key] = table.pop(key) if key in table else deque(maxlen=samples)
    if len(table) > keys:
        del table[next(iter(table))]
    return found


class StepCosts:
    """Fits costs that cannot be negative. What was never measured tends to look free, which gets
    it tried. A shape that was measured is then moved towards its own time.

    An accelerator's host works ahead of it, and it hands over a step's output before it drafts. So
    there the time between two outputs is `blurred`: it may hold work of the step before or after.
    It is a shape's own only between two steps like it. Other steps are summed, in spells.
    """

    def __init__(self, blurred: bool) -> None:
        self._blurred = blurred
        self._steady: dict[Shape, deque[tuple[float, int]]] = {}  # seconds and context
        # Features over seconds. By kind, so that the usual steps do not crowd the rare ones out.
        self._spells: dict[Any, deque[np.ndarray]] = {}
        self._spell: list[tuple[Work, float]] = []
        self._before: Shape | None = None
        self._held: tuple[Work, float] | None = None  # until the step after it is known
        self._weights = np.zeros(0)
        self._fixed, self._loose = 0.0, list[float]()  # the first and the last of those
        self._corrections: dict[Shape, float] = {}
        self._prices: dict[tuple[Shape, bool], tuple[float, float]] = {}
        self._wakings = self._longest_read = self._unfitted = 0
        self._credit, self._has_news = float(_MAX_FITS_SAVED), False
        self.fits = 0

    def record(self, work: Work, seconds: float) -> None:
        shape = _own(work)
        if not self._blurred:
            self._file(work, seconds, shape is not None)
            self._end_spell()
        else:
            if self._held:
                held, taken = self._held
                self._file(held, taken, shape is not None and self._before == shape == _own(held))
                self._before = _own(held)
            self._held = work, seconds
        self._unfitted += 1
        self._credit = min(self._credit + 1 / _STEPS_A_FIT, _MAX_FITS_SAVED)
        due = self._has_news or self._unfitted >= _OLDEST_FIT
        if due and self._credit >= 1:
            self.fit()

    def interrupt(self) -> None:
        """A step went by untimed."""
        self._end_spell()
        self._before = self._held = None

    def _file(self, work: Work, seconds: float, steady: bool) -> None:
        if steady:
            samples = _recent(self._steady, work.shape, _SAMPLES_A_SHAPE, _MAX_SHAPES)
            samples.append((seconds, work.context))
            self._has_news |= len(samples) in _NEWS
        else:
            self._spell.append((work, seconds))
        if steady or len(self._spell) >= _LONGEST_SPELL:
            self._end_spell()

    def _end_spell(self) -> None:
        if not self._spell:
            return
        works, times = zip(*self._spell, strict=True)
        total, self._spell = sum(map(_row, works)), []
        lengths = sorted(work.longest or 0 for work in works)
        woke = any(work.caught_up for work in works)
        prefills = (sum(work.prefilled for work in works).bit_length() + 2) // 3  # by powers of 8
        size = (works[0].requests - 1).bit_length()
        kind = (size, lengths[0], lengths[-1], woke, prefills)
        spells = _recent(self._spells, kind, _SPELLS_A_KIND, _MAX_KINDS)
        spells.append(np.divide(total, sum(times)))
        self._wakings += woke
        self._longest_read = max(self._longest_read, *map(_read, works))
        self._has_news |= len(spells) in _NEWS or (woke and self._wakings == 2)

    def fit(self) -> None:
        # Each shape's median sample, so that a pause of the machine does not count. Errors are
        # relative, so that a paused spell counts for little.
        rows, counts = [], []
        for shape, samples in self._steady.items():
            seconds, context = sorted(samples)[(len(samples) - 1) // 2]
            rows.append(_row(Work(shape, context)) / seconds)
            counts.append(len(samples))
        spells = [row for kind in self._spells.values() for row in kind]
        if not rows and not spells:
            return
        relative, weight = np.array(rows + spells), np.array(counts + [1] * len(spells))
        # A cost seen once may have been a stall, such as a first compilation. It has to recur.
        relative[:, 1:] *= weight @ (relative[:, 1:] > 0) > 1
        trust = np.sqrt(weight)
        # Of equally good fits, a slight penalty picks the one that blames the fixed cost.
        penalty = 0.02 * np.diag(np.minimum(relative.max(axis=0), np.median(relative[:, 0])))[1:]
        wanted = np.concatenate([trust, np.zeros(len(penalty))])
        system = np.vstack([relative * trust[:, None], penalty])
        self._weights, _ = nnls(system, wanted, maxiter=1000)
        self._fixed, self._loose = float(self._weights[0]), self._weights[_CONTEXT:].tolist()
        fitted = (relative[: len(rows)] @ self._weights).tolist()
        self._corrections = {
            shape: max(ratio, 1e-3) ** -(count / (count + 3))
            for shape, ratio, count in zip(self._steady, fitted, counts, strict=True)
            if count > 2
        }
        self._prices.clear()
        self.fits += 1
        self._credit, self._unfitted, self._has_news = self._credit - 1, 0, False

    def predict(self, shape: Shape, context: float, prefills: bool = False) -> float:
        """Without the prefill's own tokens, and any catching up."""
        if (price := self._prices.get((shape, prefills))) is None:
            factor = 1 if prefills else self._corrections.get(shape, 1)
            fixed = max(float(_features(shape, prefills) @ self._weights), 1e-9)
            a_key = self._loose[_CONTEXT] + self._loose[_DRAFTER_CONTEXT] * shape[1].passes
            price = self._prices[shape, prefills] = factor * fixed, factor * a_key / 1e3
        return price[0] + price[1] * context

    def reading(self, tokens: float) -> float:
        """What a drafter takes for so many tokens of a prompt, or of those that it has missed."""
        # Short reads say little about a long one, which is too dear to try at no price.
        unseen = tokens - 2 * self._longest_read
        guess = max(self._fixed / _TOKENS_READ_IN_A_STEP, self._loose[_PREFILLED] / 100 / 4)
        return max(self._loose[_DRAFTER_READ] * tokens / 100, guess * unseen)

    def waking(self, tokens: int, plain: float) -> float:
        """What a rested draft model takes to catch up. Its pass is taken for a `plain` step until
        it has been measured."""
        if not tokens:
            return 0.0
        return (plain if self._wakings < 2 else self._loose[_WOKEN]) + self.reading(tokens)


def _own(work: Work) -> Shape | None:
    return None if work.prefilled or work.caught_up else work.shape


def _read(work: Work) -> int:
    return (work.shape[1].passes > 0) * work.prefilled + work.caught_up


def _row(work: Work) -> np.ndarray:
    shape, context, _, prefilled, caught_up, _ = work
    row, passes = _features(shape, prefilled > 0).copy(), shape[1].passes
    row[_CONTEXT], row[_DRAFTER_CONTEXT] = context / 1e3, passes * context / 1e3
    row[_PREFILLED], row[_WOKEN] = prefilled / 100, caught_up > 0
    row[_DRAFTER_READ] = _read(work) / 100
    return row
