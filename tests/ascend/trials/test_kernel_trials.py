"""A Triton kernel that does not compile, or gives wrong numbers, falls back alone."""

import json

import pytest
import torch
from triton.runtime.interpreter import GridExecutor

from tests.support import inside, recurrent, references, sabotage, tiny_heads
from tests.support.checkpoints import tiny
from tests.support.engines import Engine
from tests.support.servers import serving
from vllm_ascend_spec.ascend.attention.recurrent.sizes import StateSizes
from vllm_ascend_spec.ascend.ops import choice
from vllm_ascend_spec.ascend.ops.choice import Kernels
from vllm_ascend_spec.ascend.ops.verify import Rule
from vllm_ascend_spec.ascend.trials import kernels
from vllm_ascend_spec.ascend.trials.model_sizes import ModelSizes

CPU = torch.device("cpu")
SIZES = ModelSizes(torch.float32, 300, 64, 4, 100, recurrent=StateSizes(1, 1, 32, 32, 4, 3))
_DRAFT_MODEL = "spec_decode.standalone_ar.speculator."
_HEAD = "spec_decode.target_dependent_ar.speculator."
# A Triton function -> the title of the kernel that it is part of.
OURS = {
    "find_cutoffs": "top-k and top-p",
    **dict.fromkeys(["trim_rows", "scan_rows", "scan_residuals", "decide"], "verification"),
    "advance_states": "delta rule",
    **dict.fromkeys(["solve_chunks", "scan_chunks"], "chunked delta rule"),
    "convolve_and_gate": "convolution and gates",
    "norm_and_gate": "output gate",
    **dict.fromkeys(["scan_history", "write_drafts"], "suffix lookup"),
    "add_replies": "storing replies",
}
VLLMS = {
    f"{module}_{name.lstrip('_').removesuffix('_kernel')}_kernel": module + name
    for module, names in {
        "input_batch.": [
            "prepare_prefill_inputs",
            "prepare_pos_seq_lens",
            "combine_sampled_and_draft_tokens",
            "expand_idx_mapping",
            "get_num_sampled_and_rejected",
            "post_update",
            "post_update_num_computed_tokens",
        ],
        _DRAFT_MODEL: ["prepare_prefill_inputs"],
        _HEAD: ["prepare_prefill_inputs", "_prepare_decode_inputs_kernel", "update_draft_inputs"],
    }.items()
    for name in names
}
TITLES = OURS | VLLMS
TRITON = {"ASCEND_SPEC_KERNELS": "triton"}
# With Qwen3.5, this launches every kernel of ours.
EVERYTHING = tiny_heads.spec("mtp") | {"with_lookup": True, "share_replies": True}
EVERYTHING |= {"num_speculative_tokens": 2, "rejection_sample_method": "block"}
PROMPT = [20, 21, 22, 23] * 5
COUNT = 5


@pytest.fixture
def trials(monkeypatch):
    monkeypatch.setattr(choice, "wanted", lambda: Kernels.TRITON)
    monkeypatch.setattr(choice, "_failed_kernels", set())
    monkeypatch.setattr(choice, "_triton_problem", None)
    every = kernels.model_trials(SIZES, Rule.RATIO, torch.float32) | kernels.ngram_trials(SIZES)
    return every | kernels.suffix_trials(SIZES, True) | kernels.runner_trials(has_drafter=True)


def spoil(monkeypatch, function, fault):
    spoiled = sabotage.spoiling(GridExecutor.__call__, function, fault)
    monkeypatch.setattr(GridExecutor, "__call__", spoiled)


def test_every_sound_kernel_passes_its_trial(trials):
    assert trials.keys() == {*TITLES.values(), "n-gram lookup"}
    assert kernels.try_kernels(trials, CPU) == {} and choice.current() is Kernels.TRITON


@pytest.mark.parametrize("fault", sabotage.FAULTS)
@pytest.mark.parametrize(
    ("function", "title"), [*TITLES.items(), ("scan_history", "n-gram lookup")]
)
def test_a_kernels_trial_finds_its_fault(trials, monkeypatch, function, title, fault):
    spoil(monkeypatch, function, fault)
    # Verification does without the cutoffs' kernel, and so must pass its own trial then.
    other = "verification" if function == "find_cutoffs" else "input_batch.expand_idx_mapping"
    other = "input_batch.post_update" if other == title else other
    problems = kernels.try_kernels({name: trials[name] for name in (title, other)}, CPU)
    assert list(problems) == [title] and problems[title].startswith(sabotage.FAULTS[fault])
    assert (choice.for_kernel(title), choice.for_kernel(other)) == (Kernels.TORCH, Kernels.TRITON)


