"""How often `bench` names a winner between two identical set-ups, also beside a busy process."""

import subprocess
import sys

from benchmarks import work
from tests.support.checkpoints import smol
from vllm_ascend_spec.tools.bench import verdict
from vllm_ascend_spec.tools.bench.contest import Contest
from vllm_ascend_spec.tools.bench.prompts import Prompt

RUNS, ROUNDS = 10, 4
SPEC = {"method": "ngram", "num_speculative_tokens": 7, "adaptive_length": False}
SPEC |= {"prompt_lookup_min": 2, "prompt_lookup_max": 5}
# Busy and idle by turns, which is harder on a comparison than a constant load.
BUSY = """
import random, time
while True:
    end = time.monotonic() + random.uniform(0, 2)
    while time.monotonic() < end: pass
    time.sleep(random.uniform(0, 2))
"""


def one_run() -> verdict.Verdict:
    prompts = [Prompt([{"role": "user", "content": work.question_of(work.EDIT[0])}])]
    sampling = {"temperature": 0, "max_tokens": 48}
    contest = Contest(smol("135M"), [], prompts, sampling, 1, ROUNDS, lambda stage, done: None)
    for _ in range(2):
        contest.enter(SPEC, [7])
    contest.run()
    return verdict.judge(contest)


def report(machine: str) -> None:
    runs = [one_run() for _ in range(RUNS)]
    speedups = [result.speedup for found in runs for result in found.results]
    winners, gains = sum(bool(run.winner) for run in runs), sum(bool(run.best) for run in runs)
    print(f"| {machine} | {winners} | {gains} | {min(speedups)} to {max(speedups)} |", flush=True)


if __name__ == "__main__":
    print(f"| Machine | A winner, of {RUNS} runs | A gain | Speed-ups |\n" + "|---" * 4 + "|")
    report("Quiet")
    with subprocess.Popen([sys.executable, "-c", BUSY]) as busy:
        try:
            report("Beside a busy process")
        finally:
            busy.kill()
