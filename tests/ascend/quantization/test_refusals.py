"""Quantization that would load wrongly is refused by name, mostly before any weights load."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import mtp, rotated, tiny_heads
from tests.support.checkpoints import tiny
from tests.support.engines import Engine
from tests.support.quantized import DESCRIPTION, quantized
from tests.support.settings import assert_refused
from vllm_ascend_spec.ascend.quantization.formats.modelslim import SCHEMES
from vllm_ascend_spec.ascend.quantization.schemes.w8a8.tensors import Int8Tensors

Q = "model.layers.0.self_attn.q_proj"
GUEST = "guest mode"
GROUP = ("quantization_config", "config_groups", "dynamic")


@pytest.fixture
def copy(tmp_path):
    def copy(layout="ascend-dynamic"):
        source = tiny("small-vocabulary")
        source = quantized(source, layout) if layout else source
        return Path(shutil.copytree(source, tmp_path / "model"))

    return copy


def edit(file, path, changes):
    whole = part = json.loads(file.read_text())
    for key in path:
        part = part[key]
    part.update(changes)
    file.write_text(json.dumps(whole))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({f"{Q}.weight": "W4A8_DYNAMIC"}, ["W4A8_DYNAMIC", GUEST]),
        ({f"{Q}.weight": "W8A8_MXFP8"}, ["W8A8_MXFP8", GUEST]),
        ({"kv_cache_type": "C8"}, ["KV cache", "C8", GUEST]),
        (
            {"model.layers.0.self_attn.quant_type": "QK_INT8_DYNAMIC_V_INT8"},
            ["quantized attention", "self_attn.quant_type", GUEST],
        ),
        ({"lm_head.weight": "W8A8_DYNAMIC"}, ["int8 lm_head", GUEST]),
        ({f"{Q}.weight": "W8A8"}, ["fuses", "self_attn"]),
        ({f"{Q.replace('q_', 'o_')}.weight": "FLOAT"}, ["o_proj.weight", "is int8"]),
    ],
)
def test_an_unsupported_or_inconsistent_description_is_refused(ask, copy, changes, words):
    edit((folder := copy()) / DESCRIPTION, (), changes)
    assert_refused(ask(model=str(folder)), *words)


@pytest.mark.parametrize(
    ("path", "changes", "words"),
    [
        ((*GROUP, "weights"), {"num_bits": 4}, ["W4A8", GUEST]),
        ((*GROUP, "weights"), {"type": "float"}, ["FP8", GUEST]),
        ((*GROUP, "weights"), {"strategy": "group", "group_size": 64}, ["groups", GUEST]),
        ((*GROUP, "input_activations"), {"symmetric": False}, ["asymmetric, dynamic", GUEST]),
        (GROUP, {"input_activations": None}, ["W8A16", GUEST]),
        (GROUP[:1], {"kv_cache_scheme": {"num_bits": 8}}, ["KV cache", GUEST]),
        (GROUP[:1], {"config_groups": None}, ["no whole quantization_config"]),
        (GROUP[:1], {"ignore": ["re:.*o_proj"]}, ["o_proj.weight", "is int8"]),
        ((), {"quantization_config": {"quant_method": "fp8"}}, ["fp8", GUEST]),
        ((), {"quantization_config": None}, ["is int8", "config.json"]),
    ],
)
def test_an_unsupported_or_broken_quantization_config_is_refused(ask, copy, path, changes, words):
    edit((folder := copy("compressed-dynamic")) / "config.json", path, changes)
    assert_refused(ask(model=str(folder)), *words)


def test_int8_weights_without_their_description_as_target_and_as_drafter(ask, copy):
    ((folder := copy()) / DESCRIPTION).unlink()
    assert_refused(ask(model=str(folder)), "is int8", DESCRIPTION)
    assert_refused(ask(model=str(folder), quantization="ascend"), f"has no {DESCRIPTION}")
    spec = {"model": str(folder), "num_speculative_tokens": 2}
    assert_refused(ask(spec, model=tiny("small-vocabulary")), "is int8", str(folder))


def test_fp8_weights_that_nothing_announces(ask, copy):
    weights = load_file(file := (folder := copy(None)) / "model.safetensors")
    save_file(weights | {f"{Q}.weight": weights[f"{Q}.weight"].to(torch.float8_e4m3fn)}, file)
    assert_refused(ask(model=str(folder)), "F8_E4M3", GUEST)


def test_a_download_that_lacks_a_file(ask, copy):
    ((folder := copy()) / "quant_model_weights-2.safetensors").unlink()
    assert_refused(ask(model=str(folder)), "lacks", "Download")


@pytest.mark.parametrize("text", ["", '{"version": "1.0', "[]", "{}"])
def test_a_broken_description(ask, copy, text):
    ((folder := copy()) / DESCRIPTION).write_text(text)
    assert_refused(ask(model=str(folder)), DESCRIPTION, "Download it again")


@pytest.mark.parametrize("flag", [None, "ascend"])
def test_a_description_that_windows_saved_or_that_is_in_the_config_is_read(ask, copy, flag):
    text = (file := (folder := copy()) / DESCRIPTION).read_text()
    file.write_text(text, encoding="utf-8-sig")
    assert ask(model=str(folder), quantization=flag)[0] is None
    file.unlink()
    edit(folder / "config.json", (), {"quantization_config": json.loads(text)})
    assert ask(model=str(folder), quantization=flag)[0] is None


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"weight": torch.ones(4, 8)}, "its weight is torch.float32"),
        ({"deq_scale": None}, "lacks some of deq_scale"),
        ({"weight_offset": torch.ones(4, 1)}, "asymmetric weights"),
        ({"input_scale": torch.tensor([1, 1, 2, 2])}, "unlike input_scales"),
        ({"input_scale": torch.zeros(1)}, "input_scale of 0"),
    ],
)
def test_tensors_that_contradict_their_label(changes, words):
    def load(tensors):
        layer, loader = torch.nn.Module(), Int8Tensors(SCHEMES["W8A8"], Q)
        loader.create(layer, (4, 8), 4, lambda param, values: param.data.copy_(values))
        for name, param in layer.named_parameters():
            if tensors.get(name) is not None:
                param.weight_loader(param, tensors[name])
        return loader.take(layer)

    good = dict.fromkeys(SCHEMES["W8A8"].required, torch.tensor(2))
    good |= {"weight": torch.ones(4, 8).char(), "deq_scale": torch.full((4,), 3.0)}
    assert load(good)["weight_scale"].tolist() == [1.5] * 4
    with pytest.raises(ValueError, match=f"{Q}.*{words}"):
        load(good | changes)


def test_a_layer_wider_than_the_operator_takes():
    with pytest.raises(ValueError, match=r"65,536 outputs.*--tensor-parallel-size"):
        Int8Tensors(SCHEMES["W8A8"], Q).create(torch.nn.Module(), (65_536, 8), 65_536, None)


@pytest.mark.parametrize("method", ["eagle", "mlp_speculator"])
def test_a_head_that_cannot_follow_a_rotated_target(ask, method):
    target = rotated.rotated(tiny("small-vocabulary"), floats=".")
    assert_refused(ask(tiny_heads.spec(method), model=target), "rotated", "EAGLE-3")
    assert ask(tiny_heads.spec("draft_model"), model=target)[0] == ("draft_model", 4)


def test_a_rotated_target_without_its_matrix_serves_but_not_with_a_head(ask, tmp_path):
    folder = shutil.copytree(rotated.rotated(tiny("small-vocabulary"), floats="."), tmp_path / "m")
    (folder / rotated.FILE).unlink()
    assert ask(model=str(folder))[0] is None
    assert_refused(ask(tiny_heads.spec("eagle3"), model=str(folder)), rotated.FILE, "Download")


def test_an_mtp_layer_that_cannot_read_a_rotated_target(ask, tmp_path):
    source, spec = rotated.with_one_final_norm(mtp.tiny_glm()), tiny_heads.spec("mtp")
    target = rotated.rotated(source, floats=".")
    assert_refused(ask(spec | {"model": source}, model=target), "Only one", "rotated")
    folder = shutil.copytree(target, tmp_path / "model")
    for file in folder.glob("*.safetensors"):
        save_file({name: w for name, w in load_file(file).items() if name != "rot.weight"}, file)
    assert_refused(ask(spec, model=str(folder)), "lacks rot.weight")


@pytest.mark.parametrize("fuses_experts", [False, True])
def test_a_description_whose_keys_are_bare_names_of_layers_loads_the_same(tmp_path, fuses_experts):
    source = quantized(tiny("glm-4-moe"), "ascend-dynamic")
    folder = Path(shutil.copytree(source, tmp_path / "model"))
    labels = json.loads((folder / DESCRIPTION).read_text())
    bare = {re.sub(r"_proj\.weight$", "_proj", key): label for key, label in labels.items()}
    if fuses_experts:
        for parts, fused in {"gate|up": "gate_up", "down": "down"}.items():
            apart = rf"experts\.\d+\.({parts})_proj.*"
            bare = {re.sub(apart, f"experts.{fused}_proj", key): bare[key] for key in bare}
    (folder / DESCRIPTION).write_text(json.dumps(bare))
    replies = []
    for each in (source, str(folder)):
        with Engine(each, enforce_eager=True, max_num_seqs=1) as engine:
            replies.append(engine.generate([[9, 8, 7]], max_tokens=8, ignore_eos=True).tokens)
    assert replies[0] == replies[1] and bare.keys() != labels.keys()
