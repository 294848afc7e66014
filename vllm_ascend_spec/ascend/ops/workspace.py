"""Bounds the memory of work on logits, so that start-up can reserve it.

Whole-batch operators make several temporaries as large as their input, so they take the rows in
parts. tests/ascend/ops/test_memory.py holds every sampling feature to the reserve.
"""

from collections.abc import Sequence

LOGITS_AT_ONCE = 2**24
BYTES = 64 * LOGITS_AT_ONCE


def parts(count: int, logits_each: int) -> list[slice]:
    """Splits `count` rows or requests. There is always a part, and each has at least one."""
    size = max(1, LOGITS_AT_ONCE // logits_each)
    return [slice(first, first + size) for first in range(0, max(count, 1), size)]


def ragged_parts(sizes: Sequence[int], logits_a_row: int) -> list[slice]:
    """The same for requests that have these numbers of rows."""
    starts, held = [0], 0
    for request, size in enumerate(sizes):
        if held and (held + size) * logits_a_row > LOGITS_AT_ONCE:
            starts.append(request)
            held = 0
        held += size
    return list(map(slice, starts, [*starts[1:], len(sizes)]))
