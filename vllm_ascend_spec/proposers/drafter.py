"""What the methods with weights share: parallelism, graphs, and a drafter unlike its target."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import CUDAGraphMode

from vllm_ascend_spec import device as seam
from vllm_ascend_spec.cache.drafter import DrafterPlan
from vllm_ascend_spec.graphs.lengths import for_a_drafter
from vllm_ascend_spec.proposers.interface import NO_DRAFT, Proposer, Step
from vllm_ascend_spec.proposers.parallel import DraftParallelism


class Drafter(Proposer):
    first_pass_extra_rows = 1  # beyond a request's drafts
    plan = DrafterPlan()  # the scheduler's for this step, if the method can rest
    vllm_config: Any

    def __init__(self, vllm_config: Any, device: torch.device, req_states: Any) -> None:
        super().__init__(vllm_config, device, req_states)
        self.parallelism = DraftParallelism(vllm_config)
        self.context_limit: int | None = self.speculative_config.speculator_config.context_limit
        self.own_vocab_size: int = self.draft_model_config.get_vocab_size()
        self.vocab_size: int = vllm_config.model_config.get_vocab_size()
        # [slots]; set by a runner whose verifier matches the drafts of seeded requests.
        self.seeded: Any = None

    def load_model(self, target_model: nn.Module) -> None:
        with self.parallelism.scope():
            super().load_model(target_model)
        if self.context_limit or self.own_vocab_size < self.vocab_size:
            self.model.register_forward_pre_hook(self._keep_inputs_in_range, with_kwargs=True)

    def _keep_inputs_in_range(self, model: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        limits = {"input_ids": self.own_vocab_size, "positions": self.context_limit}
        for name, limit in limits.items():
            if limit and name in kwargs:
                kwargs[name] = kwargs[name].clamp(max=limit - 1)
        return args, kwargs

    def fit_vocabulary(self, logits: Tensor) -> Tensor:
        """The two vocabularies may differ by padding."""
        missing = self.vocab_size - logits.shape[1]
        if missing > 0:
            return nn.functional.pad(logits, (0, missing), value=-torch.inf)
        return logits[:, : self.vocab_size]

    def compute_draft_logits(self, hidden_states: Tensor, spec_step_idx: int) -> Tensor:
        return self.fit_vocabulary(super().compute_draft_logits(hidden_states, spec_step_idx))

    def draft(self, step: Step) -> Tensor:
        return self.upstream_propose(step)

    def dummy_run(self, step: Step) -> None:
        with self.parallelism.scope():
            self.draft(step)

    def generate_token_ids(self, step: Step) -> Tensor:
        if self.draft_logits is not None and self.seeded is not None:
            # Against a draw that must be matched, the likeliest token is the best draft.
            step = replace(step, temperature=step.temperature.masked_fill(self.seeded.gpu, 0))
        with self.parallelism.scope():
            drafts = self.draft(step)
        if self.context_limit is None:
            return drafts
        lengths = self.req_states.total_len.gpu[step.input_batch.idx_mapping, None]
        places = lengths + torch.arange(drafts.shape[1], device=self.device)
        return drafts.where(places <= self.context_limit, NO_DRAFT)

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        if self.speculative_config.enforce_eager:
            cudagraph_mode = CUDAGraphMode.NONE
        self.init_graphs(cudagraph_mode)

    def init_graphs(self, mode: Any) -> None:
        engines = self.vllm_config
        if seam.is_active():
            self.vllm_config = for_a_drafter(engines, self.most_drafts + self.first_pass_extra_rows)
        super().init_cudagraph_manager(mode)
        self.vllm_config = engines

    def capture(self) -> None:
        with self.parallelism.scope():
            super().capture()
