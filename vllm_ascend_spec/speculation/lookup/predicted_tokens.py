"""The form in which a request's predicted output goes from the front end to the workers."""

from collections.abc import Sequence

import numpy as np
from vllm.sampling_params import SamplingParams

PREDICTION = "prediction"  # The key in a request's `extra_args`.
MAX_PREDICTED_TOKENS = 32_768
PREDICTION_TILE = 1024  # A worker searches a prediction in tiles of so many tokens.


def pack_prediction(tokens: Sequence[int]) -> bytes:
    """A list would take nine times the memory in the engine, for each of a request's choices."""
    return np.array(tokens, np.int32).tobytes()


def prediction_of(params: SamplingParams | None) -> np.ndarray:
    """Returns the tokens that our front end has checked and packed.

    Another front end may pass on whatever a user sent under that key. That counts as no prediction.
    """
    given = (params.extra_args or {}).get(PREDICTION) if params else None
    return np.frombuffer(given if isinstance(given, bytes) else b"", np.int32)


def max_prediction_tiles(max_model_len: int) -> int:
    """Returns the number of tiles in the longest prediction that a request may have."""
    return -(-min(max_model_len, MAX_PREDICTED_TOKENS) // PREDICTION_TILE)
