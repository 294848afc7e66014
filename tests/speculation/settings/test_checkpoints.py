"""A drafter that would be useless is refused from its files' headers, before any weights load."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.support import checkpoints, counting, tiny_heads
from tests.support.checkpoints import tiny
from tests.support.counting import CONFIG, eagle, eagle3
from tests.support.settings import assert_refused, without

LAYERS = {"eagle_aux_hidden_state_layer_ids": [1, 3, 5]}
TARGET = "small-vocabulary"


@pytest.fixture
def drafter(ask):
    def drafter(folder, target=None, **own):
        spec = {"model": str(folder), "num_speculative_tokens": 2} | own
        return ask(spec, model=target or tiny(TARGET))

    return drafter


@pytest.mark.parametrize(
    ("config", "weights", "words"),
    [
        ({}, {"fc.weight": eagle()["fc.weight"]}, "lacks the weights layers.0.mlp.down_proj"),
        ({}, eagle() | {"norm.weight": torch.ones(128)}, "nothing would read: norm.weight"),
        ({}, without(eagle(value_bias=True), "layers.0.self_attn.k_proj.bias"), "k_proj.bias"),
        (LAYERS, without(eagle3([1, 3, 5]), "norm.weight"), "lacks the weights norm.weight"),
        (LAYERS, eagle3([1, 2, 3, 5]), "fc.weight of shape [128, 512], where [128, 384]"),
        (
            LAYERS | {"draft_vocab_size": 50},
            eagle3([1, 3, 5]) | {"lm_head.weight": torch.ones(50, 128)},
            "lacks the weights d2t",
        ),
        ({"eagle_aux_hidden_state_layer_ids": [1, 3, 9]}, eagle3([1, 3, 5]), "has 0 to 6"),
        ({}, eagle3([1, 3, 5]), "layers [2, 3, 3]"),
    ],
)
def test_no_weight_of_a_head_is_missing_or_left_over(drafter, tmp_path, config, weights, words):
    checkpoints.write(tmp_path, CONFIG | config, weights)
    assert_refused(drafter(tmp_path, counting.target()), words, str(tmp_path))


def test_no_weight_of_a_draft_model_is_missing_or_left_over(drafter, tmp_path):
    config, weights = checkpoints.read(tiny(TARGET))
    lost = "model.layers.1.self_attn.k_proj.weight"  # vLLM fuses it with two that are there
    checkpoints.write(tmp_path, config, without(weights, lost))
    assert_refused(drafter(tmp_path), f"lacks the weights {lost}")
    checkpoints.write(tmp_path, config | {"num_hidden_layers": 1}, weights)
    assert_refused(drafter(tmp_path), "nothing would read: model.layers.1.", "and 5 more")
    assert_refused(drafter(tiny(TARGET), method="eagle"), "checkpoint for another method")
    head = tiny_heads.head("eagle")
    assert_refused(drafter(head, method="draft_model"), "checkpoint for eagle")


def test_an_mlp_speculator_lacks_no_stage_and_names_those_left_over(drafter, tmp_path):
    config, weights = checkpoints.read(tiny_heads.head("mlp_speculator"))
    checkpoints.write(tmp_path, config | {"n_predict": 5}, weights)
    assert_refused(drafter(tmp_path), "lacks the weights speculator.emb.4.weight")
    checkpoints.write(tmp_path, config | {"n_predict": 3}, weights)
    assert_refused(drafter(tmp_path), "nothing would read: speculator.emb.3")


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_broken_file_of_weights_is_named(drafter, tmp_path, name):
    config, weights = checkpoints.read(tiny(TARGET))
    checkpoints.write(tmp_path, config, weights)
    if name.endswith(".bin"):
        (tmp_path / "model.safetensors").unlink()
        torch.save(weights, tmp_path / name)
    path = tmp_path / name
    whole = path.read_bytes()
    assert drafter(tmp_path)[0] == ("draft_model", 2)
    for data in (whole[: len(whole) // 2], b"", b"version https://git-lfs.example/spec/v1\n"):
        path.write_bytes(data)
        assert_refused(drafter(tmp_path), str(path), "cut short")
    path.unlink()
    assert_refused(drafter(tmp_path), str(tmp_path), "lacks a file of weights")


def test_another_models_file_of_weights_is_named(drafter, tmp_path):
    shutil.copy(Path(tiny(TARGET), "config.json"), tmp_path)
    shutil.copy(Path(tiny("qwen3"), "model.safetensors"), tmp_path)
    assert_refused(drafter(tmp_path), str(tmp_path / "model.safetensors"), "of one model")


def test_a_subfolder_is_checked_like_any_drafter(ask, tmp_path):
    shutil.copytree(tiny(TARGET), tmp_path, dirs_exist_ok=True)
    shutil.copytree(tiny("whole-vocabulary"), tmp_path / "draft")
    spec = {"subfolder": "draft", "num_speculative_tokens": 2}
    assert_refused(ask(spec, model=str(tmp_path)), "vocabulary", "draft")
    assert_refused(ask(spec | {"subfolder": "none"}, model=str(tmp_path)), "finds no config")


def test_only_special_tokens_may_differ(drafter, tmp_path):
    shutil.copytree(tiny("whole-vocabulary"), tmp_path, dirs_exist_ok=True)
    path = tmp_path / "tokenizer.json"
    path.write_text(path.read_text().replace("<|im_start|>", "<|begin|>"))
    assert drafter(tmp_path, tiny("whole-vocabulary"))[0] == ("draft_model", 2)
    whole = json.loads(path.read_text())
    vocab = whole["model"]["vocab"]
    vocab["cat"], vocab["dog"] = vocab["dog"], vocab["cat"]
    path.write_text(json.dumps(whole))
    assert_refused(drafter(tmp_path, tiny("whole-vocabulary")), "'cat'", "'dog'")


def test_a_drafter_in_object_storage_says_what_to_set(drafter):
    assert_refused(drafter("s3://bucket/drafter"), "aws s3 sync", "name that folder")
