"""Grammars, penalties and logit bias are verified on graphs, with the eager code's results."""

from contextlib import contextmanager

import pytest
from vllm.sampling_params import StructuredOutputsParams

from tests.support import inside, steps, tiny_heads
from tests.support.checkpoints import tiny
from tests.support.engines import Engine
from vllm_ascend_spec.ascend.ops import workspace
from vllm_ascend_spec.ascend.sampler import SamplingMode

K = 3
MAX_LAUNCHES = 20
SEEDED = {"temperature": 0.8, "top_k": 20, "seed": 5}


def grammar(regex):
    return {"structured_outputs": StructuredOutputsParams(regex=regex), "ignore_eos": False}


ENDLESS = grammar("[ab]{900}")
PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.3}
FEW_TOKENS = {"allowed_token_ids": [3, 4, 5]}  # so that a lookup finds drafts, and some are right
REQUESTS = [
    grammar("(aaaab|cd){12}"),  # It refuses many of a lookup's drafts.
    PENALTIES | FEW_TOKENS,
    {},
    ENDLESS | {"frequency_penalty": 0.2},
    {"logit_bias": {3: 9, 4: 8.5}, "repetition_penalty": 1.1},
    {"logit_bias": {7: 50, 8: 30}, "stop_token_ids": [7], "min_tokens": 9},
    grammar("ab") | {"min_tokens": 9},  # It leaves only a stop token, too early.
]


def in_parts_of_two_requests():
    workspace.LOGITS_AT_ONCE = 2 * (K + 1) * 512


ENGINES = {
    "torch": {},
    "bfloat16 in parts": {"before_start": in_parts_of_two_requests, "dtype": "bfloat16"},
    "short cuts": {"short_cuts": True},
}


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=[pytest.mark.slow] * (name != "torch")) for name in ENGINES],
)
def engine(request):
    spec = tiny_heads.spec("ngram") | {"num_speculative_tokens": K, "adaptive_length": True}
    options = {"compilation_config": {"decode_cudagraph_capture_request_sizes": [8]}}
    options |= {"max_num_seqs": 8, "enable_prefix_caching": False} | ENGINES[request.param]
    with Engine(tiny("small-vocabulary"), spec, **options) as engine:
        engine.edits_eagerly = request.param == "short cuts"
        yield engine


@contextmanager
def verifying_eagerly(llm):
    sampler = inside.runner(llm).sampler
    sampler.mode_of = lambda slots: SamplingMode.EAGER
    try:
        yield
    finally:
        del sampler.mode_of


def run_and_eager_steps(llm, params, lengths):
    """Also returns the number of decode steps that verified eagerly."""
    graphs, eager_steps = inside.runner(llm).cudagraph_manager, []

    def noting(*counts, store=graphs.store_eager_counts):
        eager_steps.append(store(*counts))

    graphs.store_eager_counts = noting
    inside.dictate_requests(llm, lengths)
    prompts = [[3, 4, 5, 3, 4][: 2 + place % 4] * 2 for place in range(len(params))]
    try:
        return inside.generate(llm, prompts, params), len(eager_steps)
    finally:
        del graphs.store_eager_counts


def eager_run(llm, params):
    with verifying_eagerly(llm):
        run, eager_steps = run_and_eager_steps(llm, params, [0])
    assert eager_steps
    return run


@pytest.mark.parametrize("draws", [{"temperature": 0}, SEEDED], ids=["greedy", "seeded"])
def test_a_graph_gives_the_eager_codes_tokens_at_any_draft_length(engine, draws):
    # The requests end one by one, so later steps have more padding, and some have no grammar.
    params = [
        {"max_tokens": 12 + 2 * place, "ignore_eos": True} | draws | own
        for place, own in enumerate(REQUESTS)
    ]
    wanted = engine.run(eager_run, params)
    assert len(wanted.tokens[5]) == 10 and wanted.endings[6][1] == "ab"
    for lengths in ([K], [1, K, 0, 2]):
        run, eager_steps = engine.run(run_and_eager_steps, params, lengths)
        assert run.endings == wanted.endings and 0 < run.accepted < run.drafted
        assert bool(eager_steps) == engine.edits_eagerly


def test_a_request_inherits_no_mask_and_no_penalty_from_an_earlier_one(engine):
    shared = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}
    for owns in ([ENDLESS, {}], [PENALTIES, {}], [{}, ENDLESS], [{"min_tokens": 2}, {}]):
        params = [shared | own for own in owns]
        run, eager_steps = engine.run(run_and_eager_steps, params, [K])
        assert run.tokens == engine.run(eager_run, params).tokens
        assert bool(eager_steps) == (engine.edits_eagerly and ENDLESS not in owns)


def take_graph_counts(worker):
    counts = [step.launches["graph"] for step in worker.model_runner.step_counts]
    worker.model_runner.step_counts.clear()
    return counts


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"tensor_parallel_size": 2},
        {"pipeline_parallel_size": 2},
        {"env": {"ASCEND_SPEC_KERNELS": "triton"}},
    ],
    ids=["tensor parallel", "pipeline parallel", "triton"],
)
def test_split_models_and_tritons_kernels_verify_them_on_graphs_too(options):
    # Logprobs send a batch to eager code.
    params = [
        REQUESTS[0] | {"max_tokens": 8},  # It ends with a step for the grammar alone.
        REQUESTS[1] | SEEDED | {"max_tokens": 5, "ignore_eos": True},
    ]
    spec = tiny_heads.spec("draft_model") | {"num_speculative_tokens": 2}
    spec["grammar_drafts"] = False  # Their graph would hide a missing one in the counts.
    graphs = {"decode_cudagraph_capture_request_sizes": [2]}
    target, prompts = tiny("small-vocabulary"), [[3, 4, 5] * 2] * 2
    with Engine(target, spec, max_num_seqs=2, compilation_config=graphs, **options) as engine:
        run = engine.generate(prompts, params)
        on_graphs = engine.run(lambda llm: llm.collective_rpc(take_graph_counts))[-1]
        eager = engine.generate(prompts, params, logprobs=0)
        without = engine.run(lambda llm: llm.collective_rpc(take_graph_counts))[-1]
    assert run.tokens == eager.tokens and run.drafted
    assert max(on_graphs) == 4 and max(without) == 3 and 3 not in on_graphs


def steady_counts(llm, sampling):
    inside.dictate_steps(llm, [K])
    names = [steps.add_request(llm, length, **sampling) for length in (11, 108)]
    try:
        while len(inside.scheduler(llm).running) < 2:  # A grammar is compiled in the background.
            llm.llm_engine.step()
        return steps.counts_of(llm, 24)[2:]  # The longer request outgrows its first KV block.
    finally:
        steps.end(llm, names)


@pytest.mark.parametrize(
    "own", [ENDLESS, PENALTIES, ENDLESS | PENALTIES | SEEDED], ids=["grammar", "penalties", "both"]
)
def test_a_steady_step_is_a_few_graphs_few_launches_and_no_wait(engine, own):
    if engine.edits_eagerly:
        pytest.skip("The CPU's short cuts need not save launches.")
    counts = engine.run(steady_counts, steps.GREEDY | own)
    assert any("aten::index_copy_.default" in step.launches for step in counts)  # a new block
    graphs = 4 if own is PENALTIES else 5  # The fifth picks the grammar's draft tokens.
    assert {(step.launches["graph"], step.waits.total()) for step in counts} == {(graphs, 0)}
    assert max(step.launches.total() for step in counts) <= MAX_LAUNCHES, counts
