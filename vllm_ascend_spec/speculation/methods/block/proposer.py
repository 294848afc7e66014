"""DFlash, DFlash2 and DSpark, which make all their draft tokens in one forward pass over a block.

The block is made of mask tokens, which attend to each other. The head's KV cache is a projection of
the target's hidden states, so it is kept up to date without a forward pass.
"""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.v1.worker.gpu.spec_decode.dflash.speculator import DFlashSpeculator
from vllm.v1.worker.gpu.spec_decode.dflash2.speculator import CandidateSampler, DFlash2Speculator
from vllm.v1.worker.gpu.spec_decode.dspark.speculator import DSparkSpeculator
from vllm.v1.worker.gpu.states import RequestState

from vllm_ascend_spec.speculation.catalog import Method
from vllm_ascend_spec.speculation.methods.block.candidates import map_candidates
from vllm_ascend_spec.speculation.methods.head import Head
from vllm_ascend_spec.speculation.proposer import Step


class BlockHead(Head):
    _is_dummy = False

    def __init__(
        self, vllm_config: VllmConfig, device: torch.device, req_states: RequestState
    ) -> None:
        super().__init__(vllm_config, device, req_states)
        if self.capabilities.captures_drafting:
            # This buffer holds a copy of the target's hidden states, for vLLM's own graphs only.
            self._aux_staging = None

    def load_model(self, target_model: nn.Module) -> None:
        super().load_model(target_model)
        self._narrow_block()

    def _narrow_block(self) -> None:
        """Shrinks vLLM's buffers to the head's own draft length.

        Beside a lookup, vLLM sizes them for the lookup's longer drafts. Mask tokens that the head
        was not trained with would change its draft tokens, since every row attends to them.
        """
        k = self.num_speculative_steps = self.max_k
        self.num_query_per_req = k + (not self.sample_from_anchor)
        self.draft_tokens: Tensor = self.draft_tokens[:, :k].contiguous()  # [max_num_reqs, k]
        self.sample_col: Tensor = self.sample_col[:k].repeat(self.max_num_reqs)

    def draft(self, step: Step) -> Tensor:
        self._is_dummy = step.dummy_run
        return super().draft(step)

    def _precompute_context_kv(self, start: int, end: int, dummy_run: bool = False) -> None:
        if self.context_limit:
            self.context_positions[start:end].clamp_(max=self.context_limit - 1)
        super()._precompute_context_kv(start, end, dummy_run)

    def _generate_draft(self, num_reqs: int, *args: Any, **kwargs: Any) -> None:
        # Padding and dummy requests name the slots of live requests, whose draft logits must not be
        # overwritten. A slot of -1 is skipped.
        slots = self.sample_idx_mapping[: num_reqs * self.max_k].view(num_reqs, -1)
        if self._is_dummy:
            slots.fill_(-1)
        elif self._graph_slots is not None:
            slots.copy_(self._graph_slots[:, None])
        super()._generate_draft(num_reqs, *args, **kwargs)

    def capture(self) -> None:
        self._is_dummy = False  # vLLM's own graphs are replayed for real steps.
        super().capture()


class DFlashProposer(BlockHead, DFlashSpeculator):
    name = Method.DFLASH


class DFlash2Proposer(BlockHead, DFlash2Speculator):
    """Keeps a few candidates for each position, and has a selector choose a path through them."""

    name = Method.DFLASH

    def load_model(self, target_model: nn.Module) -> None:
        super().load_model(target_model)
        if self.listed:
            map_candidates(self.model, self.listed.tokens)

    def _narrow_block(self) -> None:
        super()._narrow_block()
        self.candidate_sampler = CandidateSampler(
            self.max_num_reqs, self.max_k, self.top_k, self.device
        )
        for layer in self.model.model.layers:
            layer.attention_conv.block_size = layer.mlp_conv.block_size = self.num_query_per_req


class DSparkProposer(BlockHead, DSparkSpeculator):
    name = Method.DSPARK

    def load_model(self, target_model: nn.Module) -> None:
        super().load_model(target_model)
        self._fuse_markov_bias = False  # Only vLLM's kernel can add the bias while it samples.
        requests = torch.arange(self.max_num_reqs, device=self.device)
        self._anchor_idx = requests * self.num_query_per_req  # The block has been narrowed.
        if self.listed:  # It maps columns to tokens, in place of the head's own map.
            self.model.draft_id_to_target_id = self._d2t_scatter_index = None

    def _sample_logits(self, logits: Tensor, *args: Any) -> Tensor:
        if self.listed:
            logits = self.listed.spread(logits)
        elif self.model.draft_id_to_target_id is None:
            logits = self.fit_vocabulary(logits)
        return super()._sample_logits(logits, *args)
