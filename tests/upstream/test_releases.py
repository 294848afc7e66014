"""What vLLM 0.36 has added, on our own device. tests/guest/test_releases.py has a guest's side."""

import itertools
from collections import Counter
from dataclasses import fields, replace

import pytest
import torch
from scipy.stats import chisquare
from vllm.config import SpeculativeConfig

from tests.support import blocks, chains, checkpoints, inside, references, tiny_heads
from tests.support.checkpoints import tiny
from tests.support.drafting import FEW_GRAPHS, GREEDY, PROMPTS
from tests.support.engines import Engine, EngineError
from tests.support.listed import listing
from tests.support.releases import before_0_36, since_0_36
from tests.support.settings import assert_refused
from vllm_ascend_spec.upstream import releases
from vllm_ascend_spec.upstream.kv_cache import ZeroedKVCacheConfig
from vllm_ascend_spec.upstream.version import vllm_version

slow = pytest.mark.slow
SAMPLED_DRAFTS = {"draft_sample_method": "probabilistic"}


def test_each_newer_setting_came_with_the_release_that_we_name():
    keys = {field.name for field in fields(SpeculativeConfig)}
    for key, release in releases.NEWER_SETTINGS.items():
        assert (key in keys) == (vllm_version() >= release)


@before_0_36
def test_a_newer_setting_names_the_release_that_it_needs(ask):
    spec = tiny_heads.spec("draft_model") | SAMPLED_DRAFTS | {"draft_temperature_scale": 0.5}
    assert_refused(ask(spec), "draft_temperature_scale needs vLLM 0.36.0")


@since_0_36
@pytest.mark.parametrize(
    ("own", "words"),
    [
        ({"draft_temperature_scale": 0}, "would have no effect with method 'ngram'"),
        ({"prefill_skip_draft_verification": True}, "cannot honour prefill_skip_draft"),
        *[({"method": name}, "does not carry") for name in releases.SELF_DRAFTING_METHODS],
    ],
)
def test_what_our_device_cannot_honour_is_refused(ask, own, words):
    assert_refused(ask({"method": "ngram", "num_speculative_tokens": 3} | own), words)


@since_0_36
@pytest.mark.parametrize(
    "own",
    [{}, pytest.param({"rejection_sample_method": "block"}, marks=slow)],
    ids=["ratio", "block"],
)
@pytest.mark.parametrize("way", ["graphs", pytest.param("eager", marks=slow), "short cuts"])
def test_drafts_are_drawn_at_the_scaled_temperature_and_replies_are_not(own, way, tmp_path):
    replies, three = 1500, chains.THREE.tolist()
    spec = {"model": chains.model(tmp_path / "drafter", chains.DRAFTER), "adaptive_length": False}
    spec |= SAMPLED_DRAFTS | {"num_speculative_tokens": 2, "draft_temperature_scale": 0.4} | own
    options = {"max_num_seqs": 128, "num_gpu_blocks_override": 300, "max_model_len": 128}
    options["compilation_config"] = {"decode_cudagraph_capture_request_sizes": [128]}
    options |= {"enforce_eager": way == "eager", "short_cuts": way == "short cuts"}
    with Engine(chains.model(tmp_path / "target", chains.TARGET), spec, **options) as engine:
        run = engine.generate([[chains.START]] * replies, temperature=1, max_tokens=6)

    def fits(counts, weights):
        counts = torch.tensor(counts).double()
        return chisquare(counts, weights.double() * counts.sum() / weights.double().sum()).pvalue

    # A request's first drafts follow its prefill, eagerly. Its later ones come from the graphs.
    for is_first in (True, False):
        seen = Counter(
            row[0]
            for reply, drafts in zip(run.tokens, run.drafts, strict=True)
            for length, row in drafts.items()
            if (length == 2) == is_first and reply[length - 2 : length - 1] == three[:1]
        )
        counts = [seen[token] for token in three]
        assert fits(counts, chains.DRAFTER[0] ** (1 / 0.4)) > 1e-4
        assert fits(counts, chains.DRAFTER[0]) < 1e-6

    step, seen = chains.TARGET, Counter(tuple(reply[1:4]) for reply in run.tokens)
    outcomes = list(itertools.product(range(3), repeat=3))
    expected = torch.stack([step[0, a] * step[a, b] * step[b, c] for a, b, c in outcomes])
    assert fits([seen[tuple(three[i] for i in each)] for each in outcomes], expected) > 1e-4
    assert 0.1 < run.accepted / run.drafted < 0.6


def zeroes_new_blocks(llm):
    return inside.scheduler(llm).needs_kv_cache_zeroing


@slow
@since_0_36
def test_vllm_overwrites_a_builders_wish_for_zeroed_blocks():
    def wish_by_the_field():
        ZeroedKVCacheConfig.like = lambda config: replace(config, needs_kv_cache_zeroing=True)

    for before_start in (None, wish_by_the_field):
        with Engine(tiny(blocks.TARGET), enforce_eager=True, before_start=before_start) as engine:
            assert engine.run(zeroes_new_blocks) == (before_start is None)


@slow
@since_0_36
def test_vllm_ranks_a_prompts_tokens_on_ascends_aicpu():
    def leave_out():
        releases.keep_prompt_ranks_in_int32 = lambda: None

    target, asked = tiny(blocks.TARGET), {"max_tokens": 1, "prompt_logprobs": 1}
    with (
        Engine(target, enforce_eager=True, before_start=leave_out) as engine,
        pytest.raises(EngineError, match=r"masked_fill_: on torch\.int64"),
    ):
        engine.generate([[9, 8, 7]], **asked)
    with Engine(target, enforce_eager=True) as engine:
        (output,) = engine.generate([[9, 8, 7]], **asked).outputs
    scores = references.log_probabilities(target, [9, 8, 7])[1]
    assert output.prompt_logprobs[2][7].rank == (scores >= scores[7]).sum()


def dtypes(llm):
    config = llm.llm_engine.vllm_config
    return config.model_config.dtype, config.speculative_config.draft_model_config.dtype


@slow
@since_0_36
@pytest.mark.parametrize("has_list", [False, True], ids=["whole", "listed"])
def test_a_bfloat16_dflash_head_stays_so_beside_a_float16_target(has_list, tmp_path):
    spec, target = tiny_heads.spec("dflash"), tiny(blocks.TARGET)
    config, weights = checkpoints.read(spec["model"])
    (head := tmp_path / "head").mkdir()
    config |= {"dtype": "bfloat16", "torch_dtype": "bfloat16"}
    checkpoints.write(head, config, {name: weight.bfloat16() for name, weight in weights.items()})
    served = spec | {"model": str(head)}
    if has_list:
        served = listing(served, tmp_path, list(range(448)))
    with Engine(target, served, dtype="float16", max_num_seqs=2, **FEW_GRAPHS) as engine:
        assert engine.run(dtypes) == (torch.float16, torch.bfloat16)
        run = engine.generate(PROMPTS[1:], **GREEDY)
    text = PROMPTS[1] + run.tokens[0]
    agree = [
        ours == theirs
        for length, drafts in run.drafts[0].items()
        for ours, theirs in zip(drafts, references.drafts(spec, text, length, target), strict=True)
    ]
    # The reference is in float32, and has the whole vocabulary. Chance would give 1 in 512.
    assert sum(agree) > 0.6 * len(agree) > 40
