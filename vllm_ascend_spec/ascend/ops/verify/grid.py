"""Drafts are judged on a grid of [requests, width]. Only the rows held go over the vocabulary."""

import numpy as np
import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d

from vllm_ascend_spec.ascend.ops.verify.batch import Rows


class Grid:
    """A cell past a request's end repeats its last row. With no sizes, every cell is held."""

    def __init__(self, rows: Rows) -> None:
        self._shape = (len(rows.slots), rows.width)
        self._cells: Tensor | None = None  # [held]; each row's cell
        self._sources: Tensor | None = None  # [cells]; each cell's row
        if rows.sizes is not None and (rows.sizes < rows.width).any():
            is_held = (np.arange(rows.width) < rows.sizes[:, None]).ravel()
            both = np.concatenate([np.flatnonzero(is_held), is_held.cumsum() - 1])
            uploaded = async_tensor_h2d(both, rows.slots.device, torch.int64)
            self._cells, self._sources = uploaded[: -len(is_held)], uploaded[-len(is_held) :]

    def held(self, cells: Tensor) -> Tensor:
        """[held], from what broadcasts to the grid."""
        flat = cells.expand(self._shape).contiguous().view(-1)
        return flat if self._cells is None else flat[self._cells]

    def spread(self, held: Tensor) -> Tensor:
        """[requests, width], from [held]."""
        return (held if self._sources is None else held[self._sources]).view(self._shape)
