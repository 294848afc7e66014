"""Some of a batch's requests, so that a sampling feature costs only those that use it."""

from typing import Any

import numpy as np
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsContext

from vllm_ascend_spec.ascend.ops.verify import Rows


class SubBatch:
    def __init__(self, batch: Any, chosen: np.ndarray) -> None:
        def on_device(values: np.ndarray) -> Tensor:
            return async_tensor_h2d(values, device=batch.idx_mapping.device)

        sizes = np.diff(batch.cu_num_logits_np)
        self.chosen = chosen
        self.slots_np = batch.idx_mapping_np[chosen]
        self.requests = on_device(np.flatnonzero(chosen))
        self.rows = on_device(np.flatnonzero(chosen.repeat(sizes)))
        self.owners = on_device(np.flatnonzero(chosen).repeat(sizes[chosen]))  # of those rows
        self.starts = on_device(np.r_[0, sizes[chosen].cumsum()].astype(np.int32))
        self.row_slots = batch.expanded_idx_mapping[self.rows]
        self.steps = batch.expanded_local_pos[self.rows]
        self._sizes = sizes

    def rows_of(self, some: np.ndarray) -> Tensor:
        """Where the rows of these requests are among the part's."""
        places = np.flatnonzero(some[self.chosen].repeat(self._sizes[self.chosen]))
        return async_tensor_h2d(places, device=self.rows.device)

    def context(self, rows: Rows, batch: Any) -> LogitsContext:
        bounds = batch.seq_lens_cpu_upper_bound.numpy()[: batch.num_reqs]
        return LogitsContext(
            expanded_idx_mapping=self.row_slots,
            idx_mapping=rows.slots[self.requests],
            idx_mapping_np=self.slots_np,
            expanded_local_pos=self.steps,
            input_ids=rows.inputs[self.rows],
            pos=rows.positions[self.rows],
            seq_lens_upper_bound_np=bounds[self.chosen],
        )
