"""Samples and verifies with the fused kernel. Plain decoding is the case of no draft tokens."""

from dataclasses import replace
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor
from vllm import envs
from vllm.config import VllmConfig
from vllm.config.model import PROCESSED_LOGPROBS_MODES
from vllm.sampling_params import SamplingParams
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.buffer_utils import UvaBackedTensor
from vllm.v1.worker.gpu.input_batch import InputBatch, get_num_sampled_and_rejected
from vllm.v1.worker.gpu.metrics.logits import get_num_nans
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsContext, LogitsProcessor
from vllm.v1.worker.gpu.sample.logprob import compute_topk_scores
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.sample.prompt_logprob import CHUNK_SIZE as PROMPT_LOGPROB_ROWS
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.sample.states import NO_LOGPROBS
from vllm.v1.worker.gpu.sample.thinking_budget import ThinkingBudgetState
from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache

from vllm_ascend_spec import upstream
from vllm_ascend_spec.ascend.grammar_masks import GrammarMasks
from vllm_ascend_spec.ascend.ops import workspace
from vllm_ascend_spec.ascend.ops.verify import Rows, Rule, Sampling, VerifyOutput, verify
from vllm_ascend_spec.ascend.sub_batch import SubBatch
from vllm_ascend_spec.speculation.tensors import count_to, take
from vllm_ascend_spec.upstream import carriers, releases

# vLLM's list of logits processors starts with logit bias, penalties and bad words.
_BUILT_IN_PROCESSORS = 3
# A graph can hold the first two. The work for bad words depends on their number in the batch.
_EDITORS_IN_GRAPHS = 2
# A logprob is a token id and a value, and is copied several times on its way to the host.
_BYTES_PER_LOGPROB = 48


class SamplingMode(IntEnum):
    """The work that sampling a request needs. Each mode can also serve those before it."""

    GREEDY = 0
    SAMPLED = 1
    FILTERED = 2  # The request uses top-k, top-p or min-p.
    EAGER = 3  # The request asks for logprobs, or uses an editor that no graph holds.


class Edits(IntEnum):
    """What a graph does to the logits first. Each kind can also serve those before it."""

    NONE = 0
    GRAMMAR = 1  # It applies the grammars' masks, in the logits' own dtype.
    ALL = 2  # It then applies logit bias, allowed tokens, `min_tokens` and penalties, in float32.


def _apply_editor(
    editor: LogitsProcessor | ThinkingBudgetState, logits: Tensor, context: LogitsContext
) -> Tensor:
    edited = editor.apply(logits, context)
    return logits if edited is None else edited


