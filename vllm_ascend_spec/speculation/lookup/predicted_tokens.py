"""Drafts that are copied from text, beside a method's own: what every process knows of them."""

from collections.abc import Sequence
from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from vllm_ascend_spec.speculation.catalog import SHARE_REPLIES, WITH_LOOKUP, drafter_option

PREDICTION = "prediction"  # in a request's `extra_args`. The engine is given its packed tokens
MAX_PREDICTED_TOKENS = 32_768
PREDICTION_TILE = 1024  # tokens. A worker searches a prediction in tiles of this size


class Source(IntEnum):
    METHOD = 0
    LOOKUP = 1
    PREDICTION = 2


class Origin(NamedTuple):
    """Of a request's drafts. It reaches the scheduler in the high bits of vLLM's count of them."""

    source: Source = Source.METHOD
    is_sure: bool = False  # the copy would have replaced any other draft
    own: int = 0  # the method's drafts, which the copy goes on from


A_SOURCE, A_SURE_COPY, AN_OWN_DRAFT = 2**8, 2**10, 2**11


@cache
def origin_in(count: int) -> Origin:
    source = Source(count % A_SURE_COPY // A_SOURCE)
    return Origin(source, bool(count & A_SURE_COPY), count // AN_OWN_DRAFT)


def pack_prediction(tokens: Sequence[int]) -> bytes:
    """A list would take nine times the memory in the engine, for each of a request's choices."""
    return np.array(tokens, np.int32).tobytes()


def prediction_of(sampling_params: Any) -> np.ndarray:
    """The tokens that our front end has checked and packed. Another front end may pass on whatever
    a user sent under that key, which counts as no prediction."""
    given = (getattr(sampling_params, "extra_args", None) or {}).get(PREDICTION)
    return np.frombuffer(given if isinstance(given, bytes) else b"", np.int32)


def most_prediction_tiles(max_model_len: int) -> int:
    """Of one request."""
    return -(-min(max_model_len, MAX_PREDICTED_TOKENS) // PREDICTION_TILE)


def looks_up_too(config: Any) -> bool:
    spec = config.speculative_config
    return bool(spec and drafter_option(spec, WITH_LOOKUP))


def shares_replies(config: Any) -> bool:
    """Whether requests with no `cache_salt` draft from each other's replies."""
    return bool(drafter_option(config.speculative_config, SHARE_REPLIES))


def most_passes(config: Any) -> int:
    """The most that the method itself drafts: the user's `num_speculative_tokens`.

    With a lookup beside it, vLLM's own field holds the most that the lookup drafts.
    """
    spec = config.speculative_config
    return (
        drafter_option(spec, WITH_LOOKUP) if looks_up_too(config) else config.num_speculative_tokens
    )


def make_room_for_lookups(spec: Any, ceiling: int) -> None:
    if drafter_option(spec, WITH_LOOKUP):
        spec.speculator_options[WITH_LOOKUP] = spec.num_speculative_tokens
        spec.num_speculative_tokens = ceiling
