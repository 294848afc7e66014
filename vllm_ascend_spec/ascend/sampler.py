"""Samples and verifies through the fused kernel. Plain decoding is the case with no drafts."""

from dataclasses import replace
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm import envs
from vllm.config import VllmConfig
from vllm.config.model import PROCESSED_LOGPROBS_MODES
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.buffer_utils import UvaBackedTensor
from vllm.v1.worker.gpu.input_batch import get_num_sampled_and_rejected
from vllm.v1.worker.gpu.metrics.logits import get_num_nans
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsContext
from vllm.v1.worker.gpu.sample.logprob import compute_topk_scores
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.sample.prompt_logprob import CHUNK_SIZE as PROMPT_LOGPROB_ROWS
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.sample.states import NO_LOGPROBS

from vllm_ascend_spec import upstream
from vllm_ascend_spec.ascend.ops import workspace
from vllm_ascend_spec.ascend.ops.verify import Rows, Rule, Sampling, VerifyOutput, verify
from vllm_ascend_spec.ascend.sub_batch import SubBatch
from vllm_ascend_spec.speculation.tensors import take
from vllm_ascend_spec.upstream import carriers

_BUILT_IN_PROCESSORS = 3  # bias, penalties, bad words
_BYTES_A_LOGPROB = 48  # an id and a value, in each of the copies on their way to the host


class SamplingMode(IntEnum):
    """What a request needs. Each way can serve those before it."""

    GREEDY = 0
    SAMPLED = 1
    FILTERED = 2
    EAGER = 3  # it edits or reports logits, with Python in the loop


def _applied(editor: Any, logits: Tensor, context: LogitsContext) -> Tensor:
    edited = editor.apply(logits, context)
    return logits if edited is None else edited


