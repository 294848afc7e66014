"""QuaRot turns a model's hidden states by an orthogonal matrix, to spread their outliers.

The replies stay the same, but a head that learned the unturned states no longer drafts them.
"""

from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from vllm.transformers_utils.repo_utils import get_hf_file_bytes

MTP_MATRIX = "rot.weight"  # gives an MTP layer the final norm's weight, which rotating folds away
_KEY = "global_rotation"


def file_of(layout: Any) -> str | None:
    """Of the matrix, inside the checkpoint. None for one that is not rotated."""
    found = getattr(layout, "description", None)
    for key in ("optional", "quarot", "rotation_map", _KEY):
        found = found.get(key) if isinstance(found, dict) else None
    return found


def needs_mtp_matrix(layout: Any) -> bool:
    return bool(getattr(layout, "description", {}).get("is_rot_used"))


def is_rotated(layout: Any) -> bool:
    return bool(file_of(layout)) or needs_mtp_matrix(layout)


def read(target: Any, layout: Any) -> Tensor | None:
    """Q, where the target's states are h @ Q."""
    if (file := file_of(layout)) is None:
        return None
    size = target.get_hidden_size()
    try:
        contents = get_hf_file_bytes(str(file), target.model, target.revision)
        matrix = safetensors.torch.load(contents or b"").get(_KEY)
    except safetensors.SafetensorError:
        matrix = None
    if matrix is None or matrix.shape != (size, size):
        raise ValueError(
            f"{target.model} is rotated, and its head needs the matrix. But {file} is missing, or "
            f"has no {_KEY} of shape [{size}, {size}]. Download that file again."
        )
    return matrix


def product_with(matrix: Tensor, like: Tensor) -> Any:
    """The layer x @ matrix.T, whole on each rank, with the type and the device of `like`."""
    from vllm.model_executor.layers.linear import ReplicatedLinear

    with torch.device(like.device):
        layer = ReplicatedLinear(
            *matrix.T.shape, bias=False, params_dtype=like.dtype, return_bias=False
        )
    layer.weight.data.copy_(matrix)
    return layer