def test_where_no_kernel_works_there_is_one_reason_for_all(trials, monkeypatch):
    monkeypatch.setattr(GridExecutor, "__call__", lambda *args, **kwargs: 1 / 0)
    assert kernels.try_kernels(trials, CPU) == {} and choice.current() is Kernels.TORCH
    assert "every Triton kernel failed" in choice.describe() and "by zero" in choice.describe()
    kernels.try_kernels(trials, torch.device("meta"))
    assert choice.describe().endswith("Triton-Ascend is not installed")


def launched_after_the_trials(worker):
    return worker.tried, sabotage.launched, choice.summary()


def assert_falls_back_alone(target, spec, fault, title, **options):
    options |= {"worker_cls": "tests.support.sabotage.Worker", "max_num_seqs": 1}
    options |= {"max_num_batched_tokens": 32, "late_env": {sabotage.VARIABLE: fault}}
    with Engine(target, spec, env=TRITON, **options) as engine:
        greedy = engine.generate([PROMPT], max_tokens=COUNT, ignore_eos=True)
        # Top-k of 1 gives the greedy tokens too, through the kernels that sample.
        sampled = engine.generate(
            [PROMPT], max_tokens=COUNT, temperature=1, top_k=1, ignore_eos=True
        )
        engine.run(inside.drain)
        ranks = engine.run(lambda llm: llm.collective_rpc(launched_after_the_trials))
    assert greedy.tokens == sampled.tokens == references.greedy(target, [PROMPT], COUNT)
    assert greedy.drafted > 0
    for tried, launched, summary in ranks:
        assert summary.partition("plain torch operators for ")[2] == title
        assert launched <= tried
        gone = tuple(f".{function}" for function, own in TITLES.items() if own == title)
        assert launched and not any(name.endswith(gone) for name in launched)
    return ranks[0][1]


@pytest.mark.slow
def test_an_engine_tries_every_kernel_that_it_launches_in_its_graphs():
    launched = assert_falls_back_alone(recurrent.tiny(recurrent.DENSE), EVERYTHING, "none none", "")
    assert {name.rpartition(".")[2] for name in launched} >= OURS.keys()


@pytest.mark.slow
@pytest.mark.parametrize("fault", sabotage.FAULTS)
@pytest.mark.parametrize("function", TITLES)
def test_an_engine_serves_without_each_kernel(function, fault):
    target, spec = tiny("small-vocabulary"), tiny_heads.spec("eagle")
    if function.startswith(_DRAFT_MODEL):
        spec = tiny_heads.spec("draft_model")
    elif function in OURS:
        spec |= {key: EVERYTHING[key] for key in EVERYTHING.keys() - {"method"}}
        if "rule" in OURS[function] or "gate" in OURS[function]:
            target, spec = recurrent.tiny(recurrent.DENSE), tiny_heads.spec("mtp")
    assert_falls_back_alone(
        target, spec, f"{function} {fault}", TITLES[function], enforce_eager=True
    )


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["decide numbers 1", "scan_chunks compile 0"])
def test_both_ranks_give_up_a_kernel_that_fails_on_one(fault):
    target, title = recurrent.tiny(recurrent.DENSE), OURS[fault.split()[0]]
    assert_falls_back_alone(target, tiny_heads.spec("mtp"), fault, title, tensor_parallel_size=2)


@pytest.mark.slow
def test_a_server_names_the_kernel_and_the_rank():
    flags = [f"--speculative-config={json.dumps(tiny_heads.spec('ngram'))}", "--enforce-eager"]
    flags += ["--worker-cls=tests.support.sabotage.Worker", "-tp=2", "--max-num-batched-tokens=32"]
    env = TRITON | {sabotage.VARIABLE: "write_drafts numbers 1", "PYTHONPATH": "."}
    with serving(tiny("small-vocabulary"), *flags, **env) as server:
        request = {"prompt": PROMPT, "temperature": 0, "max_tokens": COUNT}
        extra = {"ignore_eos": True, "return_token_ids": True}
        reply = server.client.completions.create(model="m", **request, extra_body=extra)
        (warning,) = (line for line in server.log.splitlines() if "The Triton kernel" in line)
    assert '"n-gram lookup" gave wrong numbers' in warning and "on rank 1." in warning
    wanted = references.greedy(tiny("small-vocabulary"), [PROMPT], COUNT)
    assert [reply.choices[0].token_ids] == wanted
