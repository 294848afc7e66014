"""Which batches have graphs, within the budget."""

from itertools import product
from types import SimpleNamespace

import pytest
import torch

from tests.support import inside, tiny_heads
from tests.support.checkpoints import tiny
from tests.support.engines import Engine
from vllm_ascend_spec import upstream
from vllm_ascend_spec.ascend.graphs.shapes import GraphShapes
from vllm_ascend_spec.ascend.graphs.source_graphs import SourceGraphs
from vllm_ascend_spec.ascend.graphs.verification import Verification, VerificationGraphs
from vllm_ascend_spec.ascend.limits import MAX_GRAPHS, STREAMS
from vllm_ascend_spec.ascend.ops import choice
from vllm_ascend_spec.ascend.ops.choice import Kernels
from vllm_ascend_spec.ascend.ops.verify import Rule
from vllm_ascend_spec.ascend.sampler import Edits, SamplingMode
from vllm_ascend_spec.speculation.lookup.source import DraftSource

TARGET = "small-vocabulary"


@pytest.fixture(scope="module")
def engine():
    spec = tiny_heads.spec("eagle") | {"adaptive_length": True, "num_speculative_tokens": 2}
    with Engine(tiny(TARGET), spec, max_num_seqs=3, whole_start=True) as engine:
        yield engine


def test_an_engine_captures_the_graphs_that_the_budget_counts(engine):
    def captured_and_counted(llm):
        runner = inside.runner(llm)
        graphs, later = runner.cudagraph_manager, runner.speculator.decode_cudagraph_manager
        # Editing logits, and a corpus, take only what the budget can spare.
        edits = [key for key in graphs.graphs if getattr(key.variant, "edits", None)]
        sources = [key.variant.source for key in graphs.graphs if key.stage.name == "SOURCES"]
        counted = (runner.mixer.predictions, runner.mixer.grammar)
        optional = len(edits) + sum(source not in counted for source in sources)
        return len(graphs.graphs) + len(later.graphs) - optional, graphs.shapes.count, len(edits)

    sizes, lengths, graphs_each = 3, 3, 5  # the target, its drafter and three ways to verify
    later_steps, predictions = sizes, 3  # the latter for 1, 2 and 4 tiles
    grammars = 1
    expected = 1 + sizes * lengths * graphs_each + later_steps + predictions + grammars
    assert engine.run(captured_and_counted) == (expected, expected, 2 * sizes * lengths)


def test_start_up_has_replayed_every_graph_and_updated_its_attention(engine):
    def unused(llm):
        runner = inside.runner(llm)
        managers = runner.cudagraph_manager, runner.speculator.decode_cudagraph_manager
        graphs = [graph for manager in managers for graph in manager.graphs.values()]
        # An update is work too, so only the list of steps shows that a replay came after it.
        return [g for g in graphs if "steps" not in vars(g.captured) or 0 in g._bounds], len(graphs)

    never_replayed, count = engine.run(unused)
    assert not never_replayed and count > 50


def test_in_a_step_with_a_prefill_a_drafters_later_draft_steps_are_graphs(engine):
    def graphs_in_the_first_step(llm):
        inside.dictate_steps(llm, [2])
        (counts := inside.runner(llm).step_counts).clear()
        inside.generate(llm, [[7, 8, 9]] * 3, [{"max_tokens": 4}] * 3)
        return counts[0].launches["graph"]

    assert engine.run(graphs_in_the_first_step) == 1


def shapes_of(llm, target, spec, requests, **options):
    from vllm import EngineArgs

    limits = {"max_num_seqs": requests, "max_num_batched_tokens": 16 * requests}
    context = {"hf_overrides": {"max_position_embeddings": 40960}, "max_model_len": 40960}
    arguments = EngineArgs(target, speculative_config=spec, **limits, **context, **options)
    return GraphShapes(arguments.create_engine_config())


@pytest.mark.parametrize(
    ("name", "ceiling", "most"), list(product(["suffix", "eagle", "eagle+"], [4, 15], [100, 1024]))
)
def test_every_decode_batch_fits_a_graph_within_the_budget(engine, name, ceiling, most):
    own = {"adaptive_length": True, "num_speculative_tokens": ceiling, "with_lookup": "+" in name}
    spec = tiny_heads.spec(name.rstrip("+")) | own
    shapes = engine.run(shapes_of, tiny(TARGET), spec, most)
    assert shapes.count <= MAX_GRAPHS and shapes.fit(most, ceiling) == (most, ceiling)
    assert shapes.widths == ([2048, 40960] if shapes.is_thinned else [2048, 9216, 40960])
    for requests, drafts in product(range(1, most + 1), range(ceiling + 1)):
        padded = shapes.fit(requests, drafts)
        assert requests <= padded.requests <= 2 * requests and drafts <= padded.drafts
        assert drafts or not padded.drafts  # plain decoding pays for no row of a draft
    for verified, wanted in product(range(16 if "+" in name else 0), range(ceiling + 1)):
        padded = shapes.fit_proposer(most, verified, wanted)
        assert padded.drafts >= verified and wanted <= shapes.draft_steps(padded, wanted) <= ceiling
        assert wanted != 1 or shapes.draft_steps(padded, wanted) == 1


