"""Which nodes can be paired. What would be silently wrong is refused by name."""

import pytest

from tests.support import published, quantized, references, split, tiny_heads
from tests.support.checkpoints import tiny
from tests.support.drafting import FEW_GRAPHS, GREEDY
from tests.support.settings import assert_refused

slow = pytest.mark.slow
PROMPTS = [[(7 * place + size) % 509 for place in range(size)] for size in (140, 9)]
SMALL = {"max_num_seqs": 2} | FEW_GRAPHS
TWO_RANKS = {"tensor_parallel_size": 2}
MTP = tiny_heads.spec("mtp")


def stated(prefill, decode, role="kv_consumer"):
    sizes = {"prefill": {"tp_size": prefill, "dp_size": 1}, "decode": {"tp_size": decode}}
    return split.config(role, kv_connector_extra_config=sizes)


def files(**extra):
    return {"kv_connector": "ExampleConnector", "kv_role": "kv_both"} | {
        "kv_connector_extra_config": {"shared_storage_path": "kv"} | extra
    }


REFUSED = {
    "vllm-ascend's connector": (
        {"kv_transfer_config": split.config("kv_producer", kv_connector="MooncakeConnectorV1")},
        "KV connector MooncakeConnectorV1. Name vLLM's MooncakeConnector",
    ),
    "another package's": (
        {"kv_transfer_config": split.config("kv_producer", kv_connector_module_path="theirs")},
        "KV connector theirs.MooncakeConnector",
    ),
    "offloading": ({"kv_offloading_size": 1}, "KV offloading"),
    "grouped heads": ({"kv_transfer_config": stated(2, 1)}, "sizes 1 and 2"),
    "files in chunks": ({"kv_transfer_config": files()}, "--no-enable-chunked-prefill"),
    "files with adapters": ({"kv_transfer_config": files(), "enable_lora": True}, "LoRA adapter"),
    "files of two ranks": ({"kv_transfer_config": files()} | TWO_RANKS, "several ranks"),
    "files anywhere": ({"kv_transfer_config": files(shared_storage_path="")}, "Name a folder"),
}


def as_typed(options):
    from vllm.config import KVTransferConfig

    transfer = options.get("kv_transfer_config")
    return options | {"kv_transfer_config": transfer and KVTransferConfig(**transfer)}


@pytest.mark.parametrize("name", REFUSED)
def test_refused_at_start_up(ask, name):
    options, words = REFUSED[name]
    assert_refused(ask(model=tiny("small-vocabulary"), **as_typed(options)), words)


@pytest.mark.parametrize(
    "transfer", [split.config("kv_producer"), files()], ids=["mooncake", "files"]
)
def test_a_recurrent_state_is_refused(ask, transfer):
    outcome = ask(model=published.target("qwen3.5"), **as_typed({"kv_transfer_config": transfer}))
    assert_refused(outcome, "cannot transfer the recurrent state")


def test_ranks_that_hold_one_head_each_may_be_unequal(ask):
    split.needs_mooncake()
    options = as_typed({"kv_transfer_config": stated(4, 2)} | TWO_RANKS)
    assert ask(model=tiny("small-vocabulary"), **options)[0] is None


def test_a_missing_mooncake_is_named_with_its_remedies(ask):
    def without_mooncake(llm, options):
        import sys
        from unittest.mock import patch

        from tests.support.settings import configure

        with patch.dict(sys.modules, {"mooncake.engine": None}):
            return configure(llm, tiny("small-vocabulary"), (), {}, options)

    outcome = ask.run(without_mooncake, as_typed({"kv_transfer_config": split.config("kv_both")}))
    assert_refused(outcome, "extra `mooncake`", "libibverbs1", "ExampleConnector")


def _complaints(llm):
    """Collects what the connector logs on this node."""
    import logging

    handler = logging.Handler(logging.ERROR)
    llm.complaints = []
    handler.emit = lambda record: llm.complaints.append(record.getMessage())
    logging.getLogger("vllm").addHandler(handler)


