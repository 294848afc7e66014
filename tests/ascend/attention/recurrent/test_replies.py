"""Qwen3.5 and Qwen3-Next give transformers' tokens, and MTP gives its reference's drafts."""

from functools import partial

import pytest
import torch

from tests.support import (
    checkpoints,
    inside,
    mtp,
    quantized,
    recurrent,
    references,
    tiny_heads,
    vendor_operators,
)
from tests.support.drafting import FEW_GRAPHS, count_reference_drafts
from tests.support.engines import Engine
from tests.support.fake_quantization import assert_fake_quantized
from tests.support.recurrent import DENSE, MOE, NEXT, tiny
from tests.support.recurrent_engines import MTP, OPTIONS, PROMPTS, SPECS, memories, poison
from tests.support.steps import counts_of_steady_steps
from tests.support.two_ranks import on_two_ranks
from vllm_ascend_spec.ascend.families import FAMILIES

slow = partial(pytest.param, marks=pytest.mark.slow)
COUNT = 24
GREEDY = {"temperature": 0, "max_tokens": COUNT, "ignore_eos": True}


def assert_right(target, spec, run, prompts=PROMPTS):
    assert run.tokens == references.greedy(target, prompts, COUNT)
    if spec:
        assert count_reference_drafts(spec, target, run) >= 8
        assert 0 < run.accepted < run.drafted


@pytest.fixture(
    scope="module",
    params=[
        (DENSE, "suffix"),
        (MOE, "mtp"),
        *map(slow, [(DENSE, "plain"), (NEXT, "mtp")]),
        *map(slow, [(DENSE, "mtp"), (NEXT, "suffix")]),
        *map(slow, [("Qwen3_5ForCausalLM", "mtp"), ("Qwen3_5MoeForCausalLM", "mtp")]),
    ],
    ids="-".join,
)
def served(request):
    target, spec = tiny(request.param[0]), SPECS[request.param[1]]
    with Engine(target, spec, **OPTIONS) as engine:
        engine.run(inside.use_corpus, False)
        engine.run(poison)
        yield target, spec, engine


@pytest.mark.parametrize("budget", [None, 33, 7])
def test_under_chunked_prefill_and_in_a_graph_that_pads_three_requests_to_four(served, budget):
    target, spec, engine = served
    engine.run(inside.forget_prefixes)
    engine.run(inside.set_token_budget, budget)
    try:
        run, graphs = engine.run(inside.generate_noting_graphs, PROMPTS, GREEDY)
    finally:
        engine.run(inside.set_token_budget)
    assert_right(target, spec, run)
    assert {requests for requests, _ in graphs} == {4}


def test_replies_and_drafts_survive_preemption(served):
    target, spec, engine = served
    prompts = [PROMPTS[0][:118], PROMPTS[0][30:147]]
    run = engine.run(inside.generate_in_few_blocks, 2, prompts, [GREEDY] * 2)
    assert run.counters["num_preemptions"] > 0
    assert run.tokens == references.greedy(target, prompts, COUNT)
    assert not spec or count_reference_drafts(spec, target, run) >= 8


def test_in_slots_that_others_have_left_and_from_the_state_of_their_prefix(served):
    target, spec, engine = served
    engine.run(inside.forget_prefixes)
    prompts = [*PROMPTS * 3, [5]]
    run = engine.generate(prompts, **GREEDY)
    assert_right(target, spec, run, prompts)
    assert [output.num_cached_tokens for output in run.outputs[::6]] == [0, 128]


def test_a_steady_step_has_no_wait_and_one_more_launch_than_without_a_state(served):
    _, spec, engine = served
    counts = engine.run(counts_of_steady_steps)
    assert not any(step.waits for step in counts)
    assert min(step.launches.total() for step in counts) == (12 if spec else 9)


