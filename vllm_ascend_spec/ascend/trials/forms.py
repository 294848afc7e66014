"""Compares and times the two forms of each job that a model has, and chooses one."""

import math
import time
from collections.abc import Sequence
from enum import IntEnum
from itertools import cycle, islice
from typing import NamedTuple

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.utils.math_utils import cdiv

from vllm_ascend_spec import environment
from vllm_ascend_spec.ascend import runtime
from vllm_ascend_spec.ascend.ops import forms
from vllm_ascend_spec.ascend.ops.forms import Job
from vllm_ascend_spec.ascend.trials import cause_of, stopwatch
from vllm_ascend_spec.ascend.trials.form_samples import SAMPLES, Sample
from vllm_ascend_spec.ascend.trials.model_sizes import ModelSizes
from vllm_ascend_spec.logs import logger
from vllm_ascend_spec.speculation.ranks import from_all_ranks

_CALLS = 8  # that are timed together
_ROUNDS = 5  # The forms take turns, and each one's shortest time counts.
_PATIENCE = 0.5  # seconds, after which a sample gets no further round
_MIN_GAIN = 1.02  # A smaller gain would let noise decide.
_ROUNDING = 0.03  # of the largest result. A step of int8 is a quarter of that.


class Agreement(IntEnum):
    """How the other form's results compare with the plain form's. Higher is worse."""

    SAME = 0
    ROUNDED = 1
    WRONG = 2
    FAILED = 3  # A form raised an error.


class Outcome(NamedTuple):
    agreement: Agreement
    problem: str = ""  # if the agreement is WRONG or FAILED
    seconds: tuple[float, ...] = ()  # of one call on each sample: the plain form's, and the other's

    @classmethod
    def worst(cls, outcomes: Sequence["Outcome"]) -> "Outcome":
        """Combines the outcomes of samples or of ranks. The slowest rank sets a step's pace."""
        worst = max(outcomes, key=lambda outcome: outcome.agreement)
        times = zip(*(outcome.seconds for outcome in outcomes), strict=False)
        return worst._replace(seconds=tuple(map(max, times)))

    @property
    def works(self) -> bool:
        return self.agreement <= Agreement.ROUNDED

    @property
    def other_is_faster(self) -> bool:
        return bool(self.seconds) and self.seconds[0] > _MIN_GAIN * self.seconds[1]


def _compare(plain: Tensor, other: Tensor) -> Outcome:
    if torch.equal(plain, other):
        return Outcome(Agreement.SAME)
    error = float((other.float() - plain.float()).abs().max() / plain.float().abs().max())
    if plain.is_floating_point() and error <= _ROUNDING:
        return Outcome(Agreement.ROUNDED)
    return Outcome(Agreement.WRONG, f"its results differ by {error:.2g} of the largest")


def _time(job: Job, sample: Sample, device: torch.device, has_graphs: bool) -> list[float]:
    # The calls take turns on copies of their inputs, which together overflow the device's cache.
    copies = cdiv(2 * runtime.current().cache_bytes, sample.bytes_read) if sample.bytes_read else 1
    works = {}
    for form in job.forms:
        with job.at(form):
            calls = [sample.prepare(device) for _ in range(min(max(copies, 1), _CALLS))]
            for call in calls:
                call()  # A first call may compile a kernel, or compute a mask.
            all_calls = list(islice(cycle(calls), _CALLS))
            works[form] = stopwatch.in_turn(all_calls, has_graphs and sample.is_decode)
            works[form]()
    shortest = dict.fromkeys(job.forms, math.inf)
    deadline = time.monotonic() + _PATIENCE
    for _ in range(_ROUNDS):
        for form, work in works.items():
            with job.at(form):
                shortest[form] = min(shortest[form], stopwatch.seconds(work) / _CALLS)
        if time.monotonic() > deadline:
            break
    return list(shortest.values())


@torch.inference_mode()
def try_job(
    job: Job, samples: Sequence[Sample], device: torch.device, is_timed: bool, has_graphs: bool
) -> Outcome:
    """Tries both forms on this rank, and leaves the job's choice as it is."""
    try:
        outcomes = []
        for sample in samples:
            results = []
            for form in job.forms:
                with job.at(form):
                    results.append(sample.prepare(device)().cpu())
            outcomes.append(_compare(*results))
        outcome = Outcome.worst(outcomes)
        if not (is_timed and outcome.works):
            return outcome
        times = [_time(job, sample, device, has_graphs) for sample in samples]
        return outcome._replace(seconds=tuple(map(sum, zip(*times, strict=True))))
    except Exception as error:  # The plain form may serve all the same.
        return Outcome(Agreement.FAILED, cause_of(error))


def better_form(job: Job, outcome: Outcome) -> str:
    if job.goes_by_clock:
        # A seeded reply must not depend on a clock, so the other form has to give the same bits.
        wins = outcome.agreement is Agreement.SAME and outcome.other_is_faster
    else:
        wins = outcome.works
    return job.other if wins else job.plain


def describe(job: Job, outcome: Outcome) -> str:
    """Returns the grounds of a choice."""
    if not outcome.works:
        return f"{job.other} failed its trial: {outcome.problem}"
    is_rounded = outcome.agreement is Agreement.ROUNDED
    parts = ["the forms round differently" if is_rounded else "the forms give the same bits"]
    times = zip(job.forms, outcome.seconds, strict=False)
    parts += [f"{form} takes {1e3 * seconds:.3g} ms" for form, seconds in times]
    if outcome.other_is_faster and better_form(job, outcome) == job.plain:
        parts.append(f"{environment.FORMS}={job.name}={job.other} takes the faster one")
    return "; ".join(parts)


def _needs_trial(job: Job, is_pinned: bool, is_timed: bool) -> bool:
    if runtime.current().optimizes_for_cpu:  # Both forms then run the same CPU kernel.
        return False
    if job.starts_at_other:  # That form is a Triton kernel, which kernels.py has already tried.
        return False
    if is_pinned:  # The plain form is the reference, so only the other needs checking.
        return job.chosen == job.other
    return is_timed or not job.goes_by_clock


def choose_forms(config: VllmConfig, device: torch.device) -> None:
    """Sets each job's form, alike on all ranks. The first rank's environment counts for all."""
    own_settings = forms.pinned(), environment.startup_timing() is not False
    pinned, may_time = from_all_ranks(own_settings)[0]
    has_graphs = config.compilation_config.cudagraph_mode.has_full_cudagraphs()
    sizes = ModelSizes.of(config)
    for name, job in forms.JOBS.items():
        job.chosen = pinned.get(name, job.default)
        is_timed = job.goes_by_clock and may_time and name not in pinned
        if not _needs_trial(job, name in pinned, is_timed):
            continue
        if not (samples := list(SAMPLES[name](sizes))):
            continue
        outcome = Outcome.worst(from_all_ranks(try_job(job, samples, device, is_timed, has_graphs)))
        if name not in pinned:
            job.chosen = better_form(job, outcome)
        elif not outcome.works:
            raise ValueError(
                f"{environment.FORMS} has {name}={job.chosen}, but {describe(job, outcome)}. "
                "Remove that entry."
            )
        log = logger.info_once if outcome.works else logger.warning_once
        log("For %s, vllm-ascend-spec uses %s: %s.", name, job.chosen, describe(job, outcome))
