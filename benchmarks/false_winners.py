"""Counts how often `bench` names a winner of two identical set-ups, on a quiet or busy CPU."""

import subprocess
import sys

from benchmarks import work
from tests.support.checkpoints import smol
from vllm_ascend_spec.tools.bench.comparison import Comparison
from vllm_ascend_spec.tools.bench.prompts import Prompt
from vllm_ascend_spec.tools.bench.report import Report, build_report

RUNS, ROUNDS = 10, 4
SPEC = {"method": "ngram", "num_speculative_tokens": 7, "adaptive_length": False}
SPEC |= {"prompt_lookup_min": 2, "prompt_lookup_max": 5}
# This process alternates between busy and idle, which disturbs more than a constant load would.
BUSY = """
import random, time
while True:
    end = time.monotonic() + random.uniform(0, 2)
    while time.monotonic() < end: pass
    time.sleep(random.uniform(0, 2))
"""


def one_run() -> Report:
    prompts = [Prompt([{"role": "user", "content": work.EDITS[0]}])]
    sampling = {"temperature": 0, "max_tokens": 48}
    comparison = Comparison(
        model=smol("135M"),
        flags=[],
        prompts=prompts,
        sampling=sampling,
        concurrency=1,
        rounds=ROUNDS,
        on_progress=lambda stage, done: None,
    )
    for _ in range(2):
        comparison.add(SPEC, [7])
    comparison.run()
    return build_report(comparison)


def print_row(machine: str) -> None:
    runs = [one_run() for _ in range(RUNS)]
    speedups = [result.speedup for found in runs for result in found.results]
    winners = sum(bool(run.winner) for run in runs)
    gains = sum(bool(run.best) for run in runs)
    print(f"| {machine} | {winners} | {gains} | {min(speedups)} to {max(speedups)} |", flush=True)


if __name__ == "__main__":
    print(f"| Machine | A winner, of {RUNS} runs | A gain | Speed-ups |\n" + "|---" * 4 + "|")
    print_row("Quiet")
    with subprocess.Popen([sys.executable, "-c", BUSY]) as busy:
        try:
            print_row("Beside a busy process")
        finally:
            busy.kill()
