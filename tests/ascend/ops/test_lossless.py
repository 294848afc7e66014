"""The joint distribution of a reply's first three tokens is the target's, whatever is drafted."""

from dataclasses import replace

import pytest
import torch

from tests.support import chains
from tests.support.chains import DRAFTER, TARGET
from tests.support.verification import BODIES, DEVICE, even_rows, settings
from vllm_ascend_spec.ascend.ops.verify import Rule

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
VOCAB, DRAFTS = 3, 2
FEW_REPLIES, FEWEST_REPLIES = 120, 24  # Triton's interpreter takes over half a second for each
LISTED = DRAFTER * torch.tensor([1, 0, 1])  # token 1 is not in its vocabulary
SAMPLERS = {
    "plain": {},
    "temperature": {"temperature": 0.6},
    "top-k": {"top_k": 2},
    "top-p": {"top_p": 0.7},
    "min-p": {"min_p": 0.45},
}


def transitions(temperature=1.0, top_k=None, top_p=1.0, min_p=0.0):
    """Written out for this target, where each filter drops exactly the least likely token."""
    probabilities = TARGET ** (1 / temperature)
    if top_k or top_p < 1 or min_p:
        probabilities = probabilities * (TARGET.amin(dim=1, keepdim=True) < TARGET)
    return probabilities / probabilities.sum(dim=1, keepdim=True)


def replies_of(body, replies, rule, full_drafts, sampler, draws=DRAFTER, claims=None, scale=None):
    """Returns each reply's first three tokens.

    The drafter `draws` by these probabilities, and tells the verifier so unless it `claims`.
    Its temperature is the request's, times `scale`.
    """
    torch.manual_seed(0)
    texts = torch.zeros(replies, 8, dtype=torch.int64)  # each starts after token 0
    lengths = torch.ones(replies, dtype=torch.int64)
    sampling = settings(replies, VOCAB, rule=rule, any_filtered=bool(sampler), **sampler)
    drafter = draws.log() / (sampler.get("temperature", 1) * (scale or 1))
    if scale:
        sampling = replace(sampling, draft_temperature=scale * sampling.temperature)
    while len(active := (lengths < 4).nonzero()[:, 0]):
        chain = [texts[active, lengths[active] - 1]]
        for _ in range(DRAFTS):
            # One-hot drafts may be anything that is fixed before verification.
            chain.append(torch.multinomial(drafter[chain[-1]].softmax(dim=-1), 1)[:, 0])
        chain = torch.stack(chain, dim=1)
        rows = even_rows(TARGET.log()[chain], chain[:, 1:], lengths[active, None])
        draft_logits = torch.zeros(replies, DRAFTS, VOCAB)
        draft_logits[active] = (draws if claims is None else claims).log()[chain[:, :-1]]
        sampling = replace(sampling, draft_logits=draft_logits if full_drafts else None)
        verdict = body(rows._replace(slots=active), sampling)
        texts[active[:, None], lengths[active, None] + torch.arange(DRAFTS + 1)] = verdict.tokens
        lengths[active] += verdict.num_tokens
    return texts[:, 1:4]


def p_value(body, replies, rule, full_drafts, sampler, **drafter):
    tokens = replies_of(body, replies, rule, full_drafts, sampler, **drafter)
    return chains.p_value(tokens, transitions(**sampler))


def biased(body, by=0.4):
    """Raises the drafts' logits."""

    def verify(rows, sampling):
        drafts = rows.inputs.roll(-1).long()[:, None]
        logits = rows.logits.scatter_add(1, drafts, torch.full(drafts.shape, by))
        return body(rows._replace(logits=logits), sampling)

    return verify


def misinformed(body):
    """Takes the drafter for a little less sure of itself than it is."""
    return lambda rows, sampling: body(
        rows, replace(sampling, draft_logits=0.7 * sampling.draft_logits)
    )


