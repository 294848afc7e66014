"""Compiles csrc/. The rest of the package is described in pyproject.toml."""

import os
import shlex
from glob import glob

from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension

# No -march: the kernels choose their instructions at run time.
FLAGS = ["-O3", "-g0", "-fopenmp", "-ffp-contract=fast", "-Wall", "-Wno-psabi"]
EXTRA_FLAGS = shlex.split(os.environ.get("ASCEND_SPEC_CXXFLAGS", ""))

setup(
    ext_modules=[
        CppExtension(
            "vllm_ascend_spec.device._host_kernels",
            sorted(glob("csrc/*.cpp")),
            depends=sorted(glob("csrc/*.h")),
            # Python's own flags include -fwrapv, which slows the loops and blinds UBSan.
            extra_compile_args=[*FLAGS, "-fno-wrapv", *EXTRA_FLAGS],
            extra_link_args=["-fopenmp", *EXTRA_FLAGS],
            py_limited_api=True,
        )
    ],
    cmdclass={"build_ext": BuildExtension},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
