"""The package works when installed outside the checkout."""

import json
import os
import subprocess
import sys
import sysconfig
from functools import partial
from pathlib import Path

import pytest

from tests.support import recurrent, references
from tests.support.checkpoints import smol, tiny
from tests.support.engines import WITHOUT_REHEARSAL
from tests.support.forking import user_environment
from tests.support.prompts import EIGHT
from tests.support.servers import BIN, serving

ROOT = Path(__file__).parents[2]
SPEC = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
VLLM_BUILD_TOOLS = [
    "setuptools>=77,<81",
    "setuptools-scm",
    "setuptools-rust",
    "wheel",
    "ninja",
    "cmake",
    "numpy",
]
OFFLINE = f"""
import sys, vllm, vllm_ascend_spec
llm = vllm.LLM(sys.argv[1], speculative_config={SPEC}, disable_log_stats=False)
llm.generate("Hi", vllm.SamplingParams(max_tokens=20, logit_bias={{5: 100}}))
assert any(m.name.endswith("accepted_tokens") and m.value for m in llm.get_metrics())
assert vllm_ascend_spec.__file__.startswith(sys.prefix)
"""


def uv(*arguments, **env):
    env = os.environ | env | {"PATH": f"{BIN}:{os.environ['PATH']}"}
    subprocess.run(["uv", "--quiet", *arguments], check=True, env=env)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Is built from what is committed, by way of a source distribution."""
    clone, folder = tmp_path_factory.mktemp("clone"), tmp_path_factory.mktemp("wheel")
    subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
    uv("build", "--python", sys.executable, "--out-dir", folder, clone)
    return next(folder.glob("*.whl"))


def beside_our_dependencies(venv, requirement):
    uv("venv", "--python", sys.executable, venv)
    uv("pip", "install", "--no-deps", "--python", venv, requirement)
    # The dependencies are borrowed. A plain path does not bring the editable install along.
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    program = venv / "bin/vllm"
    program.write_text(f'#!/bin/sh\nexec {venv}/bin/python {BIN}/vllm "$@"\n')
    program.chmod(0o755)


def into_vllm_ascends_versions(venv, requirement):
    def pip(*arguments, **env):
        command = [venv / "bin/python", "-m", "pip", *arguments]
        return subprocess.check_output(command, env=os.environ | env, text=True)

    uv("venv", "--seed", "--python", sys.executable, venv)
    uv("pip", "install", "--python", venv, "torch==2.13.0", *VLLM_BUILD_TOOLS)
    empty = {"VLLM_TARGET_DEVICE": "empty", "VLLM_VERSION_OVERRIDE": "0.35.0"}
    from_source = ("--no-build-isolation", "--no-binary", "vllm")
    # uv would take the published requirements for those of this build, which names no torch.
    pip("install", *from_source, "vllm==0.35.0", "transformers==5.19.0", "torch==2.13.0", **empty)
    before = set(pip("freeze", "--all").splitlines())
    pip("install", requirement)
    assert before < set(pip("freeze", "--all").splitlines())


def assert_serves_transformers_tokens(venv, spec):
    prompts = [EIGHT[0], EIGHT[6]]
    right = references.greedy(smol("360M"), prompts, 32)
    flag = f"--speculative-config={json.dumps(spec | {'num_speculative_tokens': 4})}"
    with serving(
        smol("360M"), flag, program=venv / "bin/vllm", cwd=venv, **WITHOUT_REHEARSAL
    ) as server:
        request = {"model": "m", "temperature": 0, "max_tokens": 32}
        extra = {"ignore_eos": True, "return_token_ids": True}
        for prompt, tokens in zip(prompts, right, strict=True):
            reply = server.client.completions.create(prompt=prompt, **request, extra_body=extra)
            assert reply.choices[0].token_ids == tokens
        assert server.status()["speculating"] and "fused C++ verification" in server.log


@pytest.mark.slow
def test_the_wheel_serves_and_runs_offline(tmp_path, wheel):
    beside_our_dependencies(venv := tmp_path / "venv", wheel)
    offline = [venv / "bin/python", "-c", OFFLINE, tiny("llama")]
    subprocess.run(offline, check=True, cwd=tmp_path, env=user_environment(**WITHOUT_REHEARSAL))
    assert_serves_transformers_tokens(venv, {"method": "suffix"})


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_same_wheel_serves_and_passes_check_under_vllm_ascends_torch(tmp_path, wheel):
    into_vllm_ascends_versions(venv := tmp_path / "venv", wheel)
    assert_serves_transformers_tokens(venv, {"model": smol("135M")})
    check = [venv / "bin/vllm-ascend-spec", "check", "--json"]
    run = partial(subprocess.run, cwd=tmp_path, capture_output=True, text=True)
    result = run(check, env=user_environment(**WITHOUT_REHEARSAL))
    assert result.returncode == 0 and "RuntimeError" not in result.stderr, result.stdout
    checks = json.loads(result.stdout)["checks"]
    untried = {each["name"]: each["detail"] for each in checks if each["passed"] is None}
    # This install has no torchvision, and its Triton cannot interpret some of vLLM's kernels.
    others = [name for name, why in untried.items() if "Triton cannot interpret" not in why]
    assert others == ["family Qwen3.5", "family Qwen3.5-MoE"]
    serve = [venv / "bin/vllm", "serve", recurrent.tiny(recurrent.DENSE)]
    for cache in ({}, {"VLLM_CACHE_ROOT": str(tmp_path)}):  # vLLM has seen the class, or has not
        result = run(serve, env=user_environment(**cache))
        assert "Cannot start. vLLM's code for Qwen3.5 imports torchvision" in result.stderr


@pytest.mark.slow
def test_it_installs_from_git_where_nothing_compiles(tmp_path):
    venv, env = tmp_path / "venv", {"CC": "false", "CXX": "false", "ASCEND_SPEC_CXXFLAGS": ""}
    uv("venv", "--python", sys.executable, venv)
    uv("pip", "install", "--no-cache", "--no-deps", "--python", venv, f"git+file://{ROOT}", **env)
    assert list(venv.rglob("ascend/runtime/npu.py")) and not list(venv.rglob("_cpu_kernels*"))