class FusedSampler(Sampler):
    enable_adaptive_verification = False  # vLLM's warm-up asks its rejection sampler

    def __init__(
        self,
        vllm_config: VllmConfig,
        replaced: Sampler,
        origins: Tensor | None = None,
        num_dropped: Tensor | None = None,
    ) -> None:
        """`origins` is the draft mixer's, and is needed only beside sampled draft tokens.
        `num_dropped` is the proposer's, which the sampler's output carries to the metrics."""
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
        own = self.sampling_states
        upstream.keep_in_place(
            self.seeded, own.temperature, own.top_k, own.top_p, own.min_p, own.seeds
        )
        self._draws = np.zeros(
            states.max_num_reqs, dtype=int
        )  # each slot's way, if it is not eager
        self._ways = self._draws.copy()
        self._origins = origins  # [slots]: not 0 where a lookup or a prediction has drafted
        self._num_dropped = num_dropped  # [slots]
        self._editors = [*self.logits_processors, self.thinking_budget_state]
        self._uses_editor = np.zeros((states.max_num_reqs, len(self._editors)), dtype=bool)
        model, spec = vllm_config.model_config, vllm_config.speculative_config
        self._most_logprobs = max(model.max_logprobs, 0)
        self._masked: Tensor | None = None  # [vocabulary]; what `--masked-token-ids` lists
        if model.masked_token_ids:
            listed = np.isin(np.arange(states.vocab_size), model.masked_token_ids)
            self._masked = torch.tensor(listed, device=states.device)
        # Editing a row makes temporaries as long as any of these.
        self._longest_row = max(
            states.vocab_size, model.max_model_len, envs.VLLM_MAX_BAD_WORDS_TOTAL_TOKENS
        )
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
        self._uses_editor[req_idx] = (
            bias.use_logit_bias[req_idx],
            penalties.use_penalty[req_idx],
            bad_words.num_bad_words.np[req_idx],
            *[self.may_mask_logits[req_idx]] * len(custom),
            sampling_params.thinking_token_budget is not None,
        )
        own, slot = self.sampling_states, np.array([req_idx])
        filters = (
            own.top_k.np[slot] < own.vocab_size or own.top_p.np[slot] < 1 or own.min_p.np[slot]
        )
        self._draws[slot] = bool(own.temperature.np[slot]) * (
            SamplingMode.FILTERED if filters else SamplingMode.SAMPLED
        )
        is_eager = self._uses_editor[slot].any() or self.get_logprobs_dims(slot)
        self._ways[slot] = SamplingMode.EAGER if is_eager else self._draws[slot]

    def apply_staged_writes(self) -> None:
        super().apply_staged_writes()
        self.seeded.copy_to_uva()

    def drawn_at_random(self) -> Tensor:
        """[slots]: whose drafts are drawn at random, under `probabilistic`."""
        return (self.sampling_states.temperature.gpu > 0) & ~self.seeded.gpu

    def way_of(self, slots: np.ndarray) -> SamplingMode:
        return SamplingMode(self._ways[slots].max())

    def __call__(self, logits: Tensor, input_batch: Any, draft_logits: Any = None) -> SamplerOutput:
        batch, slots = input_batch, input_batch.idx_mapping_np
        rows = self._rows(logits, batch)
        sampling = self._sampling(SamplingMode(self._draws[slots].max()), draft_logits)
        verdict = self._verify(rows, sampling, batch, self._uses_editor[slots].any(axis=1))
        return self._output(logits, batch, verdict, self._logprobs(rows, batch, verdict.tokens))

    def in_a_graph(
        self, logits: Tensor, batch: Any, draft_logits: Any, way: SamplingMode
    ) -> SamplerOutput:
        rows = self._rows(logits, batch)._replace(sizes=None)  # each replay has its own
        verdict = verify(rows, self._sampling(way, draft_logits))
        return self._output(logits, batch, verdict, None)

    def _rows(self, logits: Tensor, batch: Any) -> Rows:
        if self._masked is not None:
            logits.masked_fill_(self._masked, -torch.inf)
        starts, sizes = batch.cu_num_logits, np.diff(batch.cu_num_logits_np)
        return Rows(
            logits,
            batch.input_ids[batch.logits_indices],
            batch.positions[batch.logits_indices],
            starts[:-1],
            starts[1:],
            batch.idx_mapping,
            width=int(sizes.max()),
            sizes=sizes,
        )

    def _output(
        self, logits: Tensor, batch: Any, verdict: VerifyOutput, logprobs: Any
    ) -> SamplerOutput:
        tokens, starts = verdict.tokens, batch.cu_num_logits
        if 1 < tokens.shape[1] < self.num_speculative_tokens:  # a pipeline's stages expect it
            filler = tokens.new_full(
                (len(tokens), self.num_speculative_tokens - tokens.shape[1]), -1
            )
            tokens = torch.cat([tokens, filler], dim=1)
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
        num_nans = num_nans * (num_sampled > 0)
        if self._num_dropped is not None:
            num_nans = carriers.add_dropped_tokens(num_nans, self._num_dropped[batch.idx_mapping])
        return SamplerOutput(
            sampled_token_ids=tokens,
            logprobs_tensors=logprobs,
            num_nans=num_nans,
            num_sampled=num_sampled,
            num_rejected=num_rejected,
        )

    def _sampling(self, way: SamplingMode, draft_logits: Any) -> Sampling:
        states, matches = self.sampling_states, self.seeded.gpu
        if draft_logits and self._origins is not None:  # a copy was not drawn from those logits
            matches = matches | (self._origins > 0)
        return Sampling(
            *(states.temperature.gpu, states.top_k.gpu, states.top_p.gpu, states.min_p.gpu),
            seeds=states.seeds.gpu,
            seeded=matches,
            rule=self._rule,
            draft_logits=draft_logits and draft_logits.values,
            any_sampled=way >= SamplingMode.SAMPLED,
            any_filtered=way >= SamplingMode.FILTERED,
        )

    def _parts(self, batch: Any, chosen: np.ndarray, width: int) -> list[SubBatch]:
        indices, everyone = np.flatnonzero(chosen), np.arange(len(chosen))
        parts = workspace.parts(len(indices), width * self._longest_row)
        return [SubBatch(batch, np.isin(everyone, indices[part])) for part in parts]

    def _verify(
        self, rows: Rows, sampling: Sampling, batch: Any, edits: np.ndarray
    ) -> VerifyOutput:
        if not edits.any():
            return verify(rows, sampling)
        parts = self._parts(batch, edits, rows.width)
        verdicts = [verify(self._edit(rows, batch, part), sampling) for part in parts]
        if edits.all():
            return VerifyOutput.joined(verdicts)
        others = async_tensor_h2d(np.flatnonzero(~edits), device=rows.slots.device)
        unedited = rows.of_requests(np.flatnonzero(~edits))
        merged = VerifyOutput.joined([*verdicts, verify(unedited, sampling)])
        order = torch.cat([*(part.requests for part in parts), others])
        return VerifyOutput._make(torch.empty_like(t).index_copy_(0, order, t) for t in merged)

    def _edit(self, rows: Rows, batch: Any, part: SubBatch) -> Rows:
        """The part's rows in float32, after bias, penalties, bad words and the like."""
        logits, context = take(rows.logits, part.rows).float(), part.context(rows, batch)
        for editor, uses in zip(
            self._editors, self._uses_editor[batch.idx_mapping_np].T, strict=True
        ):
            users = part.chosen & uses
            if np.array_equal(users, part.chosen):
                logits = _applied(editor, logits, context)
            elif users.any():
                places = part.rows_of(users)
                own = _applied(
                    editor, take(logits, places), SubBatch(batch, users).context(rows, batch)
                )
                logits = logits.contiguous().index_copy_(0, places, own)
        first, end = part.starts[:-1], part.starts[1:]
        sizes = rows.most_rows()[part.chosen]
        return Rows(
            logits,
            context.input_ids,
            context.pos,
            first,
            end,
            context.idx_mapping,
            rows.width,
            sizes,
        )

    def _logprobs(self, rows: Rows, batch: Any, tokens: Tensor) -> Any:
        states, slots = self.sampling_states, batch.idx_mapping_np
        if (sizes := self.get_logprobs_dims(slots)) is None:
            return None
        wanted = (states.num_logprobs[slots] != NO_LOGPROBS) | (
            self.logprob_token_ids_state.num_token_ids.np[slots] > 0
        )
        every_row: dict[str, Tensor] = {}
        for part in self._parts(batch, wanted, rows.width):
            scores = self._scores(rows, batch, part, tokens, sizes)
            for name in ("logprob_token_ids", "logprobs", "selected_token_ranks"):
                values = getattr(scores, name)
                if name not in every_row:
                    every_row[name] = values.new_zeros((len(rows.logits), *values.shape[1:]))
                every_row[name].index_copy_(0, part.rows, values)
        return scores._replace(**every_row)

    def _scores(
        self, rows: Rows, batch: Any, part: SubBatch, tokens: Tensor, sizes: tuple[int, int]
    ) -> Any:
        if self.logprobs_mode in PROCESSED_LOGPROBS_MODES:
            states, logits = self.sampling_states, self._edit(rows, batch, part).logits
            states.apply_temperature(logits, part.row_slots, part.slots_np)
            states.apply_min_p(logits, part.row_slots, part.slots_np)
            logits = states.apply_top_k_top_p(logits, part.row_slots, part.slots_np)
        else:
            logits = take(rows.logits, part.rows)
        return compute_topk_scores(
            logits,
            sizes[0],
            tokens[part.owners, part.steps].clamp(min=0),
            batch.cu_num_logits_np.tolist() if batch.num_draft_tokens else None,
            logprob_token_ids_state=self.logprob_token_ids_state,
            expanded_idx_mapping=part.row_slots,
            max_per_req_token_ids=sizes[1],
            logits_mode=self.logprobs_mode in ("raw_logits", "processed_logits"),
        )

    def most_rows(self, most_tokens: int) -> int:
        """Of logits, in a step of at most so many tokens."""
        verified = self.req_states.max_num_reqs * self.num_speculative_tokens
        return min(max(verified, PROMPT_LOGPROB_ROWS), most_tokens)

    def dummy_run(self, logits: Tensor, draft_logits: Any) -> None:
        """Compiles the kernels, and shows the profiler what any feature needs beside `logits`."""
        width = min(self.num_speculative_tokens, len(logits))
        requests = min(self.req_states.max_num_reqs, len(logits) // width)
        sampling = self._sampling(SamplingMode.FILTERED, draft_logits)
        slots = torch.arange(requests, device=logits.device)
        slots = slots[workspace.parts(requests, width * logits.shape[1])[0]]
        first, zeros = (slots * width).int(), slots.new_zeros(len(slots) * width)
        for dtype in (logits.dtype, torch.float32):  # edited rows are float32
            some = logits[: len(zeros)].to(dtype)
            rows = Rows(some, zeros.int(), zeros, first, first + width, slots, width)
            for rule in {Rule.MATCH, self._rule}:
                verify(rows, replace(sampling, rule=rule))
        del some, rows
        reserve = workspace.BYTES + len(logits) * self._most_logprobs * _BYTES_A_LOGPROB
        torch.empty(reserve, dtype=torch.uint8, device=logits.device)


def _sum_by_request(values: Tensor, starts: Tensor) -> Tensor:
    row = torch.arange(len(values), device=values.device)
    return (values * ((row >= starts[:-1, None]) & (row < starts[1:, None]))).sum(dim=1).int()
