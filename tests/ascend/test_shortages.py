"""A device that runs out of streams or memory at start-up: fewer graphs, or one message."""

import json
import subprocess

import pytest

from tests.support import inside, references, shortages, tiny_heads
from tests.support.checkpoints import tiny
from tests.support.engines import Engine, EngineError
from tests.support.forking import user_environment
from tests.support.prompts import TINY_PROMPTS
from tests.support.servers import SMALL, VLLM, free_port
from vllm_ascend_spec import environment

TARGET, SPEC = "small-vocabulary", tiny_heads.spec("eagle")
WORKER = "tests.support.shortages.Worker"


def start(shortage, **options):
    options |= {"worker_cls": WORKER, "late_env": {shortages.VARIABLE: shortage}}
    return Engine(tiny(TARGET), SPEC, max_num_seqs=8, **options)


def graphs_of_engine_and_scheduler(llm):
    from vllm_ascend_spec.ascend.graphs.shapes import GraphShapes

    runner = inside.runner(llm)
    graphs, later = runner.cudagraph_manager, runner.speculator.decode_cudagraph_manager
    known = GraphShapes(llm.llm_engine.vllm_config).sizes == graphs.shapes.sizes
    return len(graphs.graphs) + len(later.graphs), known, runner.step_counts[-3].launches["graph"]


@pytest.mark.parametrize("what", ["streams", "memory"])
def test_a_lone_worker_captures_fewer_graphs_and_serves_on_them(what):
    with start(f"{what} 35") as engine:
        run = engine.generate(TINY_PROMPTS, max_tokens=20, ignore_eos=True)
        count, scheduler_knows, replayed = engine.run(graphs_of_engine_and_scheduler)
    assert 15 < count <= 28 and scheduler_knows and replayed == 4
    assert run.tokens == references.greedy(tiny(TARGET), TINY_PROMPTS, 20)


def test_a_device_that_holds_too_few_graphs_gets_a_remedy():
    with pytest.raises(EngineError, match=r"out of streams after 9 .*25\.5\.1.*--enforce-eager"):
        start("streams 9")


def test_a_lone_worker_serves_after_a_warm_up_that_ran_out_of_memory():
    options = {"kernel_config": {"enable_jit_warmup": True}}
    with start("warm-up 4", **options) as engine:
        assert engine.run(lambda llm: inside.runner(llm).req_states.req_id_to_index) == {}
        run = engine.generate(TINY_PROMPTS * 4, max_tokens=12, ignore_eos=True)
    assert run.tokens == references.greedy(tiny(TARGET), TINY_PROMPTS, 12) * 4


def test_the_user_can_lower_the_budget():
    with Engine(tiny(TARGET), SPEC, late_env={environment.MAX_GRAPHS: "25"}) as engine:
        engine.generate(TINY_PROMPTS, max_tokens=12, ignore_eos=True)
        count, _, replayed = engine.run(graphs_of_engine_and_scheduler)
    assert count <= 25 and replayed == 4


@pytest.mark.parametrize("value", ["0", "-3", "2.5", "many"])
def test_a_budget_that_is_no_count_is_refused(monkeypatch, value):
    monkeypatch.setenv(environment.MAX_GRAPHS, value)
    with pytest.raises(ValueError, match="whole number above 0"):
        environment.check()
    monkeypatch.setenv(environment.MAX_GRAPHS, ' "200" ')
    assert environment.max_graphs() == 200


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shortage", "ranks", "words"),
    [
        ("streams 9", 1, ["out of streams", "25.5.1", "--enforce-eager"]),
        ("memory 0", 1, ["out of memory after 0", "--gpu-memory-utilization"]),
        ("streams 60", 2, ["out of streams", "ASCEND_SPEC_MAX_GRAPHS="]),
        ("memory 20", 2, ["out of memory after 20", "ASCEND_SPEC_MAX_GRAPHS=16"]),
        ("warm-up 4", 2, ["Warm-up ran out of memory", "--gpu-memory-utilization"]),
    ],
)
def test_a_server_that_cannot_go_on_ends_with_one_message_and_no_traceback(shortage, ranks, words):
    command = [VLLM, "serve", tiny(TARGET), "--host=127.0.0.1", f"--port={free_port()}", *SMALL]
    command += [f"--speculative-config={json.dumps(SPEC)}", f"--worker-cls={WORKER}"]
    command += [f"--tensor-parallel-size={ranks}", "--num-gpu-blocks-override=64"]
    env = user_environment(**{shortages.VARIABLE: shortage}, PYTHONPATH=".")
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    result = subprocess.run(command, env=env, timeout=400, **output)
    assert result.returncode == 1 and "Traceback" not in result.stdout, result.stdout[-9000:]
    (message,) = (line for line in result.stdout.splitlines() if "Cannot start." in line)
    assert all(word in message for word in words), message
