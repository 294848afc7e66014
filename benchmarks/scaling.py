"""Measures step time and memory at ten times the context or batch: SmolLM2-135M, n-gram, k = 4."""

import re
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

from vllm import LLM, SamplingParams

from benchmarks.engines import QUIET
from benchmarks.page import Row
from benchmarks.run import Run
from tests.support import inside, methods
from tests.support.checkpoints import smol
from tests.support.engines import Engine
from tests.support.prompts import CYCLE
from tests.support.references import tokenizer

SHAPES = ((4, 300), (40, 300), (4, 3000))  # requests, tokens of context


def resident_megabytes(field: str) -> float:
    """Returns a field of /proc/self/status, such as "VmRSS", in MiB."""
    found = re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) / 1024


def measure(llm: LLM, prompt: list[int], requests: int) -> tuple[float, float]:
    """Returns the median seconds of a decode step, and the MiB that steps add to peak memory."""
    engine = llm.llm_engine
    seconds = []
    llm.generate({"prompt_token_ids": prompt}, SamplingParams(max_tokens=1), use_tqdm=False)
    params = SamplingParams(temperature=0, max_tokens=200, ignore_eos=True)
    names = [str(index) for index in range(requests)]
    for name in names:
        engine.add_request(name, {"prompt_token_ids": prompt}, params)
    for _ in range(4):  # prefill
        engine.step()
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM, the peak
    before = resident_megabytes("VmRSS")
    for _ in range(9):
        start = time.perf_counter()
        engine.step()
        seconds.append(time.perf_counter() - start)
    peak = resident_megabytes("VmHWM") - before
    engine.abort_request(names)
    inside.drain(llm)
    return median(seconds), peak


def ten_times(run: Run) -> Iterator[Row]:
    options: dict[str, Any] = {
        "max_model_len": 4096,
        "max_num_seqs": 40,
        "num_gpu_blocks_override": 160,
    }
    options["max_num_batched_tokens"] = 2048
    options["async_scheduling"] = True  # so that every step verifies k draft tokens
    options |= {"env": QUIET, "shared_env": QUIET}
    text = tokenizer().encode(CYCLE + " blue yellow" + " red green blue yellow" * 800)
    with Engine(smol("135M"), methods.spec("ngram"), dtype="bfloat16", **options) as engine:
        for count, context in SHAPES:
            step, memory = engine.run(measure, text[:context], count)
            yield {
                "Requests": count,
                "Context": f"{context:,}",
                "Step, ms": f"{1e3 * step:,.0f}",
                "Extra memory, MiB": f"{memory:.0f}",
            }
