"""Refuses, by name, every setting that would not act."""

import dataclasses
import difflib
from typing import Any, get_args

from vllm.config import SpeculativeConfig
from vllm.config.speculative import SpeculativeMethod
from vllm.v1.worker.gpu.spec_decode.speculator_config import registered_speculative_methods

from vllm_ascend_spec.catalog.methods import (
    ADAPTIVE_LENGTH,
    LOSSLESS_RULES,
    METHODS,
    MOST_DRAFTS,
    WEIGHT_FREE,
    Method,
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
_NGRAM = {"prompt_lookup_min", "prompt_lookup_max"}
_SUFFIX = {
    "suffix_decoding_max_tree_depth",
    "suffix_decoding_max_cached_requests",
    "suffix_decoding_corpus_tokens",
}
_WEIGHTS = {
    "model",
    "subfolder",
    "revision",
    "code_revision",
    "draft_load_config",
    "draft_sample_method",
    "draft_tensor_parallel_size",
    "enforce_eager",
    "max_model_len",
}
_OWN_KEYS: dict[str, set[str]] = {"ngram": _NGRAM, "ngram_gpu": _NGRAM, "suffix": _SUFFIX}
# vLLM 0.35 accepts these and reads them nowhere.
_DEAD = {"suffix_decoding_max_spec_factor", "suffix_decoding_min_token_prob", "parallel_drafting"}


def vllm_has(method: str) -> bool:
    return method in get_args(SpeculativeMethod) or method in registered_speculative_methods()


def unknown_method(method: str, on_our_device: bool) -> ValueError:
    known = METHODS if on_our_device else {*METHODS, *get_args(SpeculativeMethod)}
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
    if on_our_device and length > MOST_DRAFTS:
        raise ValueError(
            f"num_speculative_tokens is {length}, but Ascend verifies at most {MOST_DRAFTS} "
            f"drafts a step. Give 1 to {MOST_DRAFTS}."
        )


def check(settings: dict[str, Any], on_our_device: bool) -> None:
    method = settings["method"]
    if "num_speculative_tokens" in settings:
        check_length(settings["num_speculative_tokens"], on_our_device)
    elif method not in (Method.SUFFIX, Method.MLP_SPECULATOR):
        raise ValueError(f"Method {method!r} needs num_speculative_tokens. Try 4.")
    if "tensor_parallel_size" in settings:
        raise ValueError("Speculation has no tensor_parallel_size. Use draft_tensor_parallel_size.")

    if method in METHODS:
        own = _OWN_KEYS.get(method, _WEIGHTS)
        if method not in WEIGHT_FREE and not settings.keys() & {"model", "subfolder"}:
            raise ValueError(f"Method {method!r} needs a drafter. Name its folder in 'model'.")
    else:  # another package's method: only it knows what it reads
        own = _NGRAM | _SUFFIX | _WEIGHTS | {"speculator_options"}
    for key, value in settings.items():
        if key in _ALWAYS | own or value == _DEFAULTS[key]:
            continue
        if key == "speculator_options" and not value:
            continue
        if key in _NGRAM | _SUFFIX | _WEIGHTS | _DEAD | {"speculator_options"}:
            raise ValueError(f"{key} would have no effect with method {method!r}. Remove it.")
        if on_our_device:
            raise ValueError(f"vllm-ascend-spec cannot honour {key} on this device. Remove it.")

    rule = settings.get("rejection_sample_method", "standard")
    if on_our_device and rule not in LOSSLESS_RULES:
        raise ValueError(
            f"rejection_sample_method is {rule!r}, but vllm-ascend-spec has only the lossless "
            f"ones. Use {' or '.join(map(repr, LOSSLESS_RULES))}."
        )
