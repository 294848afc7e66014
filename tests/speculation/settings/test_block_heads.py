"""What a DFlash or DSpark checkpoint is taken for, and what is refused before weights load."""

import pytest
import torch

from tests.support import blocks, checkpoints, tiny_heads
from tests.support.checkpoints import tiny
from tests.support.settings import assert_refused, without

DFLASH, DSPARK = "z-lab dflash", "DeepSpec dspark"


@pytest.fixture
def head(ask, tmp_path):
    def head(layout, changes=(), weights=lambda given: given, **own):
        config, given = checkpoints.read(blocks.tiny(layout))
        checkpoints.write(tmp_path, config | dict(changes), weights(given))
        return ask({"model": str(tmp_path)} | own, model=tiny(blocks.TARGET))

    return head


@pytest.mark.parametrize("layout", blocks.LAYOUTS)
def test_the_checkpoint_gives_the_method_and_the_length(head, layout):
    assert head(layout)[0] == (layout.split()[-1], 7)


@pytest.mark.parametrize(("layers", "warns"), [([0, 1], False), ([1, 0], True)])
def test_layers_that_are_listed_out_of_order_get_a_warning(head, layers, warns):
    found, log = head(DSPARK, {"target_layer_ids": layers})
    assert found == ("dspark", 7) and ("in rising order" in log) == warns


def test_the_length_is_at_most_the_blocks_and_ascends(head):
    assert head(DSPARK, {"block_size": 16})[0] == ("dspark", 15)
    assert_refused(head(DFLASH, num_speculative_tokens=8), "7 drafts in its block")


def test_either_name_serves_either_head_and_no_other(head, ask):
    found, log = head("DeepSpec dflash", method="dspark")
    assert found == ("dflash", 7) and "is a head for dflash" in log
    assert_refused(head(DFLASH, method="eagle3"), "checkpoint for dflash")
    for other in (tiny_heads.head("eagle3"), tiny(blocks.TARGET)):
        spec = {"method": "dflash", "model": other}
        assert_refused(ask(spec, model=tiny(blocks.TARGET)), "is a checkpoint for")


@pytest.mark.parametrize(
    ("layout", "changes", "words"),
    [
        (DFLASH, {"architectures": ["DFlash2BeamDraftModel"]}, "DFlash2, DFlash2Beam"),
        ("speculators dflash", {"speculators_model_type": "dspine"}, "serve DSpine"),
        (DFLASH, {"architectures": ["Qwen3XPressModel"]}, "serve XPress"),
        (DFLASH, {"architectures": ["LiLiCorrDraftModel"]}, "serve LiLiCorr"),
        (DFLASH, {"architectures": ["DFlashLagunaForCausalLM"]}, "DFlash, DFlashLaguna"),
        (DSPARK, {"architectures": ["Gemma4DSparkModel"]}, "DSpark, Gemma4DSparkModel"),
        (DSPARK, {"markov_head_type": "rnn"}, "markov_head_type 'rnn'"),
        (DFLASH, {"add_swa_attention_sink_bias": True}, "attention sinks"),
    ],
)
def test_a_variant_is_refused_by_name(head, layout, changes, words):
    assert_refused(head(layout, changes), words, "guest mode")


def test_adaptive_verification_is_refused(head):
    assert_refused(head(DSPARK, enable_adaptive_verification=True), "adaptive verif", "guest mode")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"block_size": None}, "no block_size"),
        ({"mask_token_id": 512}, "no mask_token_id in its vocabulary"),
        ({"target_layer_ids": []}, "no target_layer_ids"),
        ({"target_layer_ids": [0, 2]}, "target has 0 to 2"),
        ({"target_layer_ids": [1]}, "fc.weight of shape [128, 256], where [128, 128]"),
        ({"markov_rank": 0}, "nothing would read: markov_head"),
    ],
)
def test_a_config_that_cannot_be_the_heads_is_refused(head, changes, words):
    assert_refused(head(DSPARK, changes), words)


@pytest.mark.parametrize(
    ("layout", "lost", "words"),
    [
        (DFLASH, "layers.1.self_attn.k_norm.weight", "lacks the weights"),
        (DSPARK, "markov_head.markov_w2.weight", "lacks the weights"),
        ("speculators dflash", "d2t", "lacks the weights"),
        ("DeepSpec padded dspark", "lm_head.weight", "cannot borrow"),
    ],
)
def test_no_weight_is_missing(head, layout, lost, words):
    assert_refused(head(layout, weights=lambda given: without(given, lost)), lost, words)


def test_a_weight_that_would_be_left_over_is_refused(head):
    extra = {"selector.weight": torch.ones(4)}
    assert_refused(head(DFLASH, weights=lambda given: given | extra), "would read: selector.weight")


def drafting_at_each_length(llm, target, spec):
    from vllm import EngineArgs

    from vllm_ascend_spec.speculation.backend import current_backend

    shapes = current_backend().step_model(
        EngineArgs(target, speculative_config=spec).create_engine_config()
    )
    return [
        [shapes.shape(2, length, 2 * length, length, prefills)[1][1:] for length in (0, 1, 4)]
        for prefills in (False, True)
    ]


def test_the_tuner_is_told_of_one_pass_at_any_length_and_of_none_at_0(ask):
    spec = tiny_heads.spec("dspark") | {"adaptive_length": True}
    on_graphs, eager = ask.run(drafting_at_each_length, tiny(blocks.TARGET), spec)
    assert on_graphs == [(0, 0), (1, 0), (1, 0)] and eager == [(0, 0), (1, 1), (1, 1)]