def verifications(llm, shapes, kernels, spare):
    """Returns the number of graphs, and the shapes that have one for a greedy, penalized batch."""
    with upstream.temporarily(choice, current=lambda: kernels):
        graphs = VerificationGraphs(shapes.all, Rule.MATCH, spare)
    for shape, mode in product(shapes.all, list(SamplingMode)[: SamplingMode.EAGER]):
        assert graphs.fit(shape, Verification(Edits.NONE, mode)).edits is Edits.NONE
    penalized = Verification(Edits.ALL, SamplingMode.GREEDY)
    served = [shape for shape in sorted(shapes.all) if graphs.fit(shape, penalized)]
    return sum(map(len, graphs.shapes_by_kind().values())), served


@pytest.mark.parametrize("kernels", [Kernels.TRITON, Kernels.TORCH])
@pytest.mark.parametrize("spare", [0, 7])
def test_graphs_that_edit_logits_take_none_from_plain_requests(engine, kernels, spare):
    spec = tiny_heads.spec("suffix") | {"adaptive_length": True}
    shapes = engine.run(shapes_of, tiny(TARGET), spec, 256)
    count, served = engine.run(verifications, shapes, kernels, spare)
    assert count <= 3 * len(shapes.all) + spare
    assert served == sorted(shapes.all)[: spare // 2 if kernels is Kernels.TORCH else None]


def source_graphs(llm, shapes, more_sources):
    """Returns the sources' graphs, when the budget has none to spare for them."""
    predictions = DraftSource()
    predictions.max_work = 256 * 40
    mixer = SimpleNamespace(sources=[predictions, *(DraftSource() for _ in range(more_sources))])
    graphs = SourceGraphs(mixer, shapes, torch.zeros(256, 4), shapes.mixing_count)
    return len(graphs.all), len(graphs.fit(dict.fromkeys(mixer.sources, 256), shapes.widths[0]))


@pytest.mark.parametrize("more_sources", [0, 2])
def test_more_sources_of_drafts_take_no_graph_from_plain_requests(engine, more_sources):
    shapes = engine.run(shapes_of, tiny(TARGET), tiny_heads.spec("eagle"), 256)
    count, for_a_full_batch = engine.run(source_graphs, shapes, more_sources)
    assert count <= shapes.mixing_count == 12 and for_a_full_batch == 1 + more_sources


@pytest.mark.parametrize("length", [4, 6])
def test_beside_a_lookup_the_drafters_own_length_keeps_its_graphs(engine, length):
    own = {"adaptive_length": True, "num_speculative_tokens": length, "with_lookup": True}
    shapes = engine.run(shapes_of, tiny(TARGET), tiny_heads.spec("eagle") | own, 256)
    assert shapes.is_thinned and shapes.count <= MAX_GRAPHS
    assert [shapes.fit(n, length) for n in (1, 64, 256)] == [(n, length) for n in (1, 64, 256)]
    assert {0, 1, 3, 7, 15} <= shapes.sizes.keys()


@pytest.mark.parametrize("longest", [5, 15])
def test_a_schedule_of_many_lengths_stays_within_the_budget(engine, longest):
    share, lengths = 256 // longest, range(longest, 0, -1)
    schedule = [[1 + n * share, (n + 1) * share, length] for n, length in enumerate(lengths)]
    own = {"num_speculative_tokens": longest, "num_speculative_tokens_per_batch_size": schedule}
    shapes = engine.run(shapes_of, tiny(TARGET), tiny_heads.spec("eagle") | own, 256)
    assert shapes.count <= MAX_GRAPHS
    for first, last, length in schedule:
        assert shapes.fit(first, length).drafts == shapes.fit(last, length).drafts == length


def test_any_list_of_sizes_stays_within_the_budget(engine):
    sizes = {"decode_cudagraph_capture_request_sizes": list(range(1, 257))}
    spec = tiny_heads.spec("eagle") | {"adaptive_length": True}
    shapes = engine.run(shapes_of, tiny(TARGET), spec, 256, compilation_config=sizes)
    assert shapes.count <= MAX_GRAPHS and shapes.fit(256, 4) == (256, 4)


@pytest.mark.parametrize(
    ("options", "budget", "streams_each"),
    [
        ({}, 512, 1),
        ({"tensor_parallel_size": 2}, 512, 3),
        ({"data_parallel_size": 2}, 512, 3),
        ({"tensor_parallel_size": 2, "data_parallel_size": 2}, 344, 5),
    ],
)
def test_the_budget_follows_the_process_groups(engine, options, budget, streams_each):
    spec = {"model": tiny(TARGET), "num_speculative_tokens": 3}
    shapes = engine.run(shapes_of, tiny("qwen3-moe"), spec, 256, **options)
    assert shapes.budget == budget and budget - 100 < shapes.count <= budget
    assert budget * streams_each < STREAMS and shapes.fit(256, 3) == (256, 3)
