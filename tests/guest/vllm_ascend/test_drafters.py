"""On vllm-ascend's own engine, a guest checks a drafter's weights and takes `draft_vocabulary`."""

import json

import pytest
import torch

from tests.support import checkpoints as files
from tests.support import drafter_loading, published, quantized
from tests.support.drafting import count_reference_drafts, note_drafts
from tests.support.listed import assert_reference_drafts, listing
from tests.support.methods import K
from tests.support.prompts import TINY_PROMPTS
from tests.support.published_engines import FIXED, GREEDY
from tests.support.settings import assert_refused, configure
from tests.support.vendor_engine import checkpoints, on_vllm_ascend, serving_on_vllm_ascend

pytestmark = pytest.mark.xdist_group("vllm-ascend's drafters")
slow = pytest.mark.slow
MTP = FIXED | {"method": "mtp"}
MODELSLIM = {"quantization": "ascend", "dtype": "bfloat16"}  # as its tutorials start it
DRAWN = {"draft_sample_method": "probabilistic"}
# These 66 tokens take 128 rows. A third of the tokens that the models write are not among them.
LISTED = [token for token in range(1, 100) if token % 3]
PROMPTS = [[48 + (7 * place) % 32 for place in range(24)], [60, 50, 70]]


@pytest.fixture
def host(shared):
    """An idle engine with experts, in whose process other models are loaded."""
    target = checkpoints.target("deepseek")
    return shared("host", lambda: on_vllm_ascend(target, enforce_eager=True))


def as_modelslim(folder, source, **options):
    config, weights = files.read(source)
    quantized.write(folder, config, weights, quantized.LAYOUTS["ascend-dynamic"], **options)
    return str(folder)


@pytest.mark.parametrize(
    "family", ["deepseek", *(pytest.param(name, marks=slow) for name in ("glm5", "qwen3.5"))]
)
def test_a_quantized_checkpoint_that_lacks_its_mtp_layer_is_refused(host, family, tmp_path):
    """vLLM checks no weight of a quantized model, even of one whose layers are all in floats."""
    target = as_modelslim(tmp_path, checkpoints.target(family), floats=".")
    layer = drafter_loading.own_tensors(target, MTP)
    whole, lacking = host.run(drafter_loading.load, target, MTP, [{"remove": layer}], **MODELSLIM)
    assert whole.is_clean, whole
    assert lacking.is_refused_by_us and "often drop the MTP layer" in lacking.error


@slow
@pytest.mark.parametrize("form", ["floats", "ModelSlim"])
@pytest.mark.parametrize("family", ["deepseek", "glm5", "qwen3.5"])
def test_no_tensor_of_an_mtp_layer_is_lost_unnoticed(host, family, form, tmp_path):
    target, options = checkpoints.target(family), {}
    if form == "ModelSlim":
        target, options = as_modelslim(tmp_path, target, floats="."), MODELSLIM
    assert host.run(drafter_loading.unnoticed_losses, target, MTP, **options) == []


@slow
@pytest.mark.parametrize("name", published.WITH_MTP)
def test_no_tensor_of_a_published_mtp_layer_is_lost_unnoticed(host, name):
    assert host.run(drafter_loading.unnoticed_losses, published.target(name), MTP) == []


@slow
def test_no_tensor_of_an_mtp_layer_in_int8_is_lost_unnoticed(host, tmp_path):
    target = as_modelslim(tmp_path, published.target("glm-4.7"))
    assert host.run(drafter_loading.unnoticed_losses, target, MTP, **MODELSLIM) == []


@slow
@pytest.mark.parametrize("name", drafter_loading.HEADS_THAT_VLLM_LOADS)
def test_no_tensor_of_a_published_head_is_lost_unnoticed(host, name):
    spec = FIXED | {"method": published.HEADS[name], "model": published.head(name)}
    target = published.target(published.HEADS_TARGET)
    assert host.run(drafter_loading.unnoticed_losses, target, spec) == []


