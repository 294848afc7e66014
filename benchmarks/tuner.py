"""The self-tuning length beside the best fixed one, on simulated devices.

Their costs are made up, unless a report of `check` gives a real device's.
"""

import argparse
import os
from dataclasses import replace
from statistics import mean

from benchmarks.first_run import device_of, report_with


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--report", type=report_with("steps"), help="from `check --json`")
    arguments = parser.parse_args()
    seeds, report = range(arguments.seeds), arguments.report
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    from tests.support.simulated_devices import as_reported
    from tests.support.simulated_loads import AS_PUBLISHED, BUSY, ON_A_CPU, ON_AN_NPU, SOAK
    from tests.support.simulation import compare

    heads = ["Load", "Requests", "Scheduling", "Best fixed length", "Tuner's mean length"]
    heads += ["Times the best", "Times plain"]
    print(f"| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
    loads = ON_AN_NPU | ON_A_CPU | {"cpu, drafts for itself": SOAK} | BUSY | AS_PUBLISHED
    if report:
        loads = {n: replace(x, device=as_reported(x.device, report)) for n, x in ON_AN_NPU.items()}
    for name, load in loads.items():
        over_best, over_plain, best, length = zip(
            *(compare(replace(load, seed=seed)) for seed in seeds), strict=True
        )
        scheduling = "asynchronous" if load.device.asynchronous else "synchronous"
        print(
            f"| {name} | {load.requests} | {scheduling} | {', '.join(map(str, sorted({*best})))} "
            f"| {mean(length):.2f} | {min(over_best):.3f} | {min(over_plain):.3f} |",
            flush=True,
        )
    print(f"\nSpeeds are the worst of {len(seeds)} seeds, from a cold start, prefill included.")
    if report:
        print(f"Steps are those of {report['steps']['model']} on: {device_of(report)}.")


if __name__ == "__main__":
    main()
