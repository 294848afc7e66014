"""Every way to ask works, and every setting acts or is refused, before any weights load."""

import json
import re

import pytest

from tests.support import checkpoints, tiny_heads
from tests.support.checkpoints import smol, tiny
from tests.support.settings import CONFIG, DRAFTER, LENGTH, NGRAM, assert_refused


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(NGRAM),
        f" '{json.dumps(NGRAM)}' \r\n",
        "\ufeff" + json.dumps(NGRAM),
        str(NGRAM),
        '{"Method": " NGram ", "num-speculative-tokens": "5"}',
        '{"model": "[ngram]", "num_speculative_tokens": 5.0}',
    ],
)
def test_settings_as_people_type_them(ask, text):
    assert ask(None, "--speculative-config", text)[0] == ("ngram", 5)
    assert ask(env={CONFIG: text})[0] == ask(text)[0] == ("ngram", 5)


def test_yaml_dotted_and_short_flags(ask, tmp_path):
    nested = "speculative-config:\r\n  method: ngram\r\n  num_speculative_tokens: 5\r\n"
    for text in (nested, f"speculative_config: '{json.dumps(NGRAM)}'"):
        (tmp_path / "serve.yaml").write_text(text)
        assert ask(None, "--config", str(tmp_path / "serve.yaml"))[0] == ("ngram", 5)
    dotted = [f"--speculative-config.{key}={value}" for key, value in NGRAM.items()]
    assert ask(None, *dotted)[0] == ("ngram", 5)
    assert ask(None, "--spec-method=ngram", "--spec-tokens=5")[0] == ("ngram", 5)


def test_a_lookup_beside_a_drafter_drafts_up_to_the_devices_limit(ask):
    spec = {"model": tiny_heads.head("mlp_speculator"), "suffix_decoding_corpus_tokens": 9}
    target = tiny("small-vocabulary")
    assert ask(spec | {"with_lookup": "true"}, model=target)[0] == ("mlp_speculator", 15)
    assert_refused(ask(spec, model=target), "suffix_decoding_corpus_tokens", "no effect")
    assert_refused(ask(spec | {"with_lookup": 7}, model=target), "with_lookup", "true or false")
    assert_refused(ask(NGRAM | {"with_lookup": True}), "with_lookup", "no effect")


def test_sagemakers_variables(ask):
    path = smol("135M")
    config = json.dumps({"model": path, "num_speculative_tokens": 3})
    assert ask(env={DRAFTER: f'"{path}" '})[0] == ("draft_model", 5)
    assert ask(env={DRAFTER: path, LENGTH: " 2", CONFIG: ""})[0] == ("draft_model", 2)
    assert ask(env={DRAFTER: path + "/", CONFIG: config, LENGTH: "3"})[0] == ("draft_model", 3)
    assert ask(env={DRAFTER: "", CONFIG: " "})[0] is None
    found, log = ask(NGRAM, env={DRAFTER: path})
    assert found == ("ngram", 5) and f"takes precedence over {DRAFTER}" in log
    assert_refused(ask(env={DRAFTER: tiny("llama"), CONFIG: config}), DRAFTER, CONFIG, "agree")
    assert_refused(ask(env={LENGTH: "4", CONFIG: config}), LENGTH, "agree")
    assert_refused(ask(env={DRAFTER: path, CONFIG: json.dumps(NGRAM)}), "agree")
    assert_refused(ask(env={LENGTH: "4"}), "no drafter")
    assert_refused(ask(env={"OPTION_SPECULATIVE_DRAFTMODEL": path}), f"Did you mean {DRAFTER}")


def test_sagemakers_drafter_may_be_any_head(ask):
    for method, length in (("eagle", 5), ("eagle3", 5), ("mlp_speculator", 4)):
        variables = {DRAFTER: tiny_heads.head(method), "OPTION_SPECULATIVE_TELEMETRY": "true"}
        assert ask(env=variables, model=tiny("small-vocabulary"))[0] == (method, length)


@pytest.mark.parametrize("variable", [CONFIG, "SM_VLLM_SPECULATIVE_CONFIG"])
def test_a_container_may_pass_its_variable_on_as_the_flag(ask, variable):
    text = '{"method": "draft_model"}'
    for flags in ([], ["--speculative-config", text]):
        found, log = ask(None, *flags, env={variable: text, DRAFTER: smol("135M"), LENGTH: "2"})
        assert found == ("draft_model", 2) and "precedence" not in log
    both = {CONFIG: text, "SM_VLLM_SPECULATIVE_CONFIG": json.dumps(NGRAM)}
    assert_refused(ask(env=both), *both, "differ")


def test_a_key_from_another_guide_gets_one_line(ask):
    found, log = ask(NGRAM | {"disable_padded_drafter_batch": True})
    assert found == ("ngram", 5) and "disable_padded_drafter_batch does nothing here" in log
    assert "--additional-config (refresh)" in ask(NGRAM, additional_config={"refresh": True})[1]


