"""The draft mixer around a platform's own speculator.

A *copy* is a draft from a prediction, a lookup or a corpus. It takes the place of the speculator's
tokens, so a step's shape stays as the platform has planned it.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp
from vllm.distributed import get_tp_group
from vllm.v1.core.sched.output import GrammarOutput, NewRequestData, SchedulerOutput
from vllm.v1.worker.gpu.buffer_utils import StagedWriteTensor
from vllm.v1.worker.gpu.input_batch import InputBatch

from vllm_ascend_spec import upstream
from vllm_ascend_spec.guest.one_hot import one_hot_draft_logits
from vllm_ascend_spec.logs import logger
from vllm_ascend_spec.speculation.config import spec_config
from vllm_ascend_spec.speculation.lookup.mixer import DraftMixer, Offer
from vllm_ascend_spec.speculation.lookup.source import DraftSource
from vllm_ascend_spec.speculation.proposer import NO_DRAFT, Step
from vllm_ascend_spec.speculation.protocol import StepPlan
from vllm_ascend_spec.speculation.scheduler.cap import is_seeded
from vllm_ascend_spec.speculation.tensors import count_to, leading_count
from vllm_ascend_spec.upstream import carriers

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner


class GuestMixer(DraftMixer):
    """Adds what our own runner and sampler do for the mixer, and a platform's do not.

    A batch with no prediction and no lookup gets the speculator's tokens, at no launch of ours.
    """

    def __init__(self, runner: "GPUModelRunner", num_found: Tensor | None) -> None:
        """`num_found` is [slots] of the real draft tokens, if the speculator uses filler."""
        states = runner.req_states
        if spec_config(runner.vllm_config).with_lookup:
            # The lookup reads whole histories, which vLLM keeps on the host for a head.
            states.all_token_ids = StagedWriteTensor(
                states.all_token_ids.gpu.shape, dtype=torch.int32, device=runner.device
            )
        draws = runner.speculative_config.draft_sample_method == "probabilistic"
        super().__init__(
            runner.vllm_config, runner.speculator, states, self._is_sampled if draws else None
        )
        self._runner = runner
        self._uses_filler = num_found is not None
        if num_found is None:
            num_found = torch.full_like(self.origins, self._config.max_k, dtype=torch.int64)
        self._num_found = num_found
        # [slots, max_k]: the draft tokens that were copied or are filler, and so were not sampled.
        self._is_deterministic = torch.zeros_like(states.draft_tokens, dtype=torch.bool)
        self._is_seeded = torch.zeros_like(self.origins, dtype=torch.bool)  # [slots]
        self._seeded_slots: set[int] = set()
        # The slots whose latest drafts went through the mixer. For any other slot, the tensors
        # above and `origins` describe the speculator's own drafts, so a step can leave them out.
        self._mixed_slots: set[int] = set()
        self._can_mix = True  # It is cleared if the mixer fails in the memory profile.

        upstream.decorate(runner, "execute_model", self._execute_model)
        upstream.decorate(runner, "sample_tokens", self._sample_tokens)
        upstream.decorate(runner, "_get_num_drafted_and_verified", self._count_drafts)
        if draws:
            upstream.decorate(runner, "sample", self._verify)
        if corpus := self._config.corpus:
            upstream.decorate(runner, "load_model", partial(self._load, corpus.device_bytes))

    def _load(self, size: int, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Counts the corpus as weights. Of what stays allocated, vllm-ascend's memory profile sees
        only those."""
        original(*args, **kwargs)
        self._runner.model_memory_usage += size

    def _is_sampled(self) -> Tensor:
        return self._runner.sampler.sampling_states.temperature.gpu > 0

    def _execute_model(
        self,
        original: Callable[..., Any],
        scheduler_output: SchedulerOutput,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        self.begin_step(StepPlan.of(scheduler_output))
        return original(scheduler_output, *args, **kwargs)

    def _sample_tokens(
        self, original: Callable[..., Any], grammar_output: GrammarOutput | None
    ) -> Any:
        self.grammar.receive(grammar_output)
        return original(grammar_output)

    def _add_request(self, original: Callable[..., None], slot: int, data: NewRequestData) -> None:
        super()._add_request(original, slot, data)
        seeded = is_seeded(data.sampling_params)
        if self._config.searches_text and seeded != (slot in self._seeded_slots):
            self._seeded_slots ^= {slot}
            self._is_seeded[slot : slot + 1].fill_(seeded)

    def _best_offer(self, step: Step, sources: Sequence[DraftSource]) -> Offer:
        """Under the platform's sampler a seed's tokens depend on the drafts, and a lookup's drafts
        depend on earlier traffic. So a seeded request keeps the speculator's."""
        offer = super()._best_offer(step, sources)
        if not self._seeded_slots:
            return offer
        may_copy = ~self._is_seeded[step.input_batch.idx_mapping, None]
        return offer._replace(tokens=offer.tokens.where(may_copy, NO_DRAFT))

    def _propose(
        self, original: Callable[..., Tensor], input_batch: InputBatch, *args: Any, **kwargs: Any
    ) -> Tensor:
        if kwargs.get("dummy_run"):
            tokens = original(input_batch, *args, **kwargs)
            if kwargs.get("is_profile"):
                self._profile(Step(input_batch, *args, **kwargs))
            return tokens
        slots = set(input_batch.idx_mapping_np.tolist())
        has_source = any(source.serves(input_batch) for source in self.sources)
        if not (has_source and self._can_mix and slots and kwargs["num_speculative_tokens"]):
            self._forget_copies(input_batch, slots)
            return original(input_batch, *args, **kwargs)
        self._mixed_slots |= slots
        with torch.inference_mode():
            step = Step(input_batch, *args, **kwargs)
            own_k = kwargs["num_speculative_tokens"] = self._draft_steps(step)
            return self._with_copies(step, original(input_batch, *args, **kwargs), own_k)

    def _with_copies(self, step: Step, own: Tensor, own_k: int) -> Tensor:
        """Returns [requests, max_k] draft tokens, given the speculator's first `own_k`."""
        slots = step.input_batch.idx_mapping.long()
        num_own = self._num_found[slots, None].clamp(max=own_k) if self._uses_filler else own_k
        mixed = self._mixed_tokens(step, own.where(count_to(own.shape[1], own) < num_own, NO_DRAFT))
        is_real = mixed >= 0
        self._num_found.index_copy_(0, slots, leading_count(is_real))
        vocab_size = self._runner.vocab_size
        if (draft_logits := self._runner.speculator.draft_logits) is not None:
            self._is_deterministic[slots] = ~is_real | (self.origins[slots, None] != 0)
            vocab_size = min(vocab_size, draft_logits.values.shape[-1])
        # The runner embeds every draft token, so whatever the speculator left there is the filler.
        return mixed.where(is_real, own).clamp_(0, vocab_size - 1)

    def _forget_copies(self, batch: InputBatch, slots: set[int]) -> None:
        """Notes that the batch's next draft tokens are all the speculator's."""
        if self._mixed_slots.isdisjoint(slots):
            return
        self._mixed_slots -= slots
        with torch.inference_mode():
            is_other = torch.ones_like(self._is_seeded)
            is_other[batch.idx_mapping] = torch.zeros_like(batch.idx_mapping, dtype=torch.bool)
            self.origins.mul_(is_other)
            self._is_deterministic &= is_other[:, None]
            self._num_found.copy_(self._num_found.where(is_other, self._config.max_k))

    def _has_copies(self, batch: InputBatch) -> bool:
        return not self._mixed_slots.isdisjoint(batch.idx_mapping_np.tolist())

    def _verify(
        self,
        original: Callable[..., Any],
        hidden_states: Tensor,
        input_batch: InputBatch,
        *args: Any,
    ) -> Any:
        draft_logits = self._runner.speculator.draft_logits
        if draft_logits is None or not self._has_copies(input_batch):
            return original(hidden_states, input_batch, *args)
        tokens = self._runner.req_states.draft_tokens
        with one_hot_draft_logits(draft_logits, tokens, self._is_deterministic):
            return original(hidden_states, input_batch, *args)

    def _count_drafts(
        self, original: Callable[[InputBatch], Any], batch: InputBatch
    ) -> tuple[Tensor | None, Tensor | None]:
        """Leaves filler out of the counts, and sends each request's origin to the scheduler."""
        drafted, verified = original(batch)
        if drafted is None or not self._has_copies(batch):
            return drafted, verified
        found = self._num_found[batch.idx_mapping]
        drafted = carriers.add_origins(drafted.minimum(found), self.origins[batch.idx_mapping])
        return drafted, verified.minimum(found)

    @torch.inference_mode()
    def _profile(self, step: Step) -> None:
        """Mixes the largest step in vLLM's memory profile, so that no request runs out of memory
        here, or is the first to find that the device lacks an operator."""
        step = replace(step, dummy_run=False, num_sampled=torch.zeros_like(step.num_sampled))
        shape = (step.input_batch.num_reqs, self._config.max_k)
        try:
            self.predictions.follow(self.predictions.max_tiles)
            self.mix(step, step.last_sampled.new_full(shape, NO_DRAFT), self.sources)
        except RuntimeError as error:
            if self._config.searches_text:
                error.add_note("Remove with_lookup and corpus from the speculative settings.")
                raise
            # Nobody has asked for predicted outputs yet, so the server must start without them.
            self._can_mix = False
            logger.warning("Predicted outputs are off, as the device failed on them: %s", error)
            logger.warning("Drafts from grammars are off for the same reason.")
        # Tensor-parallel ranks must verify the same drafts, even if only one ran out of memory.
        can_mix = torch.tensor(int(self._can_mix), device="cpu")
        torch.distributed.all_reduce(can_mix, ReduceOp.MIN, group=get_tp_group().cpu_group)
        self._can_mix = bool(can_mix)
