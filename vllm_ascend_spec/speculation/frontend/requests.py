"""Refuses requests that a worker could not take, where the same error would end the server."""

from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams

from vllm_ascend_spec.speculation.scheduler.cap import request_cap

# These are the sizes of the worker's tables in vLLM's sample/logit_bias.py. vLLM's front end
# checks the sizes of its other tables itself.
MAX_BIASED_TOKENS = MAX_ALLOWED_TOKENS = 1024
MAX_STOP_TOKENS = 128
_INT64 = range(-(2**63), 2**63)
_RANGES = {
    "top_k": range(-1, 2**64),  # A value past the vocabulary's size means all of it.
    # The worker adds these to the prompt's length in 32 bits.
    "max_tokens": range(2 * 10**9 + 1),
    "min_tokens": range(2 * 10**9 + 1),
}


def _refuse_more_than(most: int, tokens: Any, parameter: str, counted: str = "") -> None:
    if len(tokens or ()) > most:
        raise VLLMValidationError(
            f"{parameter} has {len(tokens):,} tokens{counted}, but the limit is {most:,}. "
            "Give fewer.",
            parameter=parameter,
        )


def check_limits(params: SamplingParams) -> None:
    """Refuses lists too long for the worker's tables, and integers too large for its types."""
    _refuse_more_than(MAX_BIASED_TOKENS, params.logit_bias, "logit_bias")
    _refuse_more_than(MAX_ALLOWED_TOKENS, params.allowed_token_ids, "allowed_token_ids")
    if params.min_tokens:
        counted = " that min_tokens must hold back, the model's own included"
        _refuse_more_than(MAX_STOP_TOKENS, params.all_stop_token_ids, "stop_token_ids", counted)
    numbers = {name: getattr(params, name) for name in params.__struct_fields__}
    numbers |= vars(params.repetition_detection) if params.repetition_detection else {}
    for name, number in numbers.items():
        limits = _RANGES.get(name, _INT64)
        if isinstance(number, int) and number not in limits:
            raise VLLMValidationError(
                f"{name} is out of range. Give at most {limits.stop - 1:,}.",
                parameter=name,
            )


def check_cap(params: SamplingParams) -> None:
    """Refuses an invalid cap on the draft length.

    Without this check, the scheduler logs such a cap and serves the request.
    """
    try:
        request_cap(params)
    except ValueError as error:
        raise VLLMValidationError(str(error), parameter="vllm_xargs") from None
