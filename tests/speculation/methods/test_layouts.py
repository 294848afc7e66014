"""Heads as they are published. A wrong load changes no reply, so these tests look at acceptance."""

import json

import pytest
import torch

from tests.support import checkpoints, counting
from tests.support.checkpoints import tiny
from tests.support.counting import CONFIG, EYE, SIZE, eagle, eagle3
from tests.support.engines import Engine

LAYERS = "eagle_aux_hidden_state_layer_ids"
FIXED = {"num_speculative_tokens": 3, "adaptive_length": False}
MAPS = {"d2t": torch.zeros(SIZE, dtype=torch.int64), "t2d": torch.ones(SIZE, dtype=torch.bool)}
QK_NORMS = {f"midlayer.self_attn.{name}_norm.weight": torch.ones(32) for name in "qk"}


def family(name):
    return {"model_type": name.lower(), "architectures": [f"{name}ForCausalLM"], "head_dim": 32}


def nested(layers):
    return {"architectures": ["LlamaForCausalLMEagle3"], "eagle_config": {LAYERS: layers}}


# Name -> the config beside Llama's, the weights, and the method that the user gives.
HEADS = {
    "nested layers, counted from 0": (nested([0, 2, 4]), eagle3([1, 3, 5]), "eagle3"),
    "four nested layers, up to the last": (nested([1, 2, 4, 6]), eagle3([1, 2, 4, 6]), None),
    "four layers, as method eagle": ({LAYERS: [1, 2, 3, 5]}, eagle3([1, 2, 3, 5]), "eagle"),
    "the whole vocabulary with its maps, and fc.bias": (
        {LAYERS: [1, 3, 5], "draft_vocab_size": SIZE},
        eagle3([1, 3, 5], fc_bias=True) | MAPS,
        None,
    ),
    "eagle3 for Qwen2": (family("Qwen2") | {LAYERS: [2, 4]}, eagle3([2, 4], True), None),
    "eagle3 for Qwen3": (
        family("Qwen3") | {LAYERS: [2, 4]},
        eagle3([2, 4]) | QK_NORMS | MAPS,
        None,
    ),
    "fc.bias by default, and no method": ({}, eagle(fc_bias=True), None),
    "fc.bias as declared": ({"bias": True}, eagle(fc_bias=True), "eagle"),
    "eagle for Qwen2": (family("Qwen2"), eagle(value_bias=True), "eagle"),
    "eagle for Mistral, with its own output layer": (
        family("Mistral"),
        eagle() | {"lm_head.weight": 2 * EYE},
        "eagle",
    ),
}


def drafts_accepted(spec, target=None):
    options = {"enforce_eager": True, "skip_tokenizer_init": True}
    with Engine(target or counting.target(), spec, **options) as engine:
        run = engine.generate([[9, 5]], max_tokens=13, ignore_eos=True)
    assert run.tokens == [counting.reply(5, 13)] and run.drafted >= 9
    return run.accepted


@pytest.mark.parametrize("name", HEADS)
def test_a_head_loads_as_its_publisher_meant(tmp_path, name):
    config, weights, method = HEADS[name]
    checkpoints.write(tmp_path, CONFIG | config, weights)
    assert drafts_accepted(FIXED | {"model": str(tmp_path), "method": method}) == 9


@pytest.mark.parametrize(
    ("config", "weights"),
    [
        ({LAYERS: [0, 2, 4]}, eagle3([1, 3, 5])),
        ({}, {name: w for name, w in eagle(fc_bias=True).items() if name != "fc.bias"}),
    ],
    ids=["layers off by one", "no bias"],
)
def test_such_a_head_is_useless_when_it_loads_otherwise(tmp_path, config, weights):
    checkpoints.write(tmp_path, CONFIG | config, weights)
    assert drafts_accepted(FIXED | {"model": str(tmp_path)}) == 0


def test_a_pickled_speculators_head_in_a_subfolder_gives_its_own_length(tmp_path):
    counting.write_target(tmp_path)
    (head := tmp_path / "draft").mkdir()
    declared = {"proposal_methods": [{"speculative_tokens": 3}], "verifier": {"name_or_path": "x"}}
    config = {"speculators_model_type": "eagle3", "speculators_config": declared, LAYERS: [1, 3, 5]}
    config |= {"transformer_layer_config": CONFIG, "norm_before_residual": False}
    (head / "config.json").write_text(json.dumps(config))
    torch.save(eagle3([1, 3, 5]), head / "pytorch_model.bin")
    assert drafts_accepted({"subfolder": "draft", "adaptive_length": False}, str(tmp_path)) == 9


@pytest.mark.parametrize(
    ("key", "own"), [("rope_parameters", {}), ("rope_scaling", {"max_model_len": 200})]
)
def test_a_draft_model_is_stretched_with_its_target(tmp_path, key, own):
    config, weights = checkpoints.read(tiny("small-vocabulary"))
    checkpoints.write(tmp_path, config | {"max_position_embeddings": 64}, weights)
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    stretch = {key: config["rope_parameters"] | yarn, "max_position_embeddings": 256}
    options = {"hf_overrides": stretch, "max_model_len": 256, "skip_tokenizer_init": True}
    spec = FIXED | {"model": str(tmp_path)} | own
    with Engine(str(tmp_path), spec, enforce_eager=True, **options) as engine:
        run = engine.generate([list(range(150))], max_tokens=13, ignore_eos=True)
    assert run.accepted == run.drafted == 9
