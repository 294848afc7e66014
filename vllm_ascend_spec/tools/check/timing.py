"""Times each job's two forms, a launch and a graph's update, on our own device."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from vllm_ascend_spec.ascend import runtime
from vllm_ascend_spec.ascend.attention.recurrent import sample_inputs
from vllm_ascend_spec.ascend.ops import forms
from vllm_ascend_spec.ascend.trials import stopwatch
from vllm_ascend_spec.ascend.trials.form_samples import SAMPLES, Sample, attention_call
from vllm_ascend_spec.ascend.trials.forms import better_form, describe, try_job
from vllm_ascend_spec.ascend.trials.model_sizes import Heads, ModelSizes
from vllm_ascend_spec.tools.check import Finding, attempt, require
from vllm_ascend_spec.tools.check.report import Measurements, is_on_ascend, timed_model

_ROUNDS = 5  # of which the shortest counts
_LAUNCHES = 100
_LAYERS = 8


def reference_sizes() -> ModelSizes:
    """Returns sizes that have every job: on an NPU Qwen3-8B's, with Qwen3.5's for what it lacks."""
    _, config = timed_model()
    own = Heads(config["num_attention_heads"], config["num_key_value_heads"], config["head_dim"])
    recurrent = sample_inputs.SMALL
    expert_outputs = 1024 if is_on_ascend() else 128
    return ModelSizes(
        dtype=torch.bfloat16,
        vocab=config["vocab_size"],
        hidden=config["hidden_size"],
        rows=recurrent.max_k + 1,
        max_kv_len=8192 if is_on_ascend() else 128,
        attention=(own, Heads(16, 2, 256), Heads(8, 2, 64, window=100)),
        recurrent=replace(recurrent, key_heads=16, heads=32) if is_on_ascend() else recurrent,
        int8_outputs=2 * config["intermediate_size"],
        float_expert_outputs=expert_outputs,
        int8_expert_outputs=expert_outputs,
    )


def _time_forms(
    job: forms.Job, samples: list[Sample], device: torch.device, measured: Measurements
) -> str:
    outcome = try_job(job, samples, device, is_timed=True, has_graphs=True)
    chosen, times = better_form(job, outcome), zip(job.forms, outcome.seconds, strict=False)
    measured.forms.append(
        {
            "job": job.name,
            "samples": [sample.sizes for sample in samples],
            "agreement": outcome.agreement.name.lower(),
            "ms": {form: 1e3 * seconds for form, seconds in times},
            "chosen": chosen,
        }
    )
    require(outcome.works, describe(job, outcome))
    return f"{chosen}: {describe(job, outcome)}"


def _milliseconds_each(work: stopwatch.Work, count: int) -> float:
    work()
    return 1e3 * min(stopwatch.seconds(work) for _ in range(_ROUNDS)) / count


@torch.inference_mode()
def _time_launches(sizes: ModelSizes, device: torch.device, measured: Measurements) -> str:
    launch = partial(torch.zeros(1, device=device).add_, 1)
    launch()
    replay = stopwatch.in_turn([launch], in_graph=True)
    for name, work in (("launch_ms", launch), ("graph_launch_ms", replay)):
        many = stopwatch.in_turn([work] * _LAUNCHES, in_graph=False)
        measured.costs[name] = _milliseconds_each(many, _LAUNCHES)
    attend = attention_call(sizes.attention[0], sizes.dtype, [sizes.rows], 128, device)
    attend()
    graph = runtime.current().graph_class()
    with graph.capture():
        for _ in range(_LAYERS):
            attend()
    measured.costs["attention_update_ms"] = _milliseconds_each(
        partial(graph.update, [128]), _LAYERS
    )
    return ", ".join(f"{name} {value:.2g}" for name, value in measured.costs.items())


def findings(device: torch.device, measured: Measurements) -> Iterator[Finding]:
    sizes = reference_sizes()
    for name, job in forms.JOBS.items():
        if samples := list(SAMPLES[name](sizes)):
            remedy = f"A server then uses {job.plain} by itself. Report this with `check --json`."
            check = partial(_time_forms, job, samples, device, measured)
            yield attempt(f"forms of {name}", remedy, check)
    remedy = "Serve with --enforce-eager, and report this with `check --json`."
    yield attempt("launches and updates", remedy, partial(_time_launches, sizes, device, measured))
