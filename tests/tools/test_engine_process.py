"""A child process may fail, crash or hang, and the command says which and goes on."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.support import forking
from vllm_ascend_spec.tools.check import generation
from vllm_ascend_spec.tools.engine_process import EngineFailure, EngineProcess, launcher


def test_only_an_unexpected_error_comes_with_its_traceback():
    with EngineProcess(forking.fork) as process:
        process.hold(list, "ab")
        with pytest.raises(EngineFailure, match=r"^'c' is not in list$"):
            process.run(list.index, "c")
        with pytest.raises(EngineFailure, match=r"(?s)^Traceback.*IndexError"):
            process.run(lambda held: held[2])
        os.kill(process.pid, signal.SIGINT)
        assert process.run("-".join) == "a-b"


def test_a_crash_is_noticed_while_a_worker_keeps_the_pipe_open():
    def start_a_worker(_):
        if (pid := os.fork()) == 0:
            time.sleep(60)
            os._exit(0)
        return pid

    with EngineProcess(forking.fork, deadline_seconds=30) as process:
        worker = psutil.Process(process.run(start_a_worker))
        with pytest.raises(EngineFailure, match="crashed"):
            process.run(lambda _: os._exit(1))
    worker.kill()


def test_a_child_gets_the_given_environment_and_leaves_standard_output_alone(monkeypatch, capfd):
    launch = launcher(os.environ | {"WHOSE": "the user's"})
    monkeypatch.setenv("SET_LATER", "1")
    with EngineProcess(launch) as process:
        process.run(lambda _: os.write(1, b"noise"))
        found = process.run(lambda _: dict(os.environ))
    assert found["WHOSE"] == "the user's" and "SET_LATER" not in found
    assert "WHOSE" not in os.environ and os.environ["SET_LATER"] == "1"
    printed = capfd.readouterr()
    assert "noise" in printed.err and not printed.out


def test_a_program_that_forgets_its_child_still_ends():
    script = """
import os
from vllm_ascend_spec.tools.engine_process import EngineProcess, launcher
process = EngineProcess(launcher(os.environ))
print(process.run(lambda _: os.getpid()))
"""
    pid = subprocess.check_output([sys.executable, "-c", script], timeout=120)
    assert not psutil.pid_exists(int(pid))


def test_an_engine_that_hangs_fails_its_check_and_is_ended(monkeypatch):
    started = []

    def launch(*args):
        started.append(forking.fork(*args))
        return started[-1]

    monkeypatch.setattr(generation, "launcher", lambda *args, **kwargs: launch)
    monkeypatch.setattr(generation, "_generate", lambda *args: time.sleep(60))
    monkeypatch.setattr(generation, "_DEADLINE_SECONDS", 0.2)
    findings = generation.findings({}, on_two_devices=False)
    for finding in (next(findings), next(findings)):
        assert finding.passed is False and finding.remedy
        assert finding.detail == "A process hung, and was ended after 0.2 s."
    assert [process.exitcode for process in started] == [-signal.SIGKILL] * 2
