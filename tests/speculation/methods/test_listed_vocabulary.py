"""A drafter with a list reads only its rows, drafts only its tokens, and changes no reply."""

import itertools
from collections import Counter

import pytest
import torch
from scipy.stats import chisquare

from tests.support import chains, checkpoints, inside, mtp, references, steps, tiny_heads
from tests.support.chains import DRAFTER, START, TARGET, THREE
from tests.support.checkpoints import tiny, with_padded_vocabulary
from tests.support.engines import Engine, EngineError
from tests.support.listed import LISTED, assert_reference_drafts, listing
from tests.support.methods import K
from tests.support.prompts import TINY_PROMPTS
from tests.support.quantized import quantized
from tests.support.two_ranks import on_two_ranks

slow = pytest.mark.slow
FEW_GRAPHS = {"max_num_seqs": 2, "max_num_batched_tokens": 64}


def output_rows_read(llm):
    """By each product with an output layer in a steady step's graphs, and that step's counts."""
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

    runner = inside.runner(llm)
    layers = [*runner.model.modules(), *runner.speculator.model.modules()]
    heads = {
        each.quant_method._packed.data_ptr() for each in layers if isinstance(each, ParallelLMHead)
    }
    names, rows = steps.begin(llm, 1, steps.GREEDY), Counter()

    def note(graph):
        for task in graph.tasks:
            if "linear" in str(task.run) and task.args[1].data_ptr() in heads:
                rows[task.args[1].numel() // task.args[0].shape[-1]] += 1
        type(graph).replay(graph)

    for graph in runner.cudagraph_manager.graphs.values():
        graph.captured.replay = lambda graph=graph.captured: note(graph)
    (counts,) = steps.counts_of(llm, 1)
    read = dict(rows)
    steps.end(llm, names)
    return read, counts.launches["graph"], counts.waits.total()


def tied(folder):
    config, weights = checkpoints.read(tiny("small-vocabulary"))
    del weights["lm_head.weight"]
    mtp.save(folder, config | {"tie_word_embeddings": True}, weights, tiny("small-vocabulary"))
    return str(folder)


# Method, what differs, and the rows of the drafter's output layer that are left, with padding.
CASES = [
    ("eagle", "borrowed", 192),
    pytest.param("eagle3", "probabilistic", 64, marks=slow),  # it has only 100 tokens
    pytest.param("eagle3", "greedy", 64, marks=slow),
    pytest.param("draft_model", "tied", 192, marks=slow),
    pytest.param("draft_model", "probabilistic", 192, marks=slow),
    pytest.param("mlp_speculator", "greedy", 192, marks=slow),
    pytest.param("mlp_speculator", "probabilistic", 192, marks=slow),
    pytest.param("mtp", "greedy", 192, marks=slow),
    pytest.param("mtp", "glm", 192, marks=slow),
]


@pytest.mark.parametrize(("name", "kind", "rows"), CASES)
def test_only_listed_rows_are_read_and_drafts_are_the_references(name, kind, rows, tmp_path):
    target = mtp.tiny_glm() if kind == "glm" else tiny_heads.target(name)
    spec = listing(tiny_heads.spec(name), tmp_path)
    if kind == "tied":
        target = spec["model"] = tied(tmp_path)
    if kind == "probabilistic":
        spec["draft_sample_method"] = kind
    with Engine(target, spec, **FEW_GRAPHS) as engine:
        run = engine.generate(TINY_PROMPTS, max_tokens=16, ignore_eos=True)
        assert engine.run(output_rows_read) == ({512: 1, rows: K}, 4, 0)
    assert run.tokens == references.greedy(target, TINY_PROMPTS, 16)
    assert set(run.tokens[0]) - set(LISTED)  # so the target kept its whole layer
    for prompt, reply, drafts in zip(TINY_PROMPTS, run.tokens, run.drafts, strict=True):
        assert_reference_drafts(spec, target, prompt + reply, drafts)


@slow
@pytest.mark.parametrize(
    ("name", "size"),
    [("eagle", 1), ("eagle", 2), ("eagle3", 2), ("draft_model", 2), ("mlp_speculator", 1)],
)
def test_a_list_serves_a_drafter_that_is_whole_or_split(name, size, tmp_path):
    target, spec = tiny_heads.target(name), listing(tiny_heads.spec(name), tmp_path)
    spec["draft_tensor_parallel_size"] = size
    run, drafts, collectives = on_two_ranks(target, spec, TINY_PROMPTS)
    assert_reference_drafts(spec, target, TINY_PROMPTS[0] + run.tokens[0], drafts)
    assert (collectives == 0) == (size == 1)


@slow
@pytest.mark.parametrize("kind", ["padded", "int8"])
def test_a_list_serves_a_drafter_unlike_its_target(kind, tmp_path):
    target = tiny("small-vocabulary")
    drafter = quantized(target, "compressed-dynamic")
    if kind == "padded":
        drafter = with_padded_vocabulary(tiny("llama"), "llama")
        target = tiny("llama")
    replies = references.greedy(target, TINY_PROMPTS, 16)
    spec = tiny_heads.spec("draft_model") | {"model": drafter}
    spec = listing(spec, tmp_path, replies[0]) | {"draft_sample_method": "probabilistic"}
    with Engine(target, spec, **FEW_GRAPHS) as engine:
        run = engine.generate(TINY_PROMPTS, max_tokens=16, ignore_eos=True)
    assert run.tokens == replies and run.accepted >= 8
    assert {token for row in run.drafts[1].values() for token in row} <= set(replies[0])


@slow
def test_a_list_with_none_of_a_heads_tokens_is_refused(tmp_path):
    spec = listing(tiny_heads.spec("eagle3"), tmp_path, [301, 303])
    with pytest.raises(EngineError, match="100 tokens, and draft_vocabulary lists none"):
        Engine(tiny("small-vocabulary"), spec)


@pytest.mark.parametrize(
    "own",
    [
        {"draft_sample_method": "probabilistic"},
        pytest.param({}, marks=slow),
        pytest.param(
            {"draft_sample_method": "probabilistic", "rejection_sample_method": "block"}, marks=slow
        ),
    ],
    ids=["ratio", "match", "block"],
)
def test_three_sampled_tokens_follow_the_target_though_one_is_not_listed(own, tmp_path):
    spec = {"model": chains.model(tmp_path / "drafter", DRAFTER), "num_speculative_tokens": 2}
    spec = listing(spec | own | {"adaptive_length": False}, tmp_path, [40, 100])
    options = {"max_num_seqs": 128, "num_gpu_blocks_override": 300, "max_model_len": 128}
    options["compilation_config"] = {"decode_cudagraph_capture_request_sizes": [128]}
    with Engine(chains.model(tmp_path / "target", TARGET), spec, **options) as engine:
        run = engine.generate([[START]] * 1500, temperature=1, max_tokens=4)
    drafted = {token for drafts in run.drafts for row in drafts.values() for token in row}
    assert drafted == {40, 100} and 0.05 < run.accepted / run.drafted < 0.6
    seen = Counter(tuple(reply[1:]) for reply in run.tokens)
    outcomes = list(itertools.product(range(3), repeat=3))
    counts = torch.tensor([seen[tuple(THREE[list(each)].tolist())] for each in outcomes])

    def p_value(step):
        expected = torch.stack([step[0, a] * step[a, b] * step[b, c] for a, b, c in outcomes])
        return chisquare(counts, expected.double() * 1500 / expected.double().sum()).pvalue

    assert p_value(TARGET) > 1e-3
    assert p_value(TARGET * torch.tensor([1, 0.7, 1])) < 1e-6  # had the unlisted one been slighted
