"""A smaller model of the target's family drafts, in k passes a step."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.attn_utils import build_attn_metadata, build_slot_mappings_by_layer
from vllm.v1.worker.gpu.spec_decode.standalone_ar.speculator import StandaloneARSpeculator

from vllm_ascend_spec import upstream
from vllm_ascend_spec.speculation.catalog import Method
from vllm_ascend_spec.speculation.methods.drafter import Drafter
from vllm_ascend_spec.speculation.proposer import Step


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
        window = None if per_layer else own.get_sliding_window()
        with upstream.temporarily(cache, sliding_window=window):
            super().load_model(target_model)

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
        """Reads the tokens that went by while the drafter rested, in as few passes as fit."""
        batch, pieces, room = step.input_batch, list[tuple[int, int, int]](), self.max_num_tokens
        for request_id, start in self.plan.catch_up_from.items():
            index = batch.req_ids.index(request_id)
            # An upper bound: what it overshoots, this step's first pass writes again.
            end = min(int(batch.num_computed_tokens_np[index]), self.max_model_len)
            while count := min(max(end - start, 0), room):
                pieces.append((count, start, index))
                start, room = start + count, room - count
                if not room:
                    self._fill_cache(step, pieces)
                    pieces, room = [], self.max_num_tokens
        if pieces:
            self._fill_cache(step, pieces)

    def _fill_cache(self, step: Step, pieces: list[tuple[int, int, int]]) -> None:
        """One pass. A piece is a count of tokens, the first's position, and a row of the batch."""
        # Neighbours of a similar length share an attention call.
        counts, firsts, rows = np.array(sorted(pieces)).T
        batch, ends, offsets = step.input_batch, firsts + counts, np.r_[0, counts.cumsum()]
        tokens = int(offsets[-1])
        places = np.arange(tokens) + np.repeat(firsts - offsets[:-1], counts)
        owners = np.repeat(batch.idx_mapping_np[rows], counts)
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
