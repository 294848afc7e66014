"""Has the workers time a few steps once they have captured their graphs, and stores the times for
the scheduler.

All ranks must run the same steps. So the engine lists the steps, and after each one the ranks take
the longest of their times, from which they all decide alike what the budget still allows.
"""

import math
import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING

import torch
from torch.distributed import ReduceOp
from vllm.config import VllmConfig

from vllm_ascend_spec import environment, upstream
from vllm_ascend_spec.logs import logger
from vllm_ascend_spec.speculation.backend import current_backend
from vllm_ascend_spec.speculation.config import LengthControl, length_control, spec_config
from vllm_ascend_spec.speculation.ranks import from_all_ranks
from vllm_ascend_spec.speculation.scheduler.lengths import (
    batch_lengths,
    ceilings_by_batch_size,
    longest_by_batch_size,
)
from vllm_ascend_spec.speculation.tuner.steps import Timing, Work
from vllm_ascend_spec.speculation.tuner.trials import Trial, time_trials, wanted_trials

if TYPE_CHECKING:
    from vllm.v1.executor import Executor
    from vllm.v1.worker.gpu_worker import Worker

_BUDGET, _BUDGET_ON_A_CPU = 3.0, 8.0  # seconds
# A rank whose step has failed waits so long to hear that the others' steps have ended too.
_PATIENCE = timedelta(seconds=120)
_REMEDY = "Set ASCEND_SPEC_STARTUP_TIMING=0 to start without timing steps."


class _StepFailed(Exception):
    """Every rank raises this when a step has failed on any."""


def time_steps(executor: "Executor") -> None:
    """Runs in the engine, before it builds its scheduler."""
    config = executor.vllm_config
    if length_control(config) is not LengthControl.TUNED:
        return
    began = time.perf_counter()
    outcome = _obstacle(config) or executor.collective_rpc(_time, args=(_trials(config),))[0]
    if isinstance(outcome, str):
        logger.info(
            "vllm-ascend-spec timed no steps at start-up, because %s. The first requests at each "
            "batch size get short drafts, until their own steps have been timed.",
            outcome,
        )
        return
    replace(spec_config(config), timings=tuple(outcome)).store_in(config.speculative_config)
    logger.info(
        "vllm-ascend-spec timed %d kinds of step, of up to %d rows, in %.1f s.",
        len(outcome),
        max(work.shape[0].rows for work, _ in outcome),
        time.perf_counter() - began,
    )


def _obstacle(config: VllmConfig) -> str | None:
    if (wanted := environment.startup_timing()) is False:
        return "ASCEND_SPEC_STARTUP_TIMING is 0"
    if config.parallel_config.enable_elastic_ep:
        return "a rank that joins later could not run them alone"
    if config.is_mm_encoder_only or config.model_config.is_encoder_decoder:
        return "a step of this model needs an encoder's input"
    # --enforce-eager turns that switch off too, but not out of doubt about made-up requests.
    if not (wanted or config.kernel_config.enable_jit_warmup or config.model_config.enforce_eager):
        return "enable_jit_warmup is off"
    return None


def _trials(config: VllmConfig) -> dict[Trial, Work]:
    backend, scheduler = current_backend(), config.scheduler_config
    longest = longest_by_batch_size(config, backend.capabilities(config).max_rows)
    ceilings = [0, *ceilings_by_batch_size(config)]
    most_requests = scheduler.max_num_active_seqs or scheduler.max_num_seqs
    allowed = list(map(min, longest, ceilings))[: most_requests + 1]
    return wanted_trials(backend.step_model(config), batch_lengths(config), allowed)


def _time(worker: "Worker", trials: Mapping[Trial, Work]) -> list[Timing] | str:
    """Runs in every worker. Returns the times, or why there are none."""
    from vllm.distributed import get_world_group

    from vllm_ascend_spec.speculation.startup.batch import MadeUpBatch

    backend, config, world = current_backend(), worker.vllm_config, get_world_group()
    batch, runnable = None, set()
    try:
        if not (obstacle := backend.reason_not_to_time(worker)):
            most_requests = max(trial.requests for trial in trials)
            batch = MadeUpBatch(worker, backend.step_model(config), most_requests)
            runnable = set(filter(batch.can_run, trials))
    except Exception as error:  # The server must start all the same.
        obstacle = f"preparing them raised {error!r:.200}"
    # Ranks may differ in their KV caches, and pipeline stages in their layers.
    reports = from_all_ranks((obstacle, runnable))
    if obstacle := next((obstacle for obstacle, _ in reports if obstacle), None):
        return obstacle
    assert batch is not None
    runnable.intersection_update(*(theirs for _, theirs in reports))
    trials = {trial: work for trial, work in trials.items() if trial in runnable}
    if not any(trial.verified for trial in trials):
        return "the context or the KV cache is too small for them"

    def run(trial: Trial) -> float:
        try:
            seconds = batch.time(trial)
        except Exception:
            logger.warning("A step failed while it was timed. %s", _REMEDY, exc_info=True)
            seconds = math.inf
        if math.isinf(seconds := _longest(seconds, world.cpu_group)):
            raise _StepFailed
        return seconds

    budget = _BUDGET_ON_A_CPU if config.device_config.device_type == "cpu" else _BUDGET
    with upstream.as_in_warm_up(worker.model_runner), closing(batch):
        try:
            return time_trials(run, trials, budget) or f"they would take over {budget:.0f} s"
        except _StepFailed:
            return "one of them failed"


def _longest(seconds: float, group: torch.distributed.ProcessGroup) -> float:
    """Returns the longest of all ranks' seconds, which are infinite for a step that failed."""
    longest = torch.tensor(seconds, dtype=torch.float64, device="cpu")
    exchange = torch.distributed.all_reduce(longest, ReduceOp.MAX, group, async_op=True)
    try:
        exchange.wait(*[_PATIENCE] if math.isinf(seconds) else [])
    except RuntimeError as error:
        # The others are still inside the step, waiting for this rank, and nothing can free them.
        error.add_note(f"A step that was timed at start-up failed on only some ranks. {_REMEDY}")
        raise
    return float(longest)
