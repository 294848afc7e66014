"""Gives each length that the tuner may pick its graphs, and leaves the platform's own as they are.

vLLM's schedule of lengths cannot do it: there a batch size has one length, and a length has graphs
only up to its last batch size.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from vllm.config.compilation import (
    decode_cudagraph_capture_max_tokens,
    decode_cudagraph_capture_shapes,
)

from vllm_ascend_spec.catalog.control import Control, control_of
from vllm_ascend_spec.scheduling.lengths import batch_lengths, scheduled_ceilings

Shapes = list[tuple[int, int]]  # requests, and rows of each
_SIZES_AN_OCTAVE = 2


def with_each_length(config: Any, widest: int, own: dict[int, int]) -> dict[int, int]:
    """Rows a request -> the most requests. `widest` is the rows at the ceiling."""
    extra_rows = widest - config.num_speculative_tokens
    if control_of(config) is not Control.TUNES or extra_rows < 1:
        return own
    # The platform has sized its buffers by this.
    most_tokens = decode_cudagraph_capture_max_tokens(config.compilation_config)
    query_lens = dict(own)
    for rows in (length + extra_rows for length in batch_lengths(config)):
        allowed = max(requests for theirs, requests in own.items() if theirs >= rows)
        if requests := min(allowed, most_tokens // rows):
            query_lens[rows] = max(own.get(rows, 0), requests)
    return query_lens


def record_sizes(config: Any) -> None:
    """Some attention backends keep a graph's buffers only for the token counts on record."""
    compilation = config.compilation_config
    shapes = decode_cudagraph_capture_shapes(
        compilation.decode_cudagraph_capture_request_sizes or (),
        config.get_decode_cudagraph_query_lens(config.uniform_decode_query_len),
        decode_cudagraph_capture_max_tokens(compilation),
    )
    tokens = {requests * rows for requests, rows in shapes}
    compilation.cudagraph_capture_sizes = sorted({*compilation.cudagraph_capture_sizes, *tokens})


def fewer_shapes(config: Any) -> Callable[..., Shapes]:
    """Each graph costs start-up time, and on Ascend a stream. Our lengths get a coarser grid."""
    ceilings = scheduled_ceilings(config)
    own = {max(ceilings) - ceiling for ceiling in ceilings}  # in rows short of the widest

    def shapes(sizes: Iterable[int], query_lens: Mapping[int, int], most_tokens: int) -> Shapes:
        largest = {}
        for requests, rows in decode_cudagraph_capture_shapes(sizes, query_lens, most_tokens):
            is_own = max(query_lens) - rows in own
            bucket = requests if is_own else math.ceil(_SIZES_AN_OCTAVE * math.log2(requests))
            largest[rows, bucket] = (requests, rows)
        return list(largest.values())

    return shapes
