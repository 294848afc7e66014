"""Compiles csrc/. The rest of the package is described in pyproject.toml."""

import os
import shlex
from glob import glob

from setuptools import Extension, setup

# No -march: the kernels choose their instructions at run time.
FLAGS = ["-std=c++20", "-O3", "-g0", "-fopenmp", "-ffp-contract=fast", "-Wall", "-Wno-psabi"]
EXTRA_FLAGS = shlex.split(os.environ.get("ASCEND_SPEC_CXXFLAGS", ""))

setup(
    ext_modules=[
        Extension(
            "vllm_ascend_spec.ascend.runtime.emulator._cpu_kernels",
            sorted(glob("csrc/*.cpp")),
            depends=sorted(glob("csrc/*.h")),
            libraries=["dl"],
            # Python's own flags include -fwrapv, which slows the loops and blinds UBSan.
            extra_compile_args=[*FLAGS, "-fno-wrapv", *EXTRA_FLAGS],
            extra_link_args=["-fopenmp", *EXTRA_FLAGS],
            py_limited_api=True,
            # Only the CPU back end needs it. Whoever passes flags wants it, and its errors.
            optional=not EXTRA_FLAGS,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
