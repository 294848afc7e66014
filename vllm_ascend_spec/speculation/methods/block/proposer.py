"""DFlash and DSpark: one pass over a block of masks, which see each other, makes every draft.

The head's KV cache is a projection of the target's states, so it is kept without a pass.
"""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.v1.worker.gpu.spec_decode.dflash.speculator import DFlashSpeculator
from vllm.v1.worker.gpu.spec_decode.dspark.speculator import DSparkSpeculator

from vllm_ascend_spec.speculation.catalog import Method
from vllm_ascend_spec.speculation.methods.head import Head
from vllm_ascend_spec.speculation.proposer import Step


class BlockHead(Head):
    _is_dummy = False

    def __init__(self, vllm_config: Any, device: torch.device, req_states: Any) -> None:
        super().__init__(vllm_config, device, req_states)
        if self.capabilities.captures_drafting:
            self._aux_staging = None  # a copy of the target's states, for vLLM's own graph

    def load_model(self, target_model: nn.Module) -> None:
        super().load_model(target_model)
        self._narrow_block()

    def _narrow_block(self) -> None:
        """Beside a lookup, vLLM's length is the lookup's. Masks that the head was not trained with
        would change its drafts, since every row sees them."""
        drafts = self.num_speculative_steps = self.max_k
        self.num_query_per_req = drafts + (not self.sample_from_anchor)
        self.draft_tokens: Tensor = self.draft_tokens[:, :drafts].contiguous()
        self.sample_col: Tensor = self.sample_col[:drafts].repeat(self.max_num_reqs)

    def draft(self, step: Step) -> Tensor:
        self._is_dummy = step.dummy_run
        return super().draft(step)

    def _precompute_context_kv(self, start: int, end: int, dummy_run: bool = False) -> None:
        if self.context_limit:
            self.context_positions[start:end].clamp_(max=self.context_limit - 1)
        super()._precompute_context_kv(start, end, dummy_run)

    def _generate_draft(self, num_reqs: int, *args: Any, **kwargs: Any) -> None:
        # Padding and dummies have the slots of live requests, whose draft logits must stay.
        slots = self.sample_idx_mapping[: num_reqs * self.max_k].view(num_reqs, -1)
        if self._is_dummy:
            slots.fill_(-1)
        elif self._graph_slots is not None:
            slots.copy_(self._graph_slots[:, None])
        super()._generate_draft(num_reqs, *args, **kwargs)

    def capture(self) -> None:
        self._is_dummy = False  # vLLM's own graphs are of real steps
        super().capture()


class DFlashProposer(BlockHead, DFlashSpeculator):
    name = Method.DFLASH


class DSparkProposer(BlockHead, DSparkSpeculator):
    name = Method.DSPARK

    def load_model(self, target_model: nn.Module) -> None:
        super().load_model(target_model)
        self._fuse_markov_bias = False  # only vLLM's kernel adds it as it draws
        requests = torch.arange(self.max_num_reqs, device=self.device)
        self._anchor_idx = requests * self.num_query_per_req  # now that the block is narrowed
        if self.listed:  # which knows each column's token
            self.model.draft_id_to_target_id = self._d2t_scatter_index = None

    def _sample_logits(self, logits: Tensor, *args: Any) -> Tensor:
        if self.listed:
            logits = self.listed.spread(logits)
        elif self.model.draft_id_to_target_id is None:
            logits = self.fit_vocabulary(logits)
        return super()._sample_logits(logits, *args)
