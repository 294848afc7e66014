"""Starts engines and servers from a process that has imported vLLM, which takes most of a start."""

import multiprocessing
import os
import sys
from collections import ChainMap
from functools import cache
from multiprocessing.forkserver import ForkServer
from types import SimpleNamespace
from unittest.mock import patch

from vllm_ascend_spec.speculation.catalog import Method

PRELOAD = "FORK_SERVER_PRELOAD"  # a variable that names a module to import in place of these
_PRELOADED = [
    "vllm.entrypoints.llm",
    "vllm.entrypoints.common.cli_args",
    "compressed_tensors",
    "vllm.v1.engine.core",
    "vllm.v1.engine.async_llm",
    "vllm.model_executor.layers.quantization.online.base",
    "vllm.model_executor.models.llama",
    "vllm_ascend_spec.ascend.worker",
    *(f"vllm_ascend_spec.speculation.{m.record.proposer.rpartition('.')[0]}" for m in Method),
    "vllm_ascend_spec.speculation.scheduler.scheduler",
    "tests.support.inside",
]


def user_environment(**extra):
    """Without what the test process sets for Triton's interpreter, and our command for its logs."""
    hidden = {"VLLM_LOGGING_LEVEL", "VLLM_LOGGING_STREAM"}
    if "TRITON_INTERPRET" in os.environ:
        hidden |= {"TRITON_INTERPRET", "CUDA_VISIBLE_DEVICES"}
    kept = {name: value for name, value in os.environ.items() if name not in hidden}
    # Otherwise each capture thaws the collector's frozen heap, which then takes seconds to walk.
    return kept | {"VLLM_NO_USAGE_STATS": "1", "VLLM_ENABLE_CUDAGRAPH_GC": "1"} | extra


@cache
def _fork_server(**variables):
    """One for each set of variables, since some act while vLLM is imported."""
    server = ForkServer()
    server.set_forkserver_preload([variables[PRELOAD]] if PRELOAD in variables else _PRELOADED)
    with patch.dict(os.environ, user_environment(**variables), clear=True):
        server.ensure_running()
    return server


class _ModulesThatMayHoldKernels(ChainMap):
    def values(self):
        return [module for name, module in self.items() if name.startswith(("vllm", "tests"))]


def _run_forked(function, args, has_no_accelerator):
    from vllm.triton_utils import dispatcher

    # To replace a kernel, vLLM reads every attribute of every module. In a fork that copies most of
    # the parent's memory, and takes a fifth of a start.
    dispatcher.sys = SimpleNamespace(modules=_ModulesThatMayHoldKernels(sys.modules))
    if has_no_accelerator:
        # Triton asks torch for its GPUs as it is imported. Even with none, vLLM would then take any
        # fork for unsafe, and have each engine and worker import everything again.
        from vllm.utils import system_utils

        system_utils.cuda_is_in_bad_fork = lambda: False
    function(*args)


def _with_path(variables):
    """A child of multiprocessing takes its parent's path, whatever PYTHONPATH says."""
    folders = variables["PYTHONPATH"].split(os.pathsep) if "PYTHONPATH" in variables else []
    return patch.object(sys, "path", folders + sys.path)


def fork(function, *args, **variables):
    """Returns the started process. Its parent has imported vLLM under these variables."""
    context = multiprocessing.get_context("forkserver")
    has_no_accelerator = "TRITON_INTERPRET" in {*os.environ, *variables}  # See conftest.py.
    process = context.Process(target=_run_forked, args=(function, args, has_no_accelerator))
    # multiprocessing has room for only one fork server.
    connect = _fork_server(**variables).connect_to_new_process
    with patch("multiprocessing.forkserver.connect_to_new_process", connect), _with_path(variables):
        process.start()
    return process


def spawn(function, *args, **variables):
    """Returns the started process, which is a fresh interpreter."""
    process = multiprocessing.get_context("spawn").Process(target=function, args=args)
    with patch.dict(os.environ, user_environment(**variables), clear=True), _with_path(variables):
        process.start()
    return process
