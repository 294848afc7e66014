"""Two engines in rehearsal, with real Mooncake between them, against one engine."""

import pytest

from tests.support import inside, published, references, split, tiny_heads
from tests.support.checkpoints import tiny
from tests.support.drafting import FEW_GRAPHS, GREEDY
from tests.support.engines import Engine
from tests.support.methods import K

slow = pytest.mark.slow
# They end just before, at and after the end of a block, where the nodes' tables could differ.
PROMPTS = [[(7 * place + size) % 509 for place in range(size)] for size in (126, 128, 129, 300, 2)]
MTP = tiny_heads.spec("mtp")
INT8_CACHES = {"kv_cache_dtype": "int8", "attention_config": {"indexer_kv_dtype": "int8"}}
SHORT = GREEDY | {"max_tokens": 12}
SMALL = {"max_num_seqs": 2} | FEW_GRAPHS


def _with_tiny_drafter(method, **own):
    return lambda: (tiny_heads.target(method), tiny_heads.spec(method) | own, {})


CASES = {
    "sparse mtp": lambda: (published.target("glm-5"), MTP, {}),
    "eagle3": _with_tiny_drafter("eagle3"),
    "dflash": _with_tiny_drafter("dflash"),
    "latent mtp": lambda: (published.target("deepseek-v3"), MTP, {}),
    "eager mtp": lambda: (published.target("deepseek-v3"), MTP | {"enforce_eager": True}, {}),
    "int8 caches": lambda: (published.target("glm-5"), MTP, INT8_CACHES),
    **{m: _with_tiny_drafter(m) for m in ("mtp", "eagle", "dspark", "draft_model", "ngram")},
    "mlp_speculator": _with_tiny_drafter("mlp_speculator"),
}
IN_CI = ["sparse mtp", "eagle3"]
EACH_CASE = [pytest.param(name, marks=() if name in IN_CI else slow) for name in CASES]


@pytest.fixture(scope="module", params=EACH_CASE)
def nodes(request):
    model, spec, options = CASES[request.param]()
    with split.engines(model, spec, **SMALL, **options) as both:
        yield both


def on_one_engine(engine, prompts):
    engine.run(inside.forget_prefixes)
    run = engine.generate(prompts, **SHORT)
    engine.run(inside.forget_prefixes)
    return run


def assert_same(run, wanted):
    assert run.tokens == wanted.tokens
    assert run.drafts == wanted.drafts and any(run.drafts)
    assert (run.accepted, run.drafted) == (wanted.accepted, wanted.drafted)


def test_the_tokens_and_every_draft_are_one_engines(nodes):
    wanted = on_one_engine(nodes.decode, PROMPTS)
    nodes.decode.run(_scramble_cache)
    run = nodes.generate(PROMPTS, **SHORT)
    assert_same(run, wanted)
    assert run.counters["external_prefix_cache_hits"] == sum(map(len, PROMPTS))
    assert [node.run(split.held_blocks) for node in (nodes.prefill, nodes.decode)] == [0, 0]


def _scramble_cache(llm):
    """The blocks would otherwise still hold what this node has just computed itself."""
    for cache in inside.runner(llm).kv_caches:
        cache.fill_(float("nan") if cache.is_floating_point() else 77)


def test_only_what_follows_a_cached_prefix_is_transferred(nodes):
    longer = [PROMPTS[3][:200] + [5] * 90]
    wanted = on_one_engine(nodes.decode, longer)
    nodes.generate(PROMPTS[3:4], **SHORT)
    run = nodes.generate(longer, **SHORT)
    assert_same(run, wanted)
    assert run.counters["external_prefix_cache_hits"] == len(longer[0]) - 128


def test_an_arriving_request_brings_its_prediction(nodes):
    (reply,) = on_one_engine(nodes.decode, PROMPTS[:1]).tokens
    run = nodes.generate(PROMPTS[:1], **SHORT, extra_args={"prediction": reply})
    assert run.tokens == [reply] and run.accepted >= len(reply) * 2 // 3


def test_a_steps_output_waits_for_the_drafter(nodes):
    """The CPU does all work at once, so this looks at the order that an NPU would keep."""

    def orders(llm):
        runner, found = inside.runner(llm), []
        propose, sample = runner.speculator.propose, runner.sample_tokens

        def proposing(*args, **kwargs):
            drafts = propose(*args, **kwargs)
            found.append(runner.main_stream.add_work())
            return drafts

        def sampling(*args):
            output = sample(*args)
            found[-1] = runner.output_copy_stream.is_ordered_after(found[-1])
            return output

        runner.speculator.propose, runner.sample_tokens = proposing, sampling
        try:
            inside.generate(llm, PROMPTS[:1], [{"max_tokens": 1}])
        finally:
            runner.speculator.propose = propose
            del runner.sample_tokens
        return found

    assert nodes.prefill.run(orders) == [True]


