"""What a decode step asks of an NPU's host: launches, graph updates and Python time, at k = 4.

A rehearsal, with the layer counts of Qwen3-8B and its drafters but next to no width. Every weight
is zero, so a greedy request accepts every draft, which is the worst case for graph updates.
"""

import argparse
import json
import logging
import os
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import mean, median
from typing import Any

from benchmarks.first_run import device_of, report_with
from tests.support import inside, steps
from tests.support.engines import Engine
from vllm_ascend_spec.speculation.catalog import Method

K, TARGET_LAYERS, DRAFTER_LAYERS = 4, 36, 28
TURNS, STEPS_A_TURN = 32, 8  # odd turns are counted, and even ones timed
REPLY = 160  # the most tokens of a request that comes and goes
CONFIG = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "vocab_size": 512}
CONFIG |= {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32, "dtype": "bfloat16"}
CONFIG |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 2048}
MIMO = {"architectures": ["MiMoForCausalLM"], "model_type": "qwen2", "num_nextn_predict_layers": 1}
# The estimate takes these without a report. An update is one user's measurement on a 910B3, in
# vllm-ascend's issue 13058. A launch is assumed, over what it takes here.
ASSUMED_COSTS = {"launch_ms": 0.025, "graph_launch_ms": 0.025, "attention_update_ms": 0.18}


def _folder(parent: str, name: str, config: dict[str, Any]) -> str:
    (folder := Path(parent, name)).mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    return str(folder)


