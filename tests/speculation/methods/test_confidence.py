"""Drafts are cut where the drafter has little confidence, and on a CPU the drafting ends there."""

import pytest
import torch

from tests.support import chains, chances, inside, references, steps, tiny_heads, two_ranks
from tests.support.drafting import count_reference_drafts
from tests.support.engines import Engine
from tests.support.methods import K
from tests.support.prompts import TINY_PROMPTS

METHODS = ["draft_model", "eagle", "eagle3", "mtp", "mlp_speculator"]
TOKENS = 40


def start(method, **options):
    engine = Engine(tiny_heads.target(method), tiny_heads.spec(method), max_num_seqs=2, **options)
    engine.method = method
    engine.run(chances.note_draft_steps)
    return engine


def slow_but(method):
    return [pytest.param(m, marks=[] if m == method else pytest.mark.slow) for m in METHODS]


def cut_on_an_npu_too():
    from vllm_ascend_spec.speculation.methods.drafter import Drafter

    Drafter.cuts_by_confidence = lambda self: True


@pytest.fixture(scope="module", params=slow_but(None))
def rehearsing(request):
    with start(request.param, before_start=cut_on_an_npu_too) as engine:
        yield engine


@pytest.fixture(scope="module", params=slow_but("draft_model"))
def on_a_cpu(request):
    """One request has graphs, and two run eagerly."""
    with start(request.param, short_cuts=True) as engine:
        yield engine


with_a_draft_model = pytest.mark.parametrize("on_a_cpu", ["draft_model"], indirect=True)
on_graphs_and_eagerly = pytest.mark.parametrize("requests", [1, 2], ids=["graphs", "eager"])


def checked_run(engine, prompts, **thresholds):
    """Returns a run from the prior on, with the draft steps that each of its steps made.

    The tiny models are unsure, so a token's first rate is low. The draft model is the target
    itself, and the heads are hardly ever right.
    """
    engine.run(chances.dictate, **thresholds)
    engine.run(chances.forget)
    engine.run(chances.take_draft_steps)
    run = engine.generate(prompts, max_tokens=TOKENS, ignore_eos=True)
    target = tiny_heads.target(engine.method)
    assert run.tokens == references.greedy(target, prompts, TOKENS)
    assert count_reference_drafts(tiny_heads.spec(engine.method), target, run)
    return run, engine.run(chances.take_draft_steps)[0]


def lengths(run):
    return [len(draft) for draft in run.drafts[0].values()]


def test_the_kept_tokens_are_the_first_of_the_references(rehearsing):
    whole, _ = checked_run(rehearsing, TINY_PROMPTS)
    cut, made = checked_run(rehearsing, TINY_PROMPTS, min_chance=0.03, min_chance_to_draft=9)
    assert set(lengths(whole)) == {K} and lengths(cut)[0] < K
    early, late = sum(lengths(cut)[:3]), sum(lengths(cut)[-3:])
    assert late > early if rehearsing.method == "draft_model" else late < early
    assert max(made) == made[0] == made[3] == K  # An NPU cannot stop drafting without a wait.


def counts_under_changing_thresholds(llm):
    names, counts = steps.begin(llm, 2, steps.GREEDY), []
    for min_chance in (0.1, 0.2, 0.2, 0.3):
        chances.dictate(llm, min_chance, min_chance)
        counts += steps.counts_of(llm, 1)
    steps.end(llm, names)
    return counts


def test_cutting_takes_no_wait_and_a_new_threshold_one_launch(rehearsing):
    counts = rehearsing.run(counts_under_changing_thresholds)
    assert {(step.launches["graph"], step.waits.total()) for step in counts} == {(4, 0)}
    launches = [step.launches.total() for step in counts]
    assert launches[1] == launches[2] + 1 == launches[3] <= 20


