"""`explain` as a guest of the real vllm-ascend, against its engines and on jobs of many cards."""

import json

import pytest

from tests.guest.vllm_ascend import cases
from tests.support import corpora, vendor_engine
from tests.support.explaining import assert_describes, captured_graphs, config_only, explainer
from tests.support.vendor_engine import checkpoints, on_vllm_ascend
from vllm_ascend_spec.speculation.settings.draft_vocabulary import FORMAT

pytestmark = pytest.mark.slow

SMALL = {"dtype": "float32", "max_model_len": 512, "max_num_seqs": 4}
SMALL |= {"max_num_batched_tokens": 128, "async_scheduling": True}
SMALL["compilation_config"] = vendor_engine.GRAPHS | {"cudagraph_capture_sizes": [3, 12]}


@pytest.fixture(scope="module")
def explain():
    with explainer(**vendor_engine.environment()) as explain:
        yield explain


@pytest.fixture
def bare(tmp_path):
    """Gives a family's model and speculative config, in folders that hold only config.json."""

    def bare(family, method=None, **settings):
        spec = checkpoints.spec(family, method) | settings
        if "model" in spec:
            spec["model"] = config_only(spec["model"], tmp_path / "drafter")
        return config_only(checkpoints.target(family), tmp_path / "model"), spec

    return bare


@pytest.mark.parametrize(
    ("family", "settings", "options", "on"),
    [
        ("qwen3", {"with_lookup": True}, {}, {"tuned_length", "lookup", "longer_lookup"}),
        ("deepseek", {}, {}, {"tuned_length"}),
        (
            "qwen3",
            {},
            {"scheduler_cls": "vllm.v1.core.sched.async_scheduler.AsyncScheduler"},
            set(),
        ),
    ],
)
def test_an_engine_has_the_graphs_and_features_that_were_explained(
    explain, bare, family, settings, options, on
):
    two = {"num_speculative_tokens": 2}
    model, spec = bare(family, **two, **settings)
    answer = explain(model, speculative_config=spec, **SMALL, **options)
    assert (answer.json["mode"], answer.json["platform"]) == ("guest", "vllm-ascend")
    assert {
        each for each in ("tuned_length", "lookup", "longer_lookup") if answer.is_on(each)
    } == on
    target, theirs = checkpoints.target(family), checkpoints.spec(family) | two
    with on_vllm_ascend(target, theirs | settings, **SMALL, **options) as engine:
        assert_describes(answer, engine)
    if not on:
        assert answer.graphs() == answer.graphs("platform_batch_sizes")
        assert "AsyncScheduler" in answer.json["features"]["metrics"]["reason"]
        return
    with on_vllm_ascend(target, theirs, alone=True, **SMALL) as engine:
        assert (
            engine.run(captured_graphs) == answer.graphs("platform_batch_sizes") < answer.graphs()
        )


@pytest.mark.parametrize(
    ("value", "is_lossy"), [("false", False), ("0", False), ("true", True), (True, True)]
)
def test_a_switch_that_is_given_as_text_is_read_as_vllm_ascend_reads_it(
    explain, bare, value, is_lossy
):
    model, spec = bare("qwen3")
    options = {"rejection_sampler_config": {"enable_entropy_verify": value}}
    answer = explain(model, speculative_config=spec, additional_config=options, **SMALL)
    assert answer.is_on("predicted_outputs") == answer.is_on("tuned_length") == (not is_lossy)
    assert answer.is_on("grammar_drafts") == (not is_lossy)
    assert answer.json["features"]["lookup"]["available"] == (not is_lossy)


def test_a_corpus_is_explained_with_its_size_or_with_what_rules_it_out(explain, bare, tmp_path):
    corpus = corpora.write(tmp_path / "a.jsonl", [[1, 2, 3], [4]])
    model, spec = bare("deepseek")
    answer = explain(model, speculative_config=spec | corpus, **SMALL)
    assert answer.is_on("corpus") and answer.is_on("longer_lookup") and not answer.is_on("lookup")
    assert "4 tokens in 2 documents" in answer.json["features"]["corpus"]["reason"]
    lossy = SMALL | {"additional_config": cases.ENTROPY}
    feature = explain(model, speculative_config=spec, **lossy).json["features"]["corpus"]
    assert not feature["available"] and "lossy" in feature["reason"]
    (refusal,) = explain(model, speculative_config=spec | corpus, **lossy).json["refusals"]
    assert "corpus cannot be used here" in refusal


