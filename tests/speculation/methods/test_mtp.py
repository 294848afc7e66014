"""MTP on tiny models of each family, and the trained layer, which the shared tests also try."""

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

from tests.support import (
    checkpoints,
    inside,
    mtp,
    recurrent,
    references,
)
from tests.support.drafting import (
    FEW_GRAPHS,
    GREEDY,
    PROMPTS,
    SPEC,
    assert_right,
    count_reference_drafts,
    note_drafts,
)
from tests.support.engines import Engine, EngineError
from tests.support.methods import K
from tests.support.prompts import EIGHT
from tests.support.published_engines import register_a_streaming_loader
from tests.support.steps import counts_of_steady_steps
from tests.support.two_ranks import on_two_ranks
from vllm_ascend_spec.speculation.methods.mtp.layers import MTP_LAYERS

slow = pytest.mark.slow
MIMO, GLM = mtp.TINY


def test_every_family_with_a_layer_has_a_tiny_checkpoint():
    assert {*mtp.TINY, *mtp.LATENT, *recurrent.ARCHITECTURES} == MTP_LAYERS.keys()


def test_the_reference_drafts_as_transformers_own_layer_does():
    target = AutoModelForCausalLM.from_pretrained(mtp.tiny_glm(), dtype=torch.float32)
    target._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2\."]  # how it finds the layer
    theirs, text = MtpModel.from_pretrained(target), torch.tensor([PROMPTS[0][:40]])
    embeddings = target.model.embed_tokens(text[:, 1:]).index_fill(1, torch.tensor(0), 0)
    states, places = target.model(text[:, :-1]).last_hidden_state, torch.arange(1, 40)[None]
    following = theirs.forward_layer(0, states, places, None, inputs_embeds=embeddings)
    wanted = target.lm_head(following[0]).argmax(dim=1).tolist()
    found = [references.drafts(SPEC, PROMPTS[0][:40], n, mtp.tiny_glm())[0] for n in range(2, 41)]
    assert found == wanted and len(set(wanted)) > 4


@pytest.mark.parametrize("method", ["mtp"], indirect=True)
def test_the_trained_layer_gives_1_3_tokens_a_step_on_new_prompts(engine):
    run = engine.generate(EIGHT[:6], max_tokens=48)
    print(f"mtp: {run.tokens_a_step:.2f} tokens a step")
    assert run.tokens_a_step >= 1.3


def borrowed(llm):
    """Whether the layer's embedding and its output layer are the target's own."""
    runner = inside.runner(llm)
    target, layer = runner.model, runner.speculator.model
    return layer.model.embed_tokens is target.model.embed_tokens, layer.lm_head is target.lm_head


@pytest.fixture(scope="module", params=[pytest.param(MIMO, marks=slow), GLM])
def served(request):
    target = mtp.TINY[request.param]()
    with Engine(target, SPEC, max_num_seqs=2, **FEW_GRAPHS) as engine:
        yield target, engine


@pytest.mark.parametrize("budget", [33, None])
def test_drafts_are_the_references_under_chunked_prefill(served, budget):
    target, engine = served
    engine.run(inside.forget_prefixes)
    engine.run(inside.set_token_budget, budget)
    try:
        run = engine.generate(PROMPTS, **GREEDY)
    finally:
        engine.run(inside.set_token_budget)
    assert_right(target, run)
    assert run.accepted


def test_drafts_are_the_references_after_a_prefix_hit(served):
    target, engine = served
    engine.generate(PROMPTS[:1], max_tokens=1)
    # A block's last entry holds the token after it, so the second of these must not hit.
    prompts = [PROMPTS[0][:129] + [5] * 4, PROMPTS[0][:128] + [5] * 5]
    run = engine.generate(prompts, **GREEDY)
    assert [output.num_cached_tokens for output in run.outputs] == [128, 0]
    assert_right(target, run, prompts)


def test_drafts_are_the_references_after_preemption(served):
    target, engine = served
    prompts = [PROMPTS[0][:118], PROMPTS[0][30:147]]
    run = engine.run(inside.generate_in_few_blocks, 2, prompts, [GREEDY] * 2)
    assert run.counters["num_preemptions"] > 0
    assert_right(target, run, prompts)


def test_a_steady_step_is_four_graphs_few_launches_and_no_wait(served):
    counts = served[1].run(counts_of_steady_steps)
    assert not any(step.waits for step in counts)
    assert {step.launches["graph"] for step in counts} == {4}
    assert max(step.launches.total() for step in counts) <= 20


def test_the_layer_holds_no_second_embedding_or_output_layer(served):
    assert served[1].run(borrowed) == (True, True)


