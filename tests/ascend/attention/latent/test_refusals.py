"""What latent attention cannot serve is refused by name, before any weights load."""

import json

import pytest

from tests.support import latent, published
from tests.support.explaining import config_only
from tests.support.settings import assert_refused

GUEST = "guest mode"


def asking(ask, name, **options):
    return ask(model=published.target(name), max_model_len=1024, **options)


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("deepseek-v3", {"kv_lora_rank": 256}, ["kv_lora_rank 256", "only 512", GUEST]),
        ("deepseek-v3", {"qk_rope_head_dim": 32}, ["qk_rope_head_dim 32", "only 64"]),
        ("deepseek-v3", {"v_head_dim": 72}, ["v_head_dim 72", "multiples of 16"]),
        ("deepseek-v3", {"rope_interleave": False}, ["rope_interleave", GUEST]),
        ("deepseek-v3", {"num_attention_heads": 256}, ["256 heads", "--tensor-parallel-size"]),
        ("deepseek-v3.2", {"index_topk": 4096}, ["index_topk 4096", "1 to 2,048"]),
        ("deepseek-v3.2", {"index_n_heads": 128}, ["index_n_heads 128", "1 to 64"]),
        ("glm-5", {"index_topk_freq": 3}, ["indexer_types disagrees", "layer 2"]),
    ],
)
def test_a_size_or_a_form_that_the_operators_do_not_take(ask, name, changes, words):
    assert_refused(asking(ask, name, hf_overrides=changes, load_format="dummy"), *words)


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("deepseek-v3", latent.INT8_LATENTS, ["--kv-cache-dtype", "sparse"]),
        ("qwen3", latent.INT8_LATENTS, ["--kv-cache-dtype", "sparse"]),
        ("glm-5", {"kv_cache_dtype": "fp8"}, ["--kv-cache-dtype"]),
        ("glm-5", {"attention_config": {"indexer_kv_dtype": "fp8"}}, ["indexer_kv_dtype"]),
        ("glm-5", {"pipeline_parallel_size": 4}, ["layer 1", "VLLM_PP_LAYER_PARTITION", "0, 2"]),
        ("deepseek-v3", {"env": {"VLLM_MLA_DISABLE": "1"}}, ["VLLM_MLA_DISABLE"]),
    ],
)
def test_a_setting_that_does_not_go_with_the_model(ask, name, options, words):
    assert_refused(asking(ask, name, **options), *words)


def test_the_command_line_takes_both_int8_caches(ask):
    flags = ["--kv-cache-dtype=int8", "--attention-config.indexer_kv_dtype=int8"]
    assert ask(None, *flags, "--max-model-len=1024", model=published.target("glm-5"))[0] is None


def test_kimi_has_no_mtp_layer(ask):
    spec = {"method": "mtp", "num_speculative_tokens": 3}
    for name in published.KIMIS:
        assert_refused(ask(spec, model=published.target(name), max_model_len=1024), "MTP")


@pytest.mark.parametrize(
    ("architecture", "model_type"),
    [
        ("DeepseekV4ForCausalLM", "deepseek_v4"),
        ("DeepseekV2ForCausalLM", "deepseek_v2"),
        ("KimiK3ForConditionalGeneration", "kimi_k3"),
        ("Glm5NextForCausalLM", "glm5_next"),
        ("OnlyVllmAscendBuildsThisForCausalLM", "deepseek_v3"),
    ],
)
def test_a_family_that_only_vllm_ascend_builds(ask, tmp_path, architecture, model_type):
    label = {"architectures": [architecture], "model_type": model_type}
    (tmp_path / "config.json").write_text(json.dumps(label))  # Each size has its default.
    assert_refused(ask(model=str(tmp_path), max_model_len=1024), architecture, GUEST)


@pytest.mark.parametrize("name", ["deepseek-v3", "glm-4.7"])
@pytest.mark.parametrize("layers", [0, 2])
def test_a_draft_models_length_does_not_depend_on_its_mtp_layers(ask, tmp_path, name, layers):
    drafter = config_only(published.target(name), tmp_path, num_nextn_predict_layers=layers)
    spec = {"method": "draft_model", "model": drafter, "num_speculative_tokens": 3}
    spec["draft_load_config"] = {"load_format": "dummy"}
    assert ask(spec, model=published.target(name), max_model_len=1024)[0] == ("draft_model", 3)
