"""What a DFlash2 checkpoint is taken for, and what is refused before weights load."""

import pytest
import torch

from tests.support import blocks, checkpoints, dflash2
from tests.support.listed import listing
from tests.support.settings import assert_refused, without

pytestmark = pytest.mark.slow


@pytest.fixture
def head(ask, tmp_path):
    def head(changes=(), nested=(), weights=lambda given: given, layout="z-lab", **own):
        config, given = checkpoints.read(dflash2.tiny(layout))
        config.get("dflash_config", config).update(nested)
        checkpoints.write(tmp_path, config | dict(changes), weights(given))
        return ask({"model": str(tmp_path)} | own, model=checkpoints.tiny(blocks.TARGET))

    return head


@pytest.mark.parametrize("layout", dflash2.LAYOUTS)
def test_the_checkpoint_gives_the_method_and_the_length(head, layout):
    assert head(layout=layout)[0] == ("dflash", 7)


def test_its_keys_mark_a_head_that_is_labelled_as_dflash(head):
    assert head({"architectures": ["DFlashDraftModel"]})[0] == ("dflash", 7)


@pytest.mark.parametrize(
    ("changes", "layout", "words"),
    [
        ({"no_rope_layers": [1]}, "z-lab", "DFlash2 with no_rope_layers"),
        ({"attention_mode": "mla"}, "z-lab", "attention_mode 'mla'"),
        ({"draft_ffn_type": "moe"}, "speculators", "DFlash2 with draft_ffn_type 'moe'"),
        ({"draft_vocab_size": 100}, "speculators", "DFlash2 with a draft_vocab_size"),
    ],
)
def test_a_variant_is_refused_by_name(head, changes, layout, words):
    assert_refused(head(changes, layout=layout), words)


@pytest.mark.parametrize(
    ("nested", "words"),
    [
        ({"selector_rank": None}, "no selector_rank that is a positive integer"),
        ({"conv_kernel_size": "2"}, "no conv_kernel_size that is a positive integer"),
        ({"conv_group_size": 48}, "no conv_group_size that divides"),
        ({"selector_top_k": 513}, "no selector_top_k within"),
        ({"output_multiplier": 0}, "no output_multiplier above 0"),
        ({"conv_kernel_size": 3}, "of shape [2, 2, 128], where [2, 3, 128]"),
        ({"selector_rank": 16}, "of shape [32, 128], where [16, 128]"),
    ],
)
def test_a_config_that_cannot_be_the_heads_is_refused(head, nested, words):
    assert_refused(head(nested=nested), words)


def test_the_loss_of_any_tensor_that_it_adds_to_dflash_is_refused(head):
    names = checkpoints.read(dflash2.tiny())[1]
    added = [name for name in names if "_conv." in name or "selector" in name]
    assert len(added) == 11
    for name in added:
        outcome = head(weights=lambda given, name=name: without(given, name))
        assert_refused(outcome, "lacks the weights", name)


def test_a_codebook_that_is_saved_under_both_its_names_is_refused(head):
    name = "candidate_selector.successor_codebook"
    outcome = head(weights=lambda given: given | {f"{name}.weight": torch.ones(512, 32)})
    assert_refused(outcome, f"nothing would read: {name}")


def test_a_list_with_fewer_tokens_than_candidates_is_refused(head, tmp_path):
    assert head(**listing({}, tmp_path, list(range(16))))[0] == ("dflash", 7)
    assert_refused(head(**listing({}, tmp_path, list(range(15)))), "needs 16", "List more")
