"""`explain` on our own device. tests/guest/vllm_ascend/test_explain.py has it as a guest."""

import json
import subprocess

import pytest

from tests.support import recurrent, tiny_heads, vendor
from tests.support.checkpoints import tiny
from tests.support.engines import Engine
from tests.support.explaining import as_flags, assert_describes, config_only, explainer
from tests.support.forking import user_environment
from tests.support.servers import BIN

slow = pytest.mark.slow
NGRAM = {"method": "ngram", "num_speculative_tokens": 3}
MTP = {"method": "mtp", "num_speculative_tokens": 2}
SMALL = {"dtype": "float32", "max_model_len": 256, "max_num_seqs": 4}
SMALL["compilation_config"] = {"decode_cudagraph_capture_request_sizes": [1, 4]}


@pytest.fixture(scope="module")
def explain():
    with explainer() as explain:
        yield explain


@pytest.fixture
def model(tmp_path):
    return config_only(tiny("small-vocabulary"), tmp_path / "model")


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("mtp", {"adaptive_length": True}),
        pytest.param("eagle3", {"adaptive_length": True, "with_lookup": True}, marks=slow),
        pytest.param("draft_model", {}, marks=slow),
    ],
)
def test_an_engine_has_the_graphs_and_features_that_were_explained(
    explain, tmp_path, method, settings
):
    target, spec = tiny_heads.target(method), tiny_heads.spec(method) | settings
    spec["num_speculative_tokens"] = 2
    bare = {"model": config_only(spec["model"], tmp_path / "drafter")} if "model" in spec else {}
    answer = explain(
        config_only(target, tmp_path / "model"), speculative_config=spec | bare, **SMALL
    )
    assert answer.json["mode"] == "alone" and answer.json["method"] == method and answer.graphs()
    with Engine(target, spec, **SMALL) as engine:
        assert_describes(answer, engine)


def test_every_refusal_is_listed_from_each_stage_of_start_up(explain, model):
    spec = NGRAM | {"num_speculative_tokens": 20, "suffix_decoding_max_tree_depth": 8}
    flags = [
        "--enable-lora",
        "--fully-sharded-loras",
        "--block-size",
        "48",
        "--enable-auto-tool-choice",
    ]
    flags += ["--max-num-seqs", "4"]
    answer = explain(model, *flags, speculative_config=spec, hf_overrides={"head_dim": 40})
    causes = ["--tool-call-parser", "no effect", "at most 15", "head size 40", "LoRA", "is 48"]
    assert answer.status == 1 and not answer.json["starts"] and not answer.json["features"]
    assert len(answer.json["refusals"]) == len(causes), answer.out
    assert all(map(str.__contains__, answer.json["refusals"], causes))
    assert answer.out.count("guest mode (docs/guest.md)") == 1


@slow
def test_a_refusal_that_ends_start_up_hides_none_of_the_other_flags(explain, model):
    spec = MTP | {"num_speculative_tokens": 20}
    found = explain(model, "--enable-lora", "--fully-sharded-loras", speculative_config=spec).json
    assert len(found["refusals"]) == 3 and "more may follow" in str(found["not_checked"])
    assert all(map(str.__contains__, found["refusals"], ["at most 15", "no MTP layer", "LoRA"]))


@slow
def test_a_missing_template_and_a_wrong_type_in_the_config_are_both_refusals(explain, tmp_path):
    folder = config_only(tiny("small-vocabulary"), tmp_path / "model", vocab_size="512")
    template, config = explain(folder, chat_template=f"{tmp_path}/missing.jinja").json["refusals"]
    assert "missing.jinja" in template and "config.json" in config and "vocab_size" in config


@slow
def test_weights_that_are_here_are_checked_as_at_start_up(explain, model, tmp_path):
    assert f"The weights of {model}" in explain(model).json["not_checked"][0]
    (tmp_path / "model/model.safetensors").write_bytes(b"cut")
    answer = explain(model)
    assert answer.status == 1 and "cut short" in answer.json["refusals"][0]


@slow
@pytest.mark.parametrize(
    "flags",
    [
        "-tp 2 -pp 2 -dp 4",
        "-tp 2 -dp 8 --nnodes 2 --node-rank 1 --master-addr node0.invalid --headless",
        "-tp 2 -dp 8 --data-parallel-backend ray",
        "-tp 2 -dp 8 --distributed-executor-backend external_launcher",
    ],
)
def test_a_job_of_16_devices_needs_none_and_no_socket(explain, model, flags):
    answer = explain(model, *flags.split(), speculative_config=NGRAM)
    assert answer.status == 0, answer
    assert answer.is_on("tuned_length") == ("external_launcher" not in flags)