@pytest.mark.parametrize("short_cuts", [True, slow(False)])
def test_any_sequence_of_lengths_up_to_the_largest(short_cuts):
    spec = {"method": "suffix", "num_speculative_tokens": 15, "share_replies": True}
    prompts = PROMPTS[1:]
    wanted = references.greedy(tiny(DENSE), prompts, 100)
    with Engine(tiny(DENSE), spec, short_cuts=short_cuts, max_num_seqs=2) as engine:
        engine.run(inside.dictate_steps, [15, 1, 0, 15, 0, 0, 7, 2])
        engine.generate(prompts, max_tokens=60, ignore_eos=True)  # for the corpus
        run = engine.generate(prompts, max_tokens=100, ignore_eos=True)
        alone = engine.generate(prompts[:1], max_tokens=100, ignore_eos=True)
    assert run.tokens == wanted and alone.tokens == wanted[:1]
    assert run.accepted_by_position[14] and run.accepted < run.drafted


def test_on_the_cpu_16_bit_logprobs_do_not_depend_on_the_drafts():
    options = {"dtype": "bfloat16", "short_cuts": True, "max_num_seqs": 1}
    with Engine(tiny(DENSE), {"method": "mtp", "num_speculative_tokens": 5}, **options) as engine:
        runs = []
        for lengths in ([0], [5, 1, 0, 3]):
            engine.run(inside.dictate_steps, lengths)
            runs.append(engine.generate(PROMPTS[:1], max_tokens=200, ignore_eos=True, logprobs=1))
    plain, drafted = (run.outputs[0].outputs[0].logprobs for run in runs)
    assert plain == drafted and runs[1].accepted and not runs[0].drafted


@pytest.mark.slow
def test_acceptance_does_not_fall_over_a_thousand_tokens():
    target, spec = recurrent.trained(), MTP | {"num_speculative_tokens": 2}
    prompts = [[9, 8, 7 + n] for n in range(4)]
    with Engine(target, spec, max_model_len=1100, **OPTIONS) as engine:
        run = engine.generate(prompts, max_tokens=1000, ignore_eos=True)
    assert run.tokens == references.greedy(target, prompts, 1000)
    hits = [[], []]
    for prompt, reply, drafts in zip(prompts, run.tokens, run.drafts, strict=True):
        for length, found in drafts.items():
            if length < 1000:
                hits[length // 500].append(found[0] == reply[length - len(prompt)])
    run.drafts = [dict(list(drafts.items())[::40]) for drafts in run.drafts]
    assert count_reference_drafts(spec, target, run) > 100
    first, second = (sum(each) / len(each) for each in hits)
    print(f"first drafts accepted: {first:.2f}, then {second:.2f}")
    assert second >= 0.8 * first > 0.1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "size", "splits_experts"),
    [(DENSE, 2, False), (DENSE, 1, False), (MOE, 2, True), (NEXT, 2, False)],
)
def test_two_ranks_give_the_references_tokens_and_drafts(family, size, splits_experts):
    options = FEW_GRAPHS | {"enable_expert_parallel": splits_experts}
    spec = MTP | {"draft_tensor_parallel_size": size}
    run, drafts, _ = on_two_ranks(tiny(family), spec, PROMPTS[:2], **options)  # checks the tokens
    run.drafts = [drafts, {}]
    assert count_reference_drafts(MTP, tiny(family), run) >= 16


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "method", "parallel"),
    [
        *((each, method, "tensor") for each in (DENSE, MOE) for method in ("plain", "suffix")),
        (DENSE, "mtp", "pipeline"),
    ],
)
def test_on_two_processes_with_the_other_methods_and_as_a_pipeline(family, method, parallel):
    options = OPTIONS | {f"{parallel}_parallel_size": 2}
    with Engine(tiny(family), SPECS[method], **options) as engine:
        run = engine.generate(PROMPTS, **GREEDY)
    assert run.tokens == references.greedy(tiny(family), PROMPTS, COUNT)
    assert method == "plain" or 0 < run.accepted < run.drafted


@pytest.mark.slow
def test_a_draft_model_with_no_state_drafts_for_one():
    with Engine(tiny(DENSE), tiny_heads.spec("draft_model"), **OPTIONS) as engine:
        run = engine.generate(PROMPTS, **GREEDY)
    assert run.tokens == references.greedy(tiny(DENSE), PROMPTS, COUNT) and run.drafted > 50


