"""A guest checks the weights of vLLM's own speculators, and loads the bias that vLLM drops."""

import pytest
import torch

from tests.support import checkpoints, drafter_loading, published, tiny_heads
from tests.support.checkpoints import tiny
from tests.support.drafting import count_reference_drafts
from tests.support.guests import TARGET, guest
from tests.support.methods import K
from tests.support.prompts import TINY_PROMPTS
from tests.support.published_engines import FIXED, GREEDY

pytestmark = pytest.mark.xdist_group("guests' drafters")
slow = pytest.mark.slow
HEADS_TARGET = published.HEADS_TARGET


def spec_of(name):
    return FIXED | {"method": published.HEADS[name], "model": published.head(name)}


@pytest.fixture
def engine(shared):
    """It runs the EAGLE authors' head, which has an `fc.bias`."""
    target = published.target(HEADS_TARGET)
    return shared("guest with fc.bias", lambda: guest(spec_of("authors-eagle"), target))


def load(engine, name, *edits, spec=None, **options):
    target, spec = published.target(HEADS_TARGET), spec_of(name) | (spec or {})
    return engine.run(drafter_loading.load, target, spec, edits, **options)


def test_a_head_drafts_with_the_bias_of_its_fc(engine, tmp_path):
    target, spec = published.target(HEADS_TARGET), spec_of("authors-eagle")
    run = engine.generate(TINY_PROMPTS, **GREEDY)
    assert count_reference_drafts(spec, target, run) >= 4 * K
    without = published.edited(spec["model"], tmp_path, remove=["fc.bias"])
    with pytest.raises(AssertionError):
        count_reference_drafts(spec | {"model": without}, target, run)


def test_a_head_that_lacks_a_matrix_is_refused_and_one_that_may_be_impaired_is_named(engine):
    stray = {"midlayer.mlp.down_proj.bias": torch.ones(128)}
    whole, no_fc, no_keys, no_map, biased, zero_bias = load(
        engine,
        "authors-eagle3",
        {"remove": ["fc.weight"]},
        {"remove": ["midlayer.self_attn.k_proj.weight"]},
        {"remove": ["d2t"]},
        {"add": stray},
        {"add": {name: 0 * each for name, each in stray.items()}},
    )
    assert whole.is_clean and zero_bias.is_clean
    assert no_fc.is_refused_by_us and "no weights for model.fc.weight," in no_fc.error
    assert not no_keys.error and not no_map.error and not biased.error
    assert "only a part was loaded of model.layers.0.self_attn.qkv_proj.weight" in no_keys.complaint
    assert "nothing was loaded into draft_id_to_target_id" in no_map.complaint
    assert "nothing read the tensors midlayer.mlp.down_proj.bias" in biased.complaint


@slow
@pytest.mark.parametrize(
    "options",
    [
        {"model_loader_extra_config": {"enable_weights_track": False}},
        {"model_loader_extra_config": {"enable_weights_track": 0}},
        {"weight_transfer_config": {"backend": "nccl"}},
    ],
    ids=["asked", "asked with 0", "trained"],
)
def test_a_missing_matrix_is_only_named_if_the_operator_asks_or_weights_come_later(engine, options):
    _, no_fc = load(engine, "authors-eagle3", {"remove": ["fc.weight"]}, **options)
    assert not no_fc.error and "nothing was loaded into model.fc.weight" in no_fc.complaint


@slow
def test_dummy_weights_are_said_to_be_unchecked(engine):
    (outcome,) = load(engine, "authors-eagle3", load_format="dummy")
    assert not outcome.complaint and any("not checked" in note for note in outcome.notes)


@slow
def test_the_authors_key_for_the_bias_leaves_no_other_bias_uninitialised(tmp_path):
    config, weights = checkpoints.read(published.head("authors-eagle"))
    checkpoints.write(tmp_path, config | {"bias": True}, weights)
    target, spec = published.target(HEADS_TARGET), spec_of("authors-eagle")

    def fill_new_memory_with_nans():
        torch.use_deterministic_algorithms(True, warn_only=True)

    own = spec | {"model": str(tmp_path)}
    with guest(own, target, enforce_eager=True, before_start=fill_new_memory_with_nans) as engine:
        run = engine.generate(TINY_PROMPTS, **GREEDY)
    assert count_reference_drafts(spec, target, run) >= 4 * K


def compile_keys_with_and_without_the_bias(llm):
    config = llm.llm_engine.vllm_config
    with_bias = config.compile_factors()
    head = config.speculative_config.draft_model_config.hf_config
    del head.fc_bias
    without = config.compile_factors()
    head.fc_bias = True
    return with_bias, without


def test_a_head_that_was_compiled_without_its_bias_is_not_taken_from_the_cache(engine):
    with_bias, without = engine.run(compile_keys_with_and_without_the_bias)
    assert with_bias != without


@slow
@pytest.mark.parametrize("name", drafter_loading.HEADS_THAT_VLLM_LOADS)
def test_a_published_head_loads_with_no_complaint_and_loses_no_tensor_unnoticed(engine, name):
    target = published.target(HEADS_TARGET)
    assert engine.run(drafter_loading.unnoticed_losses, target, spec_of(name)) == []


@slow
def test_a_published_mtp_layer_loads_with_no_complaint_and_loses_no_tensor_unnoticed():
    spec = FIXED | {"method": "mtp"}
    with guest(None, published.target("qwen3-moe"), enforce_eager=True) as engine:
        # The platform that stands for CUDA has no latent attention.
        for name in sorted({*published.WITH_MTP} - {*published.LATENT}):
            assert engine.run(drafter_loading.unnoticed_losses, published.target(name), spec) == []


@slow
def test_a_draft_model_loads_with_no_complaint(engine):
    (outcome,) = engine.run(drafter_loading.load, tiny(TARGET), tiny_heads.spec("draft_model"))
    assert outcome.is_clean, outcome
