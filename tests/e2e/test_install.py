"""The package works when installed outside the checkout."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.checkpoints import tiny
from tests.support.engines import user_environment
from tests.support.servers import BIN, serving

ROOT = Path(__file__).parents[2]
SPEC = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
OFFLINE = f"""
import sys, vllm, vllm_ascend_spec
llm = vllm.LLM(sys.argv[1], speculative_config={SPEC}, disable_log_stats=False)
llm.generate("Hi", vllm.SamplingParams(max_tokens=20, logit_bias={{5: 100}}))
assert any(m.name.endswith("accepted_tokens") and m.value for m in llm.get_metrics())
assert vllm_ascend_spec.__file__.startswith(sys.prefix)
"""


def uv(*arguments):
    env = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"}
    subprocess.run(["uv", "--quiet", *arguments], check=True, env=env)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_serve_and_llm(tmp_path, source):
    requirement, venv = f"git+file://{ROOT}", tmp_path / "venv"
    if source == "wheel":
        uv("build", "--python", sys.executable, "--out-dir", tmp_path, ROOT)
        (requirement,) = tmp_path.glob("*.whl")
    uv("venv", "--python", sys.executable, venv)
    uv("pip", "install", "--no-deps", "--python", venv, requirement)
    # The dependencies are borrowed. A plain path does not bring the editable install along.
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    program = venv / "bin/vllm"
    program.write_text(f'#!/bin/sh\nexec {venv}/bin/python {BIN}/vllm "$@"\n')
    program.chmod(0o755)

    offline = [venv / "bin/python", "-c", OFFLINE, tiny("llama")]
    subprocess.run(offline, check=True, cwd=tmp_path, env=user_environment())
    flag = f"--speculative-config={json.dumps(SPEC)}"
    with serving(tiny("llama"), flag, program=program, cwd=tmp_path) as server:
        server.client.completions.create(model="m", prompt="Hi", logit_bias={"5": 100})
        assert server.status()["speculating"]