@pytest.mark.slow
@pytest.mark.parametrize("method", ["dflash", "eagle3"])
def test_a_head_reads_the_states_of_recurrent_layers(method):
    spec = tiny_heads.spec(method)
    with Engine(tiny(DENSE), spec, **OPTIONS) as engine:
        run = engine.generate(PROMPTS, **GREEDY)
    assert run.tokens == references.greedy(tiny(DENSE), PROMPTS, COUNT) and run.drafted > 50
    assert method != "dflash" or count_reference_drafts(spec, tiny(DENSE), run) > 50


def tied(config, weights):
    """As the small models are."""
    config["tie_word_embeddings"] = config["text_config"]["tie_word_embeddings"] = True
    del weights["lm_head.weight"]


def in_older_keys(config, weights):
    """As Qwen3-Next was published."""
    rope, _ = config.pop("rope_parameters"), config.pop("layer_types")
    config |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor")}
    config |= {"rope_scaling": None, "full_attention_interval": 2}


@pytest.mark.slow
@pytest.mark.parametrize(("family", "change"), [(DENSE, tied), (NEXT, in_older_keys)])
def test_other_forms_of_checkpoint(family, change, tmp_path):
    change(*(saved := checkpoints.read(tiny(family))))
    mtp.save(folder := str(tmp_path), *saved, beside=tiny(family))
    with Engine(folder, MTP, enforce_eager=True) as engine:
        run = engine.generate(PROMPTS[1:], **GREEDY)
    assert run.tokens == references.greedy(folder, PROMPTS[1:], COUNT)
    assert count_reference_drafts(MTP, folder, run) >= 8


@pytest.mark.slow
def test_tritons_kernel_serves_in_graphs():
    options = {"env": {"ASCEND_SPEC_KERNELS": "triton"}, "max_num_seqs": 1}
    options["max_num_batched_tokens"] = 16
    with Engine(tiny(DENSE), MTP, **options) as engine:
        run = engine.generate(PROMPTS[1:2], max_tokens=8, ignore_eos=True)
    assert run.tokens == references.greedy(tiny(DENSE), PROMPTS[1:2], 8) and run.drafted


def test_a_bfloat16_engine_runs_through_the_vendors_schemas():
    start, prompt = vendor_operators.serve_through_the_schemas, PROMPTS[2]
    with Engine(tiny(DENSE), MTP, dtype="bfloat16", before_start=start, max_num_seqs=1) as engine:
        (reply,) = engine.generate([prompt], **GREEDY).tokens
        called = engine.run(lambda llm: set(vendor_operators.calls))
        assert engine.run(lambda llm: {m.states.dtype for m in memories(llm)}) == {torch.float32}
    assert {"npu_rms_norm", "npu_add_rms_norm", "npu_swiglu", "npu_mrope"} <= called
    rows = references.log_probabilities(tiny(DENSE), prompt + reply)[-COUNT - 1 : -1]
    assert (rows.amax(dim=1) - rows[range(COUNT), reply]).max() < 0.3  # 16-bit rounding


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        (DENSE, "ascend-static"),
        slow(DENSE, "compressed-dynamic"),
        slow(MOE, "ascend-dynamic"),
        slow(NEXT, "ascend-dynamic"),
        slow(NEXT, "compressed-static"),
    ],
)
def test_w8a8_computes_as_under_fake_quantization(family, layout):
    options = {"before_start": quantized.record_rounding, "enforce_eager": True}
    with Engine(
        quantized.quantized(tiny(family), layout), MTP, max_num_seqs=2, **options
    ) as engine:
        run = assert_fake_quantized(engine, tiny(family), layout, PROMPTS[1:])
    text = PROMPTS[1] + run.tokens[0]
    alike = [
        d[0] == references.drafts(MTP, text, n, tiny(family))[0] for n, d in run.drafts[0].items()
    ]
    assert sum(alike) > 0.6 * len(alike)  # as the layer of floats drafts, but for rounding


def test_each_architecture_has_a_checkpoint():
    assert {name for name, each in FAMILIES.items() if each.recurrent} == {*recurrent.ARCHITECTURES}
