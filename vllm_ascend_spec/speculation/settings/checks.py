"""Refuses speculative settings that are incomplete or that would have no effect."""

import dataclasses
import difflib
from collections.abc import Iterable, Iterator
from typing import get_args

from vllm.config import SpeculativeConfig
from vllm.config.speculative import SpeculativeMethod
from vllm.v1.worker.gpu.spec_decode.speculator_config import registered_speculative_methods

from vllm_ascend_spec.speculation.backend import Settings
from vllm_ascend_spec.speculation.catalog import (
    ADAPTIVE_LENGTH,
    CORPUS,
    DRAFTER_OPTIONS,
    GRAMMAR_DRAFTS,
    METHODS,
    WITH_LOOKUP,
    Method,
    Record,
    record_of,
)
from vllm_ascend_spec.speculation.settings.refusal import Refusal, problems_in, raise_first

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
    CORPUS,
    GRAMMAR_DRAFTS,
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


def _method(settings: Settings) -> str:
    return settings.get("method", Method.DRAFT_MODEL.value)


def _record(settings: Settings) -> Record | None:
    return record_of(_method(settings))


def _names_a_drafter(settings: Settings) -> bool:
    return "model" in settings or "subfolder" in settings


NO_DRAFT_TOKENS: Refusal[Settings] = Refusal(
    when=lambda s: s.get("num_speculative_tokens", 1) < 1,
    cause=lambda s: f"num_speculative_tokens is {s['num_speculative_tokens']}.",
    remedy="Give at least 1, or remove the speculative settings to decode plainly.",
)
_REFUSALS: list[Refusal[Settings]] = [
    Refusal(
        when=lambda s: "method" not in s and not _names_a_drafter(s),
        cause="The speculative settings name no method and no model.",
        remedy=f"Set 'method' to one of: {', '.join(Method)}.",
    ),
    NO_DRAFT_TOKENS,
    Refusal(
        when=lambda s: (
            "num_speculative_tokens" not in s
            and ((record := _record(s)) is None or record.needs_length)
        ),
        cause=lambda s: f"Method {_method(s)!r} needs num_speculative_tokens.",
        remedy="Try 4.",
    ),
    Refusal(
        when=lambda s: "tensor_parallel_size" in s,
        cause="Speculation has no tensor_parallel_size.",
        remedy="Use draft_tensor_parallel_size.",
    ),
    Refusal(
        when=lambda s: (
            (record := _record(s)) and record.has_own_checkpoint and not _names_a_drafter(s)
        ),
        cause=lambda s: f"Method {_method(s)!r} needs a drafter.",
        remedy="Name its folder in 'model'.",
    ),
]


def problems(settings: Settings) -> Iterator[str]:
    """Yields each reason to refuse the settings that holds on any platform."""
    yield from problems_in(settings, _REFUSALS)
    for key in _unread_keys(settings):
        if key in _METHOD_KEYS | _UNUSED_BY_VLLM:
            yield f"{key} would have no effect with method {_method(settings)!r}. Remove it."


def check(settings: Settings) -> None:
    raise_first(problems(settings))


def keys_for_a_platform(settings: Settings) -> list[str]:
    """Returns the keys that are set and that only another platform's speculator could read."""
    return [key for key in _unread_keys(settings) if key not in _METHOD_KEYS | _UNUSED_BY_VLLM]


def _unread_keys(settings: Settings) -> Iterator[str]:
    """Yields the keys that differ from their defaults, and that the method does not read."""
    record = _record(settings)
    # A method of another package may read the keys of any method, except our drafters' options.
    allowed = set(record.keys) if record else _METHOD_KEYS - DRAFTER_OPTIONS.keys()
    if settings.get(WITH_LOOKUP) and WITH_LOOKUP in allowed:
        allowed |= set(Method.SUFFIX.record.keys)
    for key, value in settings.items():
        is_default = value == _DEFAULTS.get(key, False) or (
            key == "speculator_options" and not value
        )
        if key not in _COMMON_KEYS | allowed and not is_default:
            yield key
