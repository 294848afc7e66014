"""The C++ operators' tests again, under AddressSanitizer and UBSan."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from vllm_ascend_spec.ascend.runtime.emulator.device import native

ROOT = Path(__file__).parents[4]
SANITIZE = "-O1 -fsanitize=address,undefined -fno-sanitize-recover=all -Werror"


def runtime(name):
    return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "-DPORTABLE_LANES=16"], ids=["native", "avx512-shapes"])
def test_the_operators_run_clean(tmp_path, flags):
    if flags and "avx512" in native().instruction_sets():
        pytest.skip("The native build has run AVX-512's shapes.")
    for folder in ("csrc", "tests", "tools", "vllm_ascend_spec"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("*.so"))
    for file in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, tmp_path)
    env = os.environ | {"ASCEND_SPEC_CXXFLAGS": f"{SANITIZE} {flags}"}
    build = [sys.executable, "setup.py", "-q", "build_ext", "--inplace"]
    subprocess.run(build, cwd=tmp_path, env=env, check=True)
    (library,) = tmp_path.glob("vllm_ascend_spec/**/*.so")
    assert b"__asan_report" in library.read_bytes() and b"__ubsan_handle" in library.read_bytes()

    where = "from vllm_ascend_spec.ascend.runtime.emulator import device; print(device.__file__)"
    found = subprocess.check_output([sys.executable, "-c", where], cwd=tmp_path, text=True)
    assert str(tmp_path) in found
    preload = f"{runtime('libasan.so')} {runtime('libstdc++.so')}"
    env |= {"LD_PRELOAD": preload, "ASAN_OPTIONS": "detect_leaks=0"}  # Python keeps its objects
    tests = [sys.executable, "-m", "pytest", "-q", "tests/ascend/ops/operators/test_cpu_bodies.py"]
    tests += ["tests/ascend/ops/test_lookup_kernels.py", "-k", "test_cpu_bodies or bodies or CPP"]
    result = subprocess.run(tests, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