@slow
def test_of_a_checkpoints_dropped_tensors_only_the_mtp_layers_own_are_named(host):
    bias = {"self_attn.o_proj.bias": torch.ones(128)}
    edits = [{"add": {f"model.layers.{n}.{k}": v for k, v in bias.items()}} for n in (1, 2)]
    _, targets, own = host.run(drafter_loading.load, checkpoints.target("deepseek"), MTP, edits)
    assert targets.is_clean
    assert "nothing read the tensors model.layers.2.self_attn.o_proj.bias." in own.complaint


@slow
def test_a_head_drafts_with_the_bias_of_its_fc(tmp_path):
    target = published.target(published.HEADS_TARGET)
    spec = FIXED | {"method": "eagle", "model": published.head("authors-eagle")}
    with on_vllm_ascend(target, spec) as engine:
        run = engine.generate(TINY_PROMPTS, **GREEDY)
    # Here a head's later passes also see the keys of rejected rows, and the reference's do not.
    # So only each draft's first token is compared.
    for drafts in run.drafts:
        drafts |= {length: tokens[:1] for length, tokens in drafts.items()}
    assert count_reference_drafts(spec, target, run) >= 4 * K
    without = published.edited(spec["model"], tmp_path, remove=["fc.bias"])
    with pytest.raises(AssertionError):
        count_reference_drafts(spec | {"model": without}, target, run)


def combined_zeros(llm, target, spec):
    from vllm.config import set_current_vllm_config

    runner = drafter_loading.new_runner(llm, target, spec)
    with set_current_vllm_config(runner.vllm_config):
        runner.load_model()
        return runner.speculator.model.combine_hidden_states(torch.zeros(1, 3 * 128)).tolist()


@slow
def test_an_eagle3_head_adds_its_bias_to_the_targets_states(host, tmp_path):
    bias, spec = torch.arange(128.0), checkpoints.spec("qwen3")
    spec["model"] = published.edited(spec["model"], tmp_path, add={"fc.bias": bias})
    assert host.run(combined_zeros, checkpoints.target("qwen3"), spec) == [bias.tolist()]


def as_a_guest(engine, target, spec, **options):
    return engine.run(configure, target, (), {}, options | {"speculative_config": spec})


@slow
def test_a_list_is_refused_from_the_config_if_the_heads_input_has_a_fixed_scale(host, tmp_path):
    target = as_modelslim(tmp_path, checkpoints.target("deepseek"), floats=".")
    quantized.copy_tokenizer(checkpoints.target("deepseek"), target)
    spec = listing(MTP, tmp_path, LISTED)
    assert as_a_guest(host, target, spec, **MODELSLIM)[0] == ("mtp", K)
    published.describe(target, {"lm_head.weight": "W8A8", "lm_head.input_scale": "W8A8"})
    assert_refused(as_a_guest(host, target, spec, **MODELSLIM), "has a fixed scale")


@slow
def test_a_list_is_refused_from_the_config_for_a_dspark_with_code_of_its_own(host, tmp_path):
    config, weights = files.read(published.head("deepspec-dspark"))
    files.write(tmp_path, config | {"architectures": ["Glm5DSparkForCausalLM"]}, weights)
    spec = listing(FIXED | {"method": "dspark", "model": str(tmp_path)}, tmp_path)
    outcome = as_a_guest(host, published.target(published.HEADS_TARGET), spec)
    assert_refused(outcome, "Glm5DSparkForCausalLM has sampling code of its own")


class MasksUnlisted:
    """A worker extension that gives the drafter's whole head's logits for listed tokens only."""

    def init_worker_extension(self):
        speculator = self.model_runner.speculator
        compute = speculator.compute_draft_logits
        is_unlisted = ~torch.isin(torch.arange(checkpoints.VOCAB), torch.tensor(LISTED))
        speculator.compute_draft_logits = lambda *args: compute(*args).masked_fill(
            is_unlisted, -torch.inf
        )


def on_each_rank(engine, function):
    return engine.run(lambda llm: llm.collective_rpc(function))


def cached_draft_logits(worker):
    cache = worker.model_runner.speculator.draft_logits
    return cache and cache.values.tolist()


