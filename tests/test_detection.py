"""Which device runs."""

import ast
from pathlib import Path

import pytest

import vllm_ascend_spec
from vllm_ascend_spec.detection import choose


def test_the_device_layer_gives_way_unless_it_is_forced():
    assert choose("auto", {}, has_npu=True, has_torch_npu=True) == "npu"
    assert choose("auto", {}, has_npu=False, has_torch_npu=True) == "host"
    assert choose("auto", {"cuda": False}, has_npu=False, has_torch_npu=False) is None
    assert choose("auto", {"ascend": True}, has_npu=True, has_torch_npu=True) is None
    assert choose("host", {"cuda": False}, has_npu=False, has_torch_npu=False) == "host"
    assert choose("off", {}, has_npu=True, has_torch_npu=True) is None


@pytest.mark.parametrize(
    ("facts", "remedy"),
    [
        (("auto", {}, True, False), "torch-npu is not installed"),
        (("npu", {}, False, True), "Install the Ascend driver"),
        (("npu", {"ascend": True}, True, True), "VLLM_PLUGINS"),
    ],
)
def test_an_npu_never_silently_becomes_the_cpu(facts, remedy):
    with pytest.raises(ValueError, match=remedy):
        choose(*facts)


def test_only_the_device_package_imports_torch_npu():
    root, importers = Path(vllm_ascend_spec.__file__).parent, set()
    for path in root.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom) and "torch_npu" in ast.unparse(node):
                importers.add(str(path.relative_to(root)))
    assert importers == {"ascend/runtime/npu.py"}
