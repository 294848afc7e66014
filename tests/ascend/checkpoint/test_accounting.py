"""A checkpoint is read whole, or refused by the name of the tensor that is amiss."""

import re
import tempfile
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import checkpoints, mtp, published, references
from tests.support.engines import EngineError
from tests.support.prompts import TINY_PROMPTS
from tests.support.published_engines import (
    COUNT,
    FIXED,
    largest_error,
    register_a_streaming_loader,
    reply,
    start,
)
from tests.support.settings import assert_refused

slow = pytest.mark.slow
LAYOUTS = [*published.TARGETS, *published.FORMATS, *published.HEADS]
Q = "model.layers.0.self_attn.q_proj"
# Tensors that may be saved beside a weight in a checkpoint of another model, format or release.
NEIGHBOURS = ["bias", "weight_scale", "input_scale", "weight_offset", "g_idx", "lora_A.weight"]
NEIGHBOURS += ["module.weight", "q_norm.weight", "rotary_emb.inv_freq"]


def served(layout):
    """Returns the layout's folder, and a function from such a folder to (target, spec config)."""
    if layout in published.HEADS:
        target = published.target(published.HEADS_TARGET)
        return published.head(layout), lambda head: (target, FIXED | {"model": head})
    is_format = layout in published.FORMATS
    has_layer = (published.FORMATS[layout][0] if is_format else layout) in published.WITH_MTP
    folder = (published.in_format if is_format else published.target)(layout)
    return folder, lambda model: (model, FIXED | {"method": "mtp"} if has_layer else None)


@cache
def whole(layout):
    """Returns the run of the unedited checkpoint."""
    folder, use = served(layout)
    return reply(*use(folder))


def tensors_of(folder):
    return {name: each for own in published.read_all(folder).values() for name, each in own.items()}


def may_be_absent(layout, name):
    """Whether drafters are published both with and without this tensor, so its loss is no error.

    A drafter with no embedding or LM head shares the target's, which may change its draft tokens.
    """
    if name == "fc.bias":
        return "eagle" in layout
    is_table = name.endswith(("embed_tokens.weight", "lm_head.weight", "shared_head.head.weight"))
    return is_table and (layout in published.HEADS or ".layers." in name)


def assert_named(layout, name, message):
    if "tied" in layout:  # The message names the first of the tied stages.
        name = re.sub(r"\d+", r"\\d+", name)
    if name.endswith("_proj.bias") and "eagle" in layout:  # One such bias requires the others.
        name = re.sub(r"\w_proj", r"\\w_proj", name)
    # Values are checked after fusing, so the message names the fused layer.
    if name.endswith("weight_offset") and "asymmetric" in message:
        name = rf"{re.escape(name.rsplit('.', 2)[0])}.* weight_offset"
    assert re.search(name, message), message


def assert_refused_by_name_or_right(ask, layout, name, **edit):
    source, use = served(layout)
    with tempfile.TemporaryDirectory() as folder:
        model, spec = use(published.edited(source, folder, **edit))
        options = {"trust_remote_code": published.has_own_code(model), "max_model_len": 1024}
        found, message = ask(spec, model=model, **options)
        if found != "refused":
            try:
                run = reply(model, spec)
            except EngineError as error:  # Only loading shows a tensor's values.
                found, message = "refused", str(error).splitlines()[-1]
    if found == "refused":
        return assert_named(layout, name, message)
    assert run.tokens == whole(layout).tokens, name
    assert run.drafts == whole(layout).drafts or may_be_absent(layout, name), name


@pytest.mark.parametrize(
    ("layout", "examples"),
    [
        *((layout, 3) for layout in ("glm-4.7", "ModelSlim W8A8", "specforge-eagle3")),
        *(pytest.param(layout, 10, marks=slow) for layout in LAYOUTS),
    ],
)
def test_with_one_tensor_more_or_less_it_is_refused_by_name_or_right(ask, layout, examples):
    tensors = tensors_of(served(layout)[0])
    names = st.sampled_from(sorted(tensors))

    @settings(max_examples=examples, phases=["generate"])
    @given(names, names, st.sampled_from([*NEIGHBOURS, "a later layer"]))
    def holds(lost, beside, kind):
        assert_refused_by_name_or_right(ask, layout, lost, remove=[lost])
        new, value = (
            f"{beside.rpartition('.')[0] or beside}.{kind}",
            torch.rand(len(tensors[beside])),
        )
        if kind == "a later layer":
            new, value = re.sub(r"\.\d+\.", ".7.", beside, count=1), tensors[beside]
        if new not in tensors:
            assert_refused_by_name_or_right(ask, layout, new, add={new: value})

    holds()