def _held_after_idling(llm):
    split.idle(llm)
    return split.held_blocks(llm)


MISMATCHES = {
    "no drafter": ({"spec": None}, {}, "Give both nodes the same drafter"),
    "block size": ({"block_size": 256}, {}, "the same model, --block-size"),
    "grouped heads": (TWO_RANKS, {}, "the same --tensor-parallel-size"),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n == "no drafter" else slow) for n in MISMATCHES]
)
def test_a_mismatch_fails_the_request_and_is_named(name):
    prefill, decode, words = MISMATCHES[name]
    model, spec = tiny("small-vocabulary"), tiny_heads.spec("eagle3")
    with split.engines(model, spec, prefill, decode, enforce_eager=True) as nodes:
        nodes.decode.run(_complaints)
        run = nodes.generate(PROMPTS, **GREEDY)
        assert [reason for _, _, reason, _ in run.endings] == ["error", "error"]
        assert words in nodes.decode.run(lambda llm: llm.complaints[0])
        # It keeps the blocks until every rank of the prefill node has answered.
        split.eventually(lambda: not nodes.decode.run(_held_after_idling))
        assert nodes.decode.generate(PROMPTS, **GREEDY).tokens == references.greedy(
            model, PROMPTS, 24
        )


def assert_as_one_engine(nodes):
    run = nodes.generate(PROMPTS, **GREEDY)
    salted = [{"prompt_token_ids": prompt, "cache_salt": "alone"} for prompt in PROMPTS]
    wanted = nodes.decode.generate(salted, **GREEDY)
    assert (run.tokens, run.drafts, run.accepted) == (wanted.tokens, wanted.drafts, wanted.accepted)
    assert run.drafted and run.counters["external_prefix_cache_hits"] == sum(map(len, PROMPTS))


@slow
@pytest.mark.parametrize(
    ("name", "prefill", "decode"),
    [
        ("deepseek-v3", TWO_RANKS, {}),
        ("glm-5", TWO_RANKS, {}),
        ("deepseek-v3", {}, TWO_RANKS),
        ("mimo", TWO_RANKS, TWO_RANKS),
        ("mimo", {"pipeline_parallel_size": 2}, {}),
        ("mimo", {}, {"pipeline_parallel_size": 2}),
    ],
    ids=str,
)
def test_mtp_between_nodes_of_several_ranks(name, prefill, decode):
    model = published.target(name)
    options = SMALL | {"trust_remote_code": published.has_own_code(model)}
    with split.engines(model, MTP, prefill, decode, **options) as nodes:
        assert_as_one_engine(nodes)


@slow
def test_a_head_under_a_latent_target_runs_whole_where_the_sizes_are_stated():
    split.needs_mooncake()
    model, spec = published.target("deepseek-v3"), tiny_heads.spec("eagle3")
    prefill = TWO_RANKS | {"kv_transfer_config": stated(2, 1, "kv_producer")}
    with split.engines(
        model, spec, prefill, {"kv_transfer_config": stated(2, 1)}, **SMALL
    ) as nodes:
        assert_as_one_engine(nodes)
    with split.engines(model, spec, TWO_RANKS, enforce_eager=True) as nodes:
        nodes.decode.run(_complaints)
        assert not any(nodes.generate(PROMPTS, **GREEDY).tokens)
        assert "draft_tensor_parallel_size" in nodes.decode.run(lambda llm: llm.complaints[0])


@slow
@pytest.mark.parametrize("name", ["sliding window", "w8a8"])
def test_other_targets(name):
    model = tiny("mistral")
    if name == "w8a8":
        model = quantized.quantized(tiny("small-vocabulary"), "ascend-dynamic")
    with split.engines(model, tiny_heads.spec("draft_model") | {"model": model}, **SMALL) as nodes:
        assert_as_one_engine(nodes)