def drafter_passes(llm, prompts):
    """Counts a request's forward passes of the drafter by what they write, in a graph or not."""
    speculator, written = inside.runner(llm).speculator, []
    propose = speculator.propose

    def noting(*args, **kwargs):
        speculator.draft_tokens.fill_(-1)
        drafts = propose(*args, **kwargs)
        written.append(int((speculator.draft_tokens[0] >= 0).sum()))
        return drafts

    speculator.propose = noting
    try:
        params = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}
        inside.generate(llm, prompts, [params] * len(prompts))
    finally:
        speculator.propose = propose
    return written


@on_graphs_and_eagerly
def test_a_cpu_makes_only_the_passes_that_are_worth_it(on_a_cpu, requests):
    # A request expects about 0.15 from its second pass, and 0.04 from its third.
    for per_request, first in ((0, K), (0.1, 2), (9, 1)):
        on_a_cpu.run(chances.dictate, min_chance_to_draft=per_request * requests)
        on_a_cpu.run(chances.forget)
        on_a_cpu.run(chances.take_draft_steps)
        written = on_a_cpu.run(drafter_passes, TINY_PROMPTS[:requests])
        assert written == on_a_cpu.run(chances.take_draft_steps)[0] and written[0] == first
    assert set(written) <= {0, 1} and written.count(1) >= 3


@on_graphs_and_eagerly
def test_drafts_stay_right_after_the_drafting_has_ended_early(on_a_cpu, requests):
    """The reference has no KV cache that a skipped pass could leave behind."""
    run, made = checked_run(on_a_cpu, TINY_PROMPTS[:requests], min_chance=0.1)
    assert made[0] == lengths(run)[0] + 1 < K
    if on_a_cpu.method == "draft_model":
        assert run.accepted == sum(run.verified_by_position) and lengths(run)[-1] == K
    else:
        assert made.count(K) < len(made) / 4


@with_a_draft_model
def test_a_rate_that_is_always_cut_is_still_learned(on_a_cpu):
    on_a_cpu.run(chances.dictate, min_chance=0.5)
    on_a_cpu.run(chances.forget)
    run = on_a_cpu.generate(TINY_PROMPTS[:1], max_tokens=TOKENS, ignore_eos=True)
    # Nothing is drafted for several steps, in which nothing is verified either.
    assert min(run.drafts[0]) > len(TINY_PROMPTS[0]) + 5 and run.accepted > 5


def generate_noting_rows(llm, prompts, params):
    """The run, and the rows of each forward pass that the drafter made eagerly."""
    rows = []

    def note(model, args, kwargs):
        rows.append(len(kwargs["input_ids"]))

    with inside.runner(llm).speculator.model.register_forward_pre_hook(note, with_kwargs=True):
        return inside.generate(llm, prompts, [params] * len(prompts)), rows


@with_a_draft_model
@on_graphs_and_eagerly
def test_a_draft_model_reads_only_two_rows_after_its_own_draft(on_a_cpu, requests):
    """The target samples, and so rejects the drafter's tokens at all places."""
    on_a_cpu.run(chances.dictate)
    params = {"temperature": 0.2, "seed": 1, "max_tokens": TOKENS, "ignore_eos": True}
    run, rows = on_a_cpu.run(generate_noting_rows, TINY_PROMPTS[:requests], params)
    # The first pass reads the prompts. The last step wants no drafts, and is read whole.
    assert not rows[1:] if requests == 1 else max(rows[1:-1]) == 2 * requests, str(rows)
    assert run.verified_by_position[0] > run.accepted_by_position[0] > run.accepted_by_position[2]
    assert run.accepted_by_position[2]
    text = TINY_PROMPTS[0] + run.tokens[0]
    for length, draft in run.drafts[0].items():
        if length <= len(text):
            assert [draft] == references.greedy(
                tiny_heads.target("draft_model"), [text[:length]], K
            )


