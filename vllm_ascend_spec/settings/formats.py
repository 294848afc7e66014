"""Finds how a checkpoint is quantized, and refuses early what would load wrongly."""

from pathlib import Path
from typing import Any

from vllm.config import LoadConfig, VllmConfig
from vllm.transformers_utils.config import get_safetensors_params_metadata

from vllm_ascend_spec.catalog.methods import method_of, record_of
from vllm_ascend_spec.quantization import modelslim, rotation
from vllm_ascend_spec.quantization.layout import Layout, UnservedError, require_projection
from vllm_ascend_spec.settings import block_heads, refusals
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
    own, record = settle(drafter), record_of(method_of(spec))
    if record and record.one_pass:
        block_heads.check_borrowing(spec, targets, found)
    if record and record.in_target:
        _check_mtp_rotation(spec, targets, own, found)
    elif record and record.heads and rotation.is_rotated(targets):
        _check_head_can_unrotate(spec, targets, found)


def _check_mtp_rotation(
    spec: Any, targets: Layout | None, own: Layout | None, found: Weights | None
) -> None:
    drafter, target = spec.draft_model_config.model, spec.target_model_config.model
    if rotation.is_rotated(own) != rotation.is_rotated(targets):
        raise ValueError(
            f"Only one of {target} and {drafter} is rotated (QuaRot), so this MTP layer cannot "
            "read the target's states. Use the layer that was quantized with the target."
        )
    if rotation.needs_mtp_matrix(own) and found and rotation.MTP_MATRIX not in found.files:
        raise ValueError(
            f"{drafter} has is_rot_used, but lacks {rotation.MTP_MATRIX}, without which its MTP "
            "layer drafts badly. Download all its files again."
        )


def _check_head_can_unrotate(spec: Any, targets: Layout | None, found: Weights | None) -> None:
    """Rotating folds the final norm's weight into the output layer, and nothing parts them again.
    So a head can use neither that layer nor the last state."""
    target, has_output = (
        spec.target_model_config,
        not found or found.any_ends_with("lm_head.weight"),
    )
    if not (spec.uses_aux_hidden_states and has_output) or rotation.read(target, targets) is None:
        raise ValueError(
            f"{target.model} is rotated (QuaRot), and its states cannot be turned back for "
            f"{spec.model}. That takes an EAGLE-3, DFlash or DSpark head with an lm_head of its "
            f"own, and a global_rotation in {modelslim.DESCRIPTION}. Use those, or a method with "
            "no head."
        )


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
