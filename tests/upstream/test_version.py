"""Under another release of vLLM."""

import pytest

from vllm_ascend_spec import detection, plugin
from vllm_ascend_spec.upstream import version


def test_another_vllm_version_gets_one_line(monkeypatch):
    monkeypatch.setattr(version, "VLLM_VERSION", "0.1.0")
    with pytest.raises(SystemExit, match=r"\A.* needs vLLM 0\.1\.0 and found 0\.35\.0.*\Z"):
        plugin.register_speculation()


def test_a_guest_on_another_vllm_version_stands_aside(monkeypatch):
    monkeypatch.setattr(version, "VLLM_VERSION", "0.1.0")
    monkeypatch.setattr(detection, "rival_platforms", lambda: {"ascend": True})
    monkeypatch.setattr(plugin, "_install", pytest.fail)
    assert plugin.register_speculation() is plugin.register_platform() is None
