"""Check the versions, every operator and kernel, and a short generation on this machine."""

import argparse
import json
from collections.abc import Iterator
from dataclasses import asdict

from rich.console import Console
from rich.markup import escape
from rich.table import Table

from vllm_ascend_spec import device, environment
from vllm_ascend_spec.device import detect
from vllm_ascend_spec.selfcheck import Finding, versions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--quick", action="store_true", help="start no engine")


def _findings(quick: bool) -> Iterator[Finding]:
    if not detect.npu_is_present():
        environment.ask_for_triton_interpreter()  # for vLLM's own kernels, the references
    fit = list(versions.findings())
    yield from fit
    if not all(finding.passed for finding in fit):
        return

    from vllm_ascend_spec import upstream
    from vllm_ascend_spec.kernels import choice
    from vllm_ascend_spec.selfcheck import generation, kernels, operators
    from vllm_ascend_spec.staging import StagedBuffer

    where = device.current().claim(0)
    yield Finding("kernels in use", True, choice.describe())
    yield from operators.findings(device.operators(), where)
    if where.type != "cpu":
        upstream.copy_instead_of_mapping_host_memory(StagedBuffer)
    yield from kernels.findings(where)
    if not quick:
        yield from generation.findings()


def run(options: argparse.Namespace) -> int:
    findings = []
    with Console(stderr=True).status("Checking") as progress:
        for finding in _findings(options.quick):
            findings.append(finding)
            progress.update(f"Checking; done with {escape(finding.name)}")
    failures = [finding for finding in findings if not finding.passed]
    if options.json:
        print(json.dumps({"passed": not failures, "checks": list(map(asdict, findings))}, indent=2))
        return int(bool(failures))
    table = Table(box=None)
    for heading in ("Check", "Result", "Found"):
        table.add_column(heading, overflow="fold", no_wrap=heading == "Result")
    for finding in findings:
        found = escape(finding.detail + (f"\nRemedy: {finding.remedy}" if finding.remedy else ""))
        table.add_row(finding.name, "[green]ok" if finding.passed else "[red]FAILED", found)
    Console().print(table)
    failed = "".join(f"\nFailed: {finding.name}" for finding in failures)
    print(f"\n{len(findings) - len(failures)} of {len(findings)} checks passed.{failed}")
    return int(bool(failures))
