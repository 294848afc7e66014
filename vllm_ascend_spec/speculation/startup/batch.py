"""Runs steps of made-up requests through a worker, on the graphs that real steps take.

vLLM's `_dummy_run` would not do: it verifies nothing, and takes none of our own device's graphs.
"""

import time
from dataclasses import dataclass, replace
from itertools import count
from typing import TYPE_CHECKING

import numpy as np
import torch
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput

from vllm_ascend_spec import upstream
from vllm_ascend_spec.speculation.config import drafter_context_limit
from vllm_ascend_spec.speculation.protocol import StepPlan
from vllm_ascend_spec.speculation.scheduler.agreement import ranks_share_experts
from vllm_ascend_spec.speculation.tuner.steps import StepModel
from vllm_ascend_spec.speculation.tuner.trials import Trial

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker

# A request has KV blocks for so many of the longest steps. Then a new one takes its place.
_STEPS_PER_REQUEST = 6
_MAX_TOKEN_ID = 30_000  # Special tokens, such as an image's placeholder, tend to lie above this.


@dataclass
class _Request:
    name: str
    length: int  # Its KV length, had every draft token been accepted.


class MadeUpBatch:
    """Every token is drawn at random, and alike on all ranks. So the rows of a step go to different
    experts, as real rows do. Rows of one token would make a long draft look free."""

    def __init__(self, worker: "Worker", shapes: StepModel, most_requests: int) -> None:
        self._worker = worker
        self._runner = runner = worker.model_runner
        self._shapes = shapes
        config = runner.vllm_config
        self._widest = runner.decode_query_len
        # As in vLLM's warm-up, a prompt is too long for a decode step, where that costs nothing.
        self._prompt_len = 2 if shapes.rows_are_expensive else self._widest + 1
        context = drafter_context_limit(config) or runner.max_model_len
        self._max_len = min(
            self._prompt_len + _STEPS_PER_REQUEST * self._widest,
            min(context, runner.max_model_len) - self._widest,  # The next draft needs room too.
        )
        self._blocks = upstream.warm_up_blocks(runner, self._max_len, most_requests)
        self._follows_last_draft = ranks_share_experts(config)
        self._rng = np.random.default_rng(0)
        self._vocab_size = min(config.model_config.get_vocab_size(), _MAX_TOKEN_ID)
        self._numbers = count()
        self._requests: dict[int, _Request] = {}  # By place in the batch.

    def can_run(self, trial: Trial) -> bool:
        """Tells whether the KV cache, the context and the token budget have room for the step."""
        rows = max(self._prompt_len, trial.verified + 1) + self._draft_slots
        return (
            trial.requests <= len(self._blocks)
            and self._prompt_len + 2 * self._widest <= self._max_len
            and (trial.requests - 1) * (trial.verified + 1 + self._draft_slots) + rows
            <= self._runner.max_num_tokens
        )

    @property
    def _draft_slots(self) -> int:
        slots: int = self._runner.speculative_config.max_num_new_slots_for_drafting
        return slots

    def time(self, trial: Trial) -> float:
        """Returns the seconds of the step, from the worker's first launch to the device's last."""
        decoding = range(trial.requests - trial.prefills)
        self._admit(decoding, room=trial.verified + 2)
        if self._follows_last_draft:
            # Such ranks cut a step's drafts to the length that they agreed in the step before.
            self._run(self._step(decoding, 0, trial.verified, trial.draft_steps))
        # Beside a lookup, the next draft is longer than the method's own.
        next_k = trial.verified if trial.draft_steps else 0
        step = self._step(decoding, trial.verified, next_k, trial.draft_steps)
        if trial.prefills:
            self._add_new_request(step, len(decoding))
        self._replace_drafts()
        began = time.perf_counter()
        self._run(step)
        return time.perf_counter() - began

    def close(self) -> None:
        step = SchedulerOutput.make_empty()
        step.finished_req_ids = {request.name for request in self._requests.values()}
        # After a failure, the runner may still hold a request that a newer one was to replace.
        step.finished_req_ids.update(self._runner.req_states.req_id_to_index)
        self._worker.execute_model(step)

    def _admit(self, places: range, room: int) -> None:
        """Prefills a new request at each place that has none with room for so many more tokens."""
        due = [
            place
            for place in places
            if place not in self._requests or self._requests[place].length + room > self._max_len
        ]
        at_once = self._runner.max_num_tokens // (self._prompt_len + self._draft_slots)
        for start in range(0, len(due), at_once):
            step = self._step(range(0), 0, 1, 1)
            for place in due[start : start + at_once]:
                self._add_new_request(step, place)
            self._run(step)

    def _step(
        self, decoding: range, verified: int, next_k: int, draft_steps: int
    ) -> SchedulerOutput:
        step = SchedulerOutput.make_empty()
        step.num_spec_tokens_to_schedule = next_k
        cached = step.scheduled_cached_reqs
        for request in (self._requests[place] for place in decoding):
            cached.req_ids.append(request.name)
            cached.num_computed_tokens.append(request.length)
            cached.num_output_tokens.append(request.length - self._prompt_len + 1)
            cached.new_block_ids.append(None)
            step.num_scheduled_tokens[request.name] = verified + 1
            if verified:
                step.scheduled_spec_decode_tokens[request.name] = [0] * verified
            request.length += verified + 1
        StepPlan(
            draft_steps=draft_steps,
            skips_drafter=self._shapes.can_skip_forward and not draft_steps,
        ).send_with(step)
        return step

    def _add_new_request(self, step: SchedulerOutput, place: int) -> None:
        if earlier := self._requests.get(place):
            step.finished_req_ids.add(earlier.name)
        name = f"_timing_{next(self._numbers)}_"
        self._requests[place] = _Request(name, self._prompt_len)
        prompt = self._rng.integers(self._vocab_size, size=self._prompt_len).tolist()
        step.scheduled_new_reqs.append(
            NewRequestData(
                req_id=name,
                prompt_token_ids=prompt,
                mm_features=[],
                sampling_params=SamplingParams(temperature=0, max_tokens=self._max_len),
                pooling_params=None,
                block_ids=tuple(map(list, self._blocks[place])),
                num_computed_tokens=0,
                lora_request=None,
                prefill_token_ids=prompt,
            )
        )
        step.num_scheduled_tokens[name] = self._prompt_len
        plan = StepPlan.of(step)
        replace(plan, cache_salts={**plan.cache_salts, name: None}).send_with(step)

    @torch.inference_mode()
    def _replace_drafts(self) -> None:
        """Gives every request a whole draft, whatever the method has found."""
        drafts = self._runner.req_states.draft_tokens
        tokens = self._rng.integers(self._vocab_size, size=tuple(drafts.shape))
        drafts.copy_(torch.from_numpy(tokens))
        torch.accelerator.synchronize()

    def _run(self, step: SchedulerOutput) -> None:
        step.total_num_scheduled_tokens = sum(step.num_scheduled_tokens.values())
        self._worker.execute_model(step)
        self._worker.sample_tokens(None)
        torch.accelerator.synchronize()
