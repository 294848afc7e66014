"""Finds the MTP layer in the target's checkpoint, or says why there is none to draft with."""

from typing import TYPE_CHECKING, Any, get_args

from vllm.config.speculative import MTPModelTypes
from vllm.transformers_utils.utils import is_cloud_storage

from vllm_ascend_spec.ascend import refusals
from vllm_ascend_spec.ascend.families import GUEST_MODE, names_of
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

if TYPE_CHECKING:
    from transformers import PretrainedConfig
    from vllm.config import ModelConfig
    from vllm.engine.arg_utils import EngineArgs

# vLLM takes each of these names to mean the method "mtp", whatever the model.
SPELLINGS: tuple[str, ...] = get_args(MTPModelTypes)


def is_for(target: "ModelConfig", config: "PretrainedConfig", weights: Weights | None) -> bool:
    """Tells whether a drafter's checkpoint holds an MTP layer that fits the target."""
    layer = mtp_layer_of(config)
    return bool(
        layer
        and layer is mtp_layer_of(target.hf_config)
        and config.get_text_config().hidden_size == target.get_hidden_size()
        and weights
        and weights.under(layer.prefix_in(target.hf_text_config)).headers
    )


def prepare(
    settings: dict[str, Any], engine_args: "EngineArgs", target: "ModelConfig"
) -> Weights | None:
    """Checks that the target has an MTP layer, and returns the weights of the layer's checkpoint.

    It returns None if the files cannot be read before loading, as in object storage.
    """
    refusals.check_model(target, is_drafter=False)
    layer = _single_mtp_layer(target)
    _check_tensor_parallel_size(settings, target, engine_args.tensor_parallel_size)
    source = settings
    if "model" not in settings:
        source = {"model": target.model_weights or target.model, "revision": target.revision}
        source |= settings
    if is_cloud_storage(source["model"]):
        return None
    prefix = layer.prefix_in(target.hf_text_config)
    load_config = files.draft_load_config(settings, engine_args)
    weights = files.read(source["model"], source.get("revision"), load_config, prefix)
    if weights and not weights.under(prefix).headers:
        raise missing_weights_error(source["model"], prefix)
    return weights


def _single_mtp_layer(target: "ModelConfig") -> MtpLayer:
    """Returns the record of the target's MTP layer. Refuses a target with none, or with several."""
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
            f"cannot serve multi-module MTP. Use {OTHER_METHODS}. {GUEST_MODE}"
        )
    return layer


def _check_tensor_parallel_size(
    settings: dict[str, Any], target: "ModelConfig", target_size: int
) -> None:
    key = "draft_tensor_parallel_size"
    if target.is_moe and settings.get(key, target_size) != target_size:
        raise ValueError(
            f"{key} is {settings[key]}, but method {Method.MTP.value!r} splits a layer with "
            f"experts like the target ({target_size}). Remove it."
        )
