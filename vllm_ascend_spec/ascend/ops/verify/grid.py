"""Converts between the two layouts of torch_body.py.

Draft tokens are verified on a padded grid of [requests, width]. Work over the whole vocabulary is
expensive, so it covers only the held rows, those that the requests really have: [held, vocab].
"""

import numpy as np
import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d

from vllm_ascend_spec.ascend.ops.verify.batch import Rows


class Grid:
    """Maps the cells of the [requests, width] grid to the held rows and back.

    A cell past a request's end repeats its last row. If the host does not know the requests' sizes,
    every cell counts as held.
    """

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
        """Returns the held cells, [held], of a tensor that broadcasts to the grid."""
        flat = cells.expand(self._shape).contiguous().view(-1)
        return flat if self._cells is None else flat[self._cells]

    def spread(self, held: Tensor) -> Tensor:
        """Returns the grid, [requests, width], for a tensor of [held]."""
        return (held if self._sources is None else held[self._sources]).view(self._shape)
