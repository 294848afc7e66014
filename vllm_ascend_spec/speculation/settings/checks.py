"""Refuses speculative settings that are incomplete or that would have no effect."""

import dataclasses
import difflib
from collections.abc import Iterable
from typing import Any, get_args

from vllm.config import SpeculativeConfig
from vllm.config.speculative import SpeculativeMethod
from vllm.v1.worker.gpu.spec_decode.speculator_config import registered_speculative_methods

from vllm_ascend_spec.speculation.catalog import (
    ADAPTIVE_LENGTH,
    DRAFTER_OPTIONS,
    METHODS,
    WITH_LOOKUP,
    Method,
    record_of,
)

_DEFAULTS = {
    field.name: getattr(field.default, "default", field.default)
    for field in dataclasses.fields(SpeculativeConfig)
}
# Every method reads these keys.
_COMMON_KEYS = {
    "method",
    "num_speculative_tokens",
    "num_speculative_tokens_per_batch_size",
    "rejection_sample_method",
    ADAPTIVE_LENGTH,
}
# Only some methods read these.
_METHOD_KEYS = {"speculator_options", *(key for each in Method for key in each.record.keys)}
# vLLM 0.35 accepts these and reads them nowhere.
_UNUSED_BY_VLLM = {
    "suffix_decoding_max_spec_factor",
    "suffix_decoding_min_token_prob",
    "parallel_drafting",
}


def vllm_has(method: str) -> bool:
    """Tells whether vLLM knows the method, as a built-in or a registered one."""
    return method in get_args(SpeculativeMethod) or method in registered_speculative_methods()


def did_you_mean(method: str, others: Iterable[str]) -> str:
    """Returns a sentence that names the nearest of our methods and `others`, if any is near."""
    near = difflib.get_close_matches(method, {*METHODS, *others}, n=1)
    return f" Did you mean {near[0]!r}?" if near else ""


def check_length(length: int) -> None:
    if length < 1:
        raise ValueError(
            f"num_speculative_tokens is {length}. Give at least 1, or remove the speculative "
            "settings to decode plainly."
        )


def check(settings: dict[str, Any]) -> list[str]:
    """Checks the keys against the method.

    Returns the keys that are set and that no proposer of ours reads. A platform may read them.
    """
    if not settings.keys() & {"method", "model", "subfolder"}:
        raise ValueError(
            "The speculative settings name no method and no model. "
            f"Set 'method' to one of: {', '.join(Method)}."
        )
    method = settings.get("method", Method.DRAFT_MODEL.value)
    record = record_of(method)
    if "num_speculative_tokens" in settings:
        check_length(settings["num_speculative_tokens"])
    elif record is None or record.needs_length:
        raise ValueError(f"Method {method!r} needs num_speculative_tokens. Try 4.")
    if "tensor_parallel_size" in settings:
        raise ValueError("Speculation has no tensor_parallel_size. Use draft_tensor_parallel_size.")
    if record and record.has_own_checkpoint and not settings.keys() & {"model", "subfolder"}:
        raise ValueError(f"Method {method!r} needs a drafter. Name its folder in 'model'.")

    # A method of another package may read the keys of any method, except our drafters' options.
    allowed = set(record.keys) if record else _METHOD_KEYS - DRAFTER_OPTIONS.keys()
    if settings.get(WITH_LOOKUP) and WITH_LOOKUP in allowed:
        allowed |= set(Method.SUFFIX.record.keys)
    unread = []
    for key, value in settings.items():
        if key in _COMMON_KEYS | allowed or value == _DEFAULTS.get(key, False):
            continue
        if key == "speculator_options" and not value:
            continue
        if key in _METHOD_KEYS | _UNUSED_BY_VLLM:
            raise ValueError(f"{key} would have no effect with method {method!r}. Remove it.")
        unread.append(key)
    return unread
