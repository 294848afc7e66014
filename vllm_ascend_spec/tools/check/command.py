"""Check the versions, the operators and kernels, and a short generation, and time this machine."""

import argparse
import json
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict

from rich.console import Console
from rich.markup import escape
from rich.table import Table

from vllm_ascend_spec import detection, environment
from vllm_ascend_spec.ascend import runtime
from vllm_ascend_spec.tools import mode
from vllm_ascend_spec.tools.check import Finding, attempt, versions
from vllm_ascend_spec.tools.check.report import Measurements, is_on_ascend

_COLOURS = {True: "green", False: "red", None: "yellow"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--quick", action="store_true", help="start no engine")


def _mode() -> str | None:
    """Returns "alone" on our own device, "guest" on another platform, or None after an error."""
    with suppress(Exception):  # the finding named "platform" says what is wrong
        return mode.name()
    return None


def _findings(quick: bool, measured: Measurements) -> Iterator[Finding]:
    """Runs the checks in order, and stops where a failure makes the rest meaningless."""
    # Child processes get this, without what the checks and their imports change for this process.
    users_environment = dict(os.environ)
    if _mode() == "alone" and detection.device_name() == "host":
        # vLLM's Triton kernels are the references, and a CPU can only interpret them.
        environment.ask_for_triton_interpreter()
    prerequisites = list(versions.findings())
    yield from prerequisites
    measured.stack = versions.stack(prerequisites)
    yield from versions.pairings(prerequisites)
    if is_on_ascend():
        yield versions.driver_finding()
    if not all(finding.passed for finding in prerequisites):
        return

    # These import torch and vLLM, which may fail until the versions are known to be right.
    from vllm_ascend_spec.tools.check import collectives, generation, steps

    if runtime.is_active():
        opened = attempt(
            "device", "Mend that, and check again.", lambda: str(runtime.current().claim(0))
        )
        yield opened
        if not opened.passed:
            return
        yield from _device_findings(measured)
    links = list(collectives.findings(users_environment)) if collectives.has_two_devices() else []
    yield from links
    if not quick:
        on_two_devices = any(link.passed for link in links)
        yield from generation.findings(users_environment, on_two_devices)
        yield steps.finding(users_environment, measured)


def _device_findings(measured: Measurements) -> Iterator[Finding]:
    from vllm_ascend_spec import upstream
    from vllm_ascend_spec.ascend.ops import choice
    from vllm_ascend_spec.tools.check import kernels, operators, timing

    device = runtime.current().claim(0)
    measured.stack["device"] = runtime.current().description()
    if device.type != "cpu":
        upstream.copy_instead_of_mapping_host_memory()
    if choice.wants_triton():
        yield from kernels.triton_findings(timing.reference_sizes(), device)
    yield Finding("kernels in use", True, choice.describe())
    yield from operators.findings(device)
    yield from kernels.findings(device)
    yield from timing.findings(device, measured)


def run(options: argparse.Namespace) -> int:
    findings, measured = [], Measurements()
    console = Console(stderr=True)
    began = time.monotonic()
    with console.status("Checking. An engine's first start can take minutes."):
        for finding in _findings(options.quick, measured):
            findings.append(finding)
            seconds = time.monotonic() - began
            console.out(f"{seconds:4.0f} s  {finding.name}: {finding.outcome}", highlight=False)
    failures = [finding for finding in findings if finding.passed is False]
    if options.json:
        report = {"passed": not failures, "mode": _mode(), "checks": list(map(asdict, findings))}
        print(json.dumps(report | asdict(measured), indent=2))
    else:
        _print_findings(findings)
    return int(bool(failures))


def _print_findings(findings: list[Finding]) -> None:
    table = Table(box=None)
    for heading in ("Check", "Result", "Found"):
        table.add_column(heading, overflow="fold", no_wrap=heading == "Result")
    for finding in findings:
        found = escape(finding.detail + (f"\nRemedy: {finding.remedy}" if finding.remedy else ""))
        result = f"[{_COLOURS[finding.passed]}]{finding.outcome}"
        table.add_row(escape(finding.name), result, found)
    Console().print(table)
    print(f"\n{sum(bool(each.passed) for each in findings)} of {len(findings)} checks passed.")
    for heading, passed in (("Not tried", None), ("Failed", False)):
        for finding in (each for each in findings if each.passed is passed):
            print(f"{heading}: {finding.name}")