def unnoticed_losses(llm, model, spec):
    """Returns the tensors that could be removed without the accounting refusing the checkpoint."""
    from vllm import EngineArgs

    from vllm_ascend_spec.ascend.checkpoint.accounting import Checkpoint
    from vllm_ascend_spec.speculation.checkpoint.files import Weights

    options = {"speculative_config": spec, "max_model_len": 1024}
    options["trust_remote_code"] = published.has_own_code(model)
    config = EngineArgs(model, **options).create_engine_config()
    unnoticed = None
    owners = [] if spec and "model" in spec else [Checkpoint(config.model_config)]
    if spec:
        drafter = config.speculative_config
        owners.append(Checkpoint(drafter.draft_model_config, drafter))
    for owner in owners:
        weights, passed = owner.read(config.load_config), set()
        for name in weights.headers:
            try:
                owner.account_for(Weights({n: h for n, h in weights.headers.items() if n != name}))
                passed.add(name)
            except ValueError as error:
                assert name in str(error) or "speculator." in name, error
        unnoticed = passed if unnoticed is None else unnoticed & passed
    return unnoticed


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_tensor_but_a_known_spare_can_be_lost_unnoticed(ask, layout):
    folder, use = served(layout)
    spare = r"model\.visual\.|confidence_head\.|t2d$|.*weight_offset$"
    spare += r"|vision_tower\.|mm_projector\.|.*scale_bias$"
    if "MIX" in layout:  # Only a decode instance reads the calibrated tensors.
        spare += r"|.*(input_scale|input_offset|deq_scale|quant_bias)$"
    if "older" in layout:  # This copy of a norm is for unquantized projections.
        spare += r"|.*layernorm\.(weight|bias)$"
    if "tied" in layout:  # Every other stage holds the same tensor.
        spare += r"|speculator\.(?!proj\.0)"
    lost = ask.run(unnoticed_losses, *use(folder))
    assert {n for n in lost if not re.match(spare, n) and not may_be_absent(layout, n)} == set()


def test_a_quantized_mixture_without_its_routers_bias_is_refused(ask, tmp_path):
    lost = "model.layers.3.mlp.gate.e_score_correction_bias"
    source = published.in_format("ModelSlim with a float MTP layer")
    published.describe(folder := published.edited(source, tmp_path, remove=[lost]), {lost: None})
    assert_refused(ask(model=folder), f"lacks the weights {lost}")


@pytest.mark.parametrize(
    ("labels", "words"),
    [
        ({"model.layers.0.self_attn.quant_type": "INT8_DYNAMIC"}, "self_attn.quant_type is INT8"),
        ({"model.layers.0.self_attn.k_proj.kv_cache_scale": "C8"}, "kv_cache_scale as C8"),
        ({"model.layers.0.self_attn.fa_q.scale": "FAQuant"}, "fa_q.scale as FAQuant"),
        ({"model.layers.1.mlp.gate": "W8A8_DYNAMIC"}, "mlp.gate as W8A8"),
    ],
)
def test_a_label_of_anything_but_a_weight_is_refused_by_name(ask, tmp_path, labels, words):
    folder = published.edited(published.in_format("ModelSlim W8A8_DYNAMIC"), tmp_path)
    published.describe(folder, labels)
    assert_refused(ask(model=folder), words, "guest mode")


def test_a_bias_that_we_cannot_add_is_refused_unless_it_is_zero(ask, tmp_path):
    source, bias = published.in_format("ModelSlim W8A8_DYNAMIC"), "model.layers.1.mlp.gate.bias"
    folder = published.edited(source, tmp_path, add={bias: torch.ones(4)})
    published.describe(folder, {bias: "FLOAT"})
    assert_refused(ask(model=folder), f"nothing would read: {bias}")
    folder = published.edited(source, tmp_path, add={bias: torch.zeros(4)})
    assert reply(folder).tokens == whole("ModelSlim W8A8_DYNAMIC").tokens


@slow
@pytest.mark.parametrize("name", sorted({*published.TARGETS} - {"mimo", *published.KIMIS}))
def test_a_config_that_announces_every_bias_gives_right_replies_or_a_refusal(ask, tmp_path, name):
    config = published.record(name)["config"]
    config.get("text_config", config).update(attention_bias=True, mlp_bias=True)
    weights = published._random_model(config, tmp_path)
    mtp.save(tmp_path, config, weights, beside=published.target(name))
    if (outcome := ask(model=str(tmp_path), max_model_len=1024))[0] == "refused":
        assert "_proj.bias" in outcome[1]
    else:
        assert largest_error(str(tmp_path), str(tmp_path)) < 1e-3


def test_a_layer_that_the_config_has_lost_does_not_pass_for_an_mtp_layer(ask, tmp_path):
    source = published.target("glm-4.7")
    layer = [name for name in tensors_of(source) if name.startswith("model.layers.4.")]
    folder = published.edited(source, tmp_path, remove=layer)
    assert_refused(ask(model=folder, hf_overrides={"num_hidden_layers": 3}), "model.layers.3.")


