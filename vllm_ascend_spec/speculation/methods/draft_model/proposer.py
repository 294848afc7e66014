"""Drafts with a smaller model of the target's family, which makes one token per draft step."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.worker.gpu.attn_utils import build_attn_metadata, build_slot_mappings_by_layer
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.standalone_ar.speculator import StandaloneARSpeculator
from vllm.v1.worker.gpu.states import RequestState

from vllm_ascend_spec import upstream
from vllm_ascend_spec.speculation.catalog import Method
from vllm_ascend_spec.speculation.methods.drafter import Drafter
from vllm_ascend_spec.speculation.proposer import Step


class DraftModelProposer(Drafter, StandaloneARSpeculator):
    name = Method.DRAFT_MODEL

    def __init__(
        self, vllm_config: VllmConfig, device: torch.device, req_states: RequestState
    ) -> None:
        super().__init__(vllm_config, device, req_states)
        # Each draft step scatters its tokens into this. In int64, that would run on the AICPU.
        self.draft_tokens: Tensor = self.draft_tokens.int()
        self._batch: InputBatch | None = None  # The one that is being drafted for.

    def add_request(self, slot: int, data: NewRequestData) -> None:
        super().add_request(slot, data)
        if self._early_exit and self.confidence:
            self.confidence.forget_draft(slot)  # Its KV cache was the slot's last request's.

    def sample_draft(self, *args: Any, **kwargs: Any) -> Tensor:
        return super().sample_draft(*args, **kwargs).int()

    def load_model(self, target_model: nn.Module) -> None:
        # Layers take their sliding window from the cache config, which holds the target's.
        cache = self.vllm_config.cache_config
        draft_config = self.draft_model_config
        layer_types = getattr(draft_config.hf_text_config, "layer_types", None) or ()
        window = None if "full_attention" in layer_types else draft_config.get_sliding_window()
        with upstream.temporarily(cache, sliding_window=window):
            super().load_model(target_model)

    def dummy_run(self, step: Step) -> None:
        if step.skip_attn_for_dummy_run:
            # A real first draft step has one more row per request, which vLLM does not profile.
            batch = step.input_batch
            rows = batch.num_tokens + batch.num_reqs
            ids = batch.input_ids.new_zeros(rows)
            positions = batch.positions.new_zeros(rows)
            batch = replace(batch, num_tokens=rows, input_ids=ids, positions=positions)
            # `dp_sync_state` holds the old number of rows.
            step = replace(step, input_batch=batch, dp_sync_state=None)
        super().dummy_run(step)

    def draft(self, step: Step) -> Tensor:
        with upstream.temporarily(self, _batch=step.input_batch):
            return super().draft(step)

    def _prefill(self, requests: int, rows: int, *args: Any, **kwargs: Any) -> None:
        """Makes the first draft step, on only two rows a request where that is enough.

        vLLM reads all the rows that the target verified, and one more. But the last step's drafting
        has cached its tokens, except for the last. A lookup's tokens are new to the drafter.
        """
        batch, early_exit = self._batch, self.early_exit
        has_spare_rows = rows > 2 * requests
        if not (early_exit and self.confidence and batch and has_spare_rows) or batch.has_prefill:
            return super()._prefill(requests, rows, *args, **kwargs)
        is_cached = self.confidence.followed_last_draft.all()
        with early_exit.scope():
            early_exit.leave_unless(~is_cached)
            super()._prefill(requests, rows, *args, **kwargs)
        with early_exit.scope():
            early_exit.leave_unless(is_cached)
            metadata, slot_mappings = self._keep_last_two_rows(batch)
            super()._prefill(
                requests, 2 * requests, metadata, slot_mappings, None, CUDAGraphMode.NONE
            )

    def _keep_last_two_rows(self, batch: InputBatch) -> tuple[Any, dict[str, Tensor]]:
        """Cuts the first draft step's inputs to each request's last accepted and sampled tokens.

        Returns their attention metadata and slot mappings.
        """
        requests = batch.num_reqs
        last = self.last_token_indices[:requests]
        kept = torch.stack([last - 1, last], dim=1).flatten()
        rows = len(kept)
        self.expanded_input_ids[:rows] = self.expanded_input_ids[kept]
        self.expanded_positions[:rows] = self.expanded_positions[kept]
        slot_mappings = self.expanded_slot_mappings.index_select(1, kept)
        self.input_buffers.seq_lens[:requests] = self.expanded_positions[1:rows:2] + 1
        starts = self.input_buffers.query_start_loc[: requests + 1]
        torch.mul(self.arange_gpu[: requests + 1], 2, out=starts)
        last.copy_(starts[1:] - 1)
        metadata = self._build_attn_metadata(
            num_reqs=requests,
            batch_desc=BatchExecutionDescriptor(CUDAGraphMode.NONE, rows, requests),
            query_start_loc_np=2 * self.arange_np[: requests + 1],
            seq_lens_cpu_upper_bound=batch.seq_lens_cpu_upper_bound,
            step=1,  # The sampled token lengthens each request.
            slot_mappings=slot_mappings,
        )
        return metadata, build_slot_mappings_by_layer(slot_mappings, self.kv_cache_config)

    def catch_up(self, step: Step) -> None:
        """Does the KV catch-up: reads the tokens that the drafter missed while it skipped its
        forward pass. It packs them into as few forward passes as `max_num_tokens` allows."""
        batch = step.input_batch
        pieces: list[tuple[int, int, int]] = []
        room = self.max_num_tokens
        for request_id, start in self.plan.catch_up_from.items():
            index = batch.req_ids.index(request_id)
            # The host's count is an upper bound. The first draft step overwrites any excess.
            end = min(int(batch.num_computed_tokens_np[index]), self.max_model_len)
            while count := min(max(end - start, 0), room):
                pieces.append((count, start, index))
                start += count
                room -= count
                if not room:
                    self._fill_cache(step, pieces)
                    pieces = []
                    room = self.max_num_tokens
        if pieces:
            self._fill_cache(step, pieces)

    def _fill_cache(self, step: Step, pieces: list[tuple[int, int, int]]) -> None:
        """Runs one forward pass of a KV catch-up.

        A piece is a run of one request's tokens: their number, the position of the first, and the
        request's index in the batch.
        """
        # The pieces are sorted because neighbours of a similar length share an attention call.
        counts, firsts, rows = np.array(sorted(pieces)).T  # each [pieces]
        batch = step.input_batch
        ends = firsts + counts  # [pieces]: the KV lengths
        offsets = np.r_[0, counts.cumsum()]  # [pieces + 1]: `query_start_loc`
        tokens = int(offsets[-1])
        places = np.arange(tokens) + np.repeat(firsts - offsets[:-1], counts)  # [tokens]
        owners = np.repeat(batch.idx_mapping_np[rows], counts)  # [tokens]: each token's slot
        parts = (places, owners, rows, offsets, ends)
        uploaded = async_tensor_h2d(np.concatenate(parts), self.device, torch.int64)
        positions, slots, indices, starts, lengths = uploaded.split([len(part) for part in parts])
        starts = starts.int()
        slot_mappings = self.block_tables.compute_slot_mappings(
            batch.idx_mapping[indices], starts, positions, tokens, out=self.expanded_slot_mappings
        )
        metadata = build_attn_metadata(
            attn_groups=self.attn_groups,
            num_reqs=len(pieces),
            num_tokens=tokens,
            query_start_loc_gpu=starts,
            query_start_loc_cpu=torch.from_numpy(offsets).int(),
            max_query_len=int(counts[-1]),
            seq_lens=lengths.int(),
            seq_lens_cpu_upper_bound=torch.from_numpy(ends).int(),
            max_seq_len=int(ends.max()),
            block_tables=[table[indices] for table in self.block_tables.input_block_tables],
            slot_mappings=slot_mappings,
            kv_cache_config=self.kv_cache_config,
        )
        ids = self.req_states.all_token_ids.gpu[slots, positions]
        by_layer = build_slot_mappings_by_layer(slot_mappings, self.kv_cache_config)
        with self.parallelism.scope():
            self._run_model(ids, positions, metadata, by_layer, None)
