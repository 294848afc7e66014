"""Selects some of a batch's requests, so that only those that use a feature pay for it."""

import numpy as np
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsContext

from vllm_ascend_spec.ascend.ops.verify import Rows


class SubBatch:
    """The indices of the chosen requests, and of their rows of logits, within a batch."""

    def __init__(self, batch: InputBatch, chosen: np.ndarray) -> None:
        def on_device(values: np.ndarray) -> Tensor:
            return async_tensor_h2d(values, device=batch.idx_mapping.device)

        sizes = np.diff(batch.cu_num_logits_np)
        self.chosen = chosen  # [batch's requests], bool
        self.slots_np = batch.idx_mapping_np[chosen]  # [requests]
        self.requests = on_device(np.flatnonzero(chosen))  # [requests]; indices in the batch
        self.rows = on_device(np.flatnonzero(chosen.repeat(sizes)))  # [rows]; indices in the batch
        # [rows]; the index in the batch of each row's request
        self.owners = on_device(np.flatnonzero(chosen).repeat(sizes[chosen]))
        # [requests + 1]; each request's first row within the sub-batch
        self.starts = on_device(np.r_[0, sizes[chosen].cumsum()].astype(np.int32))
        self.row_slots = batch.expanded_idx_mapping[self.rows]  # [rows]
        self.steps = batch.expanded_local_pos[self.rows]  # [rows]; the index within its request
        self._sizes = sizes

    def rows_of(self, subset: np.ndarray) -> Tensor:
        """Returns the sub-batch's rows of some requests. `subset` is a mask like `chosen`."""
        places = np.flatnonzero(subset[self.chosen].repeat(self._sizes[self.chosen]))
        return async_tensor_h2d(places, device=self.rows.device)

    def context(self, rows: Rows, batch: InputBatch) -> LogitsContext:
        """Returns what vLLM's logits processors need to know about the sub-batch."""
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
