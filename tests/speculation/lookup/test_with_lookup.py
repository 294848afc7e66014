"""Suffix lookup and a model in one step."""

import itertools

import pytest
import torch
from scipy.stats import chisquare
from vllm import SamplingParams

from tests.support import checkpoints, counting, inside, references, steps, tiny_heads
from tests.support.chains import DRAFTER, TARGET
from tests.support.engines import Engine
from tests.support.methods import ALL
from vllm_ascend_spec.speculation.catalog import METHODS
from vllm_ascend_spec.speculation.tuner.prices import Prices
from vllm_ascend_spec.speculation.tuner.sources import SourceRecords

PASSES, LONGEST = 2, 15
GREEDY = {"max_tokens": 19, "ignore_eos": True}
SMALL = {"skip_tokenizer_init": True, "max_num_seqs": 4, "enable_prefix_caching": False}
SMALL["compilation_config"] = {"decode_cudagraph_capture_request_sizes": [4]}


def spec(drafter, **own):
    return {"model": drafter, "num_speculative_tokens": PASSES, "with_lookup": True} | own


@pytest.fixture(scope="module")
def engine():
    """The drafter is always right, so a draft's length tells its source."""
    with Engine(counting.target(), spec(counting.target()), **SMALL) as engine:
        yield engine


def forget_replies(llm):
    inside.generate(llm, [[1]], [{"max_tokens": 1}])  # a reply is taken in a step after its end
    inside.runner(llm).speculator.reset_state()


@pytest.fixture
def fixed(engine):
    def prepare(llm, adaptive):
        inside.scheduler(llm).planner.adaptive = adaptive
        forget_replies(llm)

    engine.run(prepare, False)
    yield engine
    engine.run(prepare, True)


def seen_before(matched):
    """A prompt whose reply's first token completes a match of so many tokens."""
    text = counting.reply(1, 40)
    return [*text, 0, *text[: matched - 1]]


def first_drafts(run):
    return [drafts[min(drafts)] for drafts in run.drafts]


def test_each_request_of_a_batch_gets_the_better_source(fixed):
    misleading = [*counting.reply(1, 2), 9, 9, 9, 9, 0, *counting.reply(1, 1)]
    prompts = [seen_before(6), [4], seen_before(6 - PASSES), misleading]
    run = fixed.generate(prompts, **GREEDY)
    assert run.tokens == [counting.reply(prompt[-1], 19) for prompt in prompts]
    lengths = (LONGEST, PASSES, LONGEST, PASSES)
    assert first_drafts(run) == [r[1 : 1 + n] for r, n in zip(run.tokens, lengths, strict=True)]


def test_a_long_match_outranks_the_model_and_a_shorter_one_must_agree_with_it(fixed):
    text = counting.reply(1, 6)
    prompts = [[*text, *[9] * 20, 0, *text[:5]], [0, *text[1:], *[9] * 20, *text[1:5]]]
    assert first_drafts(fixed.generate(prompts, **GREEDY)) == [
        [9] * LONGEST,
        counting.reply(text[-1], PASSES),
    ]


def test_a_lookup_that_keeps_being_wrong_loses_its_rank_at_that_match(engine):
    def first_draft(llm, wrong_copies):
        forget_replies(llm)
        tuner = inside.scheduler(llm).planner.tuner
        tuner.records = SourceRecords(has_a_drafter=True)
        tuner.prices = lambda: Prices(tuner.records.chances)
        tuner.dictate([LONGEST])
        text = counting.reply(1, 6)
        prompt, params = [*text, *[9] * 20, 0, *text[:5]], {"temperature": 0, "max_tokens": 12}
        try:
            for _ in range(wrong_copies):
                inside.generate(llm, [prompt] * 4, [params] * 4)
            return first_drafts(inside.generate(llm, [prompt], [params]))[0], text
        finally:
            del tuner.prices
            tuner.dictate(None)

    assert engine.run(first_draft, 0)[0] == [9] * LONGEST
    draft, text = engine.run(first_draft, 2)
    assert draft == counting.reply(text[-1], PASSES)


def test_the_metrics_tell_the_sources_apart(fixed):
    def counts(llm, prompt):
        forget_replies(llm)
        params = {"temperature": 0, "max_tokens": 1 + LONGEST + 1}
        report = inside.count_reports(llm, lambda llm: inside.generate(llm, [prompt], [params]))[1]
        return [report[f"accepted {source}"] for source in (0, 1)]

    assert fixed.run(counts, seen_before(6)) == [0, LONGEST]
    assert fixed.run(counts, [0]) == [10, 0]
    assert fixed.run(counts, seen_before(6 - PASSES)) == [PASSES, LONGEST - PASSES]


def test_earlier_replies_are_looked_up_only_under_their_own_salt(fixed):
    def longest(llm, *salts):
        prompts = [{"prompt_token_ids": [2], "cache_salt": salt} for salt in salts]
        with inside.recorded_drafts(llm) as log:
            outputs = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=30))
            inside.drain(llm)
        assert all(o.outputs[0].token_ids == counting.reply(2, 30) for o in outputs)
        return [max(map(len, log[output.request_id].values())) for output in outputs]

    assert fixed.run(longest, "a") == [PASSES]
    assert fixed.run(longest, "b", "a", None) == [PASSES, LONGEST, PASSES]


