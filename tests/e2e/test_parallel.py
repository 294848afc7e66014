"""Two real processes over gloo."""

import json
import os
import secrets
import signal
import subprocess
import tempfile

import psutil
import pytest
import requests

from tests.support import counting, methods, references, tiny_heads
from tests.support.checkpoints import smol, splittable, tiny
from tests.support.engines import Engine
from tests.support.forking import user_environment
from tests.support.prompts import EIGHT, TINY_PROMPTS
from tests.support.servers import BIN, VLLM, free_port, running, serving
from tests.support.two_ranks import on_two_ranks
from vllm_ascend_spec.tools.engine_process import end_process_tree

slow = pytest.mark.slow
TARGET = "small-vocabulary"


@pytest.mark.parametrize(
    ("size", "env"),
    [
        (1, None),
        pytest.param(2, None, marks=slow),
        pytest.param(1, {"ASCEND_SPEC_KERNELS": "reference"}, marks=slow),
    ],
)
def test_a_draft_model_runs_whole_or_split_and_the_ranks_stay_in_step(size, env):
    spec = tiny_heads.spec("draft_model") | {"draft_tensor_parallel_size": size}
    if not env:  # vLLM's kernel for such drafts needs log1p, which Triton's interpreter lacks
        spec |= {"draft_sample_method": "probabilistic"}
    run, _, collectives = on_two_ranks(tiny(TARGET), spec, TINY_PROMPTS, not env, env=env)
    assert run.accepted == run.drafted > 0 and (collectives == 0) == (size == 1)


@slow
@pytest.mark.parametrize(
    ("name", "size"),
    [("eagle", 1), ("eagle", 2), ("eagle3", 1), ("mlp_speculator", 1), ("mlp_speculator", 2)],
)
def test_a_head_runs_whole_or_split_and_gives_the_references_drafts(name, size):
    whole = methods.spec(name, draft_tensor_parallel_size=size)
    if name == "mlp_speculator":  # all its passes have graphs, whose calls `watch` cannot see
        whole["enforce_eager"] = True
    needs_padding = (name, size) == ("eagle", 2)
    spec = whole | ({"model": splittable(whole["model"], name)} if needs_padding else {})
    run, drafts, collectives = on_two_ranks(splittable(smol("135M"), "135M"), spec, EIGHT[:2])
    text = run.outputs[0].prompt_token_ids + run.tokens[0]
    assert run.accepted and (collectives == 0) == (size == 1)
    for length in sorted(drafts)[:4]:
        assert drafts[length] == references.drafts(whole, text, length)


@slow
@pytest.mark.xdist_group("large models")
def test_a_1_7b_target_is_split_and_its_135m_drafter_is_not():
    spec = methods.spec("draft_model", draft_tensor_parallel_size=1)
    run, _, collectives = on_two_ranks(smol("1.7B"), spec, EIGHT[:2], num_gpu_blocks_override=10)
    assert run.tokens_a_step > 1.5 and collectives == 0


@slow
@pytest.mark.parametrize("name", ["draft_model", "eagle3"])
def test_two_pipeline_stages(name):
    options = {"pipeline_parallel_size": 2, "max_num_seqs": 4}
    with Engine(tiny(TARGET), tiny_heads.spec(name), **options) as engine:
        run = engine.generate(TINY_PROMPTS, max_tokens=16, ignore_eos=True)
    assert run.tokens == references.greedy(tiny(TARGET), TINY_PROMPTS, 16) and run.drafted
    assert name != "draft_model" or run.accepted == run.drafted


@slow
def test_the_ray_executor():
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        command = [BIN / "ray", "start", "--head", "--block", "--num-gpus=2", f"--port={port}"]
        command += ["--node-ip-address=127.0.0.1", "--include-dashboard=false"]
        command += ["--disable-usage-stats", f"--temp-dir={folder}"]
        env = {"RAY_ADDRESS": f"127.0.0.1:{port}", "RAY_USAGE_STATS_ENABLED": "0"}
        env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        head = subprocess.Popen(command, env=user_environment(**env), stdout=subprocess.DEVNULL)
        try:
            spec = tiny_heads.spec("draft_model") | {"draft_tensor_parallel_size": 1}
            options = {"tensor_parallel_size": 2, "distributed_executor_backend": "ray"}
            with Engine(tiny(TARGET), spec, env=env, **options) as engine:
                run = engine.generate(TINY_PROMPTS, max_tokens=16, ignore_eos=True)
        finally:
            end_process_tree(head.pid)
            head.wait()
    assert run.tokens == references.greedy(tiny(TARGET), TINY_PROMPTS, 16)
    assert run.accepted == run.drafted > 0


def self_drafting(*flags, **env):
    spec = {"model": tiny("llama"), "num_speculative_tokens": 4, "adaptive_length": False}
    blocks = "--num-gpu-blocks-override=20"
    return serving(tiny("llama"), f"--speculative-config={json.dumps(spec)}", blocks, *flags, **env)


@slow
def test_a_killed_worker_ends_the_server_with_an_error():
    with self_drafting("--tensor-parallel-size=2", program=VLLM) as server:
        body = {"prompt": "Hi", "max_tokens": 500, "ignore_eos": True, "stream": True}
        stream = requests.post(f"{server.url}/v1/completions", json=body, stream=True, timeout=30)
        lines = stream.iter_lines()
        next(lines)
        children = psutil.Process(server.process.pid).children(recursive=True)
        os.kill([child for child in children if "Worker" in child.name()][-1].pid, signal.SIGKILL)
        assert any(b'"error"' in line for line in lines)
        assert server.process.wait(timeout=30) == 1
        assert "died unexpectedly" in server.log


@slow
@pytest.mark.parametrize("flag", ["-tp", "-pp", "-dp"])
@pytest.mark.parametrize("rehearsal", "01")
def test_each_parallel_mode_serves_with_no_other_flag_and_is_steered(flag, rehearsal):
    port, spec = free_port(), '{"method": "ngram", "num_speculative_tokens": 2}'
    command = [VLLM, "serve", counting.target(), flag, "2", "--speculative-config", spec]
    command += ["--host=127.0.0.1", f"--port={port}"]
    variables = {"ASCEND_SPEC_REHEARSAL": rehearsal, "ASCEND_SPEC_STEERING": "1"}
    prompt = counting.reply(0, 70)  # which goes round after 64 tokens
    request = {"prompt": prompt, "max_tokens": 40, "temperature": 0, "ignore_eos": True}

    def drafts_accepted():
        before = server.status()["accepted_tokens"]
        answer = server.post("/v1/completions", request | {"return_token_ids": True})
        assert answer.json()["choices"][0]["token_ids"] == counting.reply(prompt[-1], 40)
        return server.status()["accepted_tokens"] - before

    # Each mode is started once as a user starts it, with a fresh interpreter for each process.
    with running(command, port, forked=rehearsal == "1", **variables) as server:
        assert drafts_accepted() > 0
        engines = server.ask("PUT", "/v1/speculation", {"ceiling": 0}).json()["engines"]
        assert engines == ({"0": 0, "1": 0} if flag == "-dp" else {"0": 0})
        assert drafts_accepted() == drafts_accepted() == 0
