"""Measures memory and step time at two batch sizes: Qwen3.5-27B's recurrent heads, MTP, k = 3."""

import tempfile
from typing import Any

from vllm import LLM

from benchmarks.scaling import measure, resident_megabytes
from tests.support import recurrent
from tests.support.engines import Engine
from tests.support.recurrent_engines import PUBLISHED, bytes_held

BATCHES = (16, 160)
SIZES = PUBLISHED | {"num_hidden_layers": 4, "layer_types": PUBLISHED["layer_types"][:4]}
SPEC = {"method": "mtp", "num_speculative_tokens": 3, "adaptive_length": False}


def row(llm: LLM, requests: int) -> str:
    before = resident_megabytes("RssAnon")
    seconds, extra = measure(llm, [9, 8, 7], requests)
    grown = (resident_megabytes("RssAnon") - before) / requests
    held = bytes_held(llm) / (requests + 1) / 2**20
    return f"| {requests} | {held:.1f} | {grown:.1f} | {extra:.0f} | {1e3 * seconds:.0f} |"


if __name__ == "__main__":
    columns = "Requests | States, MiB a request | Growth, MiB a request | Extra, MiB | Step, ms"
    print(f"| {columns} |\n" + "|---" * 5 + "|")
    options: dict[str, Any] = {"dtype": "bfloat16", "load_format": "dummy", "short_cuts": True}
    with tempfile.TemporaryDirectory() as folder:
        model = recurrent.with_config(recurrent.tiny(recurrent.DENSE), folder, **SIZES)
        for count in BATCHES:
            options |= {"max_num_seqs": count, "num_gpu_blocks_override": count + 16}
            options["enable_prefix_caching"] = False
            with Engine(model, SPEC, max_num_batched_tokens=1024, **options) as engine:
                print(engine.run(row, count), flush=True)
