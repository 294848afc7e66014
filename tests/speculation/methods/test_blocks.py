"""DFlash and DSpark with untrained heads. The shared tests, when slow, try trained ones."""

import pytest

from tests.support import blocks, checkpoints, counting, inside, mtp, rotated, steps, tiny_heads
from tests.support.checkpoints import tiny
from tests.support.drafting import (
    FEW_GRAPHS,
    GREEDY,
    PROMPTS,
    assert_right,
    count_reference_drafts,
    note_drafts,
    spec_of,
)
from tests.support.engines import Engine
from tests.support.guests import guest
from tests.support.listed import assert_reference_drafts, listing
from tests.support.methods import K
from tests.support.steps import counts_of_steady_steps
from tests.support.two_ranks import on_two_ranks

slow = pytest.mark.slow
EAGER = {"enforce_eager": True}


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(("dflash", FEW_GRAPHS), id="dflash-graphs"),
        pytest.param(("dspark", FEW_GRAPHS), id="dspark-graphs"),
        pytest.param(("dflash", EAGER), id="dflash-eager", marks=slow),
        pytest.param(("dspark", EAGER), id="dspark-eager", marks=slow),
    ],
)
def served(request):
    method, options = request.param
    spec = tiny_heads.spec(method)
    with Engine(tiny(blocks.TARGET), spec, max_num_seqs=2, **options) as engine:
        engine.spec, engine.has_graphs = spec, options is not EAGER
        yield engine


def assert_references(spec, run, prompts=PROMPTS):
    assert_right(tiny(blocks.TARGET), run, prompts, spec)
    assert len({tuple(each) for drafts in run.drafts for each in drafts.values()}) > 8


@pytest.mark.parametrize("budget", [33, pytest.param(None, marks=slow)])
def test_drafts_are_the_references_under_chunked_prefill(served, budget):
    served.run(inside.forget_prefixes)
    served.run(inside.set_token_budget, budget)
    try:
        run = served.generate(PROMPTS, **GREEDY)
    finally:
        served.run(inside.set_token_budget)
    assert_references(served.spec, run)


def test_drafts_are_the_references_after_a_prefix_hit(served):
    # Its block of masks ends in the next block of the cache, and is no part of the prefix.
    served.run(inside.forget_prefixes)
    served.generate([PROMPTS[0][:126]], max_tokens=1)
    served.generate([PROMPTS[0][:130]], max_tokens=1)
    prompts = [PROMPTS[0][:128] + [5] * 5]
    run = served.generate(prompts, **GREEDY)
    assert run.outputs[0].num_cached_tokens == 128
    assert_references(served.spec, run, prompts)


def test_drafts_are_the_references_after_preemption(served):
    prompts = [PROMPTS[0][:112], PROMPTS[0][30:141]]
    run = served.run(inside.generate_in_few_blocks, 2, prompts, [GREEDY] * 2)
    assert run.counters["num_preemptions"] > 0
    assert_references(served.spec, run, prompts)


def test_a_steady_step_never_waits_and_on_graphs_is_four_of_them(served):
    counts = served.run(counts_of_steady_steps)
    assert not any(step.waits for step in counts)
    assert {step.launches["graph"] for step in counts} == {4 * served.has_graphs}
    assert max(step.launches.total() for step in counts) <= 20 or not served.has_graphs


def with_causal_blocks(llm, prompts, params):
    """Of an engine with no graphs."""
    layers = [each.self_attn.attn.impl for each in inside.runner(llm).speculator.model.model.layers]
    own = [layer.causal for layer in layers]
    for layer in layers:
        layer.causal = True
    try:
        return inside.generate(llm, prompts, [params] * len(prompts))
    finally:
        for layer, causal in zip(layers, own, strict=True):
            layer.causal = causal


@slow
def test_acceptance_falls_when_the_block_is_made_causal():
    spec = {"model": counting.dspark(), "num_speculative_tokens": 3, "adaptive_length": False}
    params = GREEDY | {"max_tokens": 13}
    with Engine(counting.target(), spec, skip_tokenizer_init=True, **EAGER) as engine:
        whole = engine.generate([[9, 5]], **params)
        causal = engine.run(with_causal_blocks, [[9, 5]], params)
    assert whole.tokens == causal.tokens == [counting.reply(5, 13)]
    assert whole.accepted == whole.drafted == 9 and causal.accepted == 0 < causal.drafted


