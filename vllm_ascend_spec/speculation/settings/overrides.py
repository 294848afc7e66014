"""Keeps `--hf-overrides` from dropping a value that a checkpoint was trained with.

vLLM replaces a whole dict of config.json by the one given. transformers keeps `rope_theta` in the
same dict as the scaling, so a user who asked only for YaRN would get the default base of 10,000.
"""

from copy import deepcopy
from functools import partial
from typing import TYPE_CHECKING, Any

from vllm.transformers_utils.config import patch_legacy_rope_type

from vllm_ascend_spec import upstream

if TYPE_CHECKING:
    from transformers import PretrainedConfig

_ROPE = "rope_parameters"
_LEGACY_ROPE = "rope_scaling"
# These describe the checkpoint itself. The other keys belong to one way of scaling.
_CHECKPOINT_KEYS = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")


def normalize(overrides: Any) -> Any:
    """Returns the overrides with any RoPE scaling under its newer name, and never null.

    vLLM passes a scaling on to the drafter only under that name. Given null, it would drop
    `rope_theta` along with the scaling.
    """
    if not isinstance(overrides, dict):
        return overrides
    normalized = dict(overrides)
    for name in (_LEGACY_ROPE, _ROPE):
        if name in overrides and isinstance(rope := normalized.pop(name), dict | None):
            normalized[_ROPE] = deepcopy(rope) or {"rope_type": "default"}
        elif name in overrides:
            raise ValueError(f"{name} in --hf-overrides is {rope!r}. Give a JSON object, or null.")
    return normalized


def _merge_rope(own: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Returns the given RoPE parameters, with those of the checkpoint's own that still apply."""
    if "type" in given:
        given = dict(given)
        patch_legacy_rope_type(given)
    scales_alike = given.get("rope_type", own.get("rope_type")) == own.get("rope_type")
    merged = {key: own[key] for key in own if scales_alike or key in _CHECKPOINT_KEYS} | given
    for key in own.keys() & given.keys():  # Some models have a dict for each type of layer.
        if isinstance(own[key], dict) and isinstance(given[key], dict):
            merged[key] = _merge_rope(own[key], given[key])
    return merged


def _completed(
    config: "PretrainedConfig", overrides: dict[str, Any], refuses_dropped_keys: bool
) -> dict[str, Any]:
    """Returns the overrides to apply to `config`, with the checkpoint's RoPE values kept."""
    completed = dict(overrides)
    for key, given in overrides.items():
        if not (isinstance(own := getattr(config, key, None), dict) and isinstance(given, dict)):
            continue
        if key in (_ROPE, _LEGACY_ROPE):
            completed[key] = _merge_rope(own, given)
        elif refuses_dropped_keys and (dropped := sorted(map(str, own.keys() - given.keys()))):
            raise ValueError(
                f"--hf-overrides replaces all of {key}, which would drop the checkpoint's own "
                f"{', '.join(dropped)}. Give those keys too, as null if they are to go."
            )
    return completed


def _for_the_drafter(overrides: dict[str, Any]) -> dict[str, Any]:
    """Returns the overrides without the values that describe the target's checkpoint.

    The drafter's context is scaled like the target's, but it keeps its own `rope_theta`.
    """
    return {
        key: _for_the_drafter(value) if isinstance(value, dict) else value
        for key, value in overrides.items()
        if key not in _CHECKPOINT_KEYS
    }


def install(refuses_dropped_keys: bool) -> None:
    """Patches how vLLM applies `--hf-overrides`.

    With `refuses_dropped_keys`, an override that would drop keys of any other dict is an error. A
    guest turns that off, since it must refuse nothing that the platform alone would serve.
    """
    complete = partial(_completed, refuses_dropped_keys=refuses_dropped_keys)
    upstream.edit_hf_overrides(complete, _for_the_drafter)
