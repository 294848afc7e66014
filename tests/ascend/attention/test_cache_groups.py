"""Layers with a sliding window free their blocks beside others, and no page lies over another."""

from copy import copy
from dataclasses import replace
from itertools import combinations

import pytest
import torch

from tests.support import inside, references, tiny_heads
from tests.support.checkpoints import tiny
from tests.support.drafting import assert_right, generate_among_nans, spec_of
from tests.support.engines import Engine, EngineError
from tests.support.releases import plan_workers_caches
from vllm_ascend_spec.ascend.attention.paged.cache_groups import CacheBuilder
from vllm_ascend_spec.ascend.limits import MAX_CACHE_ELEMENTS

slow = pytest.mark.slow
PROMPTS = [[(7 * place + 3) % 509 for place in range(630)], [9, 8, 7] * 41]
OPTIONS = {"max_num_seqs": 2, "max_num_batched_tokens": 64}
LONG_CONTEXT = OPTIONS | {"max_model_len": 8192, "num_gpu_blocks_override": 160}
LONG_CONTEXT["hf_overrides"] = {"max_position_embeddings": 8192}
LONG_CONTEXT["compilation_config"] = {"decode_cudagraph_capture_request_sizes": [2]}


def blocks_held(llm):
    """The most that one request held in each group as it decoded, by the group's window."""
    scheduler, most = inside.scheduler(llm), {}
    llm.enqueue([{"prompt_token_ids": PROMPTS[0]}], use_tqdm=False)
    while llm.llm_engine.has_unfinished_requests():
        llm.llm_engine.step()
        for request in (each for each in scheduler.running if each.num_output_tokens):
            own = scheduler.kv_cache_manager.get_blocks(request.request_id).blocks
            for group, blocks in zip(scheduler.kv_cache_config.kv_cache_groups, own, strict=True):
                held = sum(not block.is_null for block in blocks)
                kind = "window" if group.sliding_window_reach else "whole"
                most[kind] = max(held, most.get(kind, 0))
    inside.drain(llm)
    return most


def overlaps(llm):
    """Pairs of layers in which two blocks share memory, or one block does within a group."""
    runner, found = inside.runner(llm), []
    groups = runner.kv_cache_config.kv_cache_groups
    group_of = {name: n for n, group in enumerate(groups) for name in group.layer_names}
    caches = runner.kv_caches_by_layer
    with torch.inference_mode():
        for one, other in combinations(caches, 2):
            assert caches[one][:, 0].is_contiguous() and caches[one][:, 1].is_contiguous()
            caches[other].zero_()
            caches[one][5] = 1
            touched = set(caches[other].flatten(1).any(dim=1).nonzero().flatten().tolist())
            if touched - ({5} if group_of[one] != group_of[other] else set()):
                found.append((one, other))
    return found, len(groups)


@pytest.mark.parametrize(
    ("target", "drafter"),
    [
        pytest.param("mistral", "qwen3", marks=slow),  # pages of one size
        ("qwen2", "mistral"),  # of two sizes, and two windows
        pytest.param("mistral", "other-llama", marks=slow),
    ],
)
def test_windows_beside_a_draft_model_free_their_blocks(target, drafter):
    spec = tiny_heads.spec("draft_model") | {"model": tiny(drafter)}
    with Engine(tiny(target), spec, **LONG_CONTEXT) as engine:
        held = engine.run(blocks_held)
        hit = engine.generate(PROMPTS, max_tokens=16, ignore_eos=True)
        engine.run(inside.forget_prefixes)
        first = engine.run(generate_among_nans, PROMPTS, 16)
        found, groups = engine.run(overlaps)
    assert held["window"] <= 2 and held["whole"] >= 5 and groups > 1 and not found
    assert hit.outputs[0].num_cached_tokens
    for run in (first, hit):
        assert run.tokens == references.greedy(tiny(target), PROMPTS, 16)
        text = PROMPTS[0] + run.tokens[0]
        for length, drafts in list(run.drafts[0].items())[::4]:
            assert [drafts] == references.greedy(tiny(drafter), [text[:length]], len(drafts))


@pytest.mark.parametrize(
    "head", ["z-lab sliding dflash", pytest.param("speculators dspark", marks=slow)]
)
def test_a_heads_own_window_frees_its_blocks(head):
    spec, target = spec_of(head), "small-vocabulary"
    with Engine(tiny(target), spec, **LONG_CONTEXT) as engine:
        held = engine.run(blocks_held)
        engine.run(inside.forget_prefixes)
        run = engine.run(generate_among_nans, PROMPTS, 24)
    assert held["window"] <= 2 and held["whole"] >= 5
    assert_right(tiny(target), run, PROMPTS, spec)


def test_a_drafter_skips_its_forward_pass_under_a_target_with_a_window_and_catches_up():
    spec = tiny_heads.spec("draft_model") | {"model": tiny("qwen3"), "adaptive_length": True}
    with Engine(tiny("mistral"), spec, enforce_eager=True, **OPTIONS) as engine:
        engine.run(inside.dictate_steps, [0] * 16 + [3])
        run = engine.generate(PROMPTS[:1], max_tokens=30, ignore_eos=True)
        assert engine.run(lambda llm: inside.scheduler(llm).planner.tuner.shapes.can_skip_forward)
    text = PROMPTS[0] + run.tokens[0]
    assert run.tokens == references.greedy(tiny("mistral"), PROMPTS[:1], 30) and run.drafts[0]
    for length, drafts in run.drafts[0].items():
        assert [drafts] == references.greedy(tiny("qwen3"), [text[:length]], len(drafts))


def test_one_group_can_be_asked_for():
    options = OPTIONS | {"disable_hybrid_kv_cache_manager": True, "enforce_eager": True}
    with Engine(tiny("qwen2"), **options) as engine:
        assert engine.run(blocks_held).keys() == {"whole"}


def blocks_given(llm, gibibytes, context):
    """For a model whose one layer has 64 heads of 128 for keys and as many for values."""
    config = copy(llm.llm_engine.vllm_config)
    config.model_config, config.cache_config = copy(config.model_config), copy(config.cache_config)
    config.model_config.max_model_len, config.cache_config.num_gpu_blocks_override = context, None
    name, layer = next(iter(inside.runner(llm).get_kv_cache_layer_configs().items()))
    spec = replace(
        layer.spec, num_kv_heads=64, head_size=128, head_size_v=128, dtype=torch.bfloat16
    )
    spec = replace(spec, state_content_bytes=64 * 128 * 2)
    layers = {name: replace(layer, spec=spec)}
    groups = CacheBuilder().get_kv_cache_groups(config, layers)
    (cache,) = plan_workers_caches(config, [layers], [gibibytes * 2**30], groups)
    assert spec.page_size_bytes == 4 * 2**20 == cache.kv_cache_tensors[0].size / cache.num_blocks
    return cache.num_blocks


def test_a_layers_keys_stay_within_what_attention_can_address():
    with Engine(tiny("small-vocabulary"), enforce_eager=True) as engine:
        assert engine.run(blocks_given, 7, context=1024) == 7 * 256
        assert engine.run(blocks_given, 60, context=1024) == MAX_CACHE_ELEMENTS // 2**20 == 2047
        with pytest.raises(EngineError, match="Lower --max-model-len"):
            engine.run(blocks_given, 60, context=262_144)
