"""Adapters in rehearsal, against transformers on the merged weights in float32."""

import json
from dataclasses import dataclass
from functools import partial

import pytest

from tests.support import (
    adapters,
    inside,
    methods,
    published,
    quantized,
    references,
    steps,
    tiny_heads,
)
from tests.support.checkpoints import tiny
from tests.support.drafting import GREEDY
from tests.support.engines import Engine
from tests.support.fake_quantization import texts_of
from tests.support.servers import serving

slow = pytest.mark.slow
PROMPT = [(7 * place + 3) % 509 for place in range(140)]
SMALL = {"max_num_seqs": 4, "compilation_config": {"decode_cudagraph_capture_request_sizes": [4]}}
COUNT = GREEDY["max_tokens"]


@dataclass
class Adapted:
    """Three adapters of unlike ranks and the base model, which is the last."""

    requests: list
    replies: list

    @classmethod
    def of(cls, model, folder, reference=None, prompt=PROMPT, **options):
        folders = [adapters.random(model, folder / f"r{r}", r, **options) for r in (16, 4, 8)]
        reference = reference or model
        merged = [adapters.merged(reference, each, f"{each}-merged") for each in folders]
        replies = [references.greedy(each, [prompt], COUNT)[0] for each in (*merged, reference)]
        assert len(set(map(tuple, replies))) == 4
        return cls([*map(adapters.request, folders, (1, 2, 3)), None], replies)

    def check(self, engine, order, prompt=PROMPT, **params):
        wanted = [self.requests[index] for index in order]
        run = engine.run(adapters.generate, [prompt] * len(order), GREEDY | params, wanted)
        assert run.tokens == [self.replies[index] for index in order]
        return run


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    return Adapted.of(tiny("small-vocabulary"), tmp_path_factory.mktemp("adapters"), strength=0.1)


@pytest.fixture
def self_drafting(shared):
    """The base model drafts, so an adapter's reply accepts some of its tokens and not all."""
    spec = tiny_heads.spec("draft_model") | {"with_lookup": True}
    model = tiny("small-vocabulary")
    return shared("lora", lambda: Engine(model, spec, **SMALL, **adapters.OPTIONS))


def test_two_adapters_and_the_base_in_one_batch(self_drafting, adapted):
    adapted.check(self_drafting, [0, 3, 1, 0])
    for index in (0, 1):
        run = adapted.check(self_drafting, [index])
        assert 0 < run.accepted < run.drafted


def test_more_adapters_than_the_device_holds_take_turns(self_drafting, adapted):
    adapted.check(self_drafting, [2, 1, 0, 3, 1, 2, 3, 0])


def test_a_cached_prefix_serves_only_its_own_adapter(self_drafting, adapted):
    self_drafting.run(inside.forget_prefixes)
    runs = [adapted.check(self_drafting, [index]) for index in (0, 1, 3, 0)]
    assert [run.outputs[0].num_cached_tokens for run in runs] == [0, 0, 0, 128]


def _counts(llm, requests):
    names = adapters.add_requests(llm, requests)
    try:
        steps.counts_of(llm, 3)
        return steps.counts_of(llm, 12)
    finally:
        steps.end(llm, names)


def test_a_steady_step_has_as_many_launches_as_without_lora_and_no_wait(adapted):
    def launches(requests, **options):
        with Engine(
            tiny("small-vocabulary"), tiny_heads.spec("eagle3"), **SMALL, **options
        ) as engine:
            counts = engine.run(_counts, requests)
        assert not any(step.waits for step in counts)
        assert min(step.launches["graph"] for step in counts) == 4
        return [step.launches for step in counts]

    mixed = [adapted.requests[index] for index in (0, 3, 1)]
    assert launches(mixed, **adapters.OPTIONS) == launches([None] * 3)


@pytest.mark.parametrize("sharing", [{"cache_salt": "a"}, {"share_replies": True}], ids=str)
def test_a_kept_reply_drafts_only_under_its_own_adapter(sharing, adapted, tmp_path):
    """The twin has the same weights under another name, so the first reply would suit it well."""
    first = adapted.requests[0]
    twin = adapters.request(first.lora_path, 4)
    twin.lora_name = "twin"
    prompt = {"prompt_token_ids": PROMPT} | {k: v for k, v in sharing.items() if k == "cache_salt"}
    spec = tiny_heads.spec("suffix") | {k: v for k, v in sharing.items() if k != "cache_salt"}
    with Engine(tiny("small-vocabulary"), spec, **SMALL, **adapters.OPTIONS) as engine:
        runs = [engine.run(adapters.generate, [prompt], GREEDY, [a]) for a in (first, twin, first)]
    assert [run.tokens for run in runs] == [adapted.replies[:1]] * 3
    assert runs[1].drafts == runs[0].drafts
    assert runs[2].accepted > runs[0].accepted + COUNT // 2