@pytest.fixture
def tuned(shared):
    """The target drafts for itself, so every draft token is right if the drafter's cache is."""
    spec = tiny_heads.spec("draft_model") | {"adaptive_length": True}
    return shared("tuned", lambda: split.engines(tiny("small-vocabulary"), spec, max_num_seqs=4))


def _draft(nodes, on_prefill, on_decode):
    for node, lengths in ((nodes.prefill, on_prefill), (nodes.decode, on_decode)):
        node.run(inside.forget_prefixes)
        node.run(inside.dictate_steps, lengths)


def test_a_draft_model_that_rests_on_the_prefill_node_still_fills_its_cache(tuned):
    _draft(tuned, on_prefill=[0], on_decode=[K])
    tuned.decode.run(_scramble_cache)
    run = tuned.generate(PROMPTS, **GREEDY)
    assert run.tokens == references.greedy(tiny("small-vocabulary"), PROMPTS, 24)
    assert run.accepted == run.drafted > 0


def test_the_prefill_node_catches_up_on_a_reply_that_its_drafter_skipped(tuned):
    _draft(tuned, on_prefill=[0], on_decode=[K])
    earlier = tuned.prefill.generate(PROMPTS[:1], **GREEDY | {"max_tokens": 140})
    next_turn = [PROMPTS[0] + earlier.tokens[0] + [3, 4]]
    run = tuned.generate(next_turn, **GREEDY)
    assert run.accepted == run.drafted > 0


def test_the_decode_node_catches_up_only_on_what_it_skipped_itself(tuned):
    def note_catch_ups(llm):
        speculator = inside.runner(llm).speculator
        speculator.first_read, fill = [], speculator._fill_cache

        def filling(step, pieces):
            speculator.first_read += [start for _, start, _ in pieces]
            fill(step, pieces)

        speculator._fill_cache = filling

    _draft(tuned, on_prefill=[K], on_decode=[0])
    for shift in range(14):  # Its drafter now has nothing in any block.
        tuned.decode.generate([[token + shift % 2 for token in PROMPTS[3][shift:]]], max_tokens=1)
    _draft(tuned, on_prefill=[K], on_decode=[0, 0, 0, K])
    tuned.decode.run(note_catch_ups)
    run = tuned.generate(PROMPTS[3:4], **GREEDY)
    assert run.accepted == run.drafted > 0
    first_read = tuned.decode.run(lambda llm: inside.runner(llm).speculator.first_read)
    assert first_read and min(first_read) >= len(PROMPTS[3]) - 1


def test_a_decode_node_stays_on_its_graphs_while_requests_keep_arriving(tuned):
    _draft(tuned, on_prefill=[K], on_decode=[K])
    prompts = [[(3 * place + n) % 509 for place in range(5 + 11 * n)] for n in range(16)]
    params = tuned.prepare(prompts, **GREEDY)
    replies, steps = tuned.decode.run(split.arrive_one_by_one, prompts, params, steps_apart=2)
    tuned.prefill.run(split.idle)
    assert replies == references.greedy(tiny("small-vocabulary"), prompts, 24)
    assert steps["joined a batch"] >= 8, steps
    assert steps["on graphs"] == steps["steps"] and not steps["waits"], steps


@pytest.mark.parametrize("name", EACH_CASE[:1] + [pytest.param(n, marks=slow) for n in CASES][1:])
def test_the_example_connector_gives_one_engines_drafts(name, tmp_path):
    model, spec, options = CASES[name]()
    folder = {"shared_storage_path": str(tmp_path)}
    files = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}
    options |= {"kv_transfer_config": files | {"kv_connector_extra_config": folder}}
    options |= {"enable_chunked_prefill": False, "max_model_len": 512}
    prompts = [*PROMPTS[2:4], PROMPTS[3][5:135]]
    with Engine(model, spec, **SMALL, **options) as engine:
        wanted = on_one_engine(engine, prompts)
        engine.run(_scramble_cache)
        run = engine.generate(prompts, **SHORT)
    assert_same(run, wanted)
    assert run.counters["external_prefix_cache_hits"] >= 384
