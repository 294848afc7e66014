"""Finds the MTP layer in the target's checkpoint, or says why there is none to draft with."""

from typing import Any, get_args

from vllm.config.speculative import MTPModelTypes
from vllm.transformers_utils.utils import is_cloud_storage

from vllm_ascend_spec.ascend import refusals
from vllm_ascend_spec.ascend.families import names_of
from vllm_ascend_spec.speculation.catalog import Method
from vllm_ascend_spec.speculation.checkpoint import files
from vllm_ascend_spec.speculation.checkpoint.files import Weights
from vllm_ascend_spec.speculation.methods.mtp.layers import (
    MTP_LAYERS,
    OTHER_METHODS,
    MtpLayer,
    missing_weights_error,
    mtp_layer_of,
)

# To vLLM they all mean one method, whatever the model.
SPELLINGS: tuple[str, ...] = get_args(MTPModelTypes)


def is_for(target: Any, config: Any, found: Weights | None) -> bool:
    """Whether a checkpoint that was named with no method has a layer that fits the target."""
    layer = mtp_layer_of(config)
    return bool(
        layer
        and layer is mtp_layer_of(target.hf_config)
        and config.get_text_config().hidden_size == target.get_hidden_size()
        and found
        and found.under(layer.prefix_in(target.hf_text_config)).headers
    )


def prepare(settings: dict[str, Any], engine_args: Any, target: Any) -> Weights | None:
    """The weights of the checkpoint with the layer, if its files can be read."""
    refusals.check_model(target, is_drafter=False)
    layer = _only_layer(target)
    _check_split(settings, target, engine_args.tensor_parallel_size)
    source = settings
    if "model" not in settings:
        source = {"model": target.model_weights or target.model, "revision": target.revision}
        source |= settings
    if is_cloud_storage(source["model"]):
        return None
    prefix = layer.prefix_in(target.hf_text_config)
    load_config = files.draft_load_config(settings, engine_args)
    found = files.read(source["model"], source.get("revision"), load_config, prefix)
    if found and not found.under(prefix).headers:
        raise missing_weights_error(source["model"], prefix)
    return found


def _only_layer(target: Any) -> MtpLayer:
    architecture = target.architectures[0]
    if (layer := MTP_LAYERS.get(architecture)) is None:
        raise ValueError(
            f"vllm-ascend-spec has no MTP layer for {architecture} ({target.model}), only for "
            f"these families: {names_of(MTP_LAYERS)}. Use {OTHER_METHODS}."
        )
    count = getattr(target.hf_text_config, layer.count_key, layer.default_count)
    if type(count) is not int or count < 1:
        raise ValueError(
            f"{target.model} has no MTP layer: {layer.count_key} is {count!r} in its config.json. "
            f"If its weights hold one, set that to 1. Otherwise use {OTHER_METHODS}."
        )
    if count > 1:
        raise ValueError(
            f"{target.model} has {count} MTP layers ({layer.count_key}), but vllm-ascend-spec "
            f"cannot serve multi-module MTP. Use {OTHER_METHODS}. {refusals.GUEST_MODE}"
        )
    return layer


def _check_split(settings: dict[str, Any], target: Any, ways: int) -> None:
    key = "draft_tensor_parallel_size"
    if target.is_moe and settings.get(key, ways) != ways:
        raise ValueError(
            f"{key} is {settings[key]}, but method {Method.MTP.value!r} splits a layer with "
            f"experts like the target ({ways}). Remove it."
        )
