"""The releases of vLLM that we accept, and what happens under any other."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from vllm_ascend_spec import detection, plugin
from vllm_ascend_spec.upstream import version


def test_another_vllm_version_gets_one_line(monkeypatch):
    monkeypatch.setattr(version, "version", lambda name: "0.37.0")
    one_line = r"\A.* needs vLLM 0\.35\.0 or 0\.36\.0 and found 0\.37\.0.*\Z"
    with pytest.raises(SystemExit, match=one_line):
        plugin.register_speculation()


def test_a_guest_on_another_vllm_version_stands_aside(monkeypatch):
    monkeypatch.setattr(version, "version", lambda name: "0.34.0")
    monkeypatch.setattr(detection, "rival_platforms", lambda: {"ascend": True})
    monkeypatch.setattr(plugin, "_install", pytest.fail)
    assert plugin.register_speculation() is plugin.register_platform() is None


@pytest.mark.parametrize("build", ["", "+empty"])
@pytest.mark.parametrize("release", ["0.34.0", "0.35.0", "0.36.0", "0.36.1", "0.37.0"])
def test_pip_keeps_exactly_the_releases_that_we_run_on(monkeypatch, release, build):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (vllm,) = (each for each in map(Requirement, project["dependencies"]) if each.name == "vllm")
    monkeypatch.setattr(version, "version", lambda name: release + build)
    is_kept = vllm.specifier.contains(release + build)
    assert is_kept == (version.vllm_version_problem() is None) == (release in version.VLLM_VERSIONS)