def test_a_steady_step_has_one_more_graph_and_no_wait(fixed):
    def counts(llm):
        names = steps.begin(llm, 3, steps.TOP_P)
        found = steps.counts_of(llm, 10)
        steps.end(llm, names)
        return found

    found = fixed.run(counts)
    assert {(step.launches["graph"], step.waits.total()) for step in found} == {(5, 0)}
    assert max(step.launches.total() for step in found) <= 40


@pytest.mark.slow
def test_while_lookup_serves_everyone_the_draft_model_skips_its_forward_pass(engine):
    def passes_of_each_step(llm):
        runner, log = inside.runner(llm), []

        def noting(step, own=runner.speculator._padded_drafts):
            log.append(
                0 if runner.speculator.plan.skips_drafter else 1 + step.num_speculative_tokens
            )
            return own(step)

        runner.speculator._padded_drafts = noting
        params = {"temperature": 0, "max_tokens": 900, "ignore_eos": True}
        run = inside.generate(llm, [counting.reply(1, 80)], [params])
        del runner.speculator._padded_drafts
        return run, log

    run, log = engine.run(passes_of_each_step)
    assert run.tokens == [counting.reply(counting.reply(1, 80)[-1], 900)]
    late = log[len(log) // 2 :]
    assert run.tokens_a_step > 3 and late.count(0) > 0.7 * len(late)


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["greedy", "probabilistic"])
@pytest.mark.parametrize("method", [name for name in ALL if METHODS[name].record.has_weights])
def test_every_drafter_keeps_its_own_drafts_beside_a_lookup(method, rule):
    own = tiny_heads.spec(method) | {"draft_sample_method": rule}
    prompts, runs = [list(range(3, 30)), [5, 6, 7]], []
    params = [{}, {"logit_bias": {3: 100}}]
    for settings in (own, own | {"with_lookup": True}):
        with Engine(tiny_heads.target(method), settings, **SMALL) as engine:
            runs.append(engine.generate(prompts, params, max_tokens=40, ignore_eos=True))
            sampled = engine.generate(prompts, temperature=1, max_tokens=9, ignore_eos=True)
    alone, beside = runs
    assert beside.tokens == alone.tokens and sampled.drafted
    assert beside.tokens[0] == references.greedy(tiny_heads.target(method), prompts[:1], 40)[0]
    assert [3] * LONGEST in beside.drafts[1].values()
    same = [n for n, drafts in beside.drafts[0].items() if drafts == alone.drafts[0].get(n)]
    assert len(same) > 5


def markov(name, table):
    """Its next token depends on the last alone. Tokens past the table's lead on as 0 does."""

    def build(folder):
        size, count = counting.SIZE, len(table)
        head = torch.full((size, size), -40.0)
        head[:count] = table[0].log()[:, None]
        head[:count, :count] = table.log().T
        w = {"model.embed_tokens.weight": counting.EYE, "lm_head.weight": head}
        w |= {"model.norm.weight": torch.ones(size) / size**0.5}
        checkpoints.write(folder, counting.CONFIG, w | counting._layer("model.layers.0.", 0))

    return checkpoints.cached_folder(f"markov-{name}", build, __file__)


def p_values(llm, replies, with_origins=True):
    """Of the requests that a lookup serves, and of their neighbours that the model does."""
    runner, start = inside.runner(llm), [10, 11, 12, 13, 14]
    repeating = [token for first in range(3) for token in (*start, first, 1, 1, 20 + first)] + start
    if not with_origins:
        runner.sampler._origins, runner.cudagraph_manager._graphs_captured = None, False
    params = [{"max_tokens": 4, "ignore_eos": True}] * 2 * replies
    run = inside.generate(llm, [repeating, start] * replies, params)
    lengths = [{len(drafts[min(drafts)]) for drafts in run.drafts[kind::2]} for kind in (0, 1)]
    assert lengths == [{LONGEST}, {PASSES}]
    outcomes, p = list(itertools.product(range(3), repeat=3)), TARGET.double()
    expected = torch.stack([p[0, a] * p[a, b] * p[b, c] for a, b, c in outcomes])
    texts = [[tuple(reply[:3]) for reply in run.tokens[kind::2]] for kind in (0, 1)]
    seen = [[own.count(outcome) for outcome in outcomes] for own in texts]
    return [chisquare(counts, expected * replies / expected.sum()).pvalue for counts in seen]


@pytest.mark.parametrize("rule", ["standard", pytest.param("block", marks=pytest.mark.slow)])
def test_a_batch_of_looked_up_and_drawn_drafts_follows_the_target(rule):
    own = {"draft_sample_method": "probabilistic", "rejection_sample_method": rule}
    own |= {"adaptive_length": False, "suffix_decoding_corpus_tokens": 0}
    options = SMALL | {"max_num_seqs": 64, "num_gpu_blocks_override": 80}
    options |= {"max_num_batched_tokens": 2048, "max_model_len": 128}
    options["compilation_config"] = {"decode_cudagraph_capture_request_sizes": [64]}
    drafter = spec(markov("drafter", DRAFTER), **own)
    with Engine(markov("target", TARGET), drafter, **options) as engine:
        assert min(engine.run(p_values, 800)) > 1e-3
        # Judged as if the model had drawn them, the copies give another distribution.
        assert engine.run(p_values, 400, with_origins=False)[0] < 1e-6
