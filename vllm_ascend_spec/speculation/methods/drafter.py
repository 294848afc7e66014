"""What the methods with weights share: parallelism, graphs, and a drafter unlike its target."""

from copy import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import CUDAGraphMode

from vllm_ascend_spec.ascend import runtime as seam
from vllm_ascend_spec.ascend.graphs.later_passes import LaterPasses
from vllm_ascend_spec.ascend.graphs.shapes import captures_whole_steps, drafter_shares_experts
from vllm_ascend_spec.logs import logger
from vllm_ascend_spec.speculation.captured import CapturedProposer
from vllm_ascend_spec.speculation.catalog import DRAFT_VOCABULARY, drafter_option
from vllm_ascend_spec.speculation.lookup.predicted_tokens import most_passes
from vllm_ascend_spec.speculation.methods.listed_vocabulary import ListedVocabulary
from vllm_ascend_spec.speculation.methods.parallel import DraftParallelism
from vllm_ascend_spec.speculation.proposer import NO_DRAFT, Step
from vllm_ascend_spec.speculation.scheduler.drafter_cache import DrafterPlan


class Drafter(CapturedProposer):
    _graph_slots: Tensor | None = None
    plan = DrafterPlan()  # the scheduler's for this step, if the method can rest
    listed: ListedVocabulary | None = None
    vllm_config: Any

    def __init__(self, vllm_config: Any, device: torch.device, req_states: Any) -> None:
        super().__init__(vllm_config, device, req_states)
        self.most_drafts = most_passes(vllm_config)
        self.parallelism = DraftParallelism(vllm_config)
        self.context_limit: int | None = self.speculative_config.speculator_config.context_limit
        self.own_vocab_size: int = self.draft_model_config.get_vocab_size()
        self.vocab_size: int = vllm_config.model_config.get_vocab_size()
        # [slots]; set by a runner whose verifier matches the drafts of seeded requests.
        self.seeded: Any = None

    def load_model(self, target_model: nn.Module) -> None:
        with self.parallelism.scope():
            super().load_model(target_model)
            if drafter_option(self.speculative_config, DRAFT_VOCABULARY):
                tokens = self.draft_model_config.hf_config.listed_tokens
                self.listed = ListedVocabulary(self.model, tokens, self.vocab_size)
                logger.info("The drafter scores %d listed tokens.", len(self.listed.tokens))
        if self.context_limit or self.own_vocab_size < self.vocab_size:
            self.model.register_forward_pre_hook(self._keep_inputs_in_range, with_kwargs=True)

    def reset_state(self) -> None:
        super().reset_state()
        if self._copier is not None:
            self._copier.reset_state()

    @property
    def meets_other_ranks(self) -> bool:
        return drafter_shares_experts(self.vllm_config)

    def forget_other_ranks(self) -> None:
        """vLLM has data-parallel ranks meet in each pass, even those of a dense drafter."""
        self.vllm_config = copy(self.vllm_config)
        parallel = self.vllm_config.parallel_config = copy(self.vllm_config.parallel_config)
        self.dp_size, self.dp_rank = parallel.data_parallel_size, parallel.data_parallel_rank = 1, 0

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
        stale = step.dp_sync_state is not None and seam.is_active()
        return self.upstream_propose(replace(step, dp_sync_state=None) if stale else step)

    def dummy_run(self, step: Step) -> None:
        with self.parallelism.scope():
            self.draft(step)

    def rests(self, step: Step) -> bool:
        return self.plan.rests  # otherwise a first pass keeps its KV cache, with no drafts wanted

    def draft_eagerly(self, step: Step) -> Tensor:
        self._graph_slots = getattr(step.input_batch, "slots", None)
        if isinstance(graphs := getattr(self, "decode_cudagraph_manager", None), LaterPasses):
            graphs.keys = None
            if self._graph_slots is None and not step.dummy_run:
                longest = int(step.input_batch.seq_lens_cpu_upper_bound.numpy().max(initial=0))
                graphs.keys = longest + self.most_drafts + 1
        return super().draft_eagerly(step)

    def _copy_request_inputs(self, requests: int, slots: Tensor, *args: Any, **kwargs: Any) -> None:
        # With -1 for padding, which must write no KV cache and no draft logits.
        slots = slots if self._graph_slots is None else self._graph_slots
        super()._copy_request_inputs(requests, slots, *args, **kwargs)

    def generate_token_ids(self, step: Step) -> Tensor:
        if self.rests(step):
            return self.no_drafts(step)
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
        whole = captures_whole_steps(self.vllm_config)
        self.init_graphs(cudagraph_mode if self.takes_graphs and not whole else CUDAGraphMode.NONE)
        if self.takes_graphs and whole and hasattr(self, "decode_cudagraph_manager"):
            self.decode_cudagraph_manager = LaterPasses(self.vllm_config, self.device)

    def init_graphs(self, mode: Any) -> None:
        super().init_cudagraph_manager(mode)

    def capture(self) -> None:
        with self.parallelism.scope():
            super().capture()
