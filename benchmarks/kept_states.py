"""Measures a recurrent model's time to the first token, with and without prefix caching."""

import random
import tempfile
import time
from collections.abc import Iterator
from statistics import mean
from typing import TYPE_CHECKING, Any

from benchmarks.engines import QUIET
from benchmarks.page import Row
from benchmarks.ratios import Sample, ratio
from benchmarks.recurrent import SIZES, SPEC
from benchmarks.run import Run
from tests.support import inside, recurrent
from tests.support.engines import Engine

if TYPE_CHECKING:
    from vllm import LLM

ROUNDS = 14
# Case -> prompt tokens. Each turn of the chat starts with the turn before it.
CASES = {"A chat's first turn": 2000, "Its second": 2200, "Its third": 2400, "A short prompt": 200}


def first_token_times(llm: "LLM", seed: int) -> list[float]:
    text = random.Random(seed).choices(range(3, 500), k=max(CASES.values()))
    seconds = []
    *turns, short = CASES.values()
    for prompt in [*(text[:length] for length in turns), text[-short:]]:
        start = time.perf_counter()
        inside.generate(llm, [prompt], [{"max_tokens": 1}])
        seconds.append(time.perf_counter() - start)
    return seconds


def prefix_caching(run: Run) -> Iterator[Row]:
    options: dict[str, Any] = {"dtype": "bfloat16", "load_format": "dummy", "short_cuts": True}
    options |= {"env": QUIET, "shared_env": QUIET}
    options |= {"max_model_len": 4096, "max_num_batched_tokens": 1024, "max_num_seqs": 4}
    options["async_scheduling"] = True
    with tempfile.TemporaryDirectory() as folder:
        sizes = SIZES | {"max_position_embeddings": options["max_model_len"]}
        model = recurrent.with_config(recurrent.tiny(recurrent.DENSE), folder, **sizes)
        with (
            Engine(model, SPEC, enable_prefix_caching=False, **options) as without,
            Engine(model, SPEC, **options) as caching,
        ):
            _, *rounds = (  # the first round is a warm-up
                [engine.run(first_token_times, seed) for engine in (without, caching)]
                for seed in range(1 + (2 if run.quick else ROUNDS))
            )
    for case, (name, tokens) in enumerate(CASES.items()):
        off, on = ([Sample(1, both[side][case]) for both in rounds] for side in (0, 1))
        yield {
            "Prompt": name,
            "Tokens": f"{tokens:,}",
            "Without caching, ms": f"{1e3 * mean(each.seconds for each in off):,.0f}",
            "With caching, ms": f"{1e3 * mean(each.seconds for each in on):,.0f}",
            "Speed-up": ratio(on, off),
        }
