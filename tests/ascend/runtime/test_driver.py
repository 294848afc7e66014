"""The driver's version, which a container takes from its host."""

import pytest

from vllm_ascend_spec.ascend.runtime import driver
from vllm_ascend_spec.tools.check import versions


@pytest.fixture
def install(monkeypatch, tmp_path):
    def install(version):
        text = f"Version={version}\r\nascendhal_version=7.35.23\nInnerversion=V100R001C21\n"
        driver.VERSION_FILE.write_text(text)

    monkeypatch.setattr(driver, "VERSION_FILE", tmp_path / "version.info")
    return install


@pytest.mark.parametrize("version", ["23.0.7", "24.1.rc3", "24.1.0.3"])
def test_a_driver_that_cannot_update_a_graph_is_refused(install, version):
    install(version)
    with pytest.raises(ValueError, match=rf"is {version}, .*25\.5\.1.*--enforce-eager"):
        driver.warning_for_graphs()
    assert versions.driver_finding().passed is False


@pytest.mark.parametrize(
    ("version", "warns"),
    [
        *((old, True) for old in ("25.0.rc1", "25.0.RC1.1", "25.2.0", "25.5.0", "25.5.t2")),
        *((new, False) for new in ("25.5.1", "25.10.0", "26.0.rc1")),
    ],
)
def test_an_older_driver_than_is_advised_gets_a_warning(install, version, warns):
    install(version)
    assert bool(driver.warning_for_graphs()) == warns
    finding = versions.driver_finding()
    assert finding.passed and version in finding.detail and ("Upgrade" in finding.detail) == warns
    assert versions.stack([])["driver"] == version


def test_a_driver_of_unknown_version_stops_nothing(install):
    assert driver.warning_for_graphs() is None and versions.driver_finding().passed is None
    install("")
    assert driver.warning_for_graphs() is None and versions.driver_finding().passed is None
