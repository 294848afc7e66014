"""Each family with latent attention, in rehearsal, against transformers in float32."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support import checkpoints, inside, latent, mtp, published, references, tiny_heads
from tests.support.drafting import (
    FEW_GRAPHS,
    GREEDY,
    PROMPTS,
    SPEC,
    count_reference_drafts,
    generate_among_nans,
    note_drafts,
)
from tests.support.engines import Engine
from tests.support.fake_quantization import DECODE, against, texts_of
from tests.support.methods import K
from tests.support.steps import counts_of_steady_steps
from tests.support.two_ranks import watch
from tests.support.vendor_engine import checkpoints as robust
from vllm_ascend_spec.ascend.families import FAMILIES

slow = pytest.mark.slow
SPECS = {"plain": None, "suffix": tiny_heads.spec("suffix"), "mtp": SPEC}
IN_CI = [("deepseek-v3", "mtp"), ("glm-5", "mtp")]
CASES = [
    pytest.param(
        (name, method), marks=() if (name, method) in IN_CI else slow, id=f"{name} {method}"
    )
    for name in published.LATENT
    for method in SPECS
    if method != "mtp" or name in published.WITH_MTP
]


def start(name, spec=None, **options):
    return Engine(published.target(name), spec, **{"max_num_seqs": 2} | FEW_GRAPHS | options)


def assert_right(name, method, run, prompts=PROMPTS):
    folder = published.for_transformers(name)
    assert run.tokens == [references.greedy(folder, [prompt], 24)[0] for prompt in prompts]
    if method == "mtp":
        assert count_reference_drafts(SPEC, folder, run) >= 4 * K * len(prompts)


@pytest.fixture(scope="module", params=CASES)
def served(request):
    name, method = request.param
    with start(name, SPECS[method]) as engine:
        yield name, method, engine


def test_every_family_has_a_checkpoint():
    tested = {published.record(name)["config"]["architectures"][0] for name in published.LATENT}
    assert tested == {name for name, family in FAMILIES.items() if family.latent}


@pytest.mark.parametrize("budget", [33, None])
def test_chunked_prefill(served, budget):
    name, method, engine = served
    engine.run(inside.forget_prefixes)
    engine.run(inside.set_token_budget, budget)
    try:
        run = engine.generate(PROMPTS, **GREEDY | DECODE)
    finally:
        engine.run(inside.set_token_budget)
    assert_right(name, method, run)
    folder = published.for_transformers(name)
    _, error = against(run, [references.log_probabilities(folder, t) for t in texts_of(run)])
    assert error < 1e-3 and (method == "plain" or 0 < run.accepted < run.drafted)


def test_a_prefix_hit(served):
    name, method, engine = served
    engine.generate(PROMPTS[:1], max_tokens=1)
    prompts = [PROMPTS[0][:129] + [5] * 4]
    run = engine.generate(prompts, **GREEDY)
    assert run.outputs[0].num_cached_tokens == 128
    assert_right(name, method, run, prompts)


def test_preemption(served):
    name, method, engine = served
    prompts = [PROMPTS[0][:118], PROMPTS[0][30:147]]
    run = engine.run(inside.generate_in_few_blocks, 2, prompts, [GREEDY] * 2)
    assert run.counters["num_preemptions"] > 0
    assert_right(name, method, run, prompts)


def test_a_steady_step_has_no_wait_and_sparse_attention_no_graph_update(served):
    name, _, engine = served
    counts = engine.run(counts_of_steady_steps, steps=150)
    assert not any(step.waits for step in counts)
    assert min(step.launches["graph"] for step in counts) >= 3
    assert max(step.launches.total() for step in counts) <= 20
    assert any(step.updates for step in counts) == (name not in published.SPARSE)


@pytest.mark.parametrize("name", published.SPARSE)
def test_a_twin_that_attends_densely_gives_other_tokens(name):
    (wanted,) = references.greedy(published.target(name), PROMPTS[:1], 24)
    with start(name, enforce_eager=True, hf_overrides={"index_topk": 2048}) as engine:
        assert engine.generate(PROMPTS[:1], **GREEDY).tokens != [wanted]


@slow
def test_an_mtp_layer_that_chooses_its_keys_in_every_pass(tmp_path):
    config, weights = checkpoints.read(source := published.target("glm-5"))
    mtp.save(tmp_path, config | {"index_share_for_mtp_iteration": False}, weights, beside=source)
    with start("glm-5", SPEC | {"index_share_for_mtp_iteration": False}) as engine:
        run = engine.generate(PROMPTS, **GREEDY)
    assert count_reference_drafts(SPEC, str(tmp_path), run) >= 8 * K
    with pytest.raises(AssertionError):
        count_reference_drafts(SPEC, source, run)


@pytest.mark.parametrize("name", ["deepseek-v3", "deepseek-v3.2"])
def test_a_nan_in_a_freed_block_or_in_the_null_block_changes_no_reply(name):
    with start(name, SPEC, enable_prefix_caching=False, max_num_seqs=4) as engine:
        assert_right(name, "mtp", engine.run(generate_among_nans, PROMPTS, 24))


@slow
@pytest.mark.parametrize("name", published.LATENT)
@pytest.mark.parametrize("splits_experts", [False, True])
def test_two_tensor_parallel_ranks(name, splits_experts):
    method = "mtp" if name in published.WITH_MTP else "suffix"
    options = {"tensor_parallel_size": 2, "enable_expert_parallel": splits_experts}
    with start(name, SPECS[method], **options) as engine:
        engine.run(lambda llm: llm.collective_rpc(watch))
        run = engine.generate(PROMPTS, **GREEDY)
        first, second = engine.run(lambda llm: llm.collective_rpc(lambda w: dict(w.drafts)))
    run.drafts = [first["0"], first["1"]]
    assert first == second
    assert_right(name, method, run)


@slow
@pytest.mark.parametrize("name", ["deepseek-v3", "glm-5"])
def test_two_pipeline_stages(name):
    with start(name, SPEC, pipeline_parallel_size=2) as engine:
        engine.run(lambda llm: llm.collective_rpc(note_drafts))
        run = engine.generate(PROMPTS, **GREEDY)
        _, last = engine.run(lambda llm: llm.collective_rpc(lambda worker: dict(worker.drafts)))
    run.drafts = [last["0"], last["1"]]
    assert_right(name, "mtp", run)


@pytest.mark.parametrize(
    ("name", "latents", "keys"),
    [
        ("glm-5", True, True),
        pytest.param("deepseek-v3.2", True, False, marks=slow),
        pytest.param("deepseek-v3.2", False, True, marks=slow),
    ],
)
def test_int8_caches_round_as_the_reference_and_speculation_changes_nothing(name, latents, keys):
    def mean_error(model):
        """A tie may round either way, and now and then that changes which key is chosen."""
        (output,), (text,) = run.outputs, texts_of(run)
        rows = model(torch.tensor([text])).logits[0].log_softmax(dim=1)
        given = [
            row[token].logprob
            for row, token in zip(output.prompt_logprobs[1:], text[1:], strict=False)
        ]
        wanted = rows[range(len(given)), text[1 : len(given) + 1]]
        return (torch.tensor(given) - wanted)[48:].abs().mean()

    options = (latent.INT8_LATENTS if latents else {}) | (latent.INT8_KEYS if keys else {})
    with start(name, SPEC, **options) as engine:
        run = engine.generate(PROMPTS[:1], prompt_logprobs=0, **GREEDY)
        alone = engine.generate(PROMPTS[:1], extra_args={"num_speculative_tokens": 0}, **GREEDY)
        counts = engine.run(counts_of_steady_steps)
    assert run.tokens == alone.tokens and run.drafted and not alone.drafted
    assert all(not step.waits and step.launches.total() <= 20 for step in counts)
    model = AutoModelForCausalLM.from_pretrained(published.target(name), dtype=torch.float32)
    from_floats = mean_error(model.requires_grad_(False))
    assert mean_error(latent.with_int8_caches(model, latents, keys)) < from_floats / 5


@pytest.mark.parametrize(
    ("family", "method", "options"),
    [
        ("deepseek", "eagle3", {}),
        ("glm5", "dflash", latent.INT8_CACHES),
        pytest.param("deepseek", "dflash", {}, marks=slow),
        pytest.param("glm5", "eagle3", {}, marks=slow),
    ],
)
def test_a_head_with_ordinary_attention_drafts_for_a_latent_target(family, method, options):
    """These heads draft each symbol's usual successor, if they read their own cache rightly."""
    target, spec = robust.target(family), robust.spec(family, method) | {"adaptive_length": False}
    with Engine(target, spec, max_num_seqs=2, **FEW_GRAPHS, **options) as engine:
        run = engine.generate(PROMPTS, **GREEDY)
        counts = engine.run(counts_of_steady_steps)
    assert run.tokens == [references.greedy(target, [p], 24)[0] for p in PROMPTS]
    assert count_reference_drafts(spec, target, run) >= 4 * K and 0 < run.accepted < run.drafted
    assert all(not step.waits and step.launches.total() <= 20 for step in counts)


