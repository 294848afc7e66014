"""Chooses the steps to time at start-up, within a budget of seconds.

The batch grows from one request, and each size gets a few draft lengths. Nothing here reads a
clock, so ranks that are told the same times choose the same steps.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from vllm_ascend_spec.speculation.tuner.steps import StepModel, Timing, Work

_BATCH_SIZES = (1, 4, 16, 64)
# Each step is run so often, in turns with the others, and its shortest time counts. The first run
# may compile a kernel, and any run may meet a stall.
_ROUNDS = 2
# The budget counts the shortest times, since a request would have had to wait for a compilation
# too. With everything counted, no step begins after so many budgets.
_MAX_OVERRUN = 5


class Trial(NamedTuple):
    """A step to time."""

    requests: int
    verified: int  # The draft tokens of each request that decodes.
    draft_steps: int  # The tokens that the method then drafts for each.
    prefills: bool = False  # One of the requests is new, which makes the step eager.


def wanted_trials(
    shapes: StepModel, lengths: Sequence[int], longest_by_batch_size: Sequence[int]
) -> dict[Trial, Work]:
    """Returns the steps that are worth timing, in the order in which to time them.

    `lengths` are those that a whole batch may take, in rising order. `longest_by_batch_size` has
    the longest for 0 requests, for 1 and so on up to the largest batch.
    """
    trials: dict[Trial, Work] = {}
    for size in sorted({min(size, len(longest_by_batch_size) - 1) for size in _BATCH_SIZES}):
        allowed = [k for k in lengths if 0 < k <= longest_by_batch_size[size]]
        for trial in _trials(size, allowed, shapes.method_k):
            _, verified, draft_steps, prefills = trial
            shape = shapes.shape(
                size, verified, (size - prefills) * verified, draft_steps, prefills
            )
            work = Work(shape, context=0, requests=size, prefilled=int(prefills))
            if work not in trials.values():
                trials[trial] = work
    return trials


def time_trials(
    run: Callable[[Trial], float], trials: Mapping[Trial, Work], budget: float
) -> list[Timing]:
    """Times the `trials` that fit in the budget, through `run`, which returns a step's seconds.

    Returns nothing if none of them verified a draft, since the others alone compare nothing.
    """
    shortest: dict[Trial, float] = {}
    elapsed = 0.0

    def time(trial: Trial) -> None:
        nonlocal elapsed
        seconds = run(trial)
        elapsed += seconds
        shortest[trial] = min(seconds, shortest.get(trial, seconds))

    def rows(trial: Trial) -> int:
        return trials[trial].shape[0].rows

    def fits(trial: Trial) -> bool:
        # At worst, the time grows in proportion to the rows.
        guesses = (shortest[other] * max(rows(trial) / rows(other), 1) for other in shortest)
        expected = sum(shortest.values()) + min(guesses, default=0)
        return _ROUNDS * expected <= budget and elapsed <= _MAX_OVERRUN * budget

    for _, same_size in groupby(trials, key=lambda trial: trial.requests):
        chosen = []
        for trial in same_size:
            if not shortest:
                run(trial)  # The very first step may be slow enough to use up the budget.
            if fits(trial):
                time(trial)
                chosen.append(trial)
        for trial in chosen * (_ROUNDS - 1):
            time(trial)
    if not any(trial.verified for trial in shortest):
        return []
    return [Timing(trials[trial], seconds) for trial, seconds in shortest.items()]


def _trials(requests: int, lengths: list[int], method_k: int) -> Iterator[Trial]:
    """Yields one batch size's steps, the most telling first. `lengths` rise, and do not hold 0."""
    yield Trial(requests, 0, 0)
    if not lengths:
        return
    short, middle, longest = lengths[0], lengths[(len(lengths) - 1) // 2], lengths[-1]
    for length in (middle, longest, short) if requests == 1 else (short, middle, longest):
        yield Trial(requests, length, min(length, method_k))
    if requests == 1:
        yield Trial(requests, longest, 0)  # It tells the cost of rows from that of draft steps.
    else:
        yield Trial(requests, middle, min(middle, method_k), prefills=True)
        if requests <= _BATCH_SIZES[1]:  # It tells the target's launches from the drafter's.
            yield Trial(requests, 0, 0, prefills=True)