def _spec(parent: str, method: Method) -> dict[str, Any]:
    record = method.record
    spec = {"method": method.value, "num_speculative_tokens": K, **record.suggested}
    if record.has_own_checkpoint:
        config = dict(record.tiny_head_config) or {"num_hidden_layers": DRAFTER_LAYERS}
        if record.tiny_head_config and not record.stages:
            config |= {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
        config |= {"emb_dim": CONFIG["hidden_size"], "n_predict": K} if record.stages else {}
        spec["model"] = _folder(parent, method, config)
    return spec


@dataclass
class _Meter:
    """Of the work that an NPU would do for itself, or that has its own price."""

    left_out: float = 0.0
    updates: int = 0


def _prepare(llm: Any) -> None:
    from vllm_ascend_spec.ascend.runtime.emulator.graph import NPUGraph
    from vllm_ascend_spec.ascend.runtime.graph import Graph

    runner, llm.meter = inside.runner(llm), _Meter()
    for model in filter(None, (runner.model, runner.get_draft_model())):
        for parameter in model.parameters():
            parameter.data.zero_()

    def leave_out(owner: Any, name: str) -> None:
        original = getattr(owner, name)

        def timed(self: Any, *args: Any) -> None:
            start = time.perf_counter()
            original(self, *args)
            llm.meter.left_out += time.perf_counter() - start
            llm.meter.updates += len(self._calls) if owner is Graph else 0

        setattr(owner, name, timed)

    leave_out(NPUGraph, "replay")
    leave_out(Graph, "update")
    if runner.speculator is not None:  # the tuner does its work, and is overruled
        inside.dictate_steps(llm, [K])


def _turn(llm: Any, counted: bool) -> tuple[float, int, list[Any]]:
    """Python's seconds a step in the engine's core, the calls issued again, and any counts."""
    runner, core = inside.runner(llm), llm.llm_engine.engine_core
    runner.audits, llm.meter = counted, _Meter()
    runner.step_counts.clear()
    start = time.perf_counter()
    for _ in range(STEPS_A_TURN):
        core.get_output()
    seconds = time.perf_counter() - start - llm.meter.left_out
    return seconds / STEPS_A_TURN, llm.meter.updates, list(runner.step_counts)


@dataclass
class Row:
    seconds: list[float] = field(default_factory=list)
    counts: list[Any] = field(default_factory=list)
    updates: int = 0

    def cells(self, plain: "Row", costs: dict[str, float]) -> list[str]:
        launches = [step.launches.total() for step in self.counts]
        updates, python = self.updates / (TURNS * STEPS_A_TURN), 1e3 * median(self.seconds)
        ratio = median(own / base for own, base in zip(self.seconds, plain.seconds, strict=True))
        graphs = mean(step.launches["graph"] for step in self.counts)
        estimate = python + costs["launch_ms"] * (mean(launches) - graphs)
        estimate += costs["graph_launch_ms"] * graphs + costs["attention_update_ms"] * updates
        waits = sum(step.waits.total() for step in self.counts)
        counts = [f"{min(launches)} to {max(launches)}", str(waits), f"{updates:.1f}"]
        return [*counts, f"{python:.2f}", f"{ratio:.2f}", f"{estimate:.1f}"]


def _measure(engines: dict[str, Engine], requests: int, sampling: dict[str, Any]) -> dict[str, Row]:
    rows = {name: Row() for name in engines}
    names = {name: engine.run(steps.begin, requests, sampling) for name, engine in engines.items()}
    for turn in range(TURNS):
        for name, engine in engines.items():
            seconds, updates, counts = engine.run(_turn, bool(turn % 2))
            rows[name].seconds += [] if counts else [seconds]
            rows[name].counts += counts
            rows[name].updates += updates
    for name, engine in engines.items():
        engine.run(steps.end, names[name])
    return rows


def _under_load(llm: Any, at_once: int) -> list[str]:
    inside.runner(llm).audits = True
    tally = steps.come_and_go(llm, at_once, max(8, 2 * at_once), REPLY)
    shares = [tally["uneven"] / tally["decode"], tally["on graphs"] / tally["decode"]]
    return [str(tally["with a prefill"]), str(tally["decode"]), *(f"{s:.0%}" for s in shares)]


def _print(heads: list[str], rows: list[list[str]]) -> None:
    for line in (heads, ["---"] * len(heads), *rows):
        print(f"| {' | '.join(line)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", type=Method, default=list(Method))
    parser.add_argument("--requests", nargs="+", type=int, default=[1, 64])
    parser.add_argument("--report", type=report_with("costs"), help="from `check --json`")
    arguments = parser.parse_args()
    costs, source = ASSUMED_COSTS, "These costs are assumed, or others' figures. No NPU ran."
    if arguments.report:
        costs = arguments.report["costs"]
        source = f"`check` measured these costs on: {device_of(arguments.report)}."
    os.environ |= {"ASCEND_SPEC_REHEARSAL": "1", "ASCEND_SPEC_CONTRACTS": "0"}
    os.environ |= {"OMP_NUM_THREADS": "1"}
    most = max(arguments.requests)
    options = {"dtype": "bfloat16", "load_format": "dummy", "skip_tokenizer_init": True}
    options |= {"max_model_len": 2048, "max_num_seqs": most, "max_num_batched_tokens": 2048}
    options |= {"num_gpu_blocks_override": 12 * most + 8, "enable_prefix_caching": False}
    options["compilation_config"] = {"decode_cudagraph_capture_request_sizes": arguments.requests}
    options["before_start"] = partial(logging.disable, logging.WARNING)
    with tempfile.TemporaryDirectory() as parent, ExitStack() as stack:
        target = _folder(parent, "target", {"num_hidden_layers": TARGET_LAYERS})
        specs = {"plain": None} | {each.value: _spec(parent, each) for each in arguments.methods}
        targets = {Method.MTP: _folder(parent, "mimo", {"num_hidden_layers": TARGET_LAYERS} | MIMO)}
        engines = {
            name: stack.enter_context(Engine(targets.get(name, target), spec, **options))
            for name, spec in specs.items()
        }
        for engine in engines.values():
            engine.run(_prepare)
        steady = []
        for requests in arguments.requests:
            for label, sampling in {"greedy": steps.GREEDY, "top-p": steps.TOP_P}.items():
                rows = _measure(engines, requests, sampling)
                steady += [
                    [n, str(requests), label, *r.cells(rows["plain"], costs)]
                    for n, r in rows.items()
                ]
        heads = ["Method", "Requests", "Sampling", "Launches", "Waits", "Calls issued again"]
        _print([*heads, "Python, ms", "Times plain", "NPU's host, ms (estimate)"], steady)
        print(
            f"\nThe estimate adds {costs['launch_ms']:.2g} ms a launch, "
            f"{costs['graph_launch_ms']:.2g} ms a graph and {costs['attention_update_ms']:.2g} ms "
            f"a call issued again. {source}\n"
            "\nRequests come and go, and a quarter opt out or are capped:\n",
            flush=True,
        )
        loaded = [
            [name, str(requests), *engines[name].run(_under_load, requests)]
            for requests in arguments.requests
            for name in arguments.methods
        ]
        heads = ["Method", "Requests", "Steps with a prefill", "Decode steps"]
        _print([*heads, "Uneven", "On graphs"], loaded)


if __name__ == "__main__":
    main()
