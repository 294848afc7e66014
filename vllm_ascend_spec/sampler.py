"""Samples and verifies through the fused kernel. Plain decoding is the case with no drafts."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.config.model import PROCESSED_LOGPROBS_MODES
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.buffer_utils import UvaBackedTensor
from vllm.v1.worker.gpu.input_batch import get_num_sampled_and_rejected
from vllm.v1.worker.gpu.metrics.logits import get_num_nans
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsContext
from vllm.v1.worker.gpu.sample.logprob import compute_topk_scores
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.sample.states import NO_LOGPROBS

from vllm_ascend_spec.kernels.verify import Rows, Rule, Sampling, Verdict, verify

_BUILT_IN_PROCESSORS = 3  # bias, penalties, bad words


class _Part:
    """Some of a batch's requests, so that a feature costs only those that use it."""

    def __init__(self, batch: Any, chosen: np.ndarray) -> None:
        def on_device(values: np.ndarray) -> Tensor:
            return async_tensor_h2d(values, device=batch.idx_mapping.device)

        sizes = np.diff(batch.cu_num_logits_np)
        self.chosen = chosen
        self.slots_np = batch.idx_mapping_np[chosen]
        self.requests = on_device(np.flatnonzero(chosen))
        self.rows = on_device(np.flatnonzero(chosen.repeat(sizes)))
        self.owners = on_device(np.flatnonzero(chosen).repeat(sizes[chosen]))  # of those rows
        self.starts = on_device(np.r_[0, sizes[chosen].cumsum()].astype(np.int32))
        self.row_slots = batch.expanded_idx_mapping[self.rows]
        self.steps = batch.expanded_local_pos[self.rows]


