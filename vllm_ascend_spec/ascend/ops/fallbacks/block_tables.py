"""vLLM's `BlockTables`, with whole-batch torch operators in place of its Triton kernels."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backends.utils import PAD_SLOT_ID
from vllm.v1.worker.gpu.block_table import BlockTables

from vllm_ascend_spec.ascend.ops.choice import Kernels
from vllm_ascend_spec.ascend.ops.fallbacks.fallback import joint_sample
from vllm_ascend_spec.ascend.ops.fallbacks.sample_state import MAX_TOKENS, SLOTS, SampleState, ints
from vllm_ascend_spec.speculation.tensors import count_to, read, spread


class TensorBlockTables(BlockTables):
    """Maps slots in every KV cache group.

    vLLM leaves out the groups of ring buffers and of sparse attention, which no served model has.
    Recurrent layers keep their state outside the KV cache, and so are in no group.
    """

    def init_block_table_layout_tensors(self) -> None:
        """Skips vLLM's tensors of raw addresses and strides, which only its kernels read."""

    def apply_staged_writes(self) -> None:
        """Applies each table's writes with one copy to the device and one scatter.

        In a large batch some request gets a new block in most steps, so the indices are computed
        on the host to keep the launches few.
        """
        for table in self.block_tables:
            ends = table._staged_write_cu_lens
            if not ends:
                continue
            rows = np.multiply(table._staged_write_indices, table.gpu.shape[1])
            starts = np.array([0, *ends[:-1]])
            # A block id's flat index in the table is its index in the contents plus its shift.
            shifts = (rows + table._staged_write_starts - starts).repeat(ends - starts)
            writes = np.zeros((2, ends[-1]), dtype=np.int64)
            writes[0] = shifts + np.arange(ends[-1])
            # The block ids travel as int32, so that the device need not convert them.
            writes[1].view(np.int32)[: ends[-1]] = table._staged_write_contents
            places, blocks = async_tensor_h2d(writes, device=self.device)
            table.gpu.view(-1).index_copy_(0, places, blocks.view(torch.int32)[: ends[-1]])
            table.clear_staged_writes()

    def gather_block_tables(
        self,
        idx_mapping: Tensor,
        num_reqs_padded: int,
        out: tuple[Tensor, ...] | None = None,
        out_ptrs: Tensor | None = None,
        num_computed_tokens: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        requests = len(idx_mapping)
        out = out or tuple(self.input_block_tables)
        groups = (self.block_tables, out, self.block_sizes, self._sliding_window_reach)
        for table, gathered, block_size, reach in zip(*groups, strict=True):
            rows = torch.index_select(table.gpu, 0, idx_mapping, out=gathered[:requests])
            gathered[requests:num_reqs_padded].zero_()
            if reach and num_computed_tokens is not None:
                # Blocks below the window may already belong to another request.
                freed = (num_computed_tokens[idx_mapping] - reach).clamp(min=0) // block_size
                rows.masked_fill_(count_to(rows.shape[1], rows) < freed[:, None], 0)
        return tuple(gathered[:num_reqs_padded] for gathered in out)

    def compute_slot_mappings(
        self,
        idx_mapping: Tensor,
        query_start_loc: Tensor,
        positions: Tensor,
        num_tokens_padded: int,
        out: Tensor | None = None,
    ) -> Tensor:
        mappings = (self.slot_mappings if out is None else out)[:, :num_tokens_padded]
        positions = positions[:num_tokens_padded]
        starts = query_start_loc[: len(idx_mapping) + 1]
        request, offset = spread(starts, len(positions))
        slots = idx_mapping[request]
        is_real = (slots >= 0) & (offset < starts.diff()[request])
        mappings.fill_(PAD_SLOT_ID)
        for table, mapping, size in zip(self.block_tables, mappings, self.block_sizes, strict=True):
            places = read(table.gpu, slots, positions // size) * size + positions % size
            mapping[: len(positions)] = places.where(is_real, PAD_SLOT_ID)
        return mappings


@joint_sample("block tables")
def _(seed: int, device: torch.device, kernels: Kernels) -> Any:
    state = SampleState(seed).to(device)
    block_ids = ints(99, SLOTS, 2, 12).tolist()  # [slots, KV cache groups, blocks]
    slots = state.slots.masked_fill((ints(5, state.requests) == 0).to(device), -1)
    tables_class = BlockTables if kernels is Kernels.REFERENCE else TensorBlockTables
    tables = tables_class([4, 8], SLOTS, MAX_TOKENS, [12, 12], device, sliding_window_reach=[9, 0])
    for part in (slice(0, 5), slice(5, 12)):
        for slot, groups in enumerate(block_ids):
            tables.append_block_ids(slot, [ids[part] for ids in groups], overwrite=not part.start)
        tables.apply_staged_writes()
    gathered = tables.gather_block_tables(state.slots, SLOTS, num_computed_tokens=state.computed)
    num_tokens_padded = state.num_tokens + 3
    mappings = tables.compute_slot_mappings(slots, state.starts, state.positions, num_tokens_padded)
    return gathered, mappings
