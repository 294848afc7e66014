"""Runs the README's commands, on a free port."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.support.checkpoints import tiny
from tests.support.engines import WITHOUT_REHEARSAL
from tests.support.forking import user_environment
from tests.support.servers import BIN, free_port, running

ROOT = Path(__file__).parents[2]
BLOCKS = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
COMMANDS = [
    re.sub(r"\s+# .*", "", line) for b in BLOCKS for line in b.replace("\\\n", "").splitlines()
]
SERVE, TEST, *CLIENTS, OWN_MODEL = COMMANDS


def test_the_test_command_is_the_one_that_ci_runs(tmp_path):
    for program in ("make", "promtool"):  # Each only says how it was called.
        (tmp_path / program).write_text(f'#!/bin/sh\necho {program} "$@"\n')
        (tmp_path / program).chmod(0o755)
    env = user_environment(PATH=f"{tmp_path}:{os.environ['PATH']}")
    called = subprocess.check_output([ROOT / ".ci/run"], env=env, text=True)
    assert called.splitlines() == ["make lint", TEST]


def test_the_first_command_serves_and_the_others_see_it_speculate():
    port = free_port()
    with running(["sh", "-c", SERVE], port, ROOT, PORT=str(port), **WITHOUT_REHEARSAL) as server:
        commands = [command.replace(":8000", f":{port}") for command in CLIENTS]
        reply, status = (
            subprocess.check_output(c, shell=True, cwd=ROOT, env=user_environment(), text=True)
            for c in commands
        )
        assert "harbour" in reply and status.startswith("Speculating.")
        request = {"model": "smollm2", "messages": [{"role": "user", "content": "Hello"}]}
        create, short = server.client.chat.completions.create, {"max_tokens": 6, "temperature": 0}
        streamed = [c.choices[0].delta.content for c in create(**request, **short, stream=True)]
        assert (
            "".join(filter(None, streamed)) == create(**request, **short).choices[0].message.content
        )


@pytest.mark.slow
def test_the_command_for_your_own_model():
    port = free_port()
    command = ["sh", "-c", f"{BIN}/{OWN_MODEL} --host 127.0.0.1 --port {port}"]
    with running(command, port, MODEL=tiny("llama"), **WITHOUT_REHEARSAL) as server:
        looping = {"prompt": "Hi", "max_tokens": 20, "logit_bias": {"5": 100}}
        server.client.completions.create(model=tiny("llama"), **looping)
        assert server.status()["speculating"]
