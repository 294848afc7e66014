"""Huawei's packages, installed out of the way: none of them can sit beside PyPI's torch."""

import runpy
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path
from types import ModuleType

import torch
import yaml

from tests.support.checkpoints import cached_folder

A2_SOC_VERSION, CANN_VERSION = 220, "9.2.1"


def _installed(name, *requirements):
    def install(folder):
        uv = shutil.which("uv", path=str(Path(sys.executable).parent)) or "uv"
        command = [uv, "pip", "install", "--quiet", "--no-deps", "--python", sys.executable]
        subprocess.run([*command, "--target", folder, *requirements], check=True)

    return Path(cached_folder(name, install, __file__))


def torch_npu_folder():
    return _installed("torch-npu", "torch-npu==2.14.0") / "torch_npu"


def compiler_folder():
    return _installed("compiler", "triton-ascend==3.2.0", "ascendnpu-ir==1.2.0", "pybind11")


def vllm_ascend_folder():
    return _installed("vllm-ascend", "vllm-ascend==0.35.0rc1")


@cache
def operator_table():
    path = torch_npu_folder() / "csrc/aten/npu_native_functions_by_codegen.yaml"
    return yaml.load(path.read_text("utf-8"), yaml.CSafeLoader)


def _names_that_the_shape_functions_import():
    """The real modules load CANN. The shape functions ask them only for versions and messages."""
    names = "", ".utils", ".utils._error_code", ".npu", ".npu.utils", ".npu._backends"
    modules = {f"torch_npu{name}": ModuleType(f"torch_npu{name}") for name in names}
    answers = {"get_soc_version": A2_SOC_VERSION, "get_cann_version": CANN_VERSION, "ops_error": ""}

    class Name:
        def __init__(self, name):
            self._name = name

        def __getattr__(self, name):
            return Name(name)

        def __call__(self, *args, **kwargs):
            return answers[self._name]

    for module in modules.values():
        module.__getattr__ = Name
    return modules


def _as_registered(schema):
    """The build turns the several outputs of an `out` form into one list."""
    if not schema.startswith(name := "npu_fused_infer_attention_score.out("):
        return schema
    binary = (torch_npu_folder() / "lib/libtorch_npu.so").read_bytes()
    start = binary.index(name.encode())
    return binary[start : binary.index(0, start)].decode()


@cache
def define_operators():
    """Defines torch.ops.npu.* from torch-npu's own schemas, with its own shape functions."""
    library = torch.library.Library("npu", "FRAGMENT")
    for entry in operator_table()["custom"]:
        try:
            library.define(_as_registered(entry["func"]))
        except RuntimeError:
            assert "npu_fused_infer_attention_score(" not in entry["func"]
    register, modules = torch.library.impl, _names_that_the_shape_functions_import()
    sys.modules.update(modules)
    # The file also overrides shape functions of torch's own operators.
    torch.library.impl = lambda lib, *args: register(lib, *args) if lib.ns == "npu" else lambda f: f
    try:
        shapes = runpy.run_path(str(torch_npu_folder() / "op_plugin/meta/_meta_registrations.py"))
    finally:
        torch.library.impl = register
        for name in modules:
            del sys.modules[name]
    return library, shapes
