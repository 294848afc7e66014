"""DFlash2 on our own device, against a plain loop of its authors' description."""

import pytest
import torch

from tests.speculation.methods.test_blocks import sample_beside_padding
from tests.support import blocks, chains, checkpoints, copies, counting, dflash2, inside, references
from tests.support.drafting import FEW_GRAPHS, GREEDY, PROMPTS
from tests.support.engines import Engine
from tests.support.listed import listing
from tests.support.recurrent import DENSE, tiny
from tests.support.releases import since_0_36
from tests.support.steps import counts_of_steady_steps
from tests.support.two_ranks import on_two_ranks
from tests.support.verification import BODIES, delivered, even_rows, settings
from vllm_ascend_spec.ascend.ops.verify import Rule
from vllm_ascend_spec.speculation.protocol import Source

slow = pytest.mark.slow
DRAWN = {"draft_sample_method": "probabilistic"}


@pytest.fixture(scope="module")
def target():
    return checkpoints.tiny(blocks.TARGET)


@pytest.fixture(scope="module")
def served(target):
    spec = dflash2.spec(adaptive_length=True, **DRAWN)
    graphs = {"decode_cudagraph_capture_request_sizes": [4]}
    with Engine(target, spec, max_num_seqs=4, compilation_config=graphs) as engine:
        engine.spec = spec
        yield engine


def test_drafts_are_the_references_and_need_both_the_selector_and_the_convolution(served, target):
    served.run(inside.dictate_steps, [4, 1, 0, 3, 4, 0, 0, 2, 4])
    served.run(inside.set_token_budget, 33)
    try:
        run = served.generate(PROMPTS, **GREEDY)
    finally:
        served.run(inside.set_token_budget)
    dflash2.assert_references(served.spec, target, run, at_least=24)
    assert {len(each) for drafts in run.drafts for each in drafts.values()} == {1, 2, 3, 4}
    for left_out in ("selects", "convolves"):
        equal, compared = dflash2.agreement(served.spec, target, run, **{left_out: False})
        assert equal < compared / 2, left_out


def test_a_steady_step_never_waits_and_is_four_graphs(served):
    served.run(inside.dictate_steps, [4, 2])
    counts = served.run(counts_of_steady_steps, steps=8)
    assert not any(step.waits for step in counts)
    assert {step.launches["graph"] for step in counts} == {4}
    assert max(step.launches.total() for step in counts) <= 20


@slow
def test_a_seeded_reply_is_that_of_plain_decoding(served):
    replies = []
    for lengths in ([0], [4, 2, 0, 3]):
        served.run(inside.dictate_steps, lengths)
        replies.append(served.generate(PROMPTS, **GREEDY | {"temperature": 1, "seed": 7}))
    plain, drafted = replies
    assert plain.tokens == drafted.tokens and plain.drafted == 0 < drafted.drafted


@slow
def test_drawn_drafts_keep_their_logits_from_padding_and_dummy_runs(served):
    served.run(inside.dictate_steps, [4])
    try:
        own, written = served.run(sample_beside_padding)
    finally:
        served.run(lambda llm: inside.runner(llm).speculator.draft_logits.values.fill_(-torch.inf))
    assert written == [own]


def rows_with_nan(llm):
    """Returns the rows that a convolution spoils, if the first block's last row is NaN."""
    convolution = inside.runner(llm).speculator.model.model.layers[0].mlp_conv
    states = torch.ones(2 * convolution.block_size, 128)
    states[convolution.block_size - 1] = torch.nan
    with torch.inference_mode():
        return convolution.prepare(states)[0].isnan().any(dim=1).nonzero()[:, 0].tolist()


@slow
def test_one_requests_nan_does_not_reach_the_next_requests_block(served):
    assert served.run(rows_with_nan) == [4]


@slow
@pytest.mark.parametrize("layout", sorted(dflash2.LAYOUTS.keys() - {"z-lab"}))
def test_each_layout_drafts_as_its_publisher_means(layout, target):
    """Three blocks of 8 rows fit the token budget, and the graph is for more requests."""
    spec = dflash2.spec(layout, num_speculative_tokens=7)
    given = {"model": spec["model"], "adaptive_length": False}
    options = {"max_num_seqs": 4, "max_num_batched_tokens": 28}
    options["compilation_config"] = {"decode_cudagraph_capture_request_sizes": [4]}
    with Engine(target, given, **options) as engine:
        run = engine.generate([PROMPTS[0][:30], PROMPTS[1]], **GREEDY | {"max_tokens": 12})
    dflash2.assert_references(spec, target, run)
    assert {len(each) for drafts in run.drafts for each in drafts.values()} == {7}


@slow
@pytest.mark.parametrize("short_cuts", [False, True], ids=["rehearsed", "short cuts"])
def test_a_head_that_is_right_has_all_its_drafts_accepted_in_16_bits(short_cuts):
    spec = dflash2.counting_spec(adaptive_length=False, **DRAWN)
    options = {"skip_tokenizer_init": True, "max_num_seqs": 2, "dtype": "bfloat16"} | FEW_GRAPHS
    with Engine(counting.target(), spec, short_cuts=short_cuts, **options) as engine:
        sampled = {"temperature": 0.02}
        run = engine.generate([[9, 5], [3, 7]], [{}, sampled], max_tokens=13, ignore_eos=True)
    assert run.tokens == [counting.reply(5, 13), counting.reply(7, 13)]
    assert run.accepted == run.drafted == 18
    for left_out in ("selects", "convolves"):
        assert dflash2.agreement(spec, counting.target(), run, **{left_out: False})[0] == 0