def test_two_files_with_different_tensors_of_one_name_are_refused(ask, tmp_path):
    folder = published.edited(published.target("qwen3"), tmp_path)
    own = {"model.norm.weight": tensors_of(folder)["model.norm.weight"]}
    checkpoints.save_file(own, tmp_path / "copy.safetensors")
    assert ask(model=folder)[0] is None
    checkpoints.save_file({"model.norm.weight": torch.ones(128)}, tmp_path / "copy.safetensors")
    assert_refused(ask(model=folder), "copy.safetensors", "different model.norm.weight")


def fused(weights):
    for whole_name, parts in (("qkv", ("q", "k", "v")), ("gate_up", ("gate", "up"))):
        for name in [name for name in weights if f".{parts[0]}_proj." in name]:
            own = [weights.pop(name.replace(f".{parts[0]}_", f".{part}_")) for part in parts]
            weights[name.replace(f".{parts[0]}_", f".{whole_name}_")] = torch.cat(own)
    return weights


def test_projections_that_are_saved_fused_load(tmp_path):
    config, weights = checkpoints.read(source := published.target("qwen2"))
    mtp.save(tmp_path, config, fused(weights), beside=source)
    assert reply(str(tmp_path)).tokens == references.greedy(source, TINY_PROMPTS, COUNT)


def test_mistrals_own_format_loads_and_is_accounted_for(ask, tmp_path):
    config, weights = checkpoints.read(source := published.target("mistral"))
    words = {"model.": "", "embed_tokens": "tok_embeddings", "lm_head": "output"}
    words |= {f"self_attn.{part}_proj": f"attention.w{part}" for part in "qkvo"}
    words |= {
        f"mlp.{part}_proj": f"feed_forward.w{n}" for n, part in enumerate(("gate", "down", "up"), 1)
    }
    words |= {"input_layernorm": "attention_norm", "post_attention_layernorm": "ffn_norm"}
    for name in [name for name in weights if re.search("[qk]_proj", name)]:  # it interleaves pairs
        weights[name] = weights[name].view(-1, 2, 16, 128).transpose(1, 2).reshape(-1, 128)
    for old, new in words.items():
        weights = {name.replace(old, new): each for name, each in weights.items()}
    mtp.save(tmp_path, config, weights, beside=source)
    (tmp_path / "model.safetensors").rename(tmp_path / "consolidated.safetensors")
    assert reply(str(tmp_path)).tokens == references.greedy(source, TINY_PROMPTS, COUNT)
    lost = "layers.1.attention.wk.weight"
    assert_refused(ask(model=published.edited(tmp_path, tmp_path / "less", [lost])), lost)


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_an_output_layer_in_the_files_outranks_tied_embeddings(tmp_path, file):
    config, weights = checkpoints.read(source := published.target("llama"))
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].flip(0)
    (untied := tmp_path / "untied").mkdir()
    mtp.save(untied, config | {"tie_word_embeddings": False}, weights, beside=source)
    mtp.save(tmp_path, config, weights, beside=source)
    if file.endswith(".bin"):
        (tmp_path / "model.safetensors").unlink()
        torch.save(weights, tmp_path / file)
    assert reply(str(tmp_path)).tokens == references.greedy(str(untied), TINY_PROMPTS, COUNT)


def test_streamed_weights_are_accounted_for_as_they_load(tmp_path):
    source = published.in_format("ModelSlim W8A8_MIX, smoothed")
    options = {"load_format": "stream", "before_start": register_a_streaming_loader}
    assert reply(source, **options).tokens == whole("ModelSlim W8A8_MIX, smoothed").tokens
    lost, stray = Q.replace("q_", "k_") + ".weight", Q.replace("q_", "o_") + ".bias"
    for name, edit in ((lost, {"remove": [lost]}), (stray, {"add": {stray: torch.ones(128)}})):
        with pytest.raises(EngineError, match=re.escape(name)):
            start(published.edited(source, tmp_path / name, **edit), **options)


def test_a_parameter_that_vllms_class_finds_no_tensor_for_is_refused(tmp_path):
    """Here the family's record is wrong, as it would be for a config that it does not foresee."""

    def forget_the_routers_bias():
        from dataclasses import replace

        from vllm_ascend_spec.ascend.families import FAMILIES

        FAMILIES["Glm4MoeForCausalLM"] = replace(FAMILIES["Glm4MoeForCausalLM"], router_bias=None)

    source = published.in_format("ModelSlim with a float MTP layer")
    folder = published.edited(source, tmp_path, ["model.layers.3.mlp.gate.e_score_correction_bias"])
    with pytest.raises(EngineError, match=r"Nothing .* was loaded into .*e_score_correction_bias"):
        start(folder, before_start=forget_the_routers_bias)
