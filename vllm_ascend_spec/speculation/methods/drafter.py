"""The base of the methods with weights."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.v1.worker.gpu.buffer_utils import UvaBackedTensor
from vllm.v1.worker.gpu.states import RequestState

from vllm_ascend_spec import upstream
from vllm_ascend_spec.logs import logger
from vllm_ascend_spec.speculation.backend import EarlyExit, LaterStepGraphs, current_backend
from vllm_ascend_spec.speculation.captured import CapturedBatch, CapturedProposer
from vllm_ascend_spec.speculation.config import drafter_context_limit
from vllm_ascend_spec.speculation.methods.confidence import Confidence
from vllm_ascend_spec.speculation.methods.listed_vocabulary import ListedVocabulary, cut_head
from vllm_ascend_spec.speculation.methods.parallel import DraftParallelism
from vllm_ascend_spec.speculation.proposer import NO_DRAFT, Step
from vllm_ascend_spec.speculation.protocol import UNPLANNED, StepPlan
from vllm_ascend_spec.speculation.scheduler.step_shapes import drafter_shares_experts


class Drafter(CapturedProposer):
    """Extends one of vLLM's `DraftModelSpeculator` classes, which a subclass lists after this.

    It adds our graphs and the cut by confidence, and lets the drafter differ from its target in
    tensor-parallel size, vocabulary size and context length.
    """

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
        self.listed: ListedVocabulary | None = None  # It is set under `draft_vocabulary`.
        self._seeded: UvaBackedTensor | None = None  # [slots] of bool
        self._graph_slots: Tensor | None = None  # [requests]: `CapturedBatch.slots` in a capture
        self._later_step_graphs: LaterStepGraphs | None = None
        # The draft steps of the last real step. An early exit makes fewer than were wanted.
        self.draft_steps_made = 0
        self.confidence: Confidence | None = None
        self._early_exit: EarlyExit | None = None
        self._is_drafting = False  # A step is between the confidence's `begin` and its `cut`.
        if self.cuts_by_confidence():
            self.confidence = Confidence(req_states, self.max_k, device)
            self._early_exit = current_backend().early_exit()

    def cuts_by_confidence(self) -> bool:
        """The cut needs no wait on any device. But it saves time only where a step can leave out
        the rows that were cut, and on an NPU the scheduler has fixed them before they exist."""
        record, capabilities = self.spec_config.record, self.capabilities
        can_cut = capabilities.accepts_missing_tokens and capabilities.has_our_kernels
        can_cut = can_cut and not (record and record.one_pass)
        return can_cut and current_backend().early_exit() is not None

    def load_model(self, target_model: nn.Module) -> None:
        with self.parallelism.scope():
            super().load_model(target_model)
            if tokens := self.spec_config.draft_vocabulary:
                with_rows = partial(cut_head, target_model)
                self.listed = ListedVocabulary(self.model, tokens, self.vocab_size, with_rows)
                logger.info("The drafter scores %d listed tokens.", len(self.listed.tokens))
        current_backend().prepare_drafter(self.vllm_config, self.model)
        if self.context_limit or self.own_vocab_size < self.vocab_size:
            self.model.register_forward_pre_hook(self._keep_inputs_in_range, with_kwargs=True)

    def draft_greedily_for(self, seeded: UvaBackedTensor) -> None:
        """Takes [slots] of flags for the requests whose draft tokens must equal the target's draw.

        The flags belong to the sampler, which vLLM builds only after the speculator.
        """
        self._seeded = seeded

    def begin_step(self, plan: StepPlan) -> None:
        self.plan = plan
        self.draft_steps_made = 0

    def reset_state(self) -> None:
        super().reset_state()
        if self.confidence:
            self.confidence.reset()

    @property
    def meets_other_ranks(self) -> bool:
        return drafter_shares_experts(self.vllm_config)

    def forget_other_ranks(self) -> None:
        """Stops vLLM from synchronising data-parallel ranks in each draft step. It does so even
        for a dense drafter, which needs nothing from the other ranks."""
        upstream.make_speculator_a_lone_rank(self)

    @property
    def early_exit(self) -> EarlyExit | None:
        """What lets the step that is being drafted skip work, or None if it must do all."""
        # Data-parallel ranks that meet in each forward pass must all make the same ones.
        return self._early_exit if self._is_drafting and self.dp_size == 1 else None

    def draft_steps_may_end(self) -> AbstractContextManager[None]:
        """Encloses the draft steps that `end_if_unlikely` can skip."""
        return self.early_exit.scope() if self.early_exit else nullcontext()

    def end_if_unlikely(self, draft_steps: int) -> None:
        """Ends the drafting after so many draft steps, if the batch can expect too little from the
        next. Tensor-parallel ranks have the same logits, so they all end together."""
        if self.early_exit and self.confidence:
            self.early_exit.leave_unless(self.confidence.is_worth_another_step(draft_steps))

    def _multi_step_decode(self, *args: Any) -> None:
        with self.draft_steps_may_end():
            super()._multi_step_decode(*args)

    def _build_uniform_attn_metadata(self, *args: Any, step: int, **kwargs: Any) -> Any:
        # vLLM calls this before each later draft step, whether that replays a graph or not.
        self.end_if_unlikely(step)
        return super()._build_uniform_attn_metadata(*args, step=step, **kwargs)

    def _maybe_predict_acceptance(self, logits: Tensor, slots: Tensor, draft_step: Tensor) -> None:
        super()._maybe_predict_acceptance(logits, slots, draft_step)
        if self.confidence:
            self.confidence.note(logits, draft_step)

    def _keep_inputs_in_range(
        self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Clamps the token ids and positions that the target has and the drafter does not."""
        limits = {"input_ids": self.own_vocab_size, "positions": self.context_limit}
        for name, limit in limits.items():
            if limit and name in kwargs:
                kwargs[name] = kwargs[name].clamp(max=limit - 1)
        return args, kwargs

    def fit_vocabulary(self, logits: Tensor) -> Tensor:
        """Pads or cuts [rows, vocab] logits to the target's size, which may differ by padding."""
        missing = self.vocab_size - logits.shape[1]
        if missing > 0:
            return nn.functional.pad(logits, (0, missing), value=-torch.inf)
        return logits[:, : self.vocab_size]

    def own_logits(self, hidden_states: Tensor, spec_step_idx: int) -> Tensor:
        """Returns the model's logits, before they are fitted to the target's vocabulary."""
        if self.listed and hasattr(self.model, "draft_id_to_target_id"):
            # Such a head would scatter the logits by its own map of token ids, which does not fit
            # the listed tokens.
            return self.model.logits_processor(self.model.lm_head, hidden_states)
        return super().compute_draft_logits(hidden_states, spec_step_idx)

    def compute_draft_logits(self, hidden_states: Tensor, spec_step_idx: int) -> Tensor:
        logits = self.own_logits(hidden_states, spec_step_idx)
        if self.listed is None:
            return self.fit_vocabulary(logits)
        # Only the verification of sampled draft tokens needs a column for every token.
        return logits if self.draft_logits is None else self.listed.spread(logits)

    def sample_draft(self, *args: Any, **kwargs: Any) -> Tensor:
        drafts = super().sample_draft(*args, **kwargs)
        return self.listed.tokens[drafts] if self.listed and self.draft_logits is None else drafts

    def draft(self, step: Step) -> Tensor:
        """Runs the draft steps, and returns [requests, n] draft tokens."""
        # `dp_sync_state` is what the data-parallel ranks agreed for the target, and it assumes
        # vLLM's graphs. Without it, the speculator has them agree again.
        stale = step.dp_sync_state is not None and self.capabilities.pads_uneven_batches
        return self.upstream_propose(replace(step, dp_sync_state=None) if stale else step)

    def dummy_run(self, step: Step) -> None:
        with self.parallelism.scope():
            self.draft(step)

    def skips(self, step: Step) -> bool:
        # Unless the scheduler plans a KV catch-up for later, the first draft step has to fill the
        # drafter's KV cache, even if no draft token is wanted.
        return self.plan.skips_drafter

    def _padded_drafts(self, step: Step) -> Tensor:
        if step.dummy_run or not step.input_batch.num_reqs or self.skips(step):
            return super()._padded_drafts(step)
        if self.confidence:
            self.confidence.follow(self.plan)
        drafts = super()._padded_drafts(step)
        made = self.max_k
        if self._early_exit and self.confidence:
            made = self.confidence.read_draft_steps()
        self.draft_steps_made = min(made, step.num_speculative_tokens)
        return drafts

    def draft_eagerly(self, step: Step) -> Tensor:
        batch = step.input_batch
        self._graph_slots = batch.slots if isinstance(batch, CapturedBatch) else None
        if self._later_step_graphs is not None:
            is_eager_step = self._graph_slots is None and not step.dummy_run
            self._later_step_graphs.prepare(batch if is_eager_step else None)
        return super().draft_eagerly(step)

    def _copy_request_inputs(self, requests: int, slots: Tensor, *args: Any, **kwargs: Any) -> None:
        # A graph's slots are -1 for padding, which must write no KV cache and no draft logits.
        slots = slots if self._graph_slots is None else self._graph_slots
        super()._copy_request_inputs(requests, slots, *args, **kwargs)

    def generate_token_ids(self, step: Step) -> Tensor:
        if self.skips(step):
            return self.no_drafts(step)
        temperature = step.temperature
        may_draw = self.draft_logits is not None
        if may_draw and self._seeded is not None:
            # Where a draft token must equal the target's draw, the likeliest one is the best guess.
            temperature = temperature.masked_fill(self._seeded.gpu, 0)
        confidence = self.confidence if step.num_speculative_tokens else None
        if confidence:
            confidence.begin(step, is_drawn=temperature > 0 if may_draw else None)
        with self.parallelism.scope(), upstream.temporarily(self, _is_drafting=bool(confidence)):
            drafts = self.draft(replace(step, temperature=temperature))
        if confidence:
            drafts = confidence.cut(drafts)
        if self.context_limit is None:
            return drafts
        lengths = self.req_states.total_len.gpu[step.input_batch.idx_mapping, None]
        places = lengths + torch.arange(drafts.shape[1], device=self.device)
        return drafts.where(places <= self.context_limit, NO_DRAFT)

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        uses_vllms_graphs = self.takes_graphs and not self.capabilities.captures_drafting
        self.init_graphs(cudagraph_mode if uses_vllms_graphs else CUDAGraphMode.NONE)
        if self.takes_graphs and hasattr(self, "decode_cudagraph_manager"):
            self._later_step_graphs = current_backend().later_step_graphs(
                self.vllm_config, self.device
            )
            if self._later_step_graphs is not None:
                self.decode_cudagraph_manager = self._later_step_graphs

    def init_graphs(self, mode: CUDAGraphMode) -> None:
        """Builds vLLM's graph managers for the drafter."""
        super().init_cudagraph_manager(mode)

    def capture(self) -> None:
        with self.parallelism.scope():
            super().capture()
