"""Finds how a checkpoint is quantized, and refuses early what would load wrongly."""

from typing import Any

from vllm.config import LoadConfig, VllmConfig

from vllm_ascend_spec.ascend import refusals
from vllm_ascend_spec.ascend.quantization import rotation
from vllm_ascend_spec.ascend.quantization.formats import modelslim
from vllm_ascend_spec.ascend.quantization.formats.base import QuantFormat, UnservedError
from vllm_ascend_spec.ascend.settings import block_heads
from vllm_ascend_spec.speculation.catalog import method_of, record_of
from vllm_ascend_spec.speculation.checkpoint.files import Weights


def resolve(model: Any) -> QuantFormat | None:
    """Of a target's or a drafter's `ModelConfig`."""
    if not model.quantization and modelslim.read_description(model.model, model.revision):
        model.quantization = modelslim.ModelSlim.name
    refusals.check_quantization(model)
    try:
        return VllmConfig.get_quantization_config(model, LoadConfig())
    except UnservedError as error:
        raise refusals.unserved_format(str(error), model) from None


def resolve_drafter(spec: Any, targets: QuantFormat | None, found: Weights | None) -> None:
    drafter, target = spec.draft_model_config, spec.target_model_config
    if drafter in (None, target):
        return
    own, record = resolve(drafter), record_of(method_of(spec))
    if record and record.one_pass:
        block_heads.check_borrowing(spec, targets, found)
    if record and record.in_target:
        _check_mtp_rotation(spec, targets, own, found)
    elif record and record.heads and rotation.is_rotated(targets):
        _check_head_can_unrotate(spec, targets, found)


def _check_mtp_rotation(
    spec: Any, targets: QuantFormat | None, own: QuantFormat | None, found: Weights | None
) -> None:
    drafter, target = spec.draft_model_config.model, spec.target_model_config.model
    if rotation.is_rotated(own) != rotation.is_rotated(targets):
        raise ValueError(
            f"Only one of {target} and {drafter} is rotated (QuaRot), so this MTP layer cannot "
            "read the target's states. Use the layer that was quantized with the target."
        )
    if rotation.needs_mtp_matrix(own) and found and rotation.MTP_MATRIX not in found:
        raise ValueError(
            f"{drafter} has is_rot_used, but lacks {rotation.MTP_MATRIX}, without which its MTP "
            "layer drafts badly. Download all its files again."
        )


def _check_head_can_unrotate(spec: Any, targets: QuantFormat | None, found: Weights | None) -> None:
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
