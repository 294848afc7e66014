"""Refuses, by name, every setting that would not act."""

import dataclasses
import difflib
from typing import Any, get_args

from vllm.config import SpeculativeConfig
from vllm.config.speculative import MTPModelTypes, SpeculativeMethod
from vllm.v1.worker.gpu.spec_decode.speculator_config import registered_speculative_methods

from vllm_ascend_spec.ascend.limits import MAX_DRAFT_TOKENS
from vllm_ascend_spec.ascend.ops.choice import verifies_with_ours
from vllm_ascend_spec.speculation.catalog import (
    ADAPTIVE_LENGTH,
    DRAFTER_OPTIONS,
    LOSSLESS_RULES,
    METHODS,
    WITH_LOOKUP,
    Method,
    record_of,
)

_DEFAULTS = {
    field.name: getattr(field.default, "default", field.default)
    for field in dataclasses.fields(SpeculativeConfig)
}
_ALWAYS = {
    "method",
    "num_speculative_tokens",
    "num_speculative_tokens_per_batch_size",
    "rejection_sample_method",
    ADAPTIVE_LENGTH,
}
_OF_SOME_METHOD = {"speculator_options", *(key for each in Method for key in each.record.keys)}
# vLLM 0.35 accepts these and reads them nowhere.
_DEAD = {"suffix_decoding_max_spec_factor", "suffix_decoding_min_token_prob", "parallel_drafting"}


def vllm_has(method: str) -> bool:
    return method in get_args(SpeculativeMethod) or method in registered_speculative_methods()


def unknown_method(method: str, on_our_device: bool) -> ValueError:
    known = {*METHODS, *get_args(MTPModelTypes if on_our_device else SpeculativeMethod)}
    near = difflib.get_close_matches(method, known, n=1)
    hint = f" Did you mean {near[0]!r}?" if near else ""
    if not on_our_device:
        return ValueError(f"Neither vLLM nor vllm-ascend-spec has the method {method!r}.{hint}")
    if vllm_has(method):
        hint = " Beside vllm-ascend, it steers any method of that platform's: see docs/guest.md."
    return ValueError(
        f"vllm-ascend-spec does not carry the method {method!r}. It has: {', '.join(Method)}.{hint}"
    )


def check_length(length: int, on_our_device: bool) -> None:
    if length < 1:
        raise ValueError(
            f"num_speculative_tokens is {length}. Give at least 1, or remove the speculative "
            "settings to decode plainly."
        )
    if on_our_device and length > MAX_DRAFT_TOKENS:
        raise ValueError(
            f"num_speculative_tokens is {length}, but Ascend verifies at most {MAX_DRAFT_TOKENS} "
            f"drafts a step. Give 1 to {MAX_DRAFT_TOKENS}."
        )


def check(settings: dict[str, Any], on_our_device: bool) -> None:
    if not settings.keys() & {"method", "model", "subfolder"}:
        raise ValueError(
            "The speculative settings name no method and no model. "
            f"Set 'method' to one of: {', '.join(Method)}."
        )
    method = settings.get("method", Method.DRAFT_MODEL.value)
    record = record_of(method)
    if "num_speculative_tokens" in settings:
        check_length(settings["num_speculative_tokens"], on_our_device)
    elif record is None or record.needs_length:
        raise ValueError(f"Method {method!r} needs num_speculative_tokens. Try 4.")
    if "tensor_parallel_size" in settings:
        raise ValueError("Speculation has no tensor_parallel_size. Use draft_tensor_parallel_size.")
    if record and record.has_own_checkpoint and not settings.keys() & {"model", "subfolder"}:
        raise ValueError(f"Method {method!r} needs a drafter. Name its folder in 'model'.")

    # Only another package knows what its method reads.
    own = set(record.keys) if record else _OF_SOME_METHOD - DRAFTER_OPTIONS.keys()
    if settings.get(WITH_LOOKUP) and WITH_LOOKUP in own:
        own |= set(Method.SUFFIX.record.keys)
        if on_our_device and not verifies_with_ours():
            raise ValueError(f"{WITH_LOOKUP} needs our own kernels. Unset ASCEND_SPEC_KERNELS.")
    for key, value in settings.items():
        if key in _ALWAYS | own or value == _DEFAULTS.get(key, False):
            continue
        if key == "speculator_options" and not value:
            continue
        if key in _OF_SOME_METHOD | _DEAD:
            raise ValueError(f"{key} would have no effect with method {method!r}. Remove it.")
        if on_our_device:
            raise ValueError(f"vllm-ascend-spec cannot honour {key} on this device. Remove it.")

    rule = settings.get("rejection_sample_method", "standard")
    if on_our_device and rule not in LOSSLESS_RULES:
        raise ValueError(
            f"rejection_sample_method is {rule!r}, but vllm-ascend-spec has only the lossless "
            f"ones. Use {' or '.join(map(repr, LOSSLESS_RULES))}."
        )