@slow
def test_settings_come_from_a_file_and_from_variables(explain, model, tmp_path):
    file = tmp_path / "job.yaml"
    file.write_text(f"model: {model}\nspeculative-config:\n  method: suffix\n")
    assert explain("--config", file).json["method"] == "suffix"
    assert "ignores --config=" in explain(model, f"--config={file}").json["warnings"][0]
    variables = {"OPTION_SPECULATIVE_CONFIG": json.dumps(NGRAM), "ASCEND_SPEC_STEERING": "1"}
    answer = explain("vllm", "serve", model, env=variables)
    assert answer.json["method"] == "ngram" and answer.is_on("steering")
    assert "Rust" in explain(model, env={"VLLM_USE_RUST_FRONTEND": "1"}).json["refusals"][0]


@slow
def test_who_may_draft_from_whose_replies_is_said(explain, model):
    suffix = {"method": "suffix"}
    assert explain(model, speculative_config=suffix).is_on("separation_by_salt")
    shared = explain(model, speculative_config=suffix | {"share_replies": True})
    assert not shared.is_on("separation_by_salt")
    assert "share_replies is on" in shared.json["warnings"][0]


@slow
def test_with_speculation_off_what_the_checkpoint_offers_is_named(explain, model, tmp_path):
    hybrid = recurrent.tiny("Qwen3_5ForCausalLM")
    with_layer = config_only(hybrid, tmp_path / "with", mtp_num_hidden_layers=1)
    without = config_only(hybrid, tmp_path / "without", mtp_num_hidden_layers=0)
    for folder, method in ((with_layer, "mtp"), (without, "suffix"), (model, "suffix")):
        answer = explain(folder)
        assert answer.status == 3 and answer.json["starts"] and not answer.json["speculating"]
        suggested = answer.json["suggested_config"]
        assert explain(folder, speculative_config=suggested).json["method"] == method


@slow
def test_a_users_text_is_neither_markup_nor_a_terminals_command(explain, tmp_path):
    name = "[bold red]a[b]:smile:\x1b[2J"
    folder = config_only(tiny("small-vocabulary"), tmp_path / name)
    for spec in (NGRAM, MTP):  # The first is in a table, and the second in a refusal.
        out = explain(folder, speculative_config=spec, as_json=False, env={"COLUMNS": "300"}).out
        assert "[bold red]a[b]:smile:\\x1b[2J" in out and "\x1b" not in out


BAD_INPUT = {
    "no model": ("--max-num-seqs 4", "Name a model"),
    "no folder": ("{}/missing", "There is no folder"),
    "a file for the folder": ("{}/model/config.json", "Name the folder"),
    "no config": ("{}", "has no config.json"),
    "a BOM": ("{}/bom", "UTF-8 with no BOM"),
    "an unknown flag": ("{}/model --tensor-paralel-size 2", "--tensor-paralel-size"),
    "a dotted flag with no value": ("{}/model --speculative-config.method", "a value"),
    "broken JSON": ("{}/model --speculative-config method=mtp", "not valid JSON"),
    "no file of flags": ("{}/model --config {}/missing.yaml", "missing.yaml"),
    "an empty file of flags": ("{}/model --config {}/empty.yaml", "max-num-seqs: 16"),
}


@slow
@pytest.mark.parametrize("case", BAD_INPUT)
def test_bad_input_gets_an_error_that_names_it(explain, model, tmp_path, case):
    (tmp_path / "empty.yaml").touch()
    (tmp_path / "bom").mkdir()
    (tmp_path / "bom/config.json").write_text("{}", encoding="utf-8-sig")
    arguments, words = BAD_INPUT[case]
    answer = explain(*arguments.replace("{}", str(tmp_path)).split())
    assert (answer.status, answer.out) == (2, "") and words in answer.err


def run(*arguments, **variables):
    command = [BIN / "vllm-ascend-spec", "explain", *arguments]
    env = user_environment(**variables)
    return subprocess.run(command, env=env, capture_output=True, text=True)


@slow
def test_a_job_for_an_npu_is_explained_without_one_and_stdout_holds_only_json(model):
    variables = {"ASCEND_SPEC_DEVICE": "npu", "ASCEND_SPEC_REHEARSAL": "0"}
    variables |= {"VLLM_LOGGING_LEVEL": "INFO", "VLLM_LOGGING_STREAM": "ext://sys.stdout"}
    result = run(model, "--json", *as_flags({"speculative_config": NGRAM}), **variables)
    assert result.returncode == 0 and "INFO" in result.stderr
    assert "rehearsal" in json.loads(result.stdout)["not_checked"][-1]


@slow
def test_a_platform_that_cannot_be_imported_is_named_with_what_it_needs(model, tmp_path):
    result = run(model, PYTHONPATH=str(vendor.vllm_ascend_folder()), HOME=str(tmp_path))
    assert (result.returncode, result.stdout) == (2, "") and "Traceback" not in result.stderr
    assert "torch_npu" in result.stderr and "set_env.sh" in result.stderr
