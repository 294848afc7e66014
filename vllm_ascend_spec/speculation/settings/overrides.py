"""Keeps `--hf-overrides` from dropping a value that a checkpoint was trained with.

vLLM replaces a whole dict of config.json by the one given. transformers keeps `rope_theta` in the
same dict as the scaling, so a user who asked only for YaRN would get the default base of 10,000.
"""

from copy import deepcopy
from functools import partial
from typing import Any

from vllm.transformers_utils.config import patch_legacy_rope_type

from vllm_ascend_spec import upstream

_ROPE, _OLDER_NAME = "rope_parameters", "rope_scaling"
# These describe the checkpoint itself. The other keys belong to one way of scaling.
_OF_THE_CHECKPOINT = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")


def normalize(overrides: Any) -> Any:
    """vLLM hands a scaling on to the drafter only under its newer name, and with null it drops the
    base along with the scaling."""
    if not isinstance(overrides, dict):
        return overrides
    others = dict(overrides)
    for name in (_OLDER_NAME, _ROPE):
        if name in overrides and isinstance(rope := others.pop(name), dict | None):
            others[_ROPE] = deepcopy(rope) or {"rope_type": "default"}
        elif name in overrides:
            raise ValueError(f"{name} in --hf-overrides is {rope!r}. Give a JSON object, or null.")
    return others


def _with_own_rope(own: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    if "type" in given:
        patch_legacy_rope_type(given := dict(given))
    scales_alike = given.get("rope_type", own.get("rope_type")) == own.get("rope_type")
    merged = {key: own[key] for key in own if scales_alike or key in _OF_THE_CHECKPOINT} | given
    for key in own.keys() & given.keys():  # some models have a dict for each type of layer
        if isinstance(own[key], dict) and isinstance(given[key], dict):
            merged[key] = _with_own_rope(own[key], given[key])
    return merged


def _completed(
    config: Any, overrides: dict[str, Any], refuses_dropped_keys: bool
) -> dict[str, Any]:
    completed = dict(overrides)
    for key, given in overrides.items():
        if not (isinstance(own := getattr(config, key, None), dict) and isinstance(given, dict)):
            continue
        if key in (_ROPE, _OLDER_NAME):
            completed[key] = _with_own_rope(own, given)
        elif refuses_dropped_keys and (dropped := sorted(map(str, own.keys() - given.keys()))):
            raise ValueError(
                f"--hf-overrides replaces all of {key}, which would drop the checkpoint's own "
                f"{', '.join(dropped)}. Give those keys too, as null if they are to go."
            )
    return completed


def _for_the_drafter(overrides: dict[str, Any]) -> dict[str, Any]:
    """It is stretched like the target, but a base that is given is the target's."""
    return {
        key: _for_the_drafter(value) if isinstance(value, dict) else value
        for key, value in overrides.items()
        if key not in _OF_THE_CHECKPOINT
    }


def install(refuses_dropped_keys: bool) -> None:
    """A guest refuses nothing that the platform alone would serve."""
    complete = partial(_completed, refuses_dropped_keys=refuses_dropped_keys)
    upstream.edit_hf_overrides(complete, _for_the_drafter)
