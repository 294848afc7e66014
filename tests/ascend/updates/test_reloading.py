"""After an update, an engine in rehearsal replies and drafts as a fresh one on the new weights."""

import pytest
import torch

from tests.support import (
    adapters,
    checkpoints,
    inside,
    methods,
    published,
    quantized,
    references,
    steps,
    tiny_heads,
    trainer,
)
from tests.support.checkpoints import tiny
from tests.support.drafting import FEW_GRAPHS, GREEDY, PROMPTS
from tests.support.engines import Engine, EngineError
from tests.support.listed import listing

slow = pytest.mark.slow
SHORT = GREEDY | {"max_tokens": 12}
SMALL = {"max_num_seqs": 2, "enable_sleep_mode": True} | FEW_GRAPHS
MTP = tiny_heads.spec("mtp")
TARGET = "small-vocabulary"


def graphs_of(llm):
    return {id(graph) for graph in inside.runner(llm).cudagraph_manager.graphs.values()}


def assert_as_fresh(engine, wanted):
    run = engine.generate(PROMPTS, **SHORT)
    assert [output.num_cached_tokens for output in run.outputs] == [0, 0]
    assert run.tokens == wanted.tokens
    assert (run.drafts, run.drafted, run.accepted) == (
        wanted.drafts,
        wanted.drafted,
        wanted.accepted,
    )


def check_updates(old, spec, tmp_path, **options):
    """Goes to new weights from files, back in buckets, and to the new ones again across a sleep."""
    new = trainer.trained_further(old, tmp_path / "new")
    options = SMALL | {"trust_remote_code": published.has_own_code(old)} | options
    with Engine(new, spec, **options) as engine:
        on_new = engine.generate(PROMPTS, **SHORT)
    with Engine(old, spec, **options) as engine:
        on_old = engine.generate(PROMPTS, **SHORT)
        assert (on_old.tokens, on_old.drafts) != (on_new.tokens, on_new.drafts)
        engine.run(trainer.reload, new)
        assert_as_fresh(engine, on_new)
        engine.run(trainer.send_in_buckets, new, size=7)  # No step comes between these two.
        engine.run(trainer.send_in_buckets, old)
        assert_as_fresh(engine, on_old)
        engine.run(trainer.hybrid_step, new)
        assert_as_fresh(engine, on_new)
    return on_new


IN_CI = ["deepseek-v3", "qwen3.5"]


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in IN_CI else slow) for n in published.TARGETS]
)
def test_every_family_and_its_mtp_layer(name, tmp_path):
    spec = MTP if name in published.WITH_MTP else tiny_heads.spec("suffix")
    if "granite" in name:  # Its tiny model says one token, whatever the weights.
        options = {"hf_overrides": {"embedding_multiplier": 1, "residual_multiplier": 1}}
        check_updates(published.target(name), spec, tmp_path, **options)
    else:
        check_updates(published.target(name), spec, tmp_path)


@slow
@pytest.mark.parametrize("method", methods.ALL)
def test_every_method(method, tmp_path):
    assert check_updates(tiny_heads.target(method), tiny_heads.spec(method), tmp_path).drafted


def test_a_head_that_was_cut_from_the_targets_follows_it(tmp_path):
    check_updates(tiny(TARGET), listing(tiny_heads.spec("eagle"), tmp_path), tmp_path)


@slow
@pytest.mark.parametrize("name", ["glm-4.5", "deepseek-v3", "qwen3.5"])
def test_an_mtp_layer_with_a_listed_vocabulary(name, tmp_path):
    check_updates(published.target(name), listing(MTP, tmp_path), tmp_path)


