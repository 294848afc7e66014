"""Every engine rehearses an NPU, unless it says otherwise.

Without a GPU, this process interprets Triton kernels.
"""

import gc
import os
from collections import defaultdict
from contextlib import ExitStack
from importlib.util import find_spec

os.environ["ASCEND_SPEC_REHEARSAL"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:  # threads that spin for a busy core stall each other
    os.environ["OMP_NUM_THREADS"] = "1"

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available() and not find_spec("torch_npu"):
    os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}

from tests.support import forking, methods
from tests.support.checkpoints import smol
from tests.support.engines import Engine
from tests.support.settings import configure
from vllm_ascend_spec.tools.engine_process import EngineProcess

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


# Fixture -> what it has started. A session's fixtures would hold gigabytes until its end.
_running = {}


@pytest.fixture
def shared():
    """Gives what `start()` enters. It lives on until the tests of its group are over."""

    def shared(name, start):
        if name not in _running:
            stack = ExitStack()
            _running[name] = stack.enter_context(start()), stack
        return _running[name][0]

    return shared


@pytest.hookimpl(trylast=True)  # after the test's own fixtures, which may use them
def pytest_runtest_teardown(item, nextitem):
    group, following = (
        each and each.get_closest_marker("xdist_group") for each in (item, nextitem)
    )
    for name in list(_running) if group != following else ():
        if name != "plain" or "method" not in getattr(nextitem, "fixturenames", ()):
            _running.pop(name)[1].close()


@pytest.fixture
def plain(shared):
    """SmolLM2-135M with speculation off. Only its replies matter, so it does not rehearse."""
    return shared("plain", lambda: Engine(smol("135M"), short_cuts=True))


@pytest.fixture(scope="module")
def ask():
    """Gives a function that calls `configure` in a child process, which loads no model.

    `ask.run` calls any other function in that process.
    """
    with EngineProcess(forking.fork) as process:

        def ask(spec=None, *flags, env=None, model=None, **options):
            options |= {"speculative_config": spec}
            return process.run(configure, model or smol("135M"), flags, env or {}, options)

        ask()  # The first configuration sets logging up anew, and so prints nothing here.
        ask.run = process.run
        yield ask


@pytest.fixture(params=methods.ALL)
def method(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["cpu", "rehearsed"])
def rehearsed(request):
    return request.param


def _on_smollm2(method, rehearsed, **options):
    mode = {"whole_start": True} if rehearsed else {"short_cuts": True}
    return Engine(methods.target(method), methods.spec(method), **mode, **options)


@pytest.fixture
def engine(shared, method, rehearsed):
    """SmolLM2-135M with each method, at a fixed length. As a draft model it drafts for itself."""
    graphs = {"decode_cudagraph_capture_request_sizes": [2, 8]}
    options = {"async_scheduling": True, "compilation_config": graphs}
    return shared("engine", lambda: _on_smollm2(method, rehearsed, **options))


@pytest.fixture
def cramped(shared, method, rehearsed):
    """The same with four slots, synchronous scheduling and no graphs."""
    options = {"max_num_seqs": 4, "async_scheduling": False, "enforce_eager": True}
    options["max_num_batched_tokens"] = 128
    return shared("cramped", lambda: _on_smollm2(method, rehearsed, **options))


def _mark_and_select(item):
    """Marks a test that takes `engine` or `cramped`. Returns whether it is to run at all."""
    method, is_rehearsed = (item.callspec.params[name] for name in ("method", "rehearsed"))
    item.add_marker(pytest.mark.xdist_group(f"{method}-{'rehearsed' if is_rehearsed else 'cpu'}"))
    in_ci = item.get_closest_marker("in_ci_for")
    if is_rehearsed or method not in (in_ci.args if in_ci else methods.ON_SMOLLM2_IN_CI):
        item.add_marker(pytest.mark.slow)
    selected = methods.REHEARSED_ON_SMOLLM2 if is_rehearsed else methods.ON_SMOLLM2_WITH_SHORT_CUTS
    only = item.get_closest_marker("only_for")
    return method in selected and (not only or method in only.args)


# Each of these groups takes minutes. Started last, one would leave the other process idle.
_LONGEST_GROUPS = ["test_install", "test_soak", "test_check", "test_sanitizers"]
_LONGEST_GROUPS += ["large models", "test_configs", "vllm-ascend's ranks", "test_lengths"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share engines run in one process, one after the other."""
    groups = defaultdict(list)
    for item in items:
        if "rehearsed" in item.fixturenames and not _mark_and_select(item):
            continue
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))
        groups[item.get_closest_marker("xdist_group").args[0]].append(item)
    order = sorted(groups, key=lambda name: (name not in _LONGEST_GROUPS, -len(groups[name])))
    items[:] = [item for name in order for item in groups[name]]


def pytest_collection_finish():
    gc.freeze()  # Otherwise each collection of garbage walks all of vLLM's modules.