@slow
@pytest.mark.parametrize("method", methods.ALL)
def test_every_method_drafts_under_adapters(method, tmp_path):
    model = tiny_heads.target(method)
    adapted = Adapted.of(model, tmp_path)
    with Engine(
        model, tiny_heads.spec(method), whole_start=True, **SMALL, **adapters.OPTIONS
    ) as engine:
        assert adapted.check(engine, [0, 3, 1]).drafted


FAMILIES_IN_CI = ["deepseek-v3", "qwen3.5"]


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in FAMILIES_IN_CI else slow) for n in published.TARGETS]
)
def test_every_family(name, tmp_path):
    model, prompt = published.target(name), PROMPT[:20]
    strength = 30 if "granite" in name else 0.3  # Granite's multipliers damp every layer.
    reference = published.for_transformers(name)
    adapted = Adapted.of(model, tmp_path, reference, prompt, strength=strength)
    spec = tiny_heads.spec("mtp" if name in published.WITH_MTP else "ngram")
    own_code = {"trust_remote_code": published.has_own_code(model)}
    with Engine(model, spec, **SMALL, **adapters.OPTIONS, **own_code) as engine:
        assert adapted.check(engine, [0, 3, 1], prompt).drafted


@slow
@pytest.mark.parametrize(
    "options",
    [
        {"tensor_parallel_size": 2},
        {"pipeline_parallel_size": 2},
        {"enforce_eager": True},
        {"short_cuts": True},
        {"env": {"ASCEND_SPEC_KERNELS": "reference"}, "enforce_eager": True},
    ],
    ids=str,
)
def test_other_ways_to_run(options, adapted):
    spec = tiny_heads.spec("draft_model")
    with Engine(tiny("small-vocabulary"), spec, **SMALL, **adapters.OPTIONS, **options) as engine:
        assert adapted.check(engine, [0, 3, 1]).accepted


@pytest.mark.parametrize(
    "layout", ["ascend-dynamic", pytest.param("compressed-static", marks=slow)]
)
def test_a_w8a8_target_adds_the_adapter_in_floats(layout, adapted):
    source = tiny("small-vocabulary")
    folder, wanted = quantized.quantized(source, layout), [adapted.requests[i] for i in (0, 3, 1)]
    spec = tiny_heads.spec("draft_model") | {"model": folder}
    options = SMALL | adapters.OPTIONS | {"before_start": quantized.record_rounding}
    with Engine(folder, spec, **options) as engine:
        run = engine.run(adapters.generate, [PROMPT[:20]] * 3, GREEDY, wanted)
        rows = engine.run(quantized.rounded_rows)
    for adapter, text in zip(wanted, texts_of(run), strict=True):
        edit = adapter and partial(adapters.apply_to, adapter=adapter.lora_path)
        (table,) = quantized.fake_log_probabilities(source, layout, [text], rows, edit=edit)
        assert table[-COUNT - 1 : -1].argmax(dim=1).tolist() == text[-COUNT:]
    assert len(set(map(tuple, run.tokens))) == 3 and run.accepted


@slow
def test_a_server_serves_its_adapters_by_name(adapted):
    modules = [
        f"{name}={each.lora_path}" for name, each in zip("ab", adapted.requests, strict=False)
    ]
    flags = ["--enable-lora", "--max-loras=2", "--max-num-seqs=2", "--lora-modules", *modules]
    flags.append(f"--speculative-config={json.dumps(tiny_heads.spec('draft_model'))}")
    with serving(tiny("small-vocabulary"), *flags) as server:
        for name, reply in zip("abm", [adapted.replies[i] for i in (0, 1, 3)], strict=True):
            body = {"model": name, "prompt": PROMPT, "return_token_ids": True} | GREEDY
            assert server.post("/v1/completions", body).json()["choices"][0]["token_ids"] == reply
