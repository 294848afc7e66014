"""A W8A8 checkpoint replies as its float weights do under fake quantization, with any drafter."""

from functools import partial

import pytest
import torch

from tests.support import checkpoints, inside, quantized, references, steps, tiny_heads
from tests.support.checkpoints import smol, tiny
from tests.support.engines import Engine
from tests.support.fake_quantization import COUNT, DECODE, against, assert_fake_quantized, texts_of
from tests.support.prompts import CYCLE, EIGHT, TINY_PROMPTS
from tests.support.quantized import LAYOUTS

slow = partial(pytest.param, marks=pytest.mark.slow)
FIXED = {"num_speculative_tokens": 3, "adaptive_length": False}


def steady_counts(llm):
    counts = steps.counts_of_steady_steps(llm, steps=6)
    return [(dict(each.waits), each.launches.total()) for each in counts]


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("glm-4-moe", "ascend-static"),
        ("qwen3-moe", "compressed-dynamic"),
        slow("glm-4-moe", "ascend-dynamic"),
        slow("glm-4-moe", "compressed-asymmetric"),
        slow("minimax-m2", "ascend-dynamic"),
        slow("mixtral", "compressed-static"),
        slow("qwen2", "compressed-static"),
    ],
)
def test_a_target_and_its_drafter_compute_as_under_fake_quantization(model, layout):
    folder = quantized.quantized(tiny(model), layout)
    options = {"before_start": quantized.record_rounding, "max_num_seqs": 2}
    with Engine(folder, {"model": folder} | FIXED, **options) as engine:
        run = assert_fake_quantized(engine, tiny(model), layout, TINY_PROMPTS)
        in_graphs = engine.generate(TINY_PROMPTS, max_tokens=COUNT, ignore_eos=True)
        counts = engine.run(steady_counts)
    assert in_graphs.tokens == run.tokens and run.accepted == run.drafted > COUNT
    assert counts == [({}, 11)] * 6  # The same as with float weights (docs/ascend.md).


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ascend-static", "compressed-dynamic"])
def test_smollm2_gives_the_tokens_of_fake_quantization_with_and_without_speculation(layout):
    folder, prompts = quantized.quantized(smol("360M"), layout), [EIGHT[0], EIGHT[6], CYCLE]
    flag = {"quantization": "ascend"} if LAYOUTS[layout].is_modelslim else {}
    options = {"short_cuts": True, "max_num_seqs": 4} | flag
    recorded = {"before_start": quantized.record_rounding, "enforce_eager": True}
    with Engine(folder, **options, **recorded) as engine:
        plain = assert_fake_quantized(engine, smol("360M"), layout, prompts)
    drafter = quantized.quantized(smol("135M"), layout)
    with Engine(folder, {"model": drafter} | FIXED, **options) as engine:
        run = engine.generate(prompts, max_tokens=COUNT, ignore_eos=True)
    assert run.tokens == plain.tokens and run.tokens_a_step > 1.3


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ascend-static", "compressed-asymmetric"])
def test_two_ranks_that_split_every_weight_add_each_bias_once(layout):
    source = tiny("glm-4-moe")
    options = {"tensor_parallel_size": 2, "enforce_eager": True}
    with Engine(quantized.quantized(source, layout), **options) as engine:
        run = engine.generate(TINY_PROMPTS, **DECODE)
    tables = quantized.fake_log_probabilities(source, layout, texts_of(run), ways=2)
    # The reference cannot know how the ranks rounded near ties, so the bound is wide.
    assert against(run, tables)[1] < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("method", ["eagle", "eagle3", "mtp"])
@pytest.mark.parametrize("layout", ["ascend-dynamic", "compressed-dynamic"])
def test_a_quantized_head_drafts_much_as_its_floats_do(method, layout):
    target, spec = tiny_heads.target(method), tiny_heads.spec(method)
    head = quantized.quantized(spec.get("model", target), layout)
    with Engine(target, spec | {"model": head}, enforce_eager=True) as engine:
        run = engine.generate(TINY_PROMPTS[:1], max_tokens=40, ignore_eos=True)
        types = engine.run(
            lambda llm: [p.dtype for p in inside.runner(llm).get_draft_model().parameters()]
        )
    (text,), (drafts,) = texts_of(run), run.drafts
    alike = [references.drafts(spec, text, n, target)[0] == drafts[n][0] for n in list(drafts)[:30]]
    assert types.count(torch.int8) == 4 and sum(alike) >= 24


@pytest.mark.slow
def test_a_norms_bias_is_added(tmp_path):
    """Smoothing shifts a norm's output, and takes the shift out again in the next layer's bias."""
    source = tiny("glm-4-moe")
    config, weights = checkpoints.read(source)
    torch.manual_seed(0)
    for layer in ("model.layers.0", "model.layers.1"):
        shift = weights[f"{layer}.input_layernorm.bias"] = torch.randn(128)
        for name in (f"{layer}.self_attn.{part}_proj" for part in "qkv"):
            weights[f"{name}.bias"] -= weights[f"{name}.weight"] @ shift
    quantized.write(tmp_path, config, weights, LAYOUTS["ascend-dynamic"], floats=".")
    quantized.copy_tokenizer(source, tmp_path)
    with Engine(str(tmp_path), max_num_seqs=2) as engine:
        run = engine.generate(TINY_PROMPTS, max_tokens=COUNT, ignore_eos=True)
    assert run.tokens == references.greedy(source, TINY_PROMPTS, COUNT)
