"""A step's grammar bitmasks in a buffer at a fixed address, so that a graph can apply them."""

import numpy as np
import torch
from torch import Tensor
from vllm.utils.math_utils import cdiv
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.sched.output import GrammarOutput
from vllm.v1.worker.gpu.input_batch import InputBatch

from vllm_ascend_spec.ascend.ops.token_masks import NO_MASK, mask_rows_


class GrammarMasks:
    def __init__(self, max_rows: int, vocab_size: int, device: torch.device) -> None:
        words = cdiv(vocab_size, 32)
        # Each row's index among the masks, and then the masks, so that one copy uploads both.
        self._buffer = torch.full(
            (max_rows * (1 + words),), NO_MASK, dtype=torch.int32, device=device
        )
        self._mask_of_row = self._buffer[:max_rows]
        self._masks = self._buffer[max_rows:].view(max_rows, words)
        self._is_empty = True

    def upload(self, batch: InputBatch, grammar: GrammarOutput | None) -> None:
        """Replaces the masks with those of this step's rows.

        The scheduler sends a block of masks for each request, with room for the longest draft. Only
        the first of them have rows, and fewer still if the worker has cut the step's drafts.
        """
        if grammar is None:
            if not self._is_empty:
                self._mask_of_row.fill_(NO_MASK)
            self._is_empty = True
            return
        names, masks = grammar.structured_output_request_ids, grammar.grammar_bitmask
        place_of = {name: place for place, name in enumerate(batch.req_ids)}
        places = np.array([place_of[name] for name in names])
        starts = batch.cu_num_logits_np
        has_row = np.arange(len(masks) // len(names)) < np.diff(starts)[places, None]
        requests, steps = has_row.nonzero()
        mask_of_row = np.full(len(self._mask_of_row), NO_MASK, dtype=np.int32)
        mask_of_row[starts[places[requests]] + steps] = np.arange(len(steps))
        values = np.concatenate([mask_of_row, masks[has_row.ravel()].ravel()])
        async_tensor_h2d(values, out=self._buffer[: len(values)])
        self._is_empty = False

    def apply(self, logits: Tensor) -> None:
        """Masks the logits in place. It reads only the device's state."""
        mask_rows_(logits, self._masks, self._mask_of_row[: len(logits)])
