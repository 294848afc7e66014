"""A decode batch in buffers at fixed addresses, so that any graph large enough can read it.

Its rows are packed, as in vLLM's own batches. Each padding request has one row, in the null block.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import BatchReqState, GPUModelRunner

from vllm_ascend_spec.ascend.graphs.shapes import GraphShape
from vllm_ascend_spec.speculation.captured import CapturedBatch
from vllm_ascend_spec.speculation.tensors import spread

# These fields of `BatchReqState` and of `InputBatch` describe requests that are in their prompts.
_PREFILL_FIELDS = (
    "num_computed_prefill_tokens_np",
    "is_prefilling_np",
    "prefill_runs_as_decode_np",
    "max_seq_len_np",
)


def _reordered(values: np.ndarray | None, order: np.ndarray) -> np.ndarray | None:
    return None if values is None else values[order]


class PaddedBatch:
    def __init__(self, runner: GPUModelRunner, shapes: list[GraphShape]) -> None:
        self._states = runner.req_states
        self._buffers = runner.input_buffers
        self._block_tables = runner.block_tables
        self._adapters = runner.lora_manager.products if runner.lora_config else None
        self._requests = max(shape.requests for shape in shapes)
        self._tokens = max(shape.tokens for shape in shapes)
        options: dict[str, Any] = {"dtype": torch.int64, "device": runner.device}
        # [2, requests + 1]; each request's slot, or -1 for padding, and then its first row
        self._uploaded = torch.zeros(2, self._requests + 1, **options)
        self._idx_mapping = torch.zeros(self._requests, **options)  # [requests]; 0 for padding
        self._row_slots = torch.zeros(self._tokens, **options)  # [tokens]
        self._row_steps = self._row_slots.int()  # [tokens]; each row's index within its request
        self._rows = torch.arange(self._tokens, **options)

    def upload(self, slots: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Sends each request's slot and number of rows to the device, in one copy.

        The device knows all the rest. Returns [requests + 1]: each request's first row, and the
        end.
        """
        values = np.ones(self._uploaded.shape, dtype=np.int64)
        values[0] = -1
        values[0, : len(slots)] = slots
        values[1, 0] = 0
        values[1, 1 : len(rows) + 1] = rows
        np.minimum(values[1].cumsum(), self._tokens, out=values[1])
        async_tensor_h2d(values, out=self._uploaded)
        return values[1, : len(slots) + 1].astype(np.int32)

    def fill(self) -> None:
        """Computes the model's inputs from the upload, on the device. This is the inputs graph."""
        states = self._states
        buffers = self._buffers
        tokens = slice(self._tokens)
        slots = self._uploaded[0, :-1]
        computed = states.num_computed_tokens.gpu
        is_real = slots >= 0
        indices = torch.clamp(slots, min=0, out=self._idx_mapping)
        starts = buffers.query_start_loc[: self._requests + 1].copy_(self._uploaded[1])
        cached_lens = computed[indices] * is_real
        sizes = starts.diff()
        torch.add(cached_lens, sizes, out=buffers.seq_lens[: self._requests])

        # [tokens] each; a row's request, and its index within that request
        request, step = spread(starts, self._tokens)
        is_used = step < (sizes * is_real)[request]
        step = step * is_used
        self._row_steps.copy_(step)
        torch.index_select(indices, 0, request, out=self._row_slots)
        torch.mul(cached_lens[request] + step, is_used, out=buffers.positions[tokens])
        # A request's first row is its last known token: the one sampled, or the end of its prompt.
        known = states.all_token_ids.gpu
        last = known[indices, cached_lens.clamp(max=known.shape[1] - 1)]
        last = last.where(
            cached_lens < states.prefill_len.gpu[indices], states.last_sampled_tokens[indices, 0]
        )
        inputs = torch.cat([last[:, None], states.draft_tokens[indices]], dim=1)
        buffers.input_ids[tokens] = inputs[request, step] * is_used
        buffers.is_padding[tokens] = ~is_used
        if self._adapters:
            self._adapters.spread_over(self._row_slots)

        for table in self._block_tables.gather_block_tables(
            indices, self._requests, num_computed_tokens=computed
        ):
            table.mul_(is_real[:, None])
        self._block_tables.compute_slot_mappings(slots, starts, buffers.positions, self._tokens)

    def blocks_of(self, batch: InputBatch) -> tuple[tuple[Tensor, ...], Tensor]:
        """Returns the batch's block tables and slot mappings, as vLLM's `prepare_attn` does."""
        tables = tuple(table[: batch.num_reqs] for table in self._block_tables.input_block_tables)
        return tables, self._block_tables.slot_mappings[:, : batch.num_tokens]

    def real(self, state: BatchReqState, is_structured: bool) -> InputBatch:
        """Uploads a step's requests, and returns their batch without padding for eager code."""
        # The longest request goes first. Then few places in the batch get a longer request as
        # others come and go, so the KV lengths that a graph holds seldom need an update.
        computed = self._states.num_computed_tokens_np[state.idx_mapping_np]
        order = (-computed).argsort(kind="stable")
        slots, rows = state.idx_mapping_np[order], state.num_scheduled_tokens[order]
        ids = [state.req_ids[index] for index in order.tolist()]
        fields = self._fields(ids, slots, rows, self.upload(slots, rows), computed[order])
        if state.has_prefill:  # Prompt logprobs and pipeline stages read these fields.
            fields |= {name: _reordered(getattr(state, name), order) for name in _PREFILL_FIELDS}
            fields["has_prefill"] = True
        return InputBatch(**fields, has_structured_output_reqs=is_structured)

    def padded(self, shape: GraphShape, kv_len: int) -> CapturedBatch:
        """Returns a batch for a capture. Its sizes on the host are the most that a replay holds."""
        slots = np.zeros(shape.requests, dtype=np.intp)
        rows = np.full(shape.requests, shape.drafts + 1, dtype=np.int32)
        starts = np.arange(shape.requests + 1, dtype=np.int32) * rows[0]
        fields = self._fields([""] * len(rows), slots, rows, starts, kv_len - 1 - rows)
        device_slots = self._uploaded[0, : len(rows)]
        return CapturedBatch(**fields, has_structured_output_reqs=False, slots=device_slots)

    def _fields(
        self,
        ids: list[str],
        slots: np.ndarray,
        rows: np.ndarray,
        starts_np: np.ndarray,
        computed: np.ndarray,
    ) -> dict[str, Any]:
        """Returns the arguments of `InputBatch`, whose device tensors are views of our buffers."""
        buffers = self._buffers
        requests = len(ids)
        tokens = int(starts_np[-1])
        starts = buffers.query_start_loc[: requests + 1]
        prefill_lens = self._states.prefill_len.np[slots]
        return {
            "req_ids": ids,
            "num_reqs": requests,
            "num_reqs_after_padding": requests,
            "idx_mapping": self._idx_mapping[:requests],
            "idx_mapping_np": slots,
            "expanded_idx_mapping": self._row_slots[:tokens],
            "expanded_local_pos": self._row_steps[:tokens],
            "num_scheduled_tokens": rows,
            "num_tokens": tokens,
            "num_tokens_after_padding": tokens,
            "num_draft_tokens": tokens - requests,
            "num_draft_tokens_per_req": rows - 1 if tokens > requests else None,
            "query_start_loc": starts,
            "query_start_loc_np": starts_np,
            "seq_lens": buffers.seq_lens[:requests],
            "seq_lens_cpu_upper_bound": torch.from_numpy(computed + rows),
            "dcp_local_seq_lens": None,
            "num_computed_tokens_np": computed,
            "prefill_len_np": prefill_lens,
            "num_computed_prefill_tokens_np": prefill_lens,
            "is_prefilling_np": np.zeros(requests, dtype=bool),
            "has_prefill": False,
            "decode_graph_eligible": True,
            "input_ids": buffers.input_ids[:tokens],
            "positions": buffers.positions[:tokens],
            "is_padding": buffers.is_padding[:tokens],
            "logits_indices": self._rows[:tokens],
            "cu_num_logits": starts,
            "cu_num_logits_np": starts_np,
            "prompt_lens": None,
        }
