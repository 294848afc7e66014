"""Finds how a checkpoint is quantized, and refuses early what would load wrongly."""

from vllm.config import LoadConfig, ModelConfig, SpeculativeConfig, VllmConfig

from vllm_ascend_spec.ascend import refusals
from vllm_ascend_spec.ascend.quantization import rotation
from vllm_ascend_spec.ascend.quantization.formats import modelslim
from vllm_ascend_spec.ascend.quantization.formats.base import QuantFormat, UnservedError
from vllm_ascend_spec.ascend.settings import block_heads
from vllm_ascend_spec.speculation.catalog import method_of, record_of
from vllm_ascend_spec.speculation.checkpoint.files import Weights


def resolve(model: ModelConfig) -> QuantFormat | None:
    """Returns the quantization format of a target or a drafter, or None if it has none.

    It sets `model.quantization` for a checkpoint that only ModelSlim's description marks.
    """
    if not model.quantization and modelslim.read_description(model.model, model.revision):
        model.quantization = modelslim.ModelSlim.name
    refusals.check_quantization(model)
    try:
        return VllmConfig.get_quantization_config(model, LoadConfig())
    except UnservedError as error:
        raise refusals.unserved_format(str(error), model) from None


def resolve_drafter(
    spec: SpeculativeConfig, target_format: QuantFormat | None, weights: Weights | None
) -> None:
    """Resolves the drafter's format, and checks that it works with the target's."""
    drafter, target = spec.draft_model_config, spec.target_model_config
    if drafter in (None, target):
        return
    drafter_format = resolve(drafter)
    record = record_of(method_of(spec))
    if record and record.one_pass:
        block_heads.check_borrowing(spec, target_format, weights)
    if record and record.in_target:
        _check_mtp_rotation(spec, target_format, drafter_format, weights)
    elif record and record.heads and rotation.is_rotated(target_format):
        _check_head_can_unrotate(spec, target_format, weights)


def _check_mtp_rotation(
    spec: SpeculativeConfig,
    target_format: QuantFormat | None,
    drafter_format: QuantFormat | None,
    weights: Weights | None,
) -> None:
    """Refuses an MTP layer that is not rotated (QuaRot) like the target, or lacks its matrix."""
    drafter, target = spec.draft_model_config.model, spec.target_model_config.model
    if rotation.is_rotated(drafter_format) != rotation.is_rotated(target_format):
        raise ValueError(
            f"Only one of {target} and {drafter} is rotated (QuaRot), so this MTP layer cannot "
            "read the target's states. Use the layer that was quantized with the target."
        )
    if rotation.needs_mtp_matrix(drafter_format) and weights and rotation.MTP_MATRIX not in weights:
        raise ValueError(
            f"{drafter} has is_rot_used, but lacks {rotation.MTP_MATRIX}, without which its MTP "
            "layer drafts badly. Download all its files again."
        )


def _check_head_can_unrotate(
    spec: SpeculativeConfig, target_format: QuantFormat | None, weights: Weights | None
) -> None:
    """Refuses a head that cannot draft for a rotated (QuaRot) target.

    Rotation folds the final norm's weight into the output layer, and that cannot be undone. So a
    head can use neither the target's output layer nor its last hidden state.
    """
    target = spec.target_model_config
    has_lm_head = not weights or weights.any_ends_with("lm_head.weight")
    if (
        not (spec.uses_aux_hidden_states and has_lm_head)
        or rotation.read(target, target_format) is None
    ):
        raise ValueError(
            f"{target.model} is rotated (QuaRot), and its states cannot be turned back for "
            f"{spec.model}. That takes an EAGLE-3, DFlash or DSpark head with an lm_head of its "
            f"own, and a global_rotation in {modelslim.DESCRIPTION}. Use those, or a method with "
            "no head."
        )