@slow
@pytest.mark.parametrize("layout", sorted({*blocks.LAYOUTS} - {"z-lab dflash", "DeepSpec dspark"}))
def test_each_published_layout_drafts_as_its_publisher_means(layout):
    spec = spec_of(layout, num_speculative_tokens=7)
    given = {"model": spec["model"], "adaptive_length": False}
    with Engine(tiny(blocks.TARGET), given, max_num_seqs=2, **FEW_GRAPHS) as engine:
        run = engine.generate(PROMPTS, **GREEDY)
    assert_references(spec, run)
    assert {len(each) for drafts in run.drafts for each in drafts.values()} == {7}


def sample_beside_padding(llm):
    """The slot of a lone request, and the slots whose draft logits were written."""
    speculator, slots = inside.runner(llm).speculator, inside.runner(llm).req_states
    speculator.draft_logits.values.fill_(7)
    name = steps.add_request(llm, 11, temperature=1)
    for _ in range(6):
        llm.llm_engine.step()
        llm.collective_rpc("execute_dummy_batch")
    (own,) = slots.req_id_to_index.values()
    steps.end(llm, [name])
    return own, (speculator.draft_logits.values != 7).flatten(1).any(dim=1).nonzero()[:, 0].tolist()


@slow
@pytest.mark.parametrize("layout", ["z-lab dflash", "DeepSpec padded dspark", "speculators dspark"])
def test_sampled_drafts_keep_their_logits_from_padding_and_dummy_runs(layout):
    spec = spec_of(layout, draft_sample_method="probabilistic")
    graphs = {"decode_cudagraph_capture_request_sizes": [4]}
    with Engine(tiny(blocks.TARGET), spec, max_num_seqs=4, compilation_config=graphs) as engine:
        own, written = engine.run(sample_beside_padding)
        assert written == [own] != [0]
        assert_references(spec, engine.generate(PROMPTS, **GREEDY))
        assert engine.generate(PROMPTS, temperature=2, max_tokens=24, ignore_eos=True).accepted


@slow
@pytest.mark.parametrize(("method", "way"), [("dflash", "greedy"), ("dspark", "probabilistic")])
def test_a_lookup_beside_a_head_leaves_its_block_as_wide_as_it_was(method, way):
    spec = tiny_heads.spec(method) | {"draft_sample_method": way}
    both, target = spec | {"with_lookup": True}, tiny(blocks.TARGET)
    with Engine(target, both, max_num_seqs=2, **FEW_GRAPHS) as engine:
        run = engine.generate(PROMPTS, **GREEDY)
        looped = engine.generate([[3, 4] * 9], **GREEDY, allowed_token_ids=[3])
    assert max(map(len, looped.drafts[0].values())) == 15 and looped.accepted > 10
    # Nothing repeats in these, so every draft is the head's.
    assert_references(spec, run)


def drafters_first_keys_in_each_step(llm):
    runner, scheduler, seen = inside.runner(llm), inside.scheduler(llm), []
    name = steps.add_request(llm, 110, temperature=0)
    llm.llm_engine.step()
    (request,) = scheduler.running
    ((block,),) = scheduler.kv_cache_manager.get_block_ids(request.request_id)
    layer = runner.kv_caches_by_layer[min(runner.speculator.draft_attn_layer_names)]
    while llm.llm_engine.has_unfinished_requests():
        seen.append(layer[block, 0, :16].clone())
        llm.llm_engine.step()
    steps.end(llm, [name])
    return seen


def test_rows_past_the_end_of_the_context_overwrite_no_earlier_key():
    spec = spec_of("z-lab dflash", num_speculative_tokens=7)
    with Engine(tiny(blocks.TARGET), spec, max_model_len=128, **EAGER) as engine:
        first, *later = engine.run(drafters_first_keys_in_each_step)
    assert first.any() and len(later) > 10 and all(keys.equal(first) for keys in later)


@slow
def test_blocks_that_fill_the_token_budget_and_reach_the_end_of_the_context():
    options = {"max_num_seqs": 8, "max_num_batched_tokens": 24, "max_model_len": 128}
    options["compilation_config"] = {"decode_cudagraph_capture_request_sizes": [8]}
    spec = spec_of("z-lab dflash", num_speculative_tokens=7)
    prompts = [PROMPTS[0][start : start + 9] for start in range(4)] + [PROMPTS[0][:104]]
    with Engine(tiny(blocks.TARGET), spec, **options) as engine:
        run = engine.generate(prompts, **GREEDY)
    run.drafts[-1] = {length: each for length, each in run.drafts[-1].items() if length <= 120}
    assert_references(spec, run, prompts)