def drafting(target, spec, params, **options):
    """Returns the run, and each rank's drafts, rows of LM heads and cached draft logits."""
    with on_vllm_ascend(target, spec, max_num_seqs=2, **options) as engine:
        on_each_rank(engine, note_drafts)
        run = engine.generate(PROMPTS, **params, max_tokens=20, ignore_eos=True)
        views = lambda worker: dict(worker.drafts), drafter_loading.head_rows, cached_draft_logits
        return run, *(on_each_rank(engine, view) for view in views)


@slow
@pytest.mark.parametrize(
    ("family", "method", "own", "rows", "ranks"),
    [
        ("deepseek", "mtp", {}, 128, 1),
        ("glm5", "mtp", DRAWN, 128, 1),
        ("qwen3.5", "mtp", {"use_local_argmax_reduction": True}, 128, 1),
        ("qwen3", "eagle3", DRAWN, 64, 1),  # It has a map of its own, to 100 tokens.
        ("qwen3", "dflash", {}, 128, 1),
        ("deepseek", "mtp", DRAWN, 128, 2),
    ],
)
def test_a_cut_head_drafts_as_the_whole_one_does_with_unlisted_tokens_masked(
    family, method, own, rows, ranks, tmp_path
):
    target, spec = checkpoints.target(family), checkpoints.spec(family, method)
    spec |= {"adaptive_length": False}
    is_drawn = own == DRAWN
    params = {"temperature": 1, "seed": 5} if is_drawn else {}
    cut, drafts, sizes, logits = drafting(
        target, listing(spec | own, tmp_path, LISTED), params, tensor_parallel_size=ranks
    )
    extension = f"{__name__}.MasksUnlisted"
    masked, expected, _, expected_logits = drafting(
        target, spec | own if is_drawn else spec, params, worker_extension_cls=extension
    )
    assert sizes == [([checkpoints.VOCAB // ranks], [rows // ranks])] * ranks
    assert drafts == expected * ranks and cut.tokens == masked.tokens
    assert 0 < cut.accepted < cut.drafted and set(cut.tokens[0]) - set(LISTED)
    if is_drawn:  # These are what the rejection sampler divides by.
        torch.testing.assert_close(
            torch.tensor(logits), torch.tensor(expected_logits * ranks), atol=1e-3, rtol=0
        )


@slow
@pytest.mark.parametrize(("name", "own"), [("deepspec-dspark", {}), ("speculators-dspark", DRAWN)])
def test_dspark_drafts_the_best_listed_tokens(name, own, tmp_path):
    target = published.target(published.HEADS_TARGET)
    spec = listing(FIXED | own | {"method": "dspark", "model": published.head(name)}, tmp_path)
    with on_vllm_ascend(target, spec, max_num_seqs=2) as engine:
        run = engine.generate(TINY_PROMPTS, max_tokens=16, ignore_eos=True)
        assert on_each_rank(engine, drafter_loading.head_rows) == [([512], [192, 192])]
    assert_reference_drafts(spec, target, TINY_PROMPTS[0] + run.tokens[0], run.drafts[0])


@slow
def test_a_head_that_data_parallel_ranks_share_is_cut_too_and_others_experts_are_not_missed(
    tmp_path,
):
    target = checkpoints.target("deepseek")
    spec = listing(checkpoints.spec("deepseek") | {"adaptive_length": False}, tmp_path, LISTED)
    with on_vllm_ascend(target, spec, enforce_eager=True) as engine:
        on_one_rank = engine.generate(PROMPTS[:1], max_tokens=20, ignore_eos=True)
    head_tp = {"finegrained_tp_config": {"lmhead_tensor_parallel_size": 2}}
    flags = ["--data-parallel-size=2", "--enable-expert-parallel", "--api-server-count=1"]
    flags += [f"--additional-config={json.dumps(head_tp)}", "--distributed-executor-backend=uni"]
    request = {"prompt": PROMPTS[0], "max_tokens": 20, "temperature": 0, "ignore_eos": True}
    with serving_on_vllm_ascend(target, spec, *flags) as server:
        answer = server.post("/v1/completions", request | {"return_token_ids": True}).json()
        accepted, log = server.status()["accepted_tokens"], server.log
    assert [answer["choices"][0]["token_ids"]] == on_one_rank.tokens
    assert accepted == on_one_rank.accepted > 0
    assert log.count("weights are complete") == log.count("scores 66 listed tokens") == 2
