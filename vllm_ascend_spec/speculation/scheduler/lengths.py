"""The lengths that a whole batch may take, and graphs for each of them.

vLLM's schedule of lengths cannot give those: there a batch size has one length, and a length has
graphs only up to its last batch size.
"""

import math
from collections.abc import Callable, Iterable, Mapping

from vllm.config import VllmConfig
from vllm.config.compilation import (
    decode_cudagraph_capture_max_tokens,
    decode_cudagraph_capture_shapes,
)
from vllm.v1.spec_decode.dynamic.utils import build_dynamic_sd_schedule_lookup

from vllm_ascend_spec.speculation.config import changes_length, spec_config

Shapes = list[tuple[int, int]]  # (requests, rows of each)
_SIZES_PER_OCTAVE = 2  # A length that we add keeps so many batch sizes for each doubling.


def draft_lengths(ceiling: int) -> list[int]:
    """Returns the lengths that the tuner compares. Long ones are sparse, as each needs graphs."""
    return [length for length in (0, 1, 2, 3, 4, 5, 7, 11) if length < ceiling] + [ceiling]


def ceilings_by_batch_size(config: VllmConfig) -> list[int]:
    """Returns the ceiling for 1 request, for 2 and so on. The user may have set a schedule."""
    spec = config.speculative_config
    ceiling = config.num_speculative_tokens
    most_requests = config.scheduler_config.max_num_seqs
    if spec is None or not (schedule := spec.num_speculative_tokens_per_batch_size):
        return [ceiling] * most_requests
    return build_dynamic_sd_schedule_lookup(schedule, most_requests, ceiling)[1:]


def scheduled_ceilings(config: VllmConfig) -> set[int]:
    return set(ceilings_by_batch_size(config))


def asked_lengths(config: VllmConfig) -> set[int]:
    """Returns the lengths that the user named: each ceiling, and beside a lookup the method's k."""
    ceilings = scheduled_ceilings(config)
    if config.speculative_config is None:
        return ceilings
    return {*ceilings, min(spec_config(config).method_k, max(ceilings))}


def batch_lengths(config: VllmConfig) -> list[int]:
    """Returns every length that a whole batch may take, in rising order."""
    asked = asked_lengths(config)
    return sorted({*asked, *(draft_lengths(max(asked)) if changes_length(config) else ())})


def longest_by_batch_size(config: VllmConfig, max_rows: int | None) -> list[int]:
    """Returns the longest draft for a batch of 0 requests, of 1 and so on. One that exceeds the
    method's k must keep the step within `max_rows`, if that is given."""
    method_k, lengths = spec_config(config).method_k, batch_lengths(config)
    return [
        max(k for k in lengths if max_rows is None or k <= method_k or size * (k + 1) <= max_rows)
        for size in range(config.scheduler_config.max_num_seqs + 1)
    ]


def query_lens_for_each_length(
    config: VllmConfig, widest: int, own: dict[int, int]
) -> dict[int, int]:
    """Adds each of `batch_lengths` to vLLM's `own` query lengths of decode graphs.

    Both map a request's rows to the largest batch that gets a graph. `widest` is a request's rows
    at the ceiling.
    """
    extra_rows = widest - config.num_speculative_tokens
    if not changes_length(config) or extra_rows < 1:
        return own
    # The platform has sized its buffers by this.
    most_tokens = decode_cudagraph_capture_max_tokens(config.compilation_config)
    query_lens = dict(own)
    for rows in (length + extra_rows for length in batch_lengths(config)):
        allowed = max(requests for own_rows, requests in own.items() if own_rows >= rows)
        if requests := min(allowed, most_tokens // rows):
            query_lens[rows] = max(own.get(rows, 0), requests)
    return query_lens


def add_capture_sizes(config: VllmConfig) -> None:
    """Adds the token count of each decode graph to `cudagraph_capture_sizes`.

    Some attention backends keep a graph's buffers only for the counts in that list, and an engine
    that resolves its configuration again refuses a list that is out of date.
    """
    compilation = config.compilation_config
    shapes = decode_cudagraph_capture_shapes(
        compilation.decode_cudagraph_capture_request_sizes or (),
        config.get_decode_cudagraph_query_lens(config.uniform_decode_query_len),
        decode_cudagraph_capture_max_tokens(compilation),
    )
    tokens = {requests * rows for requests, rows in shapes}
    compilation.cudagraph_capture_sizes = sorted({*compilation.cudagraph_capture_sizes, *tokens})


def coarser_capture_shapes(config: VllmConfig) -> Callable[..., Shapes]:
    """Returns a `decode_cudagraph_capture_shapes` with fewer batch sizes for the lengths that we
    add. Each graph costs start-up time, and on Ascend a stream."""
    ceilings = scheduled_ceilings(config)
    # vLLM's own lengths keep all their sizes. Each is given by its rows short of the widest.
    own = {max(ceilings) - min(ceiling, spec_config(config).method_k) for ceiling in ceilings}

    def shapes(sizes: Iterable[int], query_lens: Mapping[int, int], most_tokens: int) -> Shapes:
        largest = {}
        for requests, rows in decode_cudagraph_capture_shapes(sizes, query_lens, most_tokens):
            is_own = max(query_lens) - rows in own
            bucket = requests if is_own else math.ceil(_SIZES_PER_OCTAVE * math.log2(requests))
            largest[rows, bucket] = (requests, rows)
        return list(largest.values())

    return shapes