class FusedSampler(Sampler):
    enable_adaptive_verification = False  # vLLM's warm-up asks its rejection sampler

    def __init__(self, vllm_config: Any, replaced: Sampler) -> None:
        states = replaced.req_states
        super().__init__(
            vllm_config,
            states.max_num_reqs,
            states.vocab_size,
            states.device,
            states,
            logprobs_mode=replaced.logprobs_mode,
            num_speculative_tokens=replaced.num_speculative_tokens,
            custom_logits_processors=replaced.logits_processors[_BUILT_IN_PROCESSORS:],
        )
        self.seeded = UvaBackedTensor(states.max_num_reqs, dtype=torch.bool)
        self._needs_editing = np.zeros(states.max_num_reqs, dtype=bool)
        spec = vllm_config.speculative_config
        # Matching accepts a one-hot draft as often as any rule, and keeps plain decoding's draw.
        self._rule = Rule.MATCH
        if spec is not None and spec.rejection_sample_method == "block":
            self._rule = Rule.BLOCK
        elif spec is not None and spec.draft_sample_method == "probabilistic":
            self._rule = Rule.RATIO

    def add_request(self, req_idx: int, sampling_params: Any) -> None:
        super().add_request(req_idx, sampling_params)
        bias, penalties, bad_words, *custom = self.logits_processors
        self.seeded.np[req_idx] = sampling_params.seed is not None
        self._needs_editing[req_idx] = (
            bias.use_logit_bias[req_idx]
            or penalties.use_penalty[req_idx]
            or bad_words.num_bad_words.np[req_idx]
            or sampling_params.thinking_token_budget is not None
            or (bool(custom) and self.may_mask_logits[req_idx])
        )

    def apply_staged_writes(self) -> None:
        super().apply_staged_writes()
        self.seeded.copy_to_uva()

    def __call__(self, logits: Tensor, input_batch: Any, draft_logits: Any = None) -> SamplerOutput:
        batch, slots_np = input_batch, input_batch.idx_mapping_np
        starts = batch.cu_num_logits
        rows = Rows(
            logits,
            batch.input_ids[batch.logits_indices],
            batch.positions[batch.logits_indices],
            starts[:-1],
            starts[1:],
            batch.idx_mapping,
            width=self.num_speculative_tokens if batch.num_draft_tokens else 1,
        )
        sampling = self._sampling(slots_np, draft_logits)
        needs_editing = self._needs_editing[slots_np]
        verdict = self._verify(rows, sampling, batch, needs_editing)
        logprobs = self._logprobs(rows, batch, verdict.tokens)
        num_nans = verdict.unusable
        if self.compute_nans:
            num_nans = torch.maximum(num_nans, _sum_by_request(get_num_nans(logits), starts))
        num_sampled, num_rejected = get_num_sampled_and_rejected(
            verdict.num_tokens,
            batch.seq_lens,
            starts,
            batch.idx_mapping,
            self.req_states.prefill_len.gpu,
        )
        return SamplerOutput(
            sampled_token_ids=verdict.tokens,
            logprobs_tensors=logprobs,
            num_nans=num_nans * (num_sampled > 0),
            num_sampled=num_sampled,
            num_rejected=num_rejected,
        )

    def _sampling(self, slots: np.ndarray, draft_logits: Any) -> Sampling:
        states = self.sampling_states
        top_k, sampled = states.top_k.np[slots], states.temperature.np[slots] != 0
        filtered = (top_k < states.vocab_size) | (states.top_p.np[slots] < 1)
        return Sampling(
            *(states.temperature.gpu, states.top_k.gpu, states.top_p.gpu, states.min_p.gpu),
            seeds=states.seeds.gpu,
            seeded=self.seeded.gpu,
            rule=self._rule,
            draft_logits=draft_logits and draft_logits.values,
            any_sampled=bool(sampled.any()),
            any_filtered=bool((sampled & (filtered | (states.min_p.np[slots] > 0))).any()),
            largest_top_k=int(top_k.max()),
        )

    def _verify(self, rows: Rows, sampling: Sampling, batch: Any, edits: np.ndarray) -> Verdict:
        if not edits.any():
            return verify(rows, sampling)
        part = _Part(batch, edits)
        edited = verify(self._edit(rows, batch, part), sampling)
        if edits.all():
            return edited
        others = async_tensor_h2d(np.flatnonzero(~edits), device=rows.slots.device)
        first, end, slots = (t[others] for t in (rows.first_rows, rows.end_rows, rows.slots))
        plain = verify(rows._replace(first_rows=first, end_rows=end, slots=slots), sampling)
        order = torch.cat([part.requests, others])
        merged = (torch.cat(pair) for pair in zip(edited, plain, strict=True))
        return Verdict._make(torch.empty_like(t).index_copy_(0, order, t) for t in merged)

    def _edit(self, rows: Rows, batch: Any, part: _Part) -> Rows:
        """The part's rows in float32, after bias, penalties, bad words and the like."""
        logits = rows.logits[part.rows].float()
        context = LogitsContext(
            expanded_idx_mapping=part.row_slots,
            idx_mapping=rows.slots[part.requests],
            idx_mapping_np=part.slots_np,
            expanded_local_pos=part.steps,
            input_ids=rows.inputs[part.rows],
            pos=rows.positions[part.rows],
            seq_lens_upper_bound_np=batch.seq_lens_cpu_upper_bound.numpy()[: batch.num_reqs][
                part.chosen
            ],
        )
        for processor in self.logits_processors:
            logits = processor.apply(logits, context)
        self.thinking_budget_state.apply(logits, context)
        first, end = part.starts[:-1], part.starts[1:]
        return Rows(
            logits, context.input_ids, context.pos, first, end, context.idx_mapping, rows.width
        )

    def _logprobs(self, rows: Rows, batch: Any, tokens: Tensor) -> Any:
        states, slots = self.sampling_states, batch.idx_mapping_np
        if (sizes := self.get_logprobs_dims(slots)) is None:
            return None
        chosen_ids = self.logprob_token_ids_state
        wanted = (states.num_logprobs[slots] != NO_LOGPROBS) | (
            chosen_ids.num_token_ids.np[slots] > 0
        )
        part = _Part(batch, wanted)
        if self.logprobs_mode in PROCESSED_LOGPROBS_MODES:
            logits = self._edit(rows, batch, part).logits
            states.apply_temperature(logits, part.row_slots, part.slots_np)
            states.apply_min_p(logits, part.row_slots, part.slots_np)
            logits = states.apply_top_k_top_p(logits, part.row_slots, part.slots_np)
        else:
            logits = rows.logits[part.rows]
        scores = compute_topk_scores(
            logits,
            sizes[0],
            tokens[part.owners, part.steps].clamp(min=0),
            batch.cu_num_logits_np.tolist() if batch.num_draft_tokens else None,
            logprob_token_ids_state=chosen_ids,
            expanded_idx_mapping=part.row_slots,
            max_per_req_token_ids=sizes[1],
            logits_mode=self.logprobs_mode in ("raw_logits", "processed_logits"),
        )

        def every_row(name: str) -> Tensor:
            values = getattr(scores, name)
            spread = values.new_zeros((len(rows.logits), *values.shape[1:]))
            return spread.index_copy_(0, part.rows, values)

        names = ("logprob_token_ids", "logprobs", "selected_token_ranks")
        return scores._replace(**{name: every_row(name) for name in names})

    def dummy_run(self, logits: Tensor, draft_logits: Any) -> None:
        """Verifies the largest batch in its costliest way, for profiling and compilation."""
        slots = torch.arange(self.req_states.max_num_reqs, device=logits.device)
        width = self.num_speculative_tokens
        first = (slots * width).int()
        sampling = self._sampling(np.arange(len(slots)), draft_logits)
        sampling = replace(sampling, any_sampled=True, any_filtered=True, largest_top_k=None)
        for dtype in (logits.dtype, torch.float32):  # edited rows are float32
            spread = logits[:1].to(dtype).repeat(len(slots) * width, 1)
            zeros = slots.new_zeros(len(spread))
            rows = Rows(spread, zeros.int(), zeros, first, first + width, slots, width)
            for rule in {Rule.MATCH, self._rule}:
                verify(rows, replace(sampling, rule=rule))


def _sum_by_request(values: Tensor, starts: Tensor) -> Tensor:
    row = torch.arange(len(values), device=values.device)
    return (values * ((row >= starts[:-1, None]) & (row < starts[1:, None]))).sum(dim=1).int()
