"""A head drafts for a rotated target as it does for the unrotated one."""

import pytest

from tests.support import methods, mtp, published, quantized, references, rotated, tiny_heads
from tests.support.checkpoints import smol, tiny
from tests.support.drafting import GREEDY, PROMPTS, assert_right
from tests.support.engines import Engine
from tests.support.prompts import EIGHT, SIXTY_FOUR, TINY_PROMPTS

slow = pytest.mark.slow
TINY = {
    "eagle3": lambda: tiny("small-vocabulary"),
    "mtp": lambda: rotated.with_one_final_norm(mtp.tiny_glm()),
}
TRAINED = {"eagle3": lambda: smol("135M"), "mtp": lambda: rotated.as_glm(methods.target("mtp"))}


@pytest.mark.parametrize("says_so", [True, pytest.param(False, marks=slow)])
@pytest.mark.parametrize("method", TINY)
def test_the_drafts_are_those_for_the_unrotated_target_only_with_the_matrix(method, says_so):
    source, spec = TINY[method](), tiny_heads.spec(method)
    with Engine(rotated.rotated(source, says_so, floats="."), spec, max_num_seqs=1) as engine:
        run = engine.generate(TINY_PROMPTS[:1], max_tokens=20, ignore_eos=True)
    assert run.tokens == references.greedy(source, TINY_PROMPTS[:1], 20)
    text, (drafts,) = TINY_PROMPTS[0] + run.tokens[0], run.drafts
    wanted = {n: references.drafts(spec, text, n, source) for n in drafts if n <= len(text)}
    assert len(wanted) > 5 and (wanted.items() <= drafts.items()) == says_so


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("glm-5", "mtp"),
        pytest.param("deepseek-v3", "mtp", marks=slow),
        pytest.param("glm-5", "eagle3", marks=slow),
        pytest.param("deepseek-v3", "eagle3", marks=slow),
    ],
)
def test_a_rotated_latent_target_keeps_its_drafts(name, method):
    source, spec = rotated.with_one_final_norm(published.target(name)), tiny_heads.spec(method)
    with Engine(rotated.rotated(source, floats="."), spec, max_num_seqs=1) as engine:
        run = engine.generate(PROMPTS[:1], **GREEDY)
    assert_right(source, run, PROMPTS[:1], spec)


def accepted_a_step(method, target, prompts):
    options = {"short_cuts": True, "enforce_eager": True, "max_num_seqs": 32}
    with Engine(target, methods.spec(method), **options) as engine:
        return engine.generate(prompts, max_tokens=64).tokens_a_step - 1


@slow
@pytest.mark.parametrize("method", TRAINED)
def test_a_trained_head_keeps_its_acceptance_and_loses_it_without_the_matrix(method):
    """In floats all three targets give the same replies, so few prompts are enough."""
    source = TRAINED[method]()
    turned = (rotated.rotated(source, says_so, floats=".") for says_so in (True, False))
    unrotated, turned_back, left_turned = (
        accepted_a_step(method, target, EIGHT) for target in (source, *turned)
    )
    assert unrotated > 0.25 and turned_back == pytest.approx(unrotated, rel=0.05)
    # An MTP layer is rotated with its target, so it can still guess from the last token.
    assert left_turned < (0.6 if method == "mtp" else 0.3) * unrotated


@slow
@pytest.mark.parametrize("method", TRAINED)
def test_in_w8a8_a_rotated_target_keeps_the_unrotated_ones_acceptance(method):
    """The two targets round differently, so their replies differ. Some replies are three times as
    easy to draft as others, so the comparison needs many prompts."""
    source = TRAINED[method]()
    unrotated, turned = (
        accepted_a_step(method, target, EIGHT + SIXTY_FOUR)
        for target in (quantized.quantized(source, "ascend-dynamic"), rotated.rotated(source))
    )
    assert unrotated > 0.25 and turned > 0.85 * unrotated