def mooncake(role):
    sizes = {"prefill": {"dp_size": 4, "tp_size": 4}, "decode": {"dp_size": 16, "tp_size": 1}}
    connector = {"kv_connector": "MooncakeConnectorV1", "kv_connector_extra_config": sizes}
    return {"kv_transfer_config": connector | {"kv_role": role}}


JOB = {"quantization": "ascend", "trust_remote_code": True, "reasoning_parser": "deepseek_r1"}
JOB |= {"max_model_len": 2048, "max_num_seqs": 32, "compilation_config": vendor_engine.GRAPHS}
RECOMPUTE = {"additional_config": {"recompute_scheduler_enable": True}}
EXPERTS = "--enable-expert-parallel"
# A set-up -> its family, its method, its flags and its further options.
TYPICAL = {
    "one node": ("deepseek", None, f"-dp 4 -tp 4 {EXPERTS}", {}),
    "the second of two nodes": (
        "glm5",
        None,
        f"-dp 8 -tp 4 {EXPERTS} --data-parallel-size-local 4 --data-parallel-start-rank 4 "
        "--data-parallel-address node0.invalid --headless",
        {"additional_config": {"multistream_overlap_shared_expert": True}},
    ),
    "a prefill node": (
        "deepseek",
        None,
        f"-dp 4 -tp 4 {EXPERTS} --data-parallel-rank 1 --enforce-eager",
        mooncake("kv_producer"),
    ),
    "a decode node": (
        "deepseek",
        None,
        f"-dp 16 {EXPERTS} --data-parallel-rank 9",
        mooncake("kv_consumer") | RECOMPUTE,
    ),
    "a block head": ("deepseek", "dflash", f"-dp 4 -tp 4 {EXPERTS}", {}),
    "a recurrent state": ("qwen3.5", None, "-tp 2", {}),
}


@pytest.mark.parametrize("name", TYPICAL)
def test_a_typical_job_gets_predictions_a_lookup_and_a_tuned_length(explain, bare, name):
    family, method, flags, options = TYPICAL[name]
    model, spec = bare(family, method, with_lookup=True)
    answer = explain(model, *flags.split(), speculative_config=spec, **JOB, **options)
    assert answer.status == 0, answer
    features = answer.json["features"]
    for feature in ("predicted_outputs", "lookup", "tuned_length", "separation_by_salt"):
        assert answer.is_on(feature), features[feature]
    assert features["tuned_length"]["awaits_probe"] == (family == "qwen3.5")
    assert answer.graphs("platform_batch_sizes") <= answer.graphs()
    assert bool(answer.graphs()) == ("--enforce-eager" not in flags)


def test_each_unknown_key_is_listed_and_so_is_the_platforms_own_refusal(explain, bare):
    model, spec = bare("deepseek")
    keys = {"enable_dsa_cp": True, "ascend_compilation_config": {"fuse_everything": True}}
    keys |= RECOMPUTE["additional_config"]  # which only a decode node may have
    answer = explain(model, speculative_config=spec, additional_config=keys)
    *unknown, last = answer.json["refusals"]
    assert answer.status == 1 and "only be enabled on PD-disaggregated D nodes" in last
    assert len(unknown) == 2 and "enable_dsa_cp" in str(unknown)
    assert "ascend_compilation_config.fuse_everything" in str(unknown)


def test_with_speculation_off_the_checkpoints_mtp_layer_is_offered(explain, bare):
    answer = explain(bare("glm5")[0], as_json=False)
    assert answer.status == 3 and """--speculative-config '{"method": "mtp",""" in answer.out
    assert explain(bare("qwen3")[0]).json["suggested_config"] == {"method": "suffix"}


def test_mtp_on_a_checkpoint_without_the_layer_gets_a_warning(explain, bare):
    for family, is_warned in (("qwen3", True), ("deepseek", False), ("qwen3.5", False)):
        model, spec = bare(family, "mtp")
        warnings = explain(model, speculative_config=spec).json["warnings"]
        assert ("no MTP layer" in str(warnings)) == is_warned


def test_a_draft_vocabulary_is_available_only_where_it_would_be_accepted(explain, bare, tmp_path):
    model, spec = bare("qwen3")
    (file := tmp_path / "list.json").write_text(
        json.dumps({"format": FORMAT, "version": 1, "tokens": {"48": "@", "49": "A"}})
    )
    for options, is_accepted in (({}, True), ({"enable_sleep_mode": True}, False)):
        unset = explain(model, speculative_config=spec, **options).json
        assert unset["features"]["draft_vocabulary"]["available"] == is_accepted
        listed = spec | {"draft_vocabulary": str(file)}
        answer = explain(model, speculative_config=listed, **options)
        assert answer.is_on("draft_vocabulary") if is_accepted else answer.status == 1