@slow
@pytest.mark.parametrize("differ", [True, False])
def test_a_layers_own_embedding_and_output_layer_are_kept_if_they_differ(tmp_path, differ):
    config, weights = checkpoints.read(mtp.tiny_glm())
    names = {"embed_tokens": "model.embed_tokens", "shared_head.head": "lm_head"}
    for own, targets in names.items():
        weights[f"model.layers.2.{own}.weight"] = weights[f"{targets}.weight"].roll(int(differ), 0)
    mtp.save(tmp_path, config, weights, beside=mtp.tiny_glm())
    with Engine(str(tmp_path), SPEC, enforce_eager=True) as engine:
        assert engine.run(borrowed) == (not differ, not differ)
        assert_right(str(tmp_path), engine.generate(PROMPTS, **GREEDY))


@slow
def test_a_checkpoint_as_it_is_published_with_a_tutorials_settings(tmp_path):
    spec = {"num_speculative_tokens": 3, "method": "deepseek_mtp", "enforce_eager": True}
    folder = mtp.as_published(mtp.tiny_mimo(), tmp_path)
    with Engine(folder, spec, trust_remote_code=True, revision="v1", **FEW_GRAPHS) as engine:
        engine.run(inside.dictate_steps, [3])
        assert_right(mtp.tiny_mimo(), engine.generate(PROMPTS, **GREEDY))
        assert (
            engine.run(lambda llm: inside.runner(llm).speculator.draft_model_config.revision)
            == "v1"
        )


@slow
def test_the_layer_may_be_in_a_folder_of_its_own(tmp_path):
    config, weights = checkpoints.read(mtp.tiny_mimo())
    torch.manual_seed(1)
    checkpoints.write(tmp_path, config, mtp.random_layer(config, weights))
    spec = SPEC | {"model": str(tmp_path)}
    with Engine(mtp.tiny_mimo(), spec, enforce_eager=True) as engine:
        assert_right(mtp.tiny_mimo(), engine.generate(PROMPTS, **GREEDY), spec=spec)


@slow
def test_a_lost_layer_is_refused_also_when_the_weights_are_streamed():
    options = {"load_format": "stream", "before_start": register_a_streaming_loader}
    with pytest.raises(EngineError, match="has no MTP weights"):
        Engine(checkpoints.tiny("mimo"), SPEC, enforce_eager=True, **options).close()


@slow
def test_drafts_end_at_the_settings_context_and_the_reply_does_not():
    with Engine(mtp.tiny_mimo(), SPEC | {"max_model_len": 16}, enforce_eager=True) as engine:
        run = engine.generate(PROMPTS[1:], **GREEDY)
    assert_right(mtp.tiny_mimo(), run, PROMPTS[1:])
    assert 16 - K <= max(run.drafts[0]) <= 16


@slow
@pytest.mark.parametrize(
    ("family", "size", "splits_experts"),
    [(MIMO, 1, False), (MIMO, 2, False), (GLM, 2, False), (GLM, 2, True)],
)
def test_two_ranks_give_the_references_drafts(family, size, splits_experts):
    target, spec = mtp.TINY[family](), SPEC | {"draft_tensor_parallel_size": size}
    options = FEW_GRAPHS | {"enable_expert_parallel": splits_experts}
    run, drafts, collectives = on_two_ranks(target, spec, PROMPTS, **options)
    run.drafts = [drafts, {}]
    assert count_reference_drafts(spec, target, run) >= 4 * K and (collectives == 0) == (size == 1)


def with_experts_in_both_layers(folder):
    """vLLM cannot build a stage of GLM that has none."""
    config, weights = checkpoints.read(mtp.tiny_glm())
    kept = {n: w for n, w in weights.items() if ".0.mlp." not in n}
    copied = {n.replace(".1.mlp.", ".0.mlp."): w for n, w in weights.items() if ".1.mlp." in n}
    mtp.save(folder, config | {"first_k_dense_replace": 0}, kept | copied, beside=mtp.tiny_glm())
    return str(folder)


@slow
@pytest.mark.parametrize("family", mtp.TINY)
def test_on_the_last_of_two_pipeline_stages(family, tmp_path):
    target = with_experts_in_both_layers(tmp_path) if family == GLM else mtp.tiny_mimo()
    with Engine(target, SPEC, pipeline_parallel_size=2, max_num_seqs=2, **FEW_GRAPHS) as engine:
        engine.run(lambda llm: llm.collective_rpc(note_drafts))
        run = engine.generate(PROMPTS, **GREEDY)
        _, last = engine.run(lambda llm: llm.collective_rpc(lambda worker: dict(worker.drafts)))
    run.drafts = [last["0"], last["1"]]
    assert_right(target, run)
