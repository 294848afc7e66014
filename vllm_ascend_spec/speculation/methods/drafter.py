"""What the methods with weights share: parallelism, graphs, and a drafter unlike its target."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.v1.worker.gpu.buffer_utils import UvaBackedTensor
from vllm.v1.worker.gpu.states import RequestState

from vllm_ascend_spec import upstream
from vllm_ascend_spec.logs import logger
from vllm_ascend_spec.speculation.backend import LaterStepGraphs, current_backend
from vllm_ascend_spec.speculation.captured import CapturedBatch, CapturedProposer
from vllm_ascend_spec.speculation.config import drafter_context_limit
from vllm_ascend_spec.speculation.methods.listed_vocabulary import ListedVocabulary
from vllm_ascend_spec.speculation.methods.parallel import DraftParallelism
from vllm_ascend_spec.speculation.proposer import NO_DRAFT, Step
from vllm_ascend_spec.speculation.protocol import UNPLANNED, StepPlan
from vllm_ascend_spec.speculation.scheduler.step_shapes import drafter_shares_experts


class Drafter(CapturedProposer):
    def __init__(
        self, vllm_config: VllmConfig, device: torch.device, req_states: RequestState
    ) -> None:
        super().__init__(vllm_config, device, req_states)
        self.max_k = self.spec_config.method_k
        self.parallelism = DraftParallelism(vllm_config)
        self.context_limit = drafter_context_limit(vllm_config)
        self.own_vocab_size: int = self.draft_model_config.get_vocab_size()
        self.vocab_size: int = vllm_config.model_config.get_vocab_size()
        self.plan = UNPLANNED
        self.listed: ListedVocabulary | None = None
        self._seeded: UvaBackedTensor | None = None
        self._graph_slots: Tensor | None = None  # `CapturedBatch.slots`, during a capture
        self._later_step_graphs: LaterStepGraphs | None = None

    def load_model(self, target_model: nn.Module) -> None:
        with self.parallelism.scope():
            super().load_model(target_model)
            if tokens := self.spec_config.draft_vocabulary:
                self.listed = ListedVocabulary(self.model, tokens, self.vocab_size)
                logger.info("The drafter scores %d listed tokens.", len(self.listed.tokens))
        current_backend().prepare_drafter(self.vllm_config, self.model)
        if self.context_limit or self.own_vocab_size < self.vocab_size:
            self.model.register_forward_pre_hook(self._keep_inputs_in_range, with_kwargs=True)

    def draft_greedily_for(self, seeded: UvaBackedTensor) -> None:
        """Takes [slots] of the requests whose draft tokens must equal the target's own draw.

        The sampler calls for this, and vLLM builds that only after the speculator.
        """
        self._seeded = seeded

    def begin_step(self, plan: StepPlan) -> None:
        self.plan = plan

    @property
    def meets_other_ranks(self) -> bool:
        return drafter_shares_experts(self.vllm_config)

    def forget_other_ranks(self) -> None:
        """vLLM has data-parallel ranks meet in each pass, even those of a dense drafter."""
        upstream.make_speculator_a_lone_rank(self)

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

    def own_logits(self, hidden_states: Tensor, spec_step_idx: int) -> Tensor:
        if self.listed and hasattr(self.model, "draft_id_to_target_id"):
            # Such a head would spread them by its own vocabulary.
            return self.model.logits_processor(self.model.lm_head, hidden_states)
        return super().compute_draft_logits(hidden_states, spec_step_idx)

    def compute_draft_logits(self, hidden_states: Tensor, spec_step_idx: int) -> Tensor:
        logits = self.own_logits(hidden_states, spec_step_idx)
        if self.listed is None:
            return self.fit_vocabulary(logits)
        # Only the verifier of sampled drafts needs a column for every token.
        return logits if self.draft_logits is None else self.listed.spread(logits)

    def sample_draft(self, *args: Any, **kwargs: Any) -> Tensor:
        drafts = super().sample_draft(*args, **kwargs)
        return self.listed.tokens[drafts] if self.listed and self.draft_logits is None else drafts

    def draft(self, step: Step) -> Tensor:
        # What the ranks settled for the target assumes vLLM's graphs. Without it they ask again.
        stale = step.dp_sync_state is not None and self.capabilities.pads_uneven_batches
        return self.upstream_propose(replace(step, dp_sync_state=None) if stale else step)

    def dummy_run(self, step: Step) -> None:
        with self.parallelism.scope():
            self.draft(step)

    def skips(self, step: Step) -> bool:
        # Otherwise a first pass fills its KV cache, even if no draft token is wanted.
        return self.plan.skips_drafter

    def draft_eagerly(self, step: Step) -> Tensor:
        batch = step.input_batch
        self._graph_slots = batch.slots if isinstance(batch, CapturedBatch) else None
        if self._later_step_graphs is not None:
            is_eager_step = self._graph_slots is None and not step.dummy_run
            self._later_step_graphs.prepare(batch if is_eager_step else None)
        return super().draft_eagerly(step)

    def _copy_request_inputs(self, requests: int, slots: Tensor, *args: Any, **kwargs: Any) -> None:
        # With -1 for padding, which must write no KV cache and no draft logits.
        slots = slots if self._graph_slots is None else self._graph_slots
        super()._copy_request_inputs(requests, slots, *args, **kwargs)

    def generate_token_ids(self, step: Step) -> Tensor:
        if self.skips(step):
            return self.no_drafts(step)
        if self.draft_logits is not None and self._seeded is not None:
            # Against a draw that must be matched, the likeliest token is the best draft.
            step = replace(step, temperature=step.temperature.masked_fill(self._seeded.gpu, 0))
        with self.parallelism.scope():
            drafts = self.draft(step)
        if self.context_limit is None:
            return drafts
        lengths = self.req_states.total_len.gpu[step.input_batch.idx_mapping, None]
        places = lengths + torch.arange(drafts.shape[1], device=self.device)
        return drafts.where(places <= self.context_limit, NO_DRAFT)

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        uses_vllms_graphs = self.takes_graphs and not self.capabilities.captures_drafting
        self.init_graphs(cudagraph_mode if uses_vllms_graphs else CUDAGraphMode.NONE)
        if self.takes_graphs and hasattr(self, "decode_cudagraph_manager"):
            self._later_step_graphs = current_backend().later_step_graphs(
                self.vllm_config, self.device
            )
            if self._later_step_graphs is not None:
                self.decode_cudagraph_manager = self._later_step_graphs

    def init_graphs(self, mode: CUDAGraphMode) -> None:
        super().init_cudagraph_manager(mode)

    def capture(self) -> None:
        with self.parallelism.scope():
            super().capture()
