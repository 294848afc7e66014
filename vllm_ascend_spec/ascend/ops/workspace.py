"""Bounds the memory of work on logits, so that start-up can reserve it.

A whole-batch operator makes several temporaries as large as its input, so callers process the rows
in parts. tests/ascend/ops/test_memory.py checks that every sampling feature fits in the reserve.
"""

from collections.abc import Sequence

LOGITS_AT_ONCE = 2**24  # the most logits in one part, unless a single request has more
BYTES = 64 * LOGITS_AT_ONCE  # the reserve


def parts(count: int, logits_each: int) -> list[slice]:
    """Splits `count` rows or requests, of `logits_each` logits each, into parts.

    There is always at least one part, and a part takes at least one item however large it is.
    """
    size = max(1, LOGITS_AT_ONCE // logits_each)
    return [slice(first, first + size) for first in range(0, max(count, 1), size)]


def ragged_parts(sizes: Sequence[int], logits_a_row: int) -> list[slice]:
    """Splits requests into parts, where request `i` has `sizes[i]` rows of logits."""
    starts, rows_in_part = [0], 0
    for request, size in enumerate(sizes):
        if rows_in_part and (rows_in_part + size) * logits_a_row > LOGITS_AT_ONCE:
            starts.append(request)
            rows_in_part = 0
        rows_in_part += size
    return list(map(slice, starts, [*starts[1:], len(sizes)]))
