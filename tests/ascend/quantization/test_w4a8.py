"""W4A8 experts compute what the same integers do in W8A8, and other forms are refused by name."""

import shutil

import pytest
from transformers import AutoTokenizer

from tests.support import published, recurrent, tiny_heads
from tests.support.checkpoints import tiny
from tests.support.engines import Engine
from tests.support.fake_quantization import DECODE
from tests.support.prompts import TINY_PROMPTS
from tests.support.quantized import quantized
from tests.support.settings import assert_refused
from tests.support.steps import counts_of_steady_steps
from tools.fetch_models import fetch

slow = pytest.mark.slow
LAYOUTS = ("ascend-w4a8", "ascend-w4a8-as-w8a8")
EXPERT = "model.layers.1.mlp.experts.0.up_proj"


def logprobs(run):
    steps = (step for output in run.outputs for step in output.outputs[0].logprobs)
    return [each.logprob for step in steps for each in step.values()]


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"dtype": "bfloat16"}, marks=slow),
        pytest.param({"tensor_parallel_size": 2}, marks=slow),
        pytest.param({"tensor_parallel_size": 2, "enable_expert_parallel": True}, marks=slow),
    ],
    ids=str,
)
def test_a_tiny_model_in_rehearsal(options):
    # W8A8's fused form skips a rounding to 16 bits, and W4A8 has no such form.
    runs, separate = [], {"ASCEND_SPEC_FORMS": "expert_activation=separate"}
    for layout in LAYOUTS:
        folder, spec = quantized(tiny("granitemoe"), layout), tiny_heads.spec("suffix")
        with Engine(folder, spec, max_num_seqs=2, late_env=separate, **options) as engine:
            runs.append(engine.generate(TINY_PROMPTS, **DECODE))
            counts = [] if options else engine.run(counts_of_steady_steps)
        assert all(not step.waits and step.launches.total() <= 20 for step in counts)
    assert runs[0].tokens == runs[1].tokens and logprobs(runs[0]) == logprobs(runs[1])


@slow
@pytest.mark.parametrize("method", ["mtp", "eagle3", "dflash"])
def test_qwen3_5_with_its_mtp_layer_and_kimi_with_a_head(method):
    source = recurrent.tiny(recurrent.MOE) if method == "mtp" else published.target("kimi-k2.5")
    runs = []
    for layout in LAYOUTS:
        with Engine(quantized(source, layout), tiny_heads.spec(method), max_num_seqs=2) as engine:
            runs.append(engine.generate(TINY_PROMPTS, **DECODE))
    assert logprobs(runs[0]) == logprobs(runs[1])
    assert runs[0].drafts == runs[1].drafts and runs[0].drafted


@slow
@pytest.mark.xdist_group("large models")
def test_granite():
    tokenizer, runs = AutoTokenizer.from_pretrained(fetch("granite")), []
    questions = ["What is the capital of France?", "Why do leaves change colour in autumn?"]
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    for layout in LAYOUTS:
        options = {"dtype": "bfloat16", "short_cuts": True}
        with Engine(quantized(fetch("granite"), layout), **options) as engine:
            runs.append(engine.generate(prompts, **DECODE))
    assert runs[0].tokens == runs[1].tokens and logprobs(runs[0]) == logprobs(runs[1])
    assert "Paris" in tokenizer.decode(runs[0].tokens[0])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"group_size": 256}, ["W4A8", "group of 256", "guest mode"]),
        ({"model.layers.0.mlp.down_proj.weight": "W4A8_DYNAMIC"}, ["outside the routed experts"]),
        ({f"{EXPERT}.weight": "W4A4_FLATQUANT_DYNAMIC"}, ["W4A4", "guest mode"]),
        ({f"{EXPERT}.weight": "W8A8_DYNAMIC"}, ["fuses", "experts"]),
        ({"indexer_quant_type": "FP8_DYNAMIC"}, ["an indexer in FP8_DYNAMIC"]),
        ({"fa_quant_type": "FAKQuant"}, ["fa_quant_type", "guest mode"]),
        ({"model.layers.0.self_attn.kv_b_proj.weight": "W8A8_DYNAMIC"}, ["kv_b_proj"]),
    ],
)
def test_another_form_is_refused(ask, tmp_path, changes, words):
    folder = shutil.copytree(published.in_format("ModelSlim W4A8_DYNAMIC"), tmp_path / "model")
    published.describe(folder, changes)
    assert_refused(ask(model=str(folder), max_model_len=1024), *words)


def test_int4_weights_that_take_a_byte_each_are_refused(ask, tmp_path):
    """ModelSlim saved them so before version 1.0.0 of its description."""
    folder = shutil.copytree(quantized(published.target("glm-5"), LAYOUTS[1]), tmp_path / "model")
    names = [name for tensors in published.read_all(folder).values() for name in tensors]
    published.describe(folder, {name: "W4A8_DYNAMIC" for name in names if ".experts." in name})
    assert_refused(ask(model=str(folder), max_model_len=1024), "experts", "shape")
