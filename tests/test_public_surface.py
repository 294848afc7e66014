"""The names that docs/public-surface.md promises. They are spelt out here, so that no rename can
change the test along with the code. The metrics and the route are tested on a running server."""

import dataclasses
from importlib.metadata import distribution

import pytest

from vllm_ascend_spec import environment, proposers
from vllm_ascend_spec.speculation.settings import parsing, sources
from vllm_ascend_spec.tools.main import main


def test_the_python_names():
    assert sorted(proposers.__all__) == [
        "Method",
        "NO_DRAFT",
        "Proposer",
        "Step",
        "register_proposer",
    ]
    assert proposers.NO_DRAFT == -1 and dataclasses.is_dataclass(proposers.Step)
    assert proposers.Proposer.__abstractmethods__ == {"dummy_run", "generate_token_ids"}
    assert callable(proposers.Proposer.load_model) and callable(proposers.Proposer.upstream_propose)


def test_the_methods():
    lookups, heads = {"ngram", "suffix"}, {"eagle", "eagle3", "dflash", "dspark", "mlp_speculator"}
    assert set(proposers.Method) >= {"draft_model", "mtp", *lookups, *heads}


def test_our_own_settings():
    settings = {
        "adaptive_length": False,
        "corpus": ["manual", "replies.jsonl"],
        "draft_vocabulary": "list.json",
        "grammar_drafts": False,
        "share_replies": True,
        "with_lookup": True,
    }
    assert parsing.normalize(settings, "The test") == settings


def test_the_environment_variables():
    released = {
        "ASCEND_SPEC_DEVICE": {"auto", "npu", "host", "off"},
        "ASCEND_SPEC_KERNELS": {"auto", "torch", "triton", "reference"},
        "ASCEND_SPEC_REHEARSAL": {"0", "1"},
        "ASCEND_SPEC_CONTRACTS": {"auto", "0", "1"},
        "ASCEND_SPEC_STEERING": {"0", "1"},
        "ASCEND_SPEC_STARTUP_TIMING": {"auto", "0", "1"},
    }
    for name, values in released.items():
        assert set(environment.CHOICES[name]) >= values
    sagemakers = {f"OPTION_SPECULATIVE_{name}" for name in ("CONFIG", "DRAFT_MODEL", "LENGTH")}
    assert set(sources.VARIABLES) >= {"SM_VLLM_SPECULATIVE_CONFIG", *sagemakers}


def test_the_plugins_and_the_command_load_by_their_names():
    entry_points = distribution("vllm-ascend-spec").entry_points
    assert {(each.group, each.name) for each in entry_points if callable(each.load())} == {
        ("console_scripts", "vllm-ascend-spec"),
        ("vllm.general_plugins", "ascend_spec"),
        ("vllm.platform_plugins", "ascend_spec"),
        ("vllm.stat_logger_plugins", "ascend_spec"),
        ("vllm.endpoint_plugins", "ascend_spec_steering"),
    }


@pytest.mark.parametrize("command", ["check", "explain", "bench", "status"])
def test_each_command_answers_to_its_name(command, capsys):
    with pytest.raises(SystemExit) as ended:
        main([command, "--help"])
    assert ended.value.code == 0 and "--json" in capsys.readouterr().out
