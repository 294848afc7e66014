"""`check` recognises each known stack, and names a pairing that cannot work."""

import pytest

from vllm_ascend_spec.tools.check import Finding, stacks, versions

VLLM_ASCEND = {
    "vllm": "0.35.0+empty",
    "vllm-ascend": "0.35.0rc1",
    "torch": "2.13.0+cpu",
    "torch-npu": "2.13.0.post1+dev20261216",
    "triton-ascend": "3.6.0+dev20261215",
    "CANN": "9.2.1",
}
NEWER = {"vllm": "0.35.0", "torch": "2.14.0+cpu", "torch-npu": "2.14.0"}


@pytest.mark.parametrize(
    ("found", "name"),
    [
        (VLLM_ASCEND, "vllm-ascend 0.35's:"),
        (NEWER, "torch-npu 2.14, without Triton"),
        ({"torch": "2.13.0+cpu", "torch-npu": "2.13.0"}, "torch-npu 2.13, without Triton"),
        ({"torch": "2.14.0"}, "vLLM's own"),
        (NEWER | {"triton-ascend": "3.7.0"}, "not one that we know"),
    ],
)
def test_a_stack_is_recognised_and_has_no_conflict(found, name):
    assert stacks.describe(found).startswith(name) and not list(stacks.conflicts(found))


@pytest.mark.parametrize(
    ("found", "pairings"),
    [
        (NEWER | {"triton-ascend": "3.2.0"}, ["triton-ascend 3.2.0 with torch 2.14.0+cpu"]),
        (VLLM_ASCEND | {"triton-ascend": "3.2.0"}, ["triton-ascend 3.2.0 with CANN 9.2.1"]),
        (NEWER | {"torch-npu": "2.13.0"}, ["torch-npu 2.13.0 with torch 2.14.0+cpu"]),
        (
            VLLM_ASCEND | {"vllm-ascend": "0.30.0rc2"},
            ["vllm-ascend 0.30.0rc2 with vllm 0.35.0+empty"],
        ),
        (VLLM_ASCEND | NEWER, ["vllm-ascend 0.35.0rc1 with torch 2.14.0+cpu"]),
    ],
)
def test_a_pairing_that_cannot_work_is_named(found, pairings):
    assert [pairing for pairing, _, _ in stacks.conflicts(found)] == pairings


def test_the_version_that_cann_reported_takes_part(monkeypatch):
    monkeypatch.setattr(stacks, "installed", lambda: {"triton-ascend": "3.2.0"})
    (finding,) = versions.pairings([Finding("CANN", True, "9.1.0")])
    assert not finding.passed and "CANN 9.1.0" in finding.name and finding.remedy