def generate_noting_first_tokens(llm, prompts, params):
    """The run, and by a text's length the token that the drafter itself drafted first for it."""
    runner, firsts = inside.runner(llm), {}
    speculator, propose = runner.speculator, runner.speculator.propose

    def noting(batch, *args, **kwargs):
        drafts = propose(batch, *args, **kwargs)
        totals = runner.req_states.total_len.gpu[batch.idx_mapping].tolist()
        for row, (request, total) in enumerate(zip(batch.req_ids, totals, strict=True)):
            firsts[request.split("-")[0], total] = int(speculator.draft_tokens[row, 0])
        return drafts

    speculator.propose = noting
    try:
        return inside.generate(llm, prompts, params), firsts
    finally:
        speculator.propose = propose


@with_a_draft_model
@on_graphs_and_eagerly
def test_a_draft_model_reads_the_predicted_tokens_that_it_did_not_draft(on_a_cpu, requests):
    target, prompts = tiny_heads.target("draft_model"), TINY_PROMPTS[:requests]
    replies = references.greedy(target, prompts, TOKENS)
    on_a_cpu.run(inside.forget_prefixes)
    on_a_cpu.run(chances.dictate, min_chance_to_draft=9)
    shared = {"temperature": 0, "max_tokens": TOKENS, "ignore_eos": True}
    params = [shared | {"extra_args": {"prediction": reply[: TOKENS // 2]}} for reply in replies]
    run, firsts = on_a_cpu.run(generate_noting_first_tokens, prompts, params)
    assert run.tokens == replies and run.accepted_by_position[K - 1] >= 2
    output = run.outputs[0]
    text = output.prompt_token_ids + replies[0]
    own = {n: token for (name, n), token in firsts.items() if name == output.request_id}
    assert len(own) > 8 and all(text[n : n + 1] in ([], [token]) for n, token in own.items())


@pytest.mark.slow
def test_a_drafter_makes_only_its_first_pass_while_a_long_copy_goes_on():
    target, prompts, made = tiny_heads.target("draft_model"), TINY_PROMPTS[:1], {}
    (reply,) = references.greedy(target, prompts, 80)
    spec = tiny_heads.spec("draft_model") | {"with_lookup": True}
    sampling = {"max_tokens": 80, "ignore_eos": True, "extra_args": {"prediction": reply}}
    with Engine(target, spec, max_num_seqs=2, short_cuts=True) as engine:
        engine.run(chances.note_draft_steps)
        for price in (0, 1e-9):  # A pass that costs nothing is always made.
            engine.run(chances.dictate, min_chance_to_draft=price)
            run = engine.generate(prompts, **sampling)
            assert run.tokens == [reply] and run.tokens_a_step > K + 1
            made[price] = engine.run(chances.take_draft_steps)[0]
    assert made[0][:4] == [K] * 4 and made[1e-9][:4] == [K, 1, 1, 1]


@pytest.mark.slow
@pytest.mark.parametrize("drafter_ranks", [1, 2])
def test_tensor_parallel_ranks_stop_drafting_together(drafter_ranks):
    target = tiny_heads.target("draft_model")
    spec = tiny_heads.spec("draft_model") | {"draft_tensor_parallel_size": drafter_ranks}
    with Engine(target, spec, tensor_parallel_size=2, max_num_seqs=2, short_cuts=True) as engine:
        engine.run(lambda llm: llm.collective_rpc(two_ranks.watch))
        engine.run(chances.note_draft_steps)
        engine.run(chances.dictate, min_chance=0.2, min_chance_to_draft=0.25)
        run = engine.generate(TINY_PROMPTS[:1], max_tokens=TOKENS, ignore_eos=True)
        made = engine.run(chances.take_draft_steps)
        drafts = engine.run(lambda llm: llm.collective_rpc(lambda worker: dict(worker.drafts)))
    assert run.tokens == references.greedy(target, TINY_PROMPTS[:1], TOKENS)
    assert made[0] == made[1] and {1, 2, 3} <= set(made[0]) and drafts[0] == drafts[1]


# This drafter is surest after token 0, where the target accepts only 0.4 of its draws. After the
# other two tokens it accepts 0.85 and 0.89.
DRAFTER = torch.tensor([[0.1, 0.1, 0.8], [0.35, 0.25, 0.4], [0.2, 0.6, 0.2]])


@pytest.fixture(scope="module", params=["standard", "block"])
def chain(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chain")
    spec = {"method": "draft_model", "model": chains.model(folder / "drafter", DRAFTER)}
    spec |= {"num_speculative_tokens": K, "adaptive_length": False}
    spec |= {"draft_sample_method": "probabilistic", "rejection_sample_method": request.param}
    target = chains.model(folder / "target", chains.TARGET)
    options = {"max_num_seqs": 64, "num_gpu_blocks_override": 400}
    with Engine(target, spec, short_cuts=True, **options) as engine:
        engine.rule = request.param
        yield engine


def sample_the_chain(engine):
    """Returns the run and its p-value. Each visit to token 0 starts the chain afresh."""
    run = engine.generate([[chains.START]] * 64, temperature=1, max_tokens=300, ignore_eos=True)
    triples = []
    for reply in run.tokens:
        states, place = [chains.THREE.tolist().index(token) for token in reply], 0
        while place + 3 < len(states):
            if states[place] == 0:
                triples.append(states[place + 1 : place + 4])
            place += 3 if states[place] == 0 else 1
    assert len(triples) > 3000
    return run, chains.p_value(torch.tensor(triples))


def learned_rates(llm):
    calibration = inside.runner(llm).speculator.confidence.calibration
    kinds = calibration.kinds(torch.ones(1), torch.tensor([True]))
    return calibration.rates[calibration.cells(kinds, DRAFTER.amax(dim=1)[None])][0].tolist()


@pytest.mark.slow
def test_replies_follow_the_target_when_drawn_drafts_are_cut_by_confidence(chain):
    chain.run(chances.dictate, min_chance=0.6, min_chance_to_draft=12)
    run, p_value = sample_the_chain(chain)
    assert p_value > 1e-3
    kept = [len(draft) for drafts in run.drafts for draft in drafts.values()]
    assert all(kept.count(length) > 100 for length in (1, 2, 3))
    if chain.rule == "standard":
        assert chain.run(learned_rates) == pytest.approx([0.4, 0.85, 0.89], abs=0.1)


@pytest.mark.slow
def test_a_drawn_draft_that_is_always_cut_is_still_verified_now_and_then(chain):
    chain.run(chances.dictate, min_chance=1.0)
    run = chain.generate([[chains.START]], temperature=1, max_tokens=200, ignore_eos=True)
    assert len(run.drafts[0]) >= 6
    assert all(length % 16 == 0 and len(draft) == 1 for length, draft in run.drafts[0].items())


def cut_by_the_drawn_tokens_probability(llm):
    speculator = inside.runner(llm).speculator
    propose = speculator.propose

    def cutting(batch, *args, **kwargs):
        drafts = propose(batch, *args, **kwargs)
        drawn_from = speculator.draft_logits.values[batch.idx_mapping].softmax(dim=2)
        likely = drawn_from.gather(2, drafts.clamp(min=0)[..., None])[..., 0] > 0.3
        return drafts.where(likely.cumprod(dim=1).bool(), -1)

    speculator.propose, speculator.uncut = cutting, propose


def cut_no_more(llm):
    speculator = inside.runner(llm).speculator
    speculator.propose = speculator.uncut


@pytest.mark.slow
def test_a_cut_by_the_drawn_tokens_probability_fails_the_same_test(chain):
    chain.run(chances.dictate)
    chain.run(cut_by_the_drawn_tokens_probability)
    _, p_value = sample_the_chain(chain)
    chain.run(cut_no_more)
    assert p_value < 1e-6