@slow
@pytest.mark.parametrize(
    ("name", "spec", "options"),
    [
        ("deepseek-v3", MTP, {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
        ("mimo", MTP, {"pipeline_parallel_size": 2}),
        ("glm-4.5", MTP, {"short_cuts": True, "dtype": "bfloat16"}),
        ("deepseek-v3", MTP, adapters.OPTIONS),
    ],
    ids=str,
)
def test_other_ways_to_run(name, spec, options, tmp_path):
    check_updates(published.target(name), spec, tmp_path, **options)


@slow
def test_the_whole_copies_of_an_unsplit_head_follow_the_target(tmp_path):
    spec = tiny_heads.spec("eagle") | {"draft_tensor_parallel_size": 1}
    check_updates(tiny(TARGET), spec, tmp_path, tensor_parallel_size=2)


def test_an_engine_that_starts_on_random_weights_as_verls_does():
    model = published.target("qwen3.5")
    with Engine(model, MTP, **SMALL) as engine:
        wanted = engine.generate(PROMPTS, **SHORT)
    with Engine(model, MTP, load_format="dummy", **SMALL) as engine:
        graphs = engine.run(graphs_of)
        engine.run(trainer.hybrid_step, model)
        assert_as_fresh(engine, wanted)
        assert engine.run(graphs_of) == graphs
        counts = engine.run(steps.counts_of_steady_steps, steps=4)
    assert all(step.launches["graph"] == 4 and not step.waits for step in counts)


def test_an_old_copy_of_a_shared_embedding_does_not_overwrite_the_targets(tmp_path):
    config, weights = checkpoints.read(published.target("deepseek-v3"))
    layer = f"model.layers.{config['num_hidden_layers']}."
    copies = {f"{layer}embed_tokens.weight": weights["model.embed_tokens.weight"]}
    copies[f"{layer}shared_head.head.weight"] = weights["lm_head.weight"]
    old = published.edited(published.target("deepseek-v3"), tmp_path / "old", add=copies)
    trained = trainer.trained_further(old, tmp_path / "trained")
    new = published.edited(trained, tmp_path / "new", add=copies)
    with Engine(old, MTP, **SMALL) as engine:
        for update in (trainer.reload, trainer.send_in_buckets):
            engine.run(update, new)
            assert engine.generate(PROMPTS, **SHORT).tokens == references.greedy(new, PROMPTS, 12)


def test_a_checkpoint_without_the_mtp_layer_keeps_the_old_one(tmp_path):
    old = published.target("qwen3.5")
    new = trainer.trained_further(old, tmp_path / "new", leave_out="mtp.")
    with Engine(new, MTP | {"model": old}, **SMALL) as engine:
        wanted = engine.generate(PROMPTS, **SHORT)
    with Engine(old, MTP, **SMALL) as engine:
        engine.run(lambda llm: (llm.sleep(level=2), llm.wake_up()))
        engine.run(trainer.reload, new)
        assert_as_fresh(engine, wanted)


@pytest.fixture
def tuned(shared):
    spec = tiny_heads.spec("draft_model") | {"adaptive_length": True, "with_lookup": True}
    engine = shared("tuned", lambda: Engine(tiny(TARGET), spec | {"share_replies": True}, **SMALL))
    engine.run(trainer.reload, tiny(TARGET))
    return engine


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    return trainer.trained_further(tiny(TARGET), tmp_path_factory.mktemp("weights") / "new")


def what_was_learnt(llm):
    tuner = inside.scheduler(llm).planner.tuner
    return tuner.method_acceptance.offers, tuner.records.chances, bool(tuner.costs.fits)


def test_the_tuner_learns_acceptance_afresh_and_keeps_its_costs(tuned, new):
    _, first_guesses, _ = tuned.run(what_was_learnt)
    tuned.run(inside.dictate_steps, [0, 2, 4])
    tuned.generate(PROMPTS, **GREEDY | {"max_tokens": 90})
    offers, chances, knows_costs = tuned.run(what_was_learnt)
    assert offers and chances != first_guesses and knows_costs
    tuned.run(lambda llm: llm.collective_rpc("check_health"))
    assert tuned.run(what_was_learnt) == (offers, chances, True)
    tuned.run(trainer.send_in_buckets, new)
    assert tuned.run(what_was_learnt) == (0, first_guesses, True)


def test_replies_of_the_old_weights_draft_no_more(tuned, new):
    def accepted():
        return tuned.generate(PROMPTS[1:], **GREEDY).accepted

    tuned.run(inside.dictate_steps, [4])
    tuned.run(trainer.reload, new)
    first = accepted()
    assert accepted() > first + 4
    tuned.run(trainer.reload, new)
    assert accepted() == first


def test_a_running_request_goes_on_as_the_new_weights_would(tuned, new):
    def interrupted(llm):
        from vllm import SamplingParams

        engine, so_far = llm.llm_engine, []
        engine.add_request("r", {"prompt_token_ids": PROMPTS[0]}, SamplingParams(**GREEDY))
        while len(so_far) < 6:
            so_far = next((list(each.outputs[0].token_ids) for each in engine.step()), so_far)
        trainer.reload(llm, new)
        while engine.has_unfinished_requests():
            outputs = engine.step()
        return so_far, list(outputs[0].outputs[0].token_ids)

    before, reply = tuned.run(interrupted)
    assert before == references.greedy(tiny(TARGET), PROMPTS[:1], len(before))[0]
    (after,) = references.greedy(new, [PROMPTS[0] + before], len(reply) - len(before))
    assert reply == before + after


def test_a_checkpoint_of_another_model_is_refused_before_anything_changes(tuned, tmp_path):
    short = published.edited(tiny(TARGET), tmp_path / "short", remove=["model.norm.weight"])
    wanted = references.greedy(tiny(TARGET), PROMPTS, 12)
    for folder, words in (
        (short, "lacks the weights model.norm"),
        (tiny("qwen2"), "nothing would read"),
    ):
        with pytest.raises(EngineError, match=words):
            tuned.run(trainer.reload, folder)
        assert tuned.generate(PROMPTS, **SHORT).tokens == wanted


def test_an_update_of_some_layers_leaves_the_others(tuned, new, tmp_path):
    changed = {n: w for n, w in checkpoints.read(new)[1].items() if "layers.1." in n}
    mixed = published.edited(tiny(TARGET), tmp_path / "mixed", add=changed)
    tuned.run(trainer.send_in_buckets, new, only="layers.1.")
    assert tuned.generate(PROMPTS, **SHORT).tokens == references.greedy(mixed, PROMPTS, 12)


def _send_then_fail(llm, folder):
    trainer.send_in_buckets(llm, folder, only="layers.1.")
    with pytest.raises(ValueError, match="no_such"):
        llm.apply_model(lambda model: model.load_weights([("no_such.weight", torch.ones(1))]))


SPOILERS = {
    "only a part of a layer.*qkv_proj": lambda llm, new: trainer.send_in_buckets(
        llm, new, only="q_proj"
    ),
    "has failed": _send_then_fail,
    "level 2 has discarded": lambda llm, new: (llm.sleep(level=2), llm.wake_up()),
}


@pytest.mark.parametrize("words", SPOILERS)
def test_no_step_runs_on_weights_that_are_missing_or_mixed(tuned, new, words):
    tuned.run(SPOILERS[words], new)
    with pytest.raises(EngineError, match=f"{words}.*Reload all the weights"):
        tuned.run(lambda llm: inside.runner(llm)._dummy_run(1))
    tuned.run(trainer.reload, new)
    assert tuned.generate(PROMPTS, **SHORT).tokens == references.greedy(new, PROMPTS, 12)


def test_a_quantized_target_sleeps_but_is_not_reloaded():
    model = quantized.quantized(tiny(TARGET), "ascend-dynamic")
    with Engine(model, **SMALL) as engine:
        wanted = engine.generate(PROMPTS, **SHORT)
        for update in (trainer.reload, trainer.send_in_buckets):
            with pytest.raises(EngineError, match="only weights that are not quantized"):
                engine.run(update, model)
        engine.run(lambda llm: (llm.sleep(level=2), llm.wake_up()))
        assert_as_fresh(engine, wanted)


def test_verls_limit_on_the_vocabulary_holds_in_steps_on_graphs():
    with Engine(tiny(TARGET), tiny_heads.spec("ngram"), **SMALL) as engine:
        assert max(engine.generate(PROMPTS[:1], **GREEDY).tokens[0][1:]) >= 100
        engine.run(lambda llm: llm.collective_rpc(trainer.limit_vocabulary, args=(100,)))
        assert max(engine.generate(PROMPTS[:1], **GREEDY).tokens[0]) < 100
