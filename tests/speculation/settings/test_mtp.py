"""MTP is found however it is asked for, and refused before weights load if it could not draft."""

from pathlib import Path
from typing import get_args

import pytest
import torch
from vllm.config.speculative import MTPModelTypes

from tests.support import checkpoints, mtp
from tests.support.checkpoints import tiny
from tests.support.settings import DRAFTER, assert_refused

MTP = {"method": "mtp", "num_speculative_tokens": 3}
LAYER = mtp.MIMO_PREFIX


@pytest.fixture
def changed(tmp_path):
    """A tiny checkpoint with other keys, more weights, or none that start with `drop`."""

    def changed(source=mtp.tiny_mimo, drop=(), add=(), **keys):
        config, weights = checkpoints.read(source())
        kept = {name: weight for name, weight in weights.items() if not name.startswith(drop)}
        mtp.save(tmp_path, config | keys, kept | dict(add), beside=source())
        return str(tmp_path)

    return changed


def test_each_of_vllms_spellings_with_the_keys_that_tutorials_pass(ask):
    for name in (*get_args(MTPModelTypes), " DeepSeek-MTP"):
        spec = MTP | {"method": name, "enforce_eager": True, "disable_padded_drafter_batch": False}
        found, log = ask(spec, model=mtp.tiny_mimo())
        assert found == ("mtp", 3) and "deprecated" not in log, (name, log)
    dotted = ["--speculative-config.method", "mtp", "--speculative-config.num_speculative_tokens=1"]
    assert ask(None, *dotted, model=mtp.tiny_mimo())[0] == ("mtp", 1)
    assert_refused(ask(MTP | {"method": "deepsek_mtp"}), "Did you mean 'deepseek_mtp'")
    assert_refused(ask({"method": "mtp"}, model=mtp.tiny_mimo()), "needs num_speculative_tokens")


def test_a_checkpoint_named_with_no_method_drafts_by_its_layer_if_that_fits(ask, changed):
    target, named = mtp.tiny_mimo(), {"model": mtp.tiny_mimo(), "num_speculative_tokens": 3}
    assert ask(named, model=target)[0] == ("mtp", 3)
    assert ask(env={DRAFTER: target}, model=target)[0] == ("mtp", 5)
    assert ask(named | {"method": "draft_model"}, model=target)[0] == ("draft_model", 3)
    assert ask(named, model=tiny("small-vocabulary"))[0] == ("draft_model", 3)
    assert ask(named | {"model": changed(drop=LAYER)}, model=target)[0] == ("draft_model", 3)


def test_a_family_with_no_layer_of_ours_is_refused_by_name(ask):
    assert_refused(ask(MTP), "no MTP layer for LlamaForCausalLM", "MiMo", '"suffix"')
    other = {"architectures": ["Ernie4_5ForCausalLM"], "num_nextn_predict_layers": 1}
    assert_refused(ask(MTP, hf_overrides=other), "cannot serve Ernie4_5ForCausalLM")


@pytest.mark.parametrize(
    ("count", "words"),
    [(0, "has no MTP layer"), (None, "is None in its"), ("1", "is '1'"), (3, "multi-module")],
)
def test_only_one_layer_is_served(ask, changed, count, words):
    folder = changed(num_nextn_predict_layers=count)
    assert_refused(ask(MTP, model=folder), folder, "num_nextn_predict_layers", words)
    found, log = ask(MTP, model=folder, hf_overrides={"num_nextn_predict_layers": 1})
    assert found == ("mtp", 3), log


def test_a_checkpoint_that_lost_its_layer_can_borrow_the_originals(ask, changed):
    folder = changed(drop=LAYER)
    assert_refused(ask(MTP, model=folder), folder, "has no MTP weights", LAYER, '"model"')
    assert ask(MTP | {"model": mtp.tiny_mimo()}, model=folder)[0] == ("mtp", 3)
    assert_refused(
        ask(MTP | {"model": tiny("small-vocabulary")}, model=folder), "has no MTP weights"
    )


def test_a_target_in_object_storage_is_not_refused_for_its_local_folder(ask, changed):
    """vLLM copies its small files there, and streams the weights."""

    def prepare(llm, folder):
        from vllm import EngineArgs

        from vllm_ascend_spec.ascend.settings.mtp import prepare

        args = EngineArgs(folder, model_weights="s3://bucket/model")
        return prepare(MTP, args, args.create_model_config())

    Path(folder := changed(), "model.safetensors").unlink()
    assert_refused(ask(MTP, model=folder), "lacks a file of weights")
    assert ask.run(prepare, folder) is None


def test_no_weight_of_the_layer_is_missing_left_over_or_misshapen(ask, changed):
    for lost in ("input_proj.weight", "self_attn.k_proj.bias", "final_layernorm.weight"):
        outcome = ask(MTP, model=changed(drop=LAYER + lost))
        assert_refused(outcome, f"lacks the weights {LAYER}{lost}")
    extra = changed(add={f"{LAYER}self_attn.q_norm.weight": torch.ones(32)})
    assert_refused(ask(MTP, model=extra), "nothing would read", "q_norm")
    square = changed(add={f"{LAYER}input_proj.weight": torch.ones(128, 128)})
    assert_refused(ask(MTP, model=square), "[128, 128], where [128, 256]")


def test_a_lost_weight_of_a_layer_with_experts_is_refused(ask, changed):
    assert ask(MTP, model=mtp.tiny_glm())[0] == ("mtp", 3)
    lacking = ("experts.11.up_proj.weight", "shared_experts.down_proj.weight", "gate.e_score")
    for lost in (f"model.layers.2.mlp.{name}" for name in lacking):
        assert_refused(ask(MTP, model=changed(mtp.tiny_glm, lost)), f"lacks the weights {lost}")
    assert_refused(ask(MTP, model=tiny("glm-4-moe")), "has no MTP weights", "'model.layers.2.'")


def test_a_layer_with_experts_is_only_split_like_its_target(ask):
    whole = MTP | {"draft_tensor_parallel_size": 1}
    assert ask(whole, model=mtp.tiny_mimo(), tensor_parallel_size=2)[0] == ("mtp", 3)
    outcome = ask(whole, model=mtp.tiny_glm(), tensor_parallel_size=2)
    assert_refused(outcome, "draft_tensor_parallel_size is 1", "like the target (2)")


def test_the_file_that_holds_the_layer_is_named_if_it_is_lost_or_cut_short(ask, tmp_path):
    shard = Path(mtp.as_published(mtp.tiny_mimo(), tmp_path), "mtp.safetensors")
    options = {"model": str(tmp_path), "trust_remote_code": True}
    assert ask(MTP, **options)[0] == ("mtp", 3)
    shard.write_bytes(shard.read_bytes()[:-9])
    assert_refused(ask(MTP, **options), str(shard), "cut short")
    shard.unlink()
    assert_refused(ask(MTP, **options), shard.name, "Download it again")
