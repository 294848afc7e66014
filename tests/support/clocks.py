"""A worker whose stopwatch favours one form of every job."""

import os
from collections import Counter

from vllm.distributed import get_world_group

from tests.support import vendor_operators
from vllm_ascend_spec.ascend import runtime
from vllm_ascend_spec.ascend.ops import forms
from vllm_ascend_spec.ascend.ops.operators.attention import attention
from vllm_ascend_spec.ascend.ops.operators.grouped_matmul import grouped_matmul
from vllm_ascend_spec.ascend.trials import forms as trials
from vllm_ascend_spec.ascend.trials import stopwatch
from vllm_ascend_spec.ascend.worker import AscendWorker

VARIABLE = "SECONDS_OF_THE_OTHER_FORM"  # for each rank. The plain form takes 1.
seen = Counter()


def use_clock(set_attribute, seconds_of_other):
    """Has each reading of the clock advance it by the seconds of the form that is being timed."""
    try_job, now = trials.try_job, 0.0

    def with_clock(job, *args, **kwargs):
        def clock():
            nonlocal now
            now += seconds_of_other if job.is_at(job.other) else 1
            return now

        set_attribute(stopwatch, "clock", clock)
        return try_job(job, *args, **kwargs)

    set_attribute(trials, "try_job", with_clock)


class Worker(AscendWorker):
    def _run_trials(self):
        use_clock(setattr, float(os.environ[VARIABLE].split()[get_world_group().rank]))
        super()._run_trials()
        seen.clear()


def chosen(worker):
    return {name: job.chosen for name, job in forms.JOBS.items()}


def watch_forms():
    """Serves through the vendor's schemas, and counts what shows each other form at work."""
    vendor_operators.serve_through_the_schemas()

    def count(owner, name, job, shows):
        original = getattr(owner, name)

        def counted(*args, **kwargs):
            seen[job(*args) if callable(job) else job] += shows(*args)
            return original(*args, **kwargs)

        setattr(owner, name, counted)

    count(attention, "body", "few_requests", lambda q, *_: q.dim() == 4 and q.shape[1] == 17)
    count(grouped_matmul, "body", "expert_weights", lambda x, weight, *_: weight.is_contiguous())
    # The fused operator's weight is always in NZ, so only the down projection's counts.
    kinds = {2: "int8_weights", 3: "int8_experts"}
    count(runtime.current(), "tiled", lambda w: kinds[w.dim()], lambda w: w.shape[-1] > w.shape[-2])


def jobs_seen_in_other_form(llm):
    return set(+seen)
