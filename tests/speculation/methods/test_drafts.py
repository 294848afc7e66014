"""Equal output shows nothing about a drafter, so these tests look at the drafts."""

import pytest

from tests.support import inside, methods, references
from tests.support.checkpoints import smol
from tests.support.methods import K
from tests.support.prompts import CYCLE, EIGHT, chat

LONG = chat("The old keeper lit the lamp. " * 16 + "What is a lighthouse? It is a what?")


@pytest.fixture(autouse=True)
def own_history_only(engine):
    engine.run(inside.use_corpus, False)
    engine.run(inside.forget_prefixes)
    yield
    engine.run(inside.use_corpus, True)


_reference_drafts = {}


def reference_drafts(method, text, length):
    """Remembers each draft, as the tests need most twice: to compare, and to count acceptance."""
    # The target is its own draft model, so that method's reference is the text's next K tokens.
    known = (method, *text[: length + K * (method == "draft_model")])
    if known not in _reference_drafts:
        spec, target = methods.spec(method), methods.target(method)
        _reference_drafts[known] = references.drafts(spec, text, length, target)
    return _reference_drafts[known]


def assert_reference_drafts(method, run):
    compared = 0
    for output, reply, drafts in zip(run.outputs, run.tokens, run.drafts, strict=True):
        text = output.prompt_token_ids + reply
        for length, found in drafts.items():
            if length + K <= len(text):
                assert found == reference_drafts(method, text, length), length
                compared += 1
    assert compared >= 2 and run.accepted


def independent_loop(method, prompt, reply):
    """Accepted and judged drafts by position, for a reply that is known."""
    accepted, judged = [0] * K, [0] * K
    text, length = prompt + reply, len(prompt) + 1
    while length < len(text):
        drafts = reference_drafts(method, text + text[-1:] * K, length)
        truth = text[length:]
        kept = next((i for i, d in enumerate(drafts) if truth[i : i + 1] != [d]), len(drafts))
        ends_inside = kept >= len(truth)
        kept = min(kept, len(truth) - 1)
        for position in range(kept if ends_inside else len(drafts)):
            accepted[position] += position < kept
            judged[position] += 1
        length += kept + 1
    return accepted, judged


def test_tokens_drafts_and_acceptance_are_the_references(method, engine):
    run = engine.generate(EIGHT, max_tokens=32, ignore_eos=True)
    assert run.tokens == references.greedy(smol("135M"), EIGHT, 32)
    assert_reference_drafts(method, run)
    if method == "draft_model":
        assert run.accepted == run.drafted
        return
    loops = [
        independent_loop(method, output.prompt_token_ids, reply)
        for output, reply in zip(run.outputs, run.tokens, strict=True)
    ]
    for position in range(K):
        accepted, judged = (sum(loop[kind][position] for loop in loops) for kind in (0, 1))
        rate = run.accepted_by_position[position] / run.verified_by_position[position]
        assert rate == pytest.approx(accepted / judged, abs=0.01)


@pytest.mark.parametrize("method", methods.HEADS, indirect=True)
def test_a_trained_head_gives_1_3_tokens_a_step_on_new_prompts(method, engine):
    run = engine.generate(EIGHT[:6], max_tokens=48)
    print(f"{method}: {run.tokens_a_step:.2f} tokens a step")
    assert run.tokens_a_step >= 1.3


@pytest.mark.parametrize("budget", [16, 33, None])
def test_drafts_survive_chunked_prefill(method, engine, budget):
    engine.run(inside.set_token_budget, budget)
    try:
        run = engine.generate([EIGHT[6], CYCLE], max_tokens=16, ignore_eos=True)
    finally:
        engine.run(inside.set_token_budget)
    assert run.tokens == [reply[:16] for reply in references.greedy(smol("135M"), EIGHT, 32)[6:]]
    assert_reference_drafts(method, run)


@pytest.mark.in_ci_for("draft_model", "eagle3")
def test_drafts_and_the_prefix_cache_survive_each_other(method, engine):
    prompt = references.tokenizer().encode(CYCLE + " blue yellow" + " red green blue yellow" * 141)
    cold, warm = (engine.generate([prompt], max_tokens=16, ignore_eos=True) for _ in range(2))
    assert len(prompt) == 600
    assert (cold.outputs[0].num_cached_tokens, warm.outputs[0].num_cached_tokens) == (0, 512)
    assert (warm.tokens, warm.drafts, warm.accepted) == (cold.tokens, cold.drafts, cold.accepted)
    assert_reference_drafts(method, warm)


@pytest.mark.in_ci_for("draft_model", "eagle3")
def test_drafts_survive_preemption(method, engine):
    prompts = [references.tokenizer().encode(text)[-118:] for text in (LONG, CYCLE * 4)]
    prompts[1] = prompts[1][1:]
    params = [{"temperature": 0, "max_tokens": 24, "ignore_eos": True}] * 2
    run = engine.run(inside.generate_in_few_blocks, 2, prompts, params)
    assert run.counters["num_preemptions"] > 0
    assert run.tokens == references.greedy(smol("135M"), prompts, 24)
    assert_reference_drafts(method, run)


@pytest.mark.parametrize("method", ["suffix"], indirect=True)
def test_suffix_drafts_a_repeated_request_from_its_earlier_reply(method, engine):
    engine.run(inside.use_corpus, True)
    salted = [{"prompt": EIGHT[0], "cache_salt": "one user"}]
    first, again = (engine.generate(salted, max_tokens=32) for _ in range(2))
    assert again.tokens == first.tokens
    assert first.accepted < 10 and again.accepted >= 22