MODES = {
    "match": (Rule.MATCH, False),
    "ratio-one-hot": (Rule.RATIO, False),
    "ratio-full": (Rule.RATIO, True),
    "block-one-hot": (Rule.BLOCK, False),
    "block-full": (Rule.BLOCK, True),
}
every_mode = pytest.mark.parametrize("rule, full_drafts", MODES.values(), ids=MODES)
every_fast_body = pytest.mark.parametrize(
    "body", ["torch", "cpp"] if DEVICE.type == "cpu" else BODIES
)


@every_mode
@pytest.mark.parametrize("sampler", SAMPLERS)
@every_fast_body
def test_the_first_three_tokens_follow_the_target(body, sampler, rule, full_drafts):
    assert p_value(BODIES[body], 40_000, rule, full_drafts, SAMPLERS[sampler]) > 1e-3


@every_mode
@every_fast_body
def test_a_biased_verifier_fails_the_same_test(body, rule, full_drafts):
    assert p_value(biased(BODIES[body]), 40_000, rule, full_drafts, {}) < 1e-6


@pytest.mark.parametrize("rule", [Rule.RATIO, Rule.BLOCK], ids=["ratio", "block"])
@every_fast_body
def test_wrong_draft_probabilities_fail_the_same_test(body, rule):
    assert p_value(misinformed(BODIES[body]), 40_000, rule, True, {}) < 1e-6


@pytest.mark.parametrize("rule", [Rule.RATIO, Rule.BLOCK], ids=["ratio", "block"])
@every_fast_body
def test_a_listed_vocabulary_follows_the_target_if_the_verifier_is_told_of_it(body, rule):
    case = (BODIES[body], 40_000, rule, True, {})
    assert p_value(*case, draws=LISTED) > 1e-3
    assert p_value(*case, draws=LISTED, claims=DRAFTER) < 1e-6


@pytest.mark.parametrize("rule", [Rule.RATIO, Rule.BLOCK], ids=["ratio", "block"])
@every_fast_body
def test_a_colder_drafter_leaves_the_distribution_if_the_verifier_is_told_of_it(body, rule):
    def untold(rows, sampling):
        return BODIES[body](rows, replace(sampling, draft_temperature=None))

    case = (40_000, rule, True, SAMPLERS["temperature"])
    assert p_value(BODIES[body], *case, scale=0.4) > 1e-3
    assert p_value(untold, *case, scale=0.4) < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "sampler"), list(zip(MODES, SAMPLERS, strict=True)))
def test_the_ascend_kernel_gives_the_cpp_bodys_replies(mode, sampler):
    """Tries each rule and each sampler once. test_verify.py compares the bodies on their mixes."""
    case = *MODES[mode], SAMPLERS[sampler]
    ascend, cpp = (replies_of(BODIES[body], FEWEST_REPLIES, *case) for body in ("ascend", "cpp"))
    assert torch.equal(ascend, cpp)


@pytest.mark.slow
@pytest.mark.parametrize("rule", [Rule.RATIO, Rule.BLOCK], ids=["ratio", "block"])
def test_an_ascend_kernel_with_wrong_draft_probabilities_gives_other_replies(rule):
    bodies = misinformed(BODIES["ascend"]), BODIES["cpp"]
    assert not torch.equal(*(replies_of(body, FEWEST_REPLIES, rule, True, {}) for body in bodies))


@pytest.mark.slow
def test_the_ascend_kernel_follows_the_target():
    """So few replies show only a gross bias. A slight one shows beside the C++ body."""
    assert p_value(BODIES["ascend"], FEW_REPLIES, *MODES["ratio-full"], {}) > 1e-3


@pytest.mark.slow
def test_a_grossly_biased_ascend_kernel_fails_on_its_distribution_alone():
    assert p_value(biased(BODIES["ascend"], by=2.0), FEW_REPLIES, *MODES["ratio-full"], {}) < 1e-6
