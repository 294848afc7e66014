"""Start-up chooses between each job's two forms, and no reply depends on a clock."""

from functools import partial

import pytest
import torch

from tests.support import (
    clocks,
    inside,
    quantized,
    recurrent,
    references,
    tiny_heads,
)
from tests.support.checkpoints import tiny
from tests.support.engines import Engine
from tests.support.prompts import TINY_PROMPTS
from tests.support.settings import assert_refused
from vllm_ascend_spec import environment
from vllm_ascend_spec.ascend.ops import forms
from vllm_ascend_spec.ascend.ops.operators.attention import attention
from vllm_ascend_spec.ascend.trials import forms as trials
from vllm_ascend_spec.ascend.trials.form_samples import Sample

NGRAM = tiny_heads.spec("ngram")
TIMED = {"ASCEND_SPEC_STARTUP_TIMING": "auto"}
SEEDED = {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "seed": 6}
slow = partial(pytest.param, marks=pytest.mark.slow)


def serve(target, seconds_of_other, **options):
    """Returns the forms that were chosen on each rank, those that were seen, and some replies."""
    options |= {"worker_cls": "tests.support.clocks.Worker", "max_num_seqs": 2}
    late_env = TIMED | {clocks.VARIABLE: seconds_of_other}
    with Engine(target, NGRAM, late_env=late_env, **options) as engine:
        runs = [
            engine.generate(TINY_PROMPTS, max_tokens=10, ignore_eos=True, **sampling)
            for sampling in ({}, SEEDED, {"temperature": 1, "top_k": 1}, {"logit_bias": {5: 100}})
        ]
        assert sum(run.accepted for run in runs) > 5
        chosen = engine.run(lambda llm: llm.collective_rpc(clocks.chosen))
        return chosen, engine.run(clocks.jobs_seen_in_other_form), [run.tokens for run in runs]


def others_among(chosen):
    jobs = (job for job in forms.JOBS.values() if job.goes_by_clock)
    return {job.name for job in jobs if chosen[job.name] == job.other}


@pytest.mark.parametrize(
    ("layout", "jobs"),
    [
        (None, {"few_requests", "expert_weights"}),
        ("ascend-dynamic", {"few_requests", "int8_weights", "int8_experts"}),
        slow("ascend-static", {"few_requests", "int8_weights", "int8_experts"}),
    ],
)
def test_start_up_picks_the_forms_that_the_clock_favours_and_the_tokens_are_the_same(layout, jobs):
    target = quantized.quantized(tiny("glm-4-moe"), layout) if layout else tiny("glm-4-moe")
    options = {"dtype": "bfloat16", "before_start": clocks.watch_forms}
    (plain,), seen_plain, plain_tokens = serve(target, "2", **options)
    (other,), seen_other, other_tokens = serve(target, "0.5", **options)
    assert others_among(plain) == seen_plain == set()
    assert others_among(other) == seen_other == jobs
    assert plain_tokens == other_tokens


@pytest.mark.slow
def test_the_fused_kernel_takes_its_cutoffs_from_the_form_that_the_clock_favours():
    target, options = tiny("small-vocabulary"), {"env": {"ASCEND_SPEC_KERNELS": "triton"}}
    (plain,), _, plain_tokens = serve(target, "2", **options)
    (other,), _, other_tokens = serve(target, "0.5", **options)
    assert (plain["cutoffs"], other["cutoffs"]) == ("bisection", "sort")
    assert plain_tokens == other_tokens
    assert plain_tokens[0] == plain_tokens[2] == references.greedy(target, TINY_PROMPTS, 10)


@pytest.mark.slow
@pytest.mark.parametrize(("seconds", "jobs"), [("0.1 1.5", set()), ("0.9 0.5", {"few_requests"})])
def test_all_ranks_choose_by_the_slowest(seconds, jobs):
    target = tiny("small-vocabulary")
    (first, second), _, tokens = serve(target, seconds, tensor_parallel_size=2)
    assert first == second and others_among(first) == jobs
    assert tokens[0] == references.greedy(target, TINY_PROMPTS, 10)


def fail(x):
    raise RuntimeError("aclnn error 561103")


@pytest.mark.parametrize(
    ("other_form", "by_clock", "without_clock", "words"),
    [
        (torch.clone, "other", "other", "the same bits"),
        (lambda x: x * 1.001, "plain", "other", "ASCEND_SPEC_FORMS=job=other takes the faster"),
        (lambda x: x * 1.1, "plain", "plain", "differ by 0.1"),
        (lambda x: x * torch.nan, "plain", "plain", "differ by nan"),
        (fail, "plain", "plain", "561103"),
    ],
)
def test_a_faster_form_is_taken_by_the_clock_only_if_it_gives_the_same_bits(
    monkeypatch, other_form, by_clock, without_clock, words
):
    job = forms.Job("job", "plain", "other", goes_by_clock=True)
    clocks.use_clock(monkeypatch.setattr, 0.5)

    def prepare(device):
        return partial(other_form if job.is_at("other") else torch.clone, torch.ones(3))

    outcome = trials.try_job(job, [Sample("", prepare)], torch.device("cpu"), True, True)
    assert trials.better_form(job, outcome) == by_clock and words in trials.describe(job, outcome)
    job.goes_by_clock = False
    assert trials.better_form(job, outcome) == without_clock and job.chosen == "plain"


def refuse_packed_heads_of_256():
    body = attention.body

    def refusing(query, *args, **kwargs):
        assert query.dim() == 4 or query.shape[-1] == 128, "TND takes heads of 128"
        return body(query, *args, **kwargs)

    attention.body = refusing


def layouts_of_prefills(llm):
    body, layouts = attention.body, set()

    def noting(query, keys, values, table, mask, sparse_mode, *args, **kwargs):
        layouts.update([query.dim()] if sparse_mode else [])
        return body(query, keys, values, table, mask, sparse_mode, *args, **kwargs)

    attention.body = noting
    prompts = [list(range(9, 9 + length)) for length in (70, 30)]
    run = inside.generate(llm, prompts, [{"temperature": 0, "max_tokens": 4}] * 2)
    return layouts, prompts, run.tokens


@pytest.mark.parametrize(
    ("options", "dimensions"),
    [
        ({}, 3),
        ({"before_start": refuse_packed_heads_of_256}, 4),
        slow({"late_env": {environment.FORMS: " Prefills = padded,"}}, 4),
    ],
)
def test_prefills_with_heads_of_256_are_packed_where_the_device_can(options, dimensions):
    target = recurrent.tiny(recurrent.DENSE)
    with Engine(target, enforce_eager=True, max_num_seqs=2, **options) as engine:
        layouts, prompts, tokens = engine.run(layouts_of_prefills)
    assert layouts == {dimensions} and tokens == references.greedy(target, prompts, 4)


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        (environment.FORMS, "int8_weights=tiled", ["int8_weights=nd, int8_weights=nz."]),
        (environment.FORMS, "cutoffs=sort;prefills=padded", ["by commas", "cutoffs=sort"]),
        (environment.FORMS, "nz", ["'nz'", "few_requests=padded_rows"]),
    ],
)
def test_a_form_that_does_not_exist_is_refused_before_a_worker_starts(ask, variable, value, words):
    assert_refused(ask(env={variable: value}), variable, *words)