@slow
def test_drafts_end_at_the_settings_context_and_the_reply_does_not():
    spec = spec_of("DeepSpec dspark", max_model_len=16)
    with Engine(tiny(blocks.TARGET), spec, **EAGER) as engine:
        run = engine.generate(PROMPTS[1:], **GREEDY)
    assert 16 - K <= max(run.drafts[0]) <= 16
    run.drafts[0] = {length: each for length, each in run.drafts[0].items() if length + K <= 16}
    assert_right(tiny(blocks.TARGET), run, PROMPTS[1:], spec)


@slow
def test_a_head_has_no_window_just_because_its_target_has(tmp_path):
    config, weights = checkpoints.read(tiny(blocks.TARGET))
    config |= {"architectures": ["MistralForCausalLM"], "model_type": "mistral"}
    mtp.save(tmp_path, config | {"sliding_window": 20}, weights, beside=tiny(blocks.TARGET))
    spec = tiny_heads.spec("dflash")
    with Engine(str(tmp_path), spec, **EAGER) as engine:
        assert_right(str(tmp_path), engine.generate(PROMPTS, **GREEDY), spec=spec)


@slow
@pytest.mark.parametrize(
    ("layout", "way"),
    [
        ("z-lab dflash", "greedy"),
        ("DeepSpec dspark", "greedy"),
        ("speculators dspark", "probabilistic"),
    ],
)
def test_a_head_drafts_from_a_listed_vocabulary(layout, way, tmp_path):
    spec = listing(spec_of(layout, draft_sample_method=way), tmp_path)
    with Engine(tiny(blocks.TARGET), spec, max_num_seqs=2, **FEW_GRAPHS) as engine:
        run = engine.generate(PROMPTS, **GREEDY)
    assert_reference_drafts(spec, tiny(blocks.TARGET), PROMPTS[1] + run.tokens[1], run.drafts[1])


@slow
@pytest.mark.parametrize("layout", ["DeepSpec dflash", "DeepSpec dspark"])
def test_a_rotated_target_gets_the_drafts_of_the_unrotated_one(layout):
    spec = spec_of(layout)
    with Engine(rotated.rotated(tiny(blocks.TARGET), floats="."), spec, **EAGER) as engine:
        assert_references(spec, engine.generate(PROMPTS, **GREEDY))


@slow
@pytest.mark.parametrize(("method", "size"), [("dflash", 1), ("dspark", 2)])
def test_two_ranks_give_the_references_drafts(method, size):
    target, spec = tiny(blocks.TARGET), tiny_heads.spec(method)
    spec |= {"draft_tensor_parallel_size": size}
    run, drafts, collectives = on_two_ranks(target, spec, PROMPTS, **FEW_GRAPHS)
    run.drafts = [drafts, {}]
    assert count_reference_drafts(spec, target, run) >= 4 * K and (collectives == 0) == (size == 1)


@slow
@pytest.mark.parametrize("method", ["dflash", "dspark", "eagle3"])  # each reads both stages' layers
def test_on_the_last_of_two_pipeline_stages(method):
    spec, options = tiny_heads.spec(method), {"pipeline_parallel_size": 2, "max_num_seqs": 2}
    with Engine(tiny(blocks.TARGET), spec, **options, **FEW_GRAPHS) as engine:
        engine.run(lambda llm: llm.collective_rpc(note_drafts))
        run = engine.generate(PROMPTS, **GREEDY)
        _, last = engine.run(lambda llm: llm.collective_rpc(lambda worker: dict(worker.drafts)))
    run.drafts = [last["0"], last["1"]]
    assert_references(spec, run)


@slow
def test_with_vllms_own_kernels_and_graphs():
    spec, env = tiny_heads.spec("dspark"), {"ASCEND_SPEC_KERNELS": "reference"}
    with Engine(tiny(blocks.TARGET), spec, env=env, max_num_seqs=2, **FEW_GRAPHS) as engine:
        assert_references(spec, engine.generate(PROMPTS[1:], **GREEDY), PROMPTS[1:])


def as_a_guest(llm, target, spec):
    from vllm import EngineArgs

    config = EngineArgs(target, speculative_config=spec).create_engine_config()
    head = config.speculative_config.draft_model_config
    chosen = config.speculative_config.speculator_config.speculator_class
    classes = chosen, head.registry.models[head.architecture].module_name
    return [each.partition(".")[0] for each in classes]


@slow
def test_a_guest_leaves_a_head_to_its_platform_even_with_a_shorter_context():
    with guest(tiny_heads.spec("ngram"), **EAGER) as engine:
        for method in ("dflash", "dspark"):
            spec = tiny_heads.spec(method) | {"max_model_len": 512}
            assert engine.run(as_a_guest, tiny(blocks.TARGET), spec) == ["vllm", "vllm"]