class FusedSampler(Sampler):
    """Serves as both vLLM's sampler and its rejection sampler.

    An *editor* is anything that changes logits before sampling: a logits processor, or the thinking
    budget. Eager code runs editors and logprobs only on the rows of the requests that use them. A
    graph runs its editors on every row, and they leave the other requests' logits as they are.
    """

    enable_adaptive_verification = False  # vLLM's warm-up reads this from its rejection sampler.

    def __init__(
        self,
        vllm_config: VllmConfig,
        replaced: Sampler,
        origins: Tensor | None = None,
        num_dropped: Tensor | None = None,
    ) -> None:
        """Takes over the settings of `replaced`, which is vLLM's sampler.

        `origins` is the draft mixer's, and is needed only if draft tokens may be drawn at random.
        `num_dropped` is the proposer's, and the sampler's output carries it to the metrics.
        """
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
        settings = self.sampling_states
        bias, penalties = self.logits_processors[:_EDITORS_IN_GRAPHS]
        upstream.upload_to_one_buffer(
            self.seeded,
            settings.temperature,
            releases.draft_temperature(settings),
            settings.top_k,
            settings.top_p,
            settings.min_p,
            settings.seeds,
            bias.num_allowed_token_ids,
            bias.num_logit_bias,
            bias.min_lens,
            bias.num_stop_token_ids,
            bias.restore_when_all_masked,
            penalties.repetition_penalty,
            penalties.frequency_penalty,
            penalties.presence_penalty,
        )
        # It is made here, long before the graphs, so that the memory profile counts it.
        self.grammar_masks = GrammarMasks(
            states.max_num_reqs * self.num_speculative_tokens, states.vocab_size, states.device
        )
        # [slots]; each request's SamplingMode, leaving aside whether it must run eagerly.
        self._draw_modes = np.zeros(states.max_num_reqs, dtype=int)
        self._modes = self._draw_modes.copy()  # [slots]; the same, with EAGER where it must
        self._origins = origins  # [slots]; not 0 where a lookup or a prediction has drafted
        self._num_dropped = num_dropped  # [slots]
        self._editors = [*self.logits_processors, self.thinking_budget_state]
        # [slots, editors]
        self._uses_editor = np.zeros((states.max_num_reqs, len(self._editors)), dtype=bool)
        model = vllm_config.model_config
        self._max_logprobs = max(model.max_logprobs, 0)
        self._masked: Tensor | None = None  # [vocabulary]; what `--masked-token-ids` lists
        if model.masked_token_ids:
            listed = np.isin(np.arange(states.vocab_size), model.masked_token_ids)
            self._masked = torch.tensor(listed, device=states.device)
        # Editing a row makes temporaries as long as any of these.
        self._longest_row = max(
            states.vocab_size, model.max_model_len, envs.VLLM_MAX_BAD_WORDS_TOTAL_TOKENS
        )
        self.rule = Rule.of(vllm_config.speculative_config)

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> None:
        super().add_request(req_idx, sampling_params)
        bias, penalties, bad_words, *custom = self.logits_processors
        self.seeded.np[req_idx] = sampling_params.seed is not None
        if self._num_dropped is not None:
            self._num_dropped[req_idx].zero_()  # It holds the count of the slot's last request.
        self._uses_editor[req_idx] = (
            bias.use_logit_bias[req_idx],
            penalties.use_penalty[req_idx],
            bad_words.num_bad_words.np[req_idx],
            *[self.may_mask_logits[req_idx]] * len(custom),
            sampling_params.thinking_token_budget is not None,
        )
        settings = self.sampling_states
        slot = np.array([req_idx])
        filters = (
            settings.top_k.np[slot] < settings.vocab_size
            or settings.top_p.np[slot] < 1
            or settings.min_p.np[slot]
        )
        self._draw_modes[slot] = bool(settings.temperature.np[slot]) * (
            SamplingMode.FILTERED if filters else SamplingMode.SAMPLED
        )
        is_eager = self._uses_editor[slot, _EDITORS_IN_GRAPHS:].any() or self.get_logprobs_dims(
            slot
        )
        self._modes[slot] = SamplingMode.EAGER if is_eager else self._draw_modes[slot]

    def apply_staged_writes(self) -> None:
        super().apply_staged_writes()
        self.seeded.copy_to_uva()

    def drawn_at_random(self) -> Tensor:
        """Returns [slots]: whether `probabilistic` drafting samples the request's draft tokens."""
        return (self.sampling_states.temperature.gpu > 0) & ~self.seeded.gpu

    def mode_of(self, slots: np.ndarray) -> SamplingMode:
        """Returns the cheapest mode that serves all of these requests."""
        return SamplingMode(self._modes[slots].max())

    def edits_of(self, slots: np.ndarray, has_grammar: bool) -> Edits:
        """Returns the cheapest edits with which a graph serves all of these requests."""
        if self._uses_editor[slots].any():
            return Edits.ALL
        return Edits.GRAMMAR if has_grammar else Edits.NONE

    def __call__(
        self, logits: Tensor, input_batch: InputBatch, draft_logits: DraftLogitsCache | None = None
    ) -> SamplerOutput:
        """Samples and verifies eagerly. `logits` is [rows, vocabulary]."""
        batch = input_batch
        slots = batch.idx_mapping_np
        rows = self._rows(logits, batch)
        sampling = self._sampling(SamplingMode(self._draw_modes[slots].max()), draft_logits)
        verified = self._verify(rows, sampling, batch, self._uses_editor[slots].any(axis=1))
        return self._output(logits, batch, verified, self._logprobs(rows, batch, verified.tokens))

    def sample_in_graph(
        self,
        logits: Tensor,
        batch: InputBatch,
        draft_logits: DraftLogitsCache | None,
        edits: Edits,
        mode: SamplingMode,
    ) -> SamplerOutput:
        """Samples and verifies from the device's state alone, so that a graph can capture it."""
        rows = self._rows(logits, batch)._replace(sizes=None)  # The sizes differ in each replay.
        sampling = self._sampling(mode, draft_logits)
        if edits >= Edits.GRAMMAR:
            self.grammar_masks.apply(logits)
        if edits < Edits.ALL:
            return self._output(logits, batch, verify(rows, sampling), None)
        outputs = [
            verify(self._edit_in_graph(rows.of_requests(part), batch), sampling)
            for part in workspace.parts(batch.num_reqs, rows.width * logits.shape[1])
        ]
        return self._output(logits, batch, VerifyOutput.joined(outputs), None)

    def _edit_in_graph(self, rows: Rows, batch: InputBatch) -> Rows:
        """Returns these requests' rows in float32, after logit bias and penalties.

        Only the device knows how many rows a request has. So each gets `width` of them here, and
        those past its end repeat its last.
        """
        steps = count_to(rows.width, rows.slots)
        index = torch.minimum(rows.first_rows[:, None] + steps, rows.end_rows[:, None] - 1).view(-1)
        logits = take(rows.logits, index).float()
        first_slot = np.zeros(1, dtype=np.intp)
        context = LogitsContext(
            expanded_idx_mapping=batch.expanded_idx_mapping[index],
            idx_mapping=rows.slots,
            idx_mapping_np=first_slot,
            expanded_local_pos=batch.expanded_local_pos[index],
            input_ids=rows.inputs[index],
            pos=rows.positions[index],
            seq_lens_upper_bound_np=first_slot,
        )
        # vLLM skips what no request uses by the host's flags, and a graph must serve any request.
        bias, penalties = self.logits_processors[:_EDITORS_IN_GRAPHS]
        is_used = np.ones(1, dtype=bool)
        with (
            upstream.temporarily(bias, use_logit_bias=is_used),
            upstream.temporarily(bias.restore_when_all_masked, np=is_used),
            upstream.temporarily(penalties, use_penalty=is_used),
        ):
            logits = penalties.apply(bias.apply(logits, context), context)
        first = (count_to(len(rows.slots), rows.slots) * rows.width).int()
        return rows._replace(
            logits=logits,
            inputs=context.input_ids,
            positions=context.pos,
            first_rows=first,
            end_rows=first + rows.end_rows - rows.first_rows,
        )

    def _rows(self, logits: Tensor, batch: InputBatch) -> Rows:
        if self._masked is not None:
            logits.masked_fill_(self._masked, -torch.inf)
        starts = batch.cu_num_logits
        sizes = np.diff(batch.cu_num_logits_np)
        return Rows(
            logits=logits,
            inputs=batch.input_ids[batch.logits_indices],
            positions=batch.positions[batch.logits_indices],
            first_rows=starts[:-1],
            end_rows=starts[1:],
            slots=batch.idx_mapping,
            width=int(sizes.max()),
            sizes=sizes,
        )

    def _output(
        self,
        logits: Tensor,
        batch: InputBatch,
        verified: VerifyOutput,
        logprobs: LogprobsTensors | None,
    ) -> SamplerOutput:
        tokens = verified.tokens
        starts = batch.cu_num_logits
        # Pipeline stages expect the full width whenever a step has draft tokens.
        if 1 < tokens.shape[1] < self.num_speculative_tokens:
            filler = tokens.new_full(
                (len(tokens), self.num_speculative_tokens - tokens.shape[1]), -1
            )
            tokens = torch.cat([tokens, filler], dim=1)
        num_nans = verified.unusable
        if self.compute_nans:
            num_nans = torch.maximum(num_nans, _sum_by_request(get_num_nans(logits), starts))
        num_sampled, num_rejected = get_num_sampled_and_rejected(
            verified.num_tokens,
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

    def _sampling(self, mode: SamplingMode, draft_logits: DraftLogitsCache | None) -> Sampling:
        states = self.sampling_states
        must_match = self.seeded.gpu
        # The tokens of a lookup or a prediction were not drawn from the drafter's logits.
        if draft_logits and self._origins is not None:
            must_match = must_match | (self._origins > 0)
        of_drafts = releases.draft_temperature(states)
        return Sampling(
            temperature=states.temperature.gpu,
            top_k=states.top_k.gpu,
            top_p=states.top_p.gpu,
            min_p=states.min_p.gpu,
            seeds=states.seeds.gpu,
            seeded=must_match,
            rule=self.rule,
            draft_logits=draft_logits and draft_logits.values,
            draft_temperature=None if of_drafts is states.temperature else of_drafts.gpu,
            any_sampled=mode >= SamplingMode.SAMPLED,
            any_filtered=mode >= SamplingMode.FILTERED,
        )

    def _sub_batches(self, batch: InputBatch, chosen: np.ndarray, width: int) -> list[SubBatch]:
        """Splits the chosen requests into sub-batches whose temporaries fit the workspace."""
        indices = np.flatnonzero(chosen)
        everyone = np.arange(len(chosen))
        parts = workspace.parts(len(indices), width * self._longest_row)
        return [SubBatch(batch, np.isin(everyone, indices[part])) for part in parts]

    def _verify(
        self, rows: Rows, sampling: Sampling, batch: InputBatch, edits: np.ndarray
    ) -> VerifyOutput:
        """Verifies the batch. `edits` is [requests], and marks those that use an editor."""
        if not edits.any():
            return verify(rows, sampling)
        parts = self._sub_batches(batch, edits, rows.width)
        outputs = [verify(self._edit(rows, batch, part), sampling) for part in parts]
        if edits.all():
            return VerifyOutput.joined(outputs)
        others = async_tensor_h2d(np.flatnonzero(~edits), device=rows.slots.device)
        unedited = rows.of_requests(np.flatnonzero(~edits))
        merged = VerifyOutput.joined([*outputs, verify(unedited, sampling)])
        order = torch.cat([*(part.requests for part in parts), others])
        return VerifyOutput._make(torch.empty_like(t).index_copy_(0, order, t) for t in merged)

    def _edit(self, rows: Rows, batch: InputBatch, part: SubBatch) -> Rows:
        """Returns the sub-batch's rows in float32, after each request's editors have run."""
        logits = take(rows.logits, part.rows).float()
        context = part.context(rows, batch)
        for editor, uses in zip(
            self._editors, self._uses_editor[batch.idx_mapping_np].T, strict=True
        ):
            users = part.chosen & uses
            if np.array_equal(users, part.chosen):
                logits = _apply_editor(editor, logits, context)
            elif users.any():
                places = part.rows_of(users)
                edited = _apply_editor(
                    editor, take(logits, places), SubBatch(batch, users).context(rows, batch)
                )
                logits = logits.contiguous().index_copy_(0, places, edited)
        first, end = part.starts[:-1], part.starts[1:]
        sizes = rows.most_rows()[part.chosen]
        return Rows(
            logits=logits,
            inputs=context.input_ids,
            positions=context.pos,
            first_rows=first,
            end_rows=end,
            slots=context.idx_mapping,
            width=rows.width,
            sizes=sizes,
        )

    def _logprobs(self, rows: Rows, batch: InputBatch, tokens: Tensor) -> LogprobsTensors | None:
        """Returns logprobs for every row, with zeros for the requests that asked for none."""
        states = self.sampling_states
        slots = batch.idx_mapping_np
        if (sizes := self.get_logprobs_dims(slots)) is None:
            return None
        wanted = (states.num_logprobs[slots] != NO_LOGPROBS) | (
            self.logprob_token_ids_state.num_token_ids.np[slots] > 0
        )
        every_row: dict[str, Tensor] = {}
        for part in self._sub_batches(batch, wanted, rows.width):
            scores = self._scores(rows, batch, part, tokens, sizes)
            for name in ("logprob_token_ids", "logprobs", "selected_token_ranks"):
                values = getattr(scores, name)
                if name not in every_row:
                    every_row[name] = values.new_zeros((len(rows.logits), *values.shape[1:]))
                every_row[name].index_copy_(0, part.rows, values)
        return scores._replace(**every_row)

    def _scores(
        self, rows: Rows, batch: InputBatch, part: SubBatch, tokens: Tensor, sizes: tuple[int, int]
    ) -> LogprobsTensors:
        """Returns one sub-batch's logprobs. `sizes` is the result of `get_logprobs_dims`."""
        if self.logprobs_mode in PROCESSED_LOGPROBS_MODES:
            states = self.sampling_states
            logits = self._edit(rows, batch, part).logits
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

    def most_rows(self, max_tokens: int) -> int:
        """Returns the most rows of logits held at once in a step of up to `max_tokens` tokens."""
        verified = self.req_states.max_num_reqs * self.num_speculative_tokens
        return min(max(verified, PROMPT_LOGPROB_ROWS), max_tokens)

    def dummy_run(self, logits: Tensor, draft_logits: DraftLogitsCache | None) -> None:
        """Compiles the kernels, and shows the memory profiler the most that sampling allocates."""
        width = min(self.num_speculative_tokens, len(logits))
        requests = min(self.req_states.max_num_reqs, len(logits) // width)
        sampling = self._sampling(SamplingMode.FILTERED, draft_logits)
        slots = torch.arange(requests, device=logits.device)
        slots = slots[workspace.parts(requests, width * logits.shape[1])[0]]
        first = (slots * width).int()
        zeros = slots.new_zeros(len(slots) * width)
        for dtype in (logits.dtype, torch.float32):  # Edited rows are float32.
            typed_logits = logits[: len(zeros)].to(dtype)
            rows = Rows(typed_logits, zeros.int(), zeros, first, first + width, slots, width)
            for rule in {Rule.MATCH, self.rule}:
                verify(rows, replace(sampling, rule=rule))
        del typed_logits, rows
        reserve = workspace.BYTES + len(logits) * self._max_logprobs * _BYTES_PER_LOGPROB
        torch.empty(reserve, dtype=torch.uint8, device=logits.device)


def _sum_by_request(values: Tensor, starts: Tensor) -> Tensor:
    """Sums `values` [rows] over each request's rows. `starts` is [requests + 1]."""
    row = torch.arange(len(values), device=values.device)
    return (values * ((row >= starts[:-1, None]) & (row < starts[1:, None]))).sum(dim=1).int()
