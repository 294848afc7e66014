"""Finds how a checkpoint is quantized, and refuses early what would load wrongly."""

from pathlib import Path
from typing import Any

from vllm.config import LoadConfig, VllmConfig
from vllm.transformers_utils.config import get_safetensors_params_metadata

from vllm_ascend_spec.catalog.methods import METHODS, Method, method_of
from vllm_ascend_spec.quantization import modelslim, rotation
from vllm_ascend_spec.quantization.layout import Layout, UnservedError, require_projection
from vllm_ascend_spec.settings import refusals
from vllm_ascend_spec.settings.weights import Weights

_NARROW = ("I8", "U8", "F8", "F6", "F4")  # how safetensors' names for such types start


def settle(model: Any) -> Layout | None:
    """Of a target's or a drafter's `ModelConfig`."""
    if not model.quantization and modelslim.read_description(model.model, model.revision):
        model.quantization = modelslim.ModelSlim.name
    refusals.check_quantization(model)
    try:
        layout = VllmConfig.get_quantization_config(model, LoadConfig())
        _check_tensors(model, layout)
    except UnservedError as error:
        raise refusals.unserved_format(str(error), model) from None
    return layout


def settle_drafter(spec: Any, targets: Layout | None, found: Weights | None) -> None:
    drafter, target = spec.draft_model_config, spec.target_model_config
    if drafter in (None, target):
        return
    own, method = settle(drafter), method_of(spec)
    is_rotated = _is_rotated(targets)
    if method == Method.MTP:
        if _is_rotated(own) != is_rotated:
            raise ValueError(
                f"Only one of {target.model} and {drafter.model} is rotated (QuaRot), so this MTP "
                "layer cannot read the target's states. Use the one that was quantized with it."
            )
        if rotation.needs_mtp_matrix(own) and found and rotation.MTP_MATRIX not in found.files:
            raise ValueError(
                f"{drafter.model} has is_rot_used, but lacks {rotation.MTP_MATRIX}, without which "
                "its MTP layer drafts badly. Download all its files again."
            )
    elif is_rotated and method in METHODS and METHODS[method].record.heads:
        if not (method == Method.EAGLE3 and _can_unrotate(spec, targets, found)):
            raise ValueError(
                f"{target.model} is rotated (QuaRot), and its files lack what would turn its states "
                f"back for {drafter.model}. Only an EAGLE-3 head with an lm_head of its own can "
                f"follow it, if {modelslim.DESCRIPTION} names a global_rotation. Otherwise use MTP, "
                "a draft model or a lookup."
            )


def _is_rotated(layout: Layout | None) -> bool:
    return bool(rotation.file_of(layout)) or rotation.needs_mtp_matrix(layout)


def _can_unrotate(spec: Any, targets: Layout | None, found: Weights | None) -> bool:
    """The final norm's weight is lost in the target's last state and in its output layer."""
    has_head = found is None or found.any_ends_with("lm_head.weight")
    matrix = rotation.read(spec.target_model_config, targets)
    return has_head and spec.uses_aux_hidden_states and matrix is not None


def _check_tensors(model: Any, layout: Layout | None) -> None:
    """vLLM casts whatever it finds, and in a quantized model overlooks what it does not find."""
    is_local = Path(model.model).is_dir()
    if not (layout or is_local):
        return  # not worth a request for each file: vLLM stops at the scales that it cannot place
    try:
        tensors = get_safetensors_params_metadata(model.model, revision=model.revision)
    except Exception:  # of several kinds
        return  # whatever loads that file says what is wrong with it
    for name, header in tensors.items():
        layer, _, kind = name.rpartition(".")
        if kind != "weight" or not header["dtype"].startswith(_NARROW):
            continue
        if header["dtype"] != "I8":
            raise UnservedError(f"{header['dtype']} weights, such as {name}")
        if layout is None or not layout.says_int8(layer):
            raise ValueError(
                f"{name} of {model.model} is int8, but neither a {modelslim.DESCRIPTION} nor "
                "config.json says so. Put the file that came with the weights beside them."
            )
        require_projection(layer)
    if isinstance(layout, modelslim.ModelSlim) and is_local and tensors:
        # vLLM does not read ModelSlim's index of the files. A tied head may be left out.
        described = {f"{layer}.weight" for layer in layout.labels} - {"lm_head.weight"}
        if missing := sorted(described - tensors.keys()):
            raise ValueError(
                f"{model.model} lacks {len(missing):,} of the weights in its "
                f"{modelslim.DESCRIPTION}, such as {missing[0]}. Download all its files again."
            )
