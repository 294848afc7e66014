"""Measures memory and step time at two batch sizes: Qwen3.5-27B's recurrent heads, MTP, k = 3."""

import tempfile
from collections.abc import Iterator
from typing import Any

from vllm import LLM

from benchmarks.engines import QUIET
from benchmarks.page import Row
from benchmarks.run import Run
from benchmarks.scaling import measure, resident_megabytes
from tests.support import recurrent
from tests.support.engines import Engine
from tests.support.recurrent_engines import PUBLISHED, bytes_held

BATCHES = (16, 160)
SIZES = PUBLISHED | {"num_hidden_layers": 4, "layer_types": PUBLISHED["layer_types"][:4]}
SPEC = {"method": "mtp", "num_speculative_tokens": 3, "adaptive_length": False}


def row(llm: LLM, requests: int) -> Row:
    before = resident_megabytes("RssAnon")
    seconds, extra = measure(llm, [9, 8, 7], requests)
    grown = (resident_megabytes("RssAnon") - before) / requests
    held = bytes_held(llm) / (requests + 1) / 2**20
    return {
        "Requests": requests,
        "State, MiB per request": f"{held:.1f}",
        "Growth, MiB per request": f"{grown:.1f}",
        "Extra memory, MiB": f"{extra:.0f}",
        "Step, ms": f"{1e3 * seconds:,.0f}",
    }


def memory(run: Run) -> Iterator[Row]:
    options: dict[str, Any] = {"dtype": "bfloat16", "load_format": "dummy", "short_cuts": True}
    options |= {"env": QUIET, "shared_env": QUIET}
    with tempfile.TemporaryDirectory() as folder:
        model = recurrent.with_config(recurrent.tiny(recurrent.DENSE), folder, **SIZES)
        for count in BATCHES:
            options |= {"max_num_seqs": count, "num_gpu_blocks_override": count + 16}
            options |= {"enable_prefix_caching": False, "async_scheduling": True}
            with Engine(model, SPEC, max_num_batched_tokens=1024, **options) as engine:
                yield engine.run(row, count)
