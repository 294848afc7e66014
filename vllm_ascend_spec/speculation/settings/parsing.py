"""Parses the speculative settings as users type them into the form that vLLM takes."""

import argparse
import ast
import dataclasses
import difflib
import json
import os
from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError
from vllm.config import SpeculativeConfig
from vllm.v1.worker.gpu.spec_decode.speculator_config import registered_speculative_methods

from vllm_ascend_spec.environment import tidy
from vllm_ascend_spec.logs import logger
from vllm_ascend_spec.speculation.catalog import OUR_OPTIONS
from vllm_ascend_spec.upstream import releases

EXAMPLE = '{"method": "ngram", "num_speculative_tokens": 4}'
_FILLED_IN_BY_VLLM = {
    "target_model_config",
    "target_parallel_config",
    "draft_model_config",
    "draft_parallel_config",
}
_TYPES = {
    field.name: field.type
    for field in dataclasses.fields(SpeculativeConfig)
    if field.init and field.name not in _FILLED_IN_BY_VLLM
}
_TYPES |= OUR_OPTIONS
_KEYS_WITH_CHOICES = ("method", "rejection_sample_method", "draft_sample_method")
# Guides still give these names for a key, and the nearest spelling would be a wrong hint.
_RENAMED = {"speculative_model": "model", "draft_model": "model"}
# Guides still give these keys of earlier vLLM releases. Each maps to why it is not needed.
_RETIRED = {
    "disable_padded_drafter_batch": "drafting always pads, so that no step waits for the device",
    "disable_by_batch_size": "the length tunes itself down to none as the batch grows",
    "disable_logprobs": "logprobs are always exact",
    "disable_log_stats": "drafts are always counted",
    "disable_mqa_scorer": "drafts are always verified in one pass",
}
_REMEDIES = {int: "Give a whole number.", bool: "Give true or false."}


def _refuse_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Returns the pairs as a dict, unless a key has two different values."""
    settings: dict[str, Any] = {}
    for key, value in pairs:
        if key in settings and settings[key] != value:
            raise ValueError(f"The speculative setting {key!r} is given twice. Keep one value.")
        settings[key] = value
    return settings


def parse_json(text: str, source: str) -> dict[str, Any]:
    """Parses a JSON object. `source` names the flag or the variable in error messages."""
    text = tidy(text)
    try:
        settings = json.loads(text, object_pairs_hook=_refuse_repeats)
    except RecursionError:
        raise ValueError(f"{source} is nested too deeply. Write it like {EXAMPLE}.") from None
    except json.JSONDecodeError as error:
        try:
            settings = ast.literal_eval(text)  # It may be a Python dict that was printed.
        except (ValueError, SyntaxError, TypeError):
            near = text[max(error.pos - 20, 0) : error.pos + 20]
            raise ValueError(
                f"{source} is not valid JSON: {error.msg} at character {error.pos + 1}, near "
                f"{near!r}. Write it like {EXAMPLE}, in single quotes in a shell."
            ) from None
    if not isinstance(settings, dict):
        raise ValueError(f"{source} must be a JSON object, like {EXAMPLE}, not {text!r}.")
    return settings


def json_argument(text: str, source: str) -> dict[str, Any] | None:
    """Parses a flag's value as an argparse `type`. An empty value or `None` means no settings."""
    if tidy(text) in ("", "None"):
        return None
    try:
        return parse_json(text, source)
    except ValueError as error:  # argparse would drop a ValueError's message.
        raise argparse.ArgumentTypeError(str(error)) from None


def typed(name: str, value: Any, kind: type) -> Any:
    """Converts a setting's value to `kind`, which is `int` or `bool`."""
    try:
        # The value is validated as text, so that `true` does not pass for a number.
        return TypeAdapter(kind).validate_python(str(value))
    except ValidationError:
        raise ValueError(f"{name} is {value!r}. {_REMEDIES[kind]}") from None


def _normalize_value(key: str, value: Any) -> Any:
    """Returns the value in the type and spelling that vLLM expects, or None if it is unset."""
    if isinstance(value, str):
        value = tidy(value)
    if value is None or value == "":
        return None
    for kind in _REMEDIES:
        if _TYPES[key] in (kind, kind | None):
            return typed(key, value, kind)
    if key in _KEYS_WITH_CHOICES and value not in registered_speculative_methods():
        return str(value).lower().replace("-", "_")
    return os.path.expanduser(str(value)) if key == "model" else value


def normalize(settings: Mapping[str, Any] | str, source: str) -> dict[str, Any]:
    """Returns the settings with vLLM's spelling of keys and values. Unknown keys are refused."""
    if isinstance(settings, str):
        settings = parse_json(settings, source)
    if not isinstance(settings, Mapping):
        raise ValueError(f"{source} must be a mapping, like {EXAMPLE}, not {settings!r}.")
    pairs = []
    for spelt, value in settings.items():
        key = tidy(str(spelt)).lower().replace("-", "_")
        if key in _FILLED_IN_BY_VLLM:
            if isinstance(value, Mapping):  # extract_hidden_states is given its layers this way.
                pairs.append((key, value))
            continue
        if key in _RETIRED:
            logger.warning_once("%s does nothing here: %s.", key, _RETIRED[key])
            continue
        if key not in _TYPES and (release := releases.NEWER_SETTINGS.get(key)):
            raise ValueError(f"{key} needs vLLM {release}. Install that, or remove the setting.")
        if key not in _TYPES:
            nearest = _RENAMED.get(key) or difflib.get_close_matches(key, _TYPES, 1, cutoff=0)[0]
            raise ValueError(f"{source} has the unknown key {spelt!r}. Did you mean {nearest!r}?")
        if (value := _normalize_value(key, value)) is not None:
            pairs.append((key, value))
    return _refuse_repeats(pairs)
