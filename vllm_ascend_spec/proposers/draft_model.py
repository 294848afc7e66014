"""A smaller model of the target's family drafts, in k passes a step."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from vllm.v1.worker.gpu.attn_utils import build_attn_metadata, build_slot_mappings_by_layer
from vllm.v1.worker.gpu.spec_decode.standalone_ar.speculator import StandaloneARSpeculator

from vllm_ascend_spec.catalog.methods import Method
from vllm_ascend_spec.proposers.drafter import Drafter
from vllm_ascend_spec.proposers.interface import Step


class DraftModelProposer(Drafter, StandaloneARSpeculator):
    name = Method.DRAFT_MODEL

    def __init__(self, vllm_config: Any, device: torch.device, req_states: Any) -> None:
        super().__init__(vllm_config, device, req_states)
        # Each pass scatters its drafts, which in int64 would take Ascend's control CPU.
        self.draft_tokens: Tensor = self.draft_tokens.int()

    def sample_draft(self, *args: Any, **kwargs: Any) -> Tensor:
        return super().sample_draft(*args, **kwargs).int()

    def load_model(self, target_model: nn.Module) -> None:
        # Layers take their window from the cache's config, which holds the target's.
        cache, own = self.vllm_config.cache_config, self.draft_model_config
        per_layer = "full_attention" in (getattr(own.hf_text_config, "layer_types", None) or ())
        targets = cache.sliding_window
        cache.sliding_window = None if per_layer else own.get_sliding_window()
        try:
            super().load_model(target_model)
        finally:
            cache.sliding_window = targets

    def dummy_run(self, step: Step) -> None:
        if step.skip_attn_for_dummy_run:
            # A real first pass has one more row for each request, which upstream does not profile.
            batch = step.input_batch
            rows = batch.num_tokens + batch.num_reqs
            ids, positions = batch.input_ids.new_zeros(rows), batch.positions.new_zeros(rows)
            batch = replace(batch, num_tokens=rows, input_ids=ids, positions=positions)
            step = replace(step, input_batch=batch, dp_sync_state=None)  # which counts the rows
        super().dummy_run(step)

    def catch_up(self, step: Step) -> None:
        batch = step.input_batch
        for request_id, start in self.plan.catch_up_from.items():
            index = batch.req_ids.index(request_id)
            # An upper bound: what it overshoots, this step's first pass writes again.
            end = min(int(batch.num_computed_tokens_np[index]), self.max_model_len)
            for first in range(start, end, self.max_num_tokens):
                with self.parallelism.scope():
                    self._fill_cache(step, index, first, min(end, first + self.max_num_tokens))

    def _fill_cache(self, step: Step, index: int, start: int, end: int) -> None:
        """Runs the drafter over tokens of one request that went by while it rested."""
        batch, count, row = step.input_batch, end - start, slice(index, index + 1)
        tokens = self.req_states.all_token_ids.gpu[int(batch.idx_mapping_np[index]), start:end]
        positions = torch.arange(start, end, device=self.device)
        starts = self.arange_gpu[:2] * count
        slots = self.block_tables.compute_slot_mappings(
            batch.idx_mapping[row], starts, positions, count, out=self.expanded_slot_mappings
        )
        metadata = build_attn_metadata(
            attn_groups=self.attn_groups,
            num_reqs=1,
            num_tokens=count,
            query_start_loc_gpu=starts,
            query_start_loc_cpu=torch.tensor([0, count], dtype=torch.int32),
            max_query_len=count,
            seq_lens=starts[1:] + start,
            seq_lens_cpu_upper_bound=torch.tensor([end], dtype=torch.int32),
            max_seq_len=end,
            block_tables=[table[row] for table in self.block_tables.input_block_tables],
            slot_mappings=slots,
            kv_cache_config=self.kv_cache_config,
        )
        slots_by_layer = build_slot_mappings_by_layer(slots, self.kv_cache_config)
        self._run_model(tokens, positions, metadata, slots_by_layer, None)