@slow
@pytest.mark.parametrize("name", ["deepseek-v3", "glm-5"])
def test_a_prediction_and_a_lookup_beside_mtp(name):
    (wanted,) = references.greedy(published.target(name), PROMPTS[:1], 24)
    with start(name, SPEC | {"with_lookup": True}) as engine:
        run = engine.generate(PROMPTS[:1], extra_args={"prediction": wanted}, **GREEDY)
    assert run.tokens == [wanted]
    assert run.outputs[0].outputs[0].spec_decode_metrics.accepted_prediction_tokens >= 16


@slow
@pytest.mark.parametrize(
    ("name", "drafter"), [("deepseek-v3", "deepseek-v3"), ("glm-5", "glm-5"), ("mixtral", "glm-5")]
)
def test_a_draft_model_with_latent_attention(name, drafter):
    spec = tiny_heads.spec("draft_model") | {"model": published.target(drafter)}
    with start(name, spec) as engine:
        run = engine.generate(PROMPTS[:1], **GREEDY)
    assert_right(name, "draft_model", run, PROMPTS[:1])
    (text,), (drafts,) = texts_of(run), run.drafts
    for length in [length for length in drafts if length <= len(text)][:4]:
        assert [drafts[length]] == references.greedy(spec["model"], [text[:length]], K)


