"""Reads the report of `vllm-ascend-spec check --json`, for the benchmarks' option --report."""

import argparse
import json
from pathlib import Path
from typing import Any


def report_with(part: str) -> Any:
    """Returns an argument type for argparse, which reads a report that has measured `part`."""

    def read(path: str) -> dict[str, Any]:
        remedy = "Write one with `vllm-ascend-spec check --json > report.json`, without --quick."
        try:
            report = json.loads(Path(path).read_bytes())
        except (OSError, ValueError) as error:
            raise argparse.ArgumentTypeError(f"{path} is no report ({error}). {remedy}") from None
        if not isinstance(report, dict) or not report.get(part):
            raise argparse.ArgumentTypeError(f"{path} has no {part}. {remedy}")
        return report

    return read


def device_of(report: dict[str, Any]) -> str:
    return report["stack"].get("device") or report["stack"]["platform"]
