"""Support for checkpoints that QuaRot has rotated.

QuaRot multiplies a model's hidden states by an orthogonal matrix, to spread their outliers. The
model's replies stay the same, but a head that was trained on unrotated states cannot draft from
rotated ones. Only ModelSlim's format records a rotation.
"""

from typing import TYPE_CHECKING, Any

import safetensors.torch
import torch
from torch import Tensor
from vllm.transformers_utils.repo_utils import get_hf_file_bytes

from vllm_ascend_spec.ascend.quantization.formats.base import MTP_MATRIX as MTP_MATRIX
from vllm_ascend_spec.ascend.quantization.formats.base import QuantFormat
from vllm_ascend_spec.ascend.quantization.formats.modelslim import ModelSlim

if TYPE_CHECKING:
    from vllm.config import ModelConfig
    from vllm.model_executor.layers.linear import ReplicatedLinear

_MATRIX_KEY = "global_rotation"


def _matrix_file(layout: QuantFormat | None) -> str | None:
    """Returns the path of the rotation matrix inside the checkpoint, or None if it names none."""
    if not isinstance(layout, ModelSlim):
        return None
    entry: Any = layout.description
    for key in ("optional", "quarot", "rotation_map", _MATRIX_KEY):
        entry = entry.get(key) if isinstance(entry, dict) else None
    return entry


def needs_mtp_matrix(layout: QuantFormat | None) -> bool:
    """Whether the checkpoint's MTP layer must multiply the target's states by `MTP_MATRIX`."""
    return isinstance(layout, ModelSlim) and bool(layout.description.get("is_rot_used"))


def is_rotated(layout: QuantFormat | None) -> bool:
    return bool(_matrix_file(layout)) or needs_mtp_matrix(layout)


def read(target: "ModelConfig", layout: QuantFormat | None) -> Tensor | None:
    """Returns Q [hidden, hidden], where the target's states are h @ Q, or None if it has no Q."""
    if (file := _matrix_file(layout)) is None:
        return None
    size = target.get_hidden_size()
    try:
        contents = get_hf_file_bytes(str(file), target.model, target.revision)
        matrix = safetensors.torch.load(contents or b"").get(_MATRIX_KEY)
    except safetensors.SafetensorError:
        matrix = None
    if matrix is None or matrix.shape != (size, size):
        raise ValueError(
            f"{target.model} is rotated, and its head needs the matrix. But {file} is missing, or "
            f"has no {_MATRIX_KEY} of shape [{size}, {size}]. Download that file again."
        )
    return matrix


def linear_from_matrix(matrix: Tensor, like: Tensor) -> "ReplicatedLinear":
    """Returns an unsharded layer that computes x @ matrix.T, with the type and device of `like`."""
    from vllm.model_executor.layers.linear import ReplicatedLinear

    with torch.device(like.device):
        layer = ReplicatedLinear(
            *matrix.T.shape, bias=False, params_dtype=like.dtype, return_bias=False
        )
    layer.weight.data.copy_(matrix)
    return layer