@slow
@pytest.mark.parametrize("family", ["deepseek", "glm5"])
def test_in_float16_where_vllm_scales_the_residual_down(family):
    target, spec = robust.target(family), robust.spec(family) | {"adaptive_length": False}
    with Engine(target, spec, dtype="float16", max_num_seqs=2, **FEW_GRAPHS) as engine:
        run = engine.generate(PROMPTS, **GREEDY)
    assert run.tokens == [references.greedy(target, [prompt], 24)[0] for prompt in PROMPTS]
    assert 0 < run.accepted < run.drafted


_OWN_CONFIG = """from transformers import PretrainedConfig


class DeepseekV3Config(PretrainedConfig):
    model_type = "deepseek_v3"

    def __init__(self, max_position_embeddings=4096, **others):
        self.max_position_embeddings = max_position_embeddings
        super().__init__(**others)
"""


@slow
def test_deepseek_with_a_config_class_of_its_own_as_the_tutorials_trust_it(tmp_path):
    folder = published.edited(published.target("deepseek-v3"), tmp_path)
    (tmp_path / "configuration_deepseek.py").write_text(_OWN_CONFIG)
    with Engine(folder, SPEC, trust_remote_code=True, enforce_eager=True) as engine:
        assert_right("deepseek-v3", "mtp", engine.generate(PROMPTS, **GREEDY))
