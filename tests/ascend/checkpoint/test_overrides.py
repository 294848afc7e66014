"""`--hf-overrides` drops nothing that a checkpoint was trained with."""

import pytest

from tests.support import checkpoints, mtp, published, references
from tests.support.guests import guest
from tests.support.prompts import TINY_PROMPTS
from tests.support.published_engines import COUNT, FIXED, largest_error, reply
from tests.support.settings import assert_refused

YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 32768}
OLDER = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 32768}
TARGETS_BASE, HEADS_BASE = 1e6, 1e4
YARN_OVERRIDES = [
    {"rope_parameters": YARN},  # as vllm-ascend's tutorial has it
    {"rope_parameters": YARN | {"rope_theta": TARGETS_BASE}},  # as Qwen's has it
    {"rope_scaling": YARN},
    {"rope_scaling": OLDER},
]


def eagle3(folder):
    config, weights = checkpoints.read(published.head("authors-eagle3"))
    checkpoints.write(folder, config | {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}, weights)
    return FIXED | {"method": "eagle3", "model": str(folder)}


def ropes(llm, model, spec, overrides):
    from vllm import EngineArgs

    options = {"speculative_config": spec, "hf_overrides": overrides, "max_model_len": 1024}
    config = EngineArgs(model, **options).create_engine_config()
    models = [
        config.model_config,
        *([config.speculative_config.draft_model_config] if spec else []),
    ]
    return [each.hf_text_config.rope_parameters for each in models]


def assert_both_keep_their_base(engine, spec):
    for overrides in YARN_OVERRIDES:
        found = engine.run(ropes, published.target("qwen3-moe"), spec, overrides)
        assert [rope["rope_theta"] for rope in found] == [TARGETS_BASE, HEADS_BASE], overrides
        assert all(YARN.items() <= rope.items() for rope in found), overrides


def test_under_yarn_a_target_and_its_head_each_keep_their_own_base(ask, tmp_path):
    assert_both_keep_their_base(ask, eagle3(tmp_path))


@pytest.mark.slow
def test_a_guests_target_and_head_each_keep_their_own_base(tmp_path):
    with guest(None, enforce_eager=True) as engine:
        assert_both_keep_their_base(engine, eagle3(tmp_path))


@pytest.mark.parametrize("name", ["qwen3-moe", "glm-4.5"], ids=["its base", "its partial rotation"])
def test_the_reply_is_that_of_the_checkpoint_with_yarn_in_its_config(tmp_path, name):
    config, weights = checkpoints.read(source := published.target(name))
    (stretched := tmp_path / "stretched").mkdir()
    mtp.save(stretched, config | {"rope_scaling": YARN}, weights, beside=source)
    assert largest_error(source, str(stretched), hf_overrides=YARN_OVERRIDES[0]) < 1e-3
    spec = eagle3(tmp_path) if name == "qwen3-moe" else FIXED | {"method": "mtp"}
    run = reply(source, spec, hf_overrides=YARN_OVERRIDES[0])
    assert run.tokens == references.greedy(str(stretched), TINY_PROMPTS, COUNT) and run.drafted


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        (None, {"rope_type": "default"}),
        ({"factor": 8.0}, {"rope_type": "llama3", "factor": 8.0, "high_freq_factor": 4.0}),
        (YARN, YARN),
    ],
    ids=["no scaling", "another factor", "another scaling"],
)
def test_a_checkpoint_with_a_scaling_of_its_own(ask, given, kept):
    (rope,) = ask.run(ropes, published.target("llama"), None, {"rope_scaling": given})
    assert rope["rope_theta"] == 5e5 and kept.items() <= rope.items()
    assert ("low_freq_factor" in rope) == (rope["rope_type"] == "llama3")


def test_any_other_override_that_would_drop_a_value_is_refused(ask):
    model = published.in_format("compressed-tensors of 2024")
    partial = {"quantization_config": {"quant_method": "compressed-tensors"}}
    assert_refused(ask(model=model, hf_overrides=partial), "would drop", "config_groups", "ignore")
    whole = {"quantization_config": published.record("compressed-tensors")["2024"]}
    assert ask(model=model, hf_overrides=whole)[0] is None