def test_a_pipeline_that_would_hang_is_refused(ask):
    assert_refused(ask(NGRAM, pipeline_parallel_size=2, async_scheduling=False), "requests hang")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"num_speculative_token": 3}, "Did you mean 'num_speculative_tokens'"),
        ({"num_speculative_tokens": 0}, "at least 1"),
        ({"num_speculative_tokens": 16}, "at most 15"),
        ({"num_speculative_tokens": "five"}, "whole number"),
        ({"num_speculative_tokens": None}, "needs num_speculative_tokens"),
        ({"speculative_model": "a/drafter"}, "Did you mean 'model'"),
        ({"method": "egale"}, "Did you mean 'eagle'"),
        ({"method": "dfly"}, "does not carry the method 'dfly'"),
        ({"method": None}, "no method and no model"),
        ({"method": "eagle"}, "needs a drafter"),
        (
            {"method": "draft_model", "model": "/no/such/folder"},
            "for the drafter '/no/such/folder'",
        ),
        ({"suffix_decoding_max_tree_depth": 3}, "no effect with method 'ngram'"),
        ({"rejection_sample_method": "synthetic"}, "lossless"),
        ({"enable_adaptive_verification": True}, "cannot honour enable_adaptive_verification"),
        ({"adaptive_length": "perhaps"}, "true or false"),
    ],
)
def test_a_setting_that_cannot_act_is_refused_by_name(ask, change, words):
    assert_refused(ask(NGRAM | change), words)


def test_broken_json_is_shown_where_it_breaks(ask):
    broken = '{"method": ngram}'
    assert_refused(ask(None, "--speculative-config", broken), "character 12")
    assert_refused(ask(env={CONFIG: broken}), CONFIG, "character 12")
    assert_refused(ask('{"num_speculative_tokens": NaN}'), "whole number")
    assert_refused(ask('{"method": "ngram", "method": "suffix"}'), "given twice")


def test_a_drafter_for_another_model_is_refused_with_both_names(ask, tmp_path):
    def drafter(model, **own):
        return {"model": model, "num_speculative_tokens": 2} | own

    small, head = tiny("small-vocabulary"), tiny_heads.head("mlp_speculator")
    assert_refused(ask(drafter(small)), "vocabulary", small, smol("135M"))
    config, weights = checkpoints.read(head)
    checkpoints.write(tmp_path, config, weights)
    (tmp_path / "config.json").write_text(json.dumps(config | {"vocab_size": "49152"}))
    assert_refused(ask(drafter(str(tmp_path))), "Give an integer")
    (tmp_path / "config.json").write_text(json.dumps(config | {"vocab_size": 49152}))
    assert_refused(ask(drafter(str(tmp_path))), "hidden size 128", str(tmp_path), smol("135M"))
    assert_refused(ask(drafter(head, method="eagle"), model=small), "checkpoint for mlp_speculator")
    assert_refused(ask(drafter(head, num_speculative_tokens=5), model=small), "4 stages")
    split = {"model": tiny("llama"), "tensor_parallel_size": 2}
    assert_refused(ask(drafter(smol("135M"), draft_tensor_parallel_size=4), **split), "whole (1)")
    assert_refused(ask(drafter(smol("135M"), draft_tensor_parallel_size=2), **split), "9 heads")
    assert "runs whole" in ask(drafter(smol("135M")), **split)[1]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"enable_lora": True, "fully_sharded_loras": True}, "fully sharded LoRA"),
        ({"enable_lora": True, "lora_dtype": "float16"}, "--lora-dtype"),
        ({"weight_transfer_config": {"backend": "nccl"}}, "--weight-transfer-config"),
        ({"kv_cache_dtype": "fp8"}, "quantized KV cache"),
        ({"block_size": 16}, "--block-size"),
        ({"cpu_offload_gb": 1}, "offloading"),
    ],
)
def test_what_the_device_cannot_serve_is_refused_by_name(ask, options, words):
    assert_refused(ask(**options), words)


def test_experts_that_cannot_be_served_are_refused_by_name(ask):
    model = tiny("mixtral")
    split = {"model": model, "tensor_parallel_size": 2, "enable_expert_parallel": True}
    assert_refused(ask(enable_eplb=True, **split), "load balancing")  # by vLLM
    assert_refused(ask(expert_placement_strategy="round_robin", **split), "placement")
    assert_refused(ask(all2all_backend="deepep_low_latency", **split), "--all2all-backend")
    assert_refused(ask(model=model, moe_backend="triton"), "--moe-backend")
    drafter = {"model": model, "num_speculative_tokens": 2}
    assert_refused(ask(drafter, model=tiny("small-vocabulary")), "has experts", "dense drafter")


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("llama", {"architectures": ["GemmaForCausalLM"]}, "GemmaForCausalLM"),
        ("llama", {"head_dim": 80}, "head size 80"),
        ("mixtral", {"num_local_experts": 2000}, "2,000 experts"),
    ],
)
def test_a_refused_model_is_pointed_to_guest_mode(ask, name, changes, words):
    assert_refused(ask(model=tiny(name), hf_overrides=changes), words, "guest mode")


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("ASCEND_SPEC_KERNEL", "torch", "Did you mean ASCEND_SPEC_KERNELS"),
        ("ASCEND_SPEC_DEVICE", "gpu", "auto, npu, host, off"),
    ],
)
def test_our_own_variables_are_checked(monkeypatch, name, value, words):
    from vllm_ascend_spec import environment

    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=re.escape(words)):
        environment.check()
