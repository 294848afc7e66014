"""Cuts a step's rows down to the draft tokens that exist and are worth verifying.

This is a short cut of the CPU back end, where reading the drafts is free and each row takes time.
The scheduler keeps its own copy of the step, and counts the rows that were cut as rejected.
"""

from collections.abc import Collection

import numpy as np
import torch
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.worker.gpu.states import RequestState

from vllm_ascend_spec.speculation.catalog import Method
from vllm_ascend_spec.speculation.lookup.mixer import DraftMixer
from vllm_ascend_spec.speculation.protocol import StepPlan, origin_from
from vllm_ascend_spec.speculation.scheduler.cuts import with_draft_lengths
from vllm_ascend_spec.speculation.tuner.sources import FROM_THE_METHOD, Origin, Source
from vllm_ascend_spec.speculation.tuner.trimming import STEPS_TO_COOL, Draft, rows_to_keep
from vllm_ascend_spec.upstream import carriers

# A text that has gained more since its last step was copying. A resting search skips three steps.
_MOST_BY_CHANCE = 4


class Trimmer:
    def __init__(self, req_states: RequestState, mixer: DraftMixer | None, method: str) -> None:
        self._states = req_states
        self._mixer = mixer
        # The user has said how long a match of n-gram's must be, so no guess here cuts its draft.
        self._trusts_method = method == Method.NGRAM
        self._stop_tokens: dict[int, Collection[int]] = {}  # By slot.
        # [slots]: each text's length at its last step, and its steps since it last copied.
        self._lengths = np.zeros(req_states.max_num_reqs, dtype=np.int64)
        self._dry_steps = np.zeros_like(self._lengths)

    def add_request(self, data: NewRequestData) -> None:
        params = data.sampling_params
        stops = params.stop_token_ids if params.ignore_eos else params.all_stop_token_ids
        slot = self._states.req_id_to_index[data.req_id]
        self._stop_tokens[slot] = stops or ()
        self._lengths[slot] = self._dry_steps[slot] = 0

    def trim(self, output: SchedulerOutput) -> tuple[SchedulerOutput, dict[str, int]]:
        """Returns the step to run, and the draft tokens that each request has kept in it."""
        scheduled, plan = output.scheduled_spec_decode_tokens, StepPlan.of(output)
        if not scheduled or plan.trimming is None:
            return output, {}
        seconds, method_limits = plan.trimming
        slots = np.array([self._states.req_id_to_index[name] for name in scheduled])
        rows = self._states.draft_tokens.numpy()[slots].tolist()
        drafts = []
        for name, slot, row, origin, is_cold in zip(
            scheduled, slots.tolist(), rows, self._origins(slots), self._cool(slots), strict=True
        ):
            tokens = [*row[: len(scheduled[name])], -1]
            del tokens[tokens.index(-1) :]
            if origin.source is Source.METHOD:
                tokens = tokens[: method_limits.get(name)]
                origin = FROM_THE_METHOD if self._trusts_method and not seconds else origin
            count = self._within_reply(slot, tokens) if seconds else len(tokens)
            drafts.append(Draft(origin, count, is_cold))
        counts = rows_to_keep(
            drafts, len(output.num_scheduled_tokens), plan.chances or b"", seconds
        )
        kept = dict(zip(scheduled, counts, strict=True))
        return with_draft_lengths(kept, output), kept

    def _cool(self, slots: np.ndarray) -> list[bool]:
        """Counts this step, and returns which requests are cold."""
        lengths = self._states.total_len.gpu.numpy()[slots]
        dry_steps = (self._dry_steps[slots] + 1) * (
            lengths - self._lengths[slots] <= _MOST_BY_CHANCE
        )
        self._lengths[slots], self._dry_steps[slots] = lengths, dry_steps
        return (dry_steps >= STEPS_TO_COOL).tolist()

    def _origins(self, slots: np.ndarray) -> list[Origin]:
        if self._mixer is None or not self._mixer.tells_origins:
            return [FROM_THE_METHOD] * len(slots)
        packed = self._mixer.origins_of(torch.from_numpy(slots)).tolist()
        return [origin_from(carriers.unpack_origin(each)) for each in packed]

    def _within_reply(self, slot: int, tokens: list[int]) -> int:
        """Returns how many of these draft tokens come before the reply's last token, which needs
        no draft. The reply may have ended in the step before, unknown to the scheduler."""
        if not tokens:
            return 0
        states, stops = self._states, self._stop_tokens[slot]
        end = int(states.total_len.gpu.numpy()[slot])
        start = max(end - states.draft_tokens.shape[1] - 1, int(states.prompt_len.np[slot]))
        if any(token in stops for token in states.all_token_ids.gpu.numpy()[slot, start:end]):
            return 0
        count = next((index for index, token in enumerate(tokens) if token in stops), len(tokens))
        return max(min(count, int(states.max_seq_len[slot]) - end - 1), 0)
