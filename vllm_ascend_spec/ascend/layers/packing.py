"""Lets a layer pack its weights again when they are reloaded, at the addresses that graphs hold.

vLLM gives such a layer new parameters, calls its `process_weights_after_loading`, and copies the
parameters into the old ones. Whatever else the layer has derived, it must update in place itself.
"""

import torch
from torch import Tensor

_PACKED = "is_packed"


def claim_for_packing(weight: Tensor) -> bool:
    """Tells, only once, that a parameter has been loaded and is still in the checkpoint's layout.

    A trainer may call the hook of every layer after an update, whatever state the layer is in.
    """
    if weight.is_meta or getattr(weight, _PACKED, False):
        return False
    setattr(weight, _PACKED, True)
    return True


def in_place_of(old: Tensor | None, new: Tensor) -> Tensor:
    """Returns `new` the first time, and afterwards `old` with the new values."""
    if old is None or old is new:
        return new
    with torch.inference_mode():  # `old` may have been made in that mode.
        return old.copy_(new)
