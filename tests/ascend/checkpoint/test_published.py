"""Checkpoints in published layouts load, and compute what their publishers' code does."""

import json

import pytest
import torch

from tests.support import checkpoints, mtp, published, quantized, references
from tests.support.drafting import count_reference_drafts
from tests.support.fake_quantization import DECODE, against, texts_of
from tests.support.methods import K
from tests.support.prompts import TINY_PROMPTS
from tests.support.published_engines import COUNT, FIXED, largest_error, reply, start
from tests.support.settings import assert_refused


@pytest.mark.parametrize("name", published.TARGETS)
def test_a_target_gives_transformers_tokens_and_its_mtp_layer_the_references_drafts(name):
    spec = FIXED | {"method": "mtp"} if name in published.WITH_MTP else None
    run, folder = reply(published.target(name), spec), published.for_transformers(name)
    assert run.tokens == references.greedy(folder, TINY_PROMPTS, COUNT)
    assert not spec or count_reference_drafts(spec, folder, run) >= 4 * K


@pytest.mark.parametrize("name", published.HEADS)
def test_a_head_gives_the_references_drafts(name):
    target, spec = published.target(published.HEADS_TARGET), FIXED | {"model": published.head(name)}
    run = reply(target, spec)
    assert count_reference_drafts(spec | {"method": published.HEADS[name]}, target, run) >= 4 * K
    assert len({tuple(each) for drafts in run.drafts for each in drafts.values()}) > 8


@pytest.mark.parametrize("exported", [False, True])
def test_a_domino_head_is_refused_by_its_name(ask, tmp_path, exported):
    config, weights = checkpoints.read(published.head("specforge-domino"))
    label = {"architectures": ["DFlashDraftModel"]} if exported else {}
    checkpoints.write(tmp_path, config | label, weights)
    for method in ({}, {"method": "dflash"}):
        outcome = ask(FIXED | method | {"model": str(tmp_path)}, model=published.target("qwen3"))
        assert_refused(outcome, "cannot serve Domino", "guest mode")


def quantized_error(folder, source, layout, **how):
    """Returns whether the tokens match fake quantization's, and the largest logprob error."""
    with start(folder, before_start=quantized.record_rounding, short_cuts=False) as engine:
        run = engine.generate(TINY_PROMPTS, **DECODE)
        rows = engine.run(quantized.rounded_rows)
    tables = quantized.fake_log_probabilities(source, layout, texts_of(run), rows, **how)
    best, error = against(run, tables)
    return run.tokens == best, error


def smoothings_biases():
    weights = published.smoothed(checkpoints.read(published.target("qwen3"))[1])
    return {name: each for name, each in weights.items() if name.endswith(".bias")}


@pytest.mark.parametrize("name", published.FORMATS)
def test_a_weight_format_gives_the_tokens_of_fake_quantization(name):
    is_static = name in ("ModelSlim W8A8", "ModelSlim W8A8, latent", "ModelSlim, older")
    layout = "ascend-static" if is_static else "ascend-w4a8" if "W4A8" in name else "ascend-dynamic"
    how = {"floats": "self_attn"} if "0.14" in name else {}
    how |= {"biases": smoothings_biases()} if "smoothed" in name else {}
    source = published.target(published.FORMATS[name][0])
    is_equal, error = quantized_error(published.in_format(name), source, layout, **how)
    assert is_equal and error < 1e-3


@pytest.mark.slow
def test_without_its_projections_biases_a_smoothed_checkpoint_gives_other_tokens(tmp_path):
    biases = smoothings_biases()
    zeros = {name: 0 * each for name, each in biases.items() if name.endswith("_proj.bias")}
    source = published.in_format("ModelSlim W8A8_MIX, smoothed")
    folder = published.edited(source, tmp_path, add=zeros)
    is_equal, error = quantized_error(
        folder, published.target("qwen3"), "ascend-dynamic", biases=biases
    )
    assert not is_equal and error > 0.1


def as_modelslim_floats(folder, source, weights):
    layout = quantized.LAYOUTS["ascend-dynamic"]
    quantized.write(folder, checkpoints.read(source)[0], weights, layout, floats=".")
    return str(folder)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3", {}),
        ("qwen3.5", {}),
        *[
            pytest.param(name, {}, marks=pytest.mark.slow)
            for name in sorted(
                {*published.TARGETS} - {"qwen3", "qwen3.5", "mimo", *published.KIMIS}
            )
        ],
        pytest.param("qwen3", {"tensor_parallel_size": 2}, marks=pytest.mark.slow),
        pytest.param("qwen3.5", {"tensor_parallel_size": 2}, marks=pytest.mark.slow),
    ],
)
def test_smoothing_changes_no_log_probability_of_layers_left_in_floats(tmp_path, name, options):
    source = published.target(name)
    weights = checkpoints.read(source)[1]
    has_experts = any("expert" in tensor or "_moe." in tensor for tensor in weights)
    norms = ("input_layernorm", *("post_attention_layernorm",) * (not has_experts))
    folder = as_modelslim_floats(tmp_path, source, published.smoothed(weights, norms))
    assert largest_error(folder, source, **options) < 1e-3


@pytest.mark.parametrize("floats", [None, "."], ids=["int8", "floats"])
def test_of_a_norms_two_copies_the_one_for_its_projections_is_loaded(tmp_path, floats):
    """The oldest format keeps the norm as it was before smoothing, for projections in floats."""
    source = published.target("llama")
    config, weights = checkpoints.read(source)
    for name in [name for name in weights if name.endswith("layernorm.weight")]:
        copies = [name, name.replace(".weight", ".module.weight")]
        right, wrong = copies if floats else copies[::-1]
        weights |= {right: weights[name], wrong: torch.randn(128)}
    quantized.write(tmp_path, config, weights, quantized.LAYOUTS["ascend-dynamic"], floats=floats)
    is_equal, error = quantized_error(str(tmp_path), source, "ascend-dynamic", floats=floats)
    assert is_equal and error < 1e-3


@pytest.mark.parametrize("name", ["glm-4.7", pytest.param("qwen3-next", marks=pytest.mark.slow)])
def test_an_mtp_layer_in_a_file_that_the_index_leaves_out_drafts(tmp_path, name):
    source, spec = published.target(name), FIXED | {"method": "mtp"}
    config, weights = checkpoints.read(source)
    layer = {n: w for n, w in weights.items() if n.startswith(("mtp.", "model.layers.4."))}
    others = {n: w for n, w in weights.items() if n not in layer}
    mtp.save(tmp_path, config, others, beside=source)
    checkpoints.save_file(layer, tmp_path / "mtp.safetensors")
    index = {"weight_map": dict.fromkeys(others, "model.safetensors")}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert count_reference_drafts(spec, source, reply(str(tmp_path), spec)) >= 4 * K