def dtypes_of_both_models(llm):
    runner = inside.runner(llm)
    selector = runner.speculator.model.model.candidate_selector
    return runner.model.lm_head.weight.dtype, selector.successor_codebook.dtype


@slow
@since_0_36
def test_a_bfloat16_head_with_sharpened_drafts_is_accepted_by_a_float16_target(tmp_path):
    config, weights = checkpoints.read(dflash2.counting_spec()["model"])
    checkpoints.write(tmp_path, config | {"dtype": "bfloat16"}, weights)
    spec = {"model": str(tmp_path), "adaptive_length": False, "draft_temperature_scale": 0.5}
    options = {"skip_tokenizer_init": True, "max_num_seqs": 2, "dtype": "float16"} | FEW_GRAPHS
    with Engine(counting.target(), spec | DRAWN, **options) as engine:
        assert engine.run(dtypes_of_both_models) == (torch.float16, torch.bfloat16)
        run = engine.generate([[9, 5]], temperature=0.02, max_tokens=13, ignore_eos=True)
    assert run.tokens == [counting.reply(5, 13)] and run.accepted == run.drafted == 9


def overstate_the_drafters_confidence(llm):
    speculator = inside.runner(llm).speculator
    propose = speculator.propose

    def overstating(*args, **kwargs):
        drafts = propose(*args, **kwargs)
        speculator.draft_logits.values.mul_(8)
        return drafts

    speculator.propose = overstating


@slow
def test_drawn_drafts_keep_the_targets_distribution_but_only_with_their_own_scores():
    def p_value(count):
        run = engine.generate([[0]] * count, temperature=1, max_tokens=3, ignore_eos=True)
        assert run.drafted > run.accepted > count // 4
        return chains.p_value(torch.tensor(run.tokens))

    options = {"skip_tokenizer_init": True, "max_num_seqs": 32, "short_cuts": True}
    options["compilation_config"] = {"decode_cudagraph_capture_request_sizes": [32]}
    with Engine(copies.chain_target(), dflash2.chain_spec(), **options) as engine:
        assert p_value(3000) > 1e-3
        engine.run(overstate_the_drafters_confidence)
        assert p_value(1500) < 1e-6


@slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("rule", [Rule.RATIO, Rule.BLOCK], ids=lambda rule: rule.name)
def test_every_verifier_reads_a_few_float32_draft_logits_beside_16_bit_logits(rule):
    """Most tiles of the vocabulary then have no candidate at all."""
    torch.manual_seed(0)
    logits = (5 * torch.randn(6, 3, 8_193)).bfloat16()
    scores, candidates = logits[:, :-1].float().topk(3)
    draft_logits = torch.full((6, 2, 8_193), -torch.inf).scatter_(2, candidates, scores.flip(2))
    rows = even_rows(logits, candidates[..., 1])
    sampling = settings(6, 8_193, rule=rule, draft_logits=draft_logits, any_filtered=False)
    by_torch, by_cpp, by_triton = (delivered(body(rows, sampling)) for body in BODIES.values())
    assert by_torch == by_cpp == by_triton and len(set(map(len, by_torch))) > 1


@slow
def test_it_drafts_for_a_target_with_recurrent_layers():
    spec, target = dflash2.spec(), tiny(DENSE)
    with Engine(target, spec, max_num_seqs=2, **FEW_GRAPHS) as engine:
        run = engine.generate([PROMPTS[0][:30], PROMPTS[1]], **GREEDY | {"max_tokens": 12})
    dflash2.assert_references(spec, target, run)


@slow
def test_beside_a_lookup_and_predictions_it_keeps_its_block_and_its_list(target, tmp_path):
    spec = listing(dflash2.spec(with_lookup=True, **DRAWN), tmp_path)
    right = references.greedy(target, PROMPTS, 24)
    with Engine(target, spec, max_num_seqs=2, **FEW_GRAPHS) as engine:
        run = engine.generate(PROMPTS, **GREEDY)
        looped = engine.generate([[3, 4] * 9], **GREEDY, allowed_token_ids=[3])
        predicted = copies.replies(engine, PROMPTS, 24, right)
    dflash2.assert_references(spec, target, run)  # Nothing repeats, so every draft is the head's.
    assert max(map(len, looped.drafts[0].values())) == 15 and looped.accepted > 10
    assert predicted.tokens == right and predicted.accepted(Source.PREDICTION) > 30


@slow
@pytest.mark.parametrize("size", [1, 2])
def test_two_ranks_give_the_references_drafts(size, target, tmp_path):
    spec = dflash2.spec(draft_tensor_parallel_size=size, **DRAWN)
    spec = listing(spec, tmp_path) if size == 2 else spec
    run, drafts, collectives = on_two_ranks(target, spec, PROMPTS, **FEW_GRAPHS)
    run.drafts = [drafts, {}]
    dflash2.assert_references(spec, target, run)
    assert (collectives == 0) == (size == 1)


@slow
def test_with_vllms_own_kernels_and_graphs(target):
    spec, env = dflash2.spec(**DRAWN), {"ASCEND_SPEC_KERNELS": "reference"}
    with Engine(target, spec, env=env, max_num_seqs=2, **FEW_GRAPHS) as engine:
        run = engine.generate(PROMPTS[1:], **GREEDY | {"max_tokens": 8})
    dflash2.assert_references(spec, target, run, at_least=6)
