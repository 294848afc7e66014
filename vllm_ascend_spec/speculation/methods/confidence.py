"""Drops the draft tokens that a drafter has little confidence in, with no wait for the device.

A draft token's *chance* is the probability that it and all before it are accepted. It follows from
the distributions that the drafter had for those places, and never from the token that was drawn for
the last of them. So the cut is a stopping time, and the ratio and block rules stay lossless.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.states import RequestState

from vllm_ascend_spec.speculation.methods.calibration import Calibration
from vllm_ascend_spec.speculation.proposer import NO_DRAFT, Step
from vllm_ascend_spec.speculation.protocol import StepPlan
from vllm_ascend_spec.speculation.tensors import leading_count, read

_NOT_DRAFTED = -1.0  # It stands for the probability in a draft step that was not made.
# Only verification can grade a draft token that was drawn at random. At one text length in so many,
# such a request keeps its first token whatever its chance, or a low rate could never rise again.
_LENGTHS_PER_PROBE = 16


class _Requests(NamedTuple):
    """The batch that is being drafted for. Each tensor is [requests]."""

    slots: Tensor
    wants_drafts: Tensor  # False for padding, and in the middle of a prefill
    is_copying: Tensor  # It has just accepted all of a copy that was longer than the drafter's.
    lengths: Tensor  # of the texts that the drafts continue
    kinds: Tensor  # of the calibration
    is_drawn: Tensor | None  # Its draft tokens are drawn at random. None if no request's can be.


class Confidence:
    """A step calls `begin`, then `note` in each draft step, and then `cut`.

    Those and `is_worth_another_step` read only the device's state, so a graph can hold them.
    """

    _requests: _Requests
    # [requests], from `begin` on: whether all the tokens that this step accepted are from the
    # drafter's own last draft, rather than from a lookup's.
    followed_last_draft: Tensor

    def __init__(self, req_states: RequestState, k: int, device: torch.device) -> None:
        self._states = req_states
        self.calibration = Calibration(device)
        self._columns = torch.arange(k, device=device)
        self._uploaded = (0.0, 0.0)
        self._thresholds = torch.zeros(2, dtype=torch.float32, device=device)
        self._min_chance, self._min_chance_to_draft = self._thresholds
        size = req_states.max_num_reqs
        # [requests, k], in the batch's order: the probability of the drafter's likeliest token in
        # each draft step.
        self._peaks = torch.zeros(size, k, dtype=torch.float32, device=device)
        # [slots + 1, ...]: each request's last draft before its cut, its tokens' cells, and the
        # length of the text that it continues. The last row takes the writes of padding.
        self._last_tokens = torch.full((size + 1, k), NO_DRAFT, dtype=torch.int64, device=device)
        self._last_cells = torch.zeros_like(self._last_tokens)
        self._last_lengths = torch.zeros(size + 1, dtype=torch.int32, device=device)

    def reset(self) -> None:
        self.calibration.reset()
        self._last_tokens.fill_(NO_DRAFT)

    def forget_draft(self, slot: int) -> None:
        self._last_lengths[slot : slot + 1].zero_()

    def follow(self, plan: StepPlan) -> None:
        """Uploads the plan's thresholds, if they have changed."""
        thresholds = (plan.min_chance, plan.min_chance_to_draft)
        if thresholds != self._uploaded:
            self._uploaded = thresholds
            async_tensor_h2d(list(thresholds), out=self._thresholds)

    def begin(self, step: Step, is_drawn: Tensor | None) -> None:
        """Learns from the step's outcome. `is_drawn` is [slots], or None for greedy drafting."""
        slots = step.input_batch.idx_mapping.long()
        is_drawn = None if is_drawn is None else is_drawn[slots]
        self._requests = _Requests(
            slots=slots,
            wants_drafts=step.num_sampled > 0,
            is_copying=(step.num_sampled > len(self._columns) + 1) & (step.num_rejected == 0),
            lengths=self._states.total_len.gpu[slots],
            kinds=self.calibration.kinds(step.temperature[slots], is_drawn),
            is_drawn=is_drawn,
        )
        self._grade_last_drafts(step)
        self._peaks.fill_(_NOT_DRAFTED)

    def _grade_last_drafts(self, step: Step) -> None:
        """Compares each last draft with the tokens that its request has gained since.

        The target adds a token of its own after the accepted ones, which grades the first token
        that was cut. So even a rate that is always cut keeps being learned, at no cost.
        """
        slots, _, _, lengths, _, is_drawn = self._requests
        columns = self._columns
        tokens = self._last_tokens[slots]
        starts = self._last_lengths[slots]
        # The draft is older if the drafter has skipped a step, or if the slot has a new request.
        gained = step.num_sampled * (starts + step.num_sampled == lengths)
        text = read(self._states.all_token_ids.gpu, slots[:, None], starts[:, None] + columns)
        is_right = tokens == text
        reach = torch.minimum(leading_count(is_right) + 1, gained)
        self.followed_last_draft = reach == step.num_sampled
        is_graded = (columns < reach[:, None]) & (tokens >= 0)
        if is_drawn is not None:
            # Two independent draws agree less often than verification accepts a drawn token.
            rows = step.num_sampled + step.num_rejected - 1
            was_offered = self._states.draft_tokens[slots][:, : len(columns)] == tokens
            is_graded &= (was_offered & (columns < rows[:, None])) | ~is_drawn[:, None]
        self.calibration.learn(self._last_cells[slots], is_right, is_graded)

    def note(self, logits: Tensor, draft_step: Tensor) -> None:
        """Takes a draft step's [requests, vocab] logits, and its index as a device scalar."""
        peaks = logits.float().softmax(dim=1).amax(dim=1, keepdim=True)
        self._peaks[: len(peaks)].scatter_(1, draft_step.expand_as(peaks), peaks)

    def _chances(self, cells: Tensor) -> Tensor:
        # Ascend's cumulative sum runs on the vector cores. No rate is 0, because of the prior.
        return self.calibration.rates[cells].log_().cumsum(dim=1).exp_()

    def _cells(self, draft_steps: int) -> Tensor:
        kinds = self._requests.kinds
        return self.calibration.cells(kinds, self._peaks[: len(kinds), :draft_steps])

    def is_worth_another_step(self, draft_steps: int) -> Tensor:
        """Returns a scalar: whether the batch can expect enough from one more than so many."""
        requests = self._requests
        chances = self._chances(self._cells(draft_steps))[:, -1]
        goes_on = (chances >= self._min_chance) & requests.wants_drafts
        # The copy will go on and replace this draft, which the scheduler learns two steps later.
        goes_on &= ~(requests.is_copying & (self._min_chance_to_draft > 0))
        expected = (chances * self.calibration.mean_rates[requests.kinds] * goes_on).sum()
        return (expected >= self._min_chance_to_draft) & goes_on.any()

    def cut(self, drafts: Tensor) -> Tensor:
        """Returns [requests, k]: the drafts, which may have fewer columns, up to their cuts."""
        slots, wants_drafts, _, lengths, _, is_drawn = self._requests
        k = len(self._columns)
        tokens = self._last_tokens.new_full((len(slots), k), NO_DRAFT)
        tokens[:, : drafts.shape[1]] = drafts[:, :k]
        tokens = tokens.where(self._peaks[: len(slots)] != _NOT_DRAFTED, NO_DRAFT)
        cells = self._cells(k)
        rows = slots.where(wants_drafts, len(self._last_tokens) - 1)
        self._last_tokens.index_copy_(0, rows, tokens)
        self._last_cells.index_copy_(0, rows, cells)
        self._last_lengths.index_copy_(0, rows, lengths)

        is_kept = self._chances(cells) >= self._min_chance
        if is_drawn is not None:
            is_probe = is_drawn & (lengths.long() % _LENGTHS_PER_PROBE == 0)
            is_kept |= is_probe[:, None] & (self._columns == 0)
        return tokens.where(is_kept, NO_DRAFT)

    def read_draft_steps(self) -> int:
        """Returns how many draft steps the last drafting made. This waits for the device."""
        return sum(peak != _NOT_DRAFTED for peak in self._peaks[0].tolist())
