"""Measures the tables of docs/performance.md, and writes each into the page when it is done."""

import argparse
import os
import signal
import sys
import time
import traceback
from pathlib import Path

import cpuinfo
import torch

from benchmarks import page
from benchmarks.ratios import MARK, WIDEST
from benchmarks.run import LlamaCpp, Run, log
from benchmarks.tables import TABLES, Table
from vllm_ascend_spec.ascend.runtime.emulator.device import native

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
_PLOT = "speed.png"
_TARGET = "1.7B"


def _options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=TABLES, metavar="TABLE", help=f"of: {', '.join(TABLES)}")
    add(
        "--llama-cpp",
        nargs=3,
        type=Path,
        metavar=("SERVER", "TARGET.gguf", "DRAFTER.gguf"),
        help="llama-server, and SmolLM2-1.7B-Instruct and SmolLM2-135M-Instruct in Q8_0",
    )
    add("--patience", type=float, default=1, help="multiplies the time that each row may take")
    add("--page", type=Path, default=PAGE, help="the page to write; the plot goes beside it")
    add("--quick", action="store_true", help="runs one or two rounds a row, and writes nothing")
    add(
        "--rows",
        nargs="+",
        default=[],
        metavar="WORD",
        help="with --quick, runs only the rows whose names in the log hold a word: edit, 8x16",
    )
    add("--target", choices=["135M", "360M", _TARGET], default=_TARGET, help="with --quick")
    options = parser.parse_args(arguments)
    if not options.quick and (options.rows or options.target != _TARGET):
        parser.error("--rows and --target do not give the page's tables. Add --quick.")
    if not 0 < options.patience < float("inf"):
        parser.error("--patience must be a positive number.")
    for path in options.llama_cpp or []:
        if not path.is_file():
            parser.error(f"--llama-cpp: {path} is not a file.")
    if options.llama_cpp and not os.access(options.llama_cpp[0], os.X_OK):
        parser.error(
            f"--llama-cpp: {options.llama_cpp[0]} is not a program. Name the server first."
        )
    options.tables = [name for name in TABLES if name in (options.only or TABLES)]
    if not options.quick:
        text = options.page.read_text(encoding="utf-8") if options.page.is_file() else ""
        if missing := [name for name in options.tables if name not in page.names(text)]:
            parser.error(
                f"{options.page} has no line `<!-- table: {missing[0]} -->`, with its end."
            )
    return options


def _machine() -> str:
    processor = cpuinfo.get_cpu_info()
    name = processor.get("brand_raw", processor["arch"])
    if "family" in processor and "model" in processor:  # A virtual machine may hide the name.
        name += f" (family {processor['family']}, model {processor['model']})"
    return f"{name}, {torch.get_num_threads()} threads, `{native().instruction_sets()[0]}` kernels"


def _measure(run: Run, name: str, table: Table, machine: str, path: Path) -> None:
    if table.runs_alone:
        run.pool.close()
    rows = []
    for row in table.measure(run):
        log(" | ".join(map(str, row.values())))
        rows.append(row)
    if not rows:
        print("No row has any of the words of --rows.")
        return
    parts = [page.markdown(rows), f"Measured on: {machine}."]
    if MARK in parts[0]:
        parts[1] += f" {MARK} The rounds ran out before this interval was within {WIDEST:.0%}."
    print(*parts, sep="\n\n", flush=True)
    if run.quick:
        return
    if table.draw:
        table.draw(rows, path.with_name(_PLOT))
        parts.insert(0, f"![The speeds in the table below]({_PLOT})")
    page.write(path, name, "\n\n".join(parts))


def main(arguments: list[str] | None = None) -> int:
    options = _options(arguments)
    tables = {name: TABLES[name] for name in options.tables}
    for name in options.tables:
        if tables[name].needs_llama_cpp and not options.llama_cpp:
            print(f"The table {name} is left as it is. To measure it, give --llama-cpp.")
            del tables[name]
    if not tables:
        return 0
    run = Run(
        target=options.target,
        quick=options.quick,
        patience=options.patience,
        words=options.rows,
        llama_cpp=options.llama_cpp and LlamaCpp(*(path.resolve() for path in options.llama_cpp)),
    )
    machine = _machine()
    print(f"{machine}. A whole run is expected to take these minutes on two cores:")
    print(", ".join(f"{name} {table.minutes:g}" for name, table in tables.items()), end="; ")
    print(f"{sum(table.minutes for table in tables.values()):g} in all.")
    failed = []
    first_began = time.monotonic()
    try:
        for name, table in tables.items():
            print(f"\n## {name}\n", flush=True)
            began = time.monotonic()
            try:
                _measure(run, name, table, machine, options.page)
            except Exception:  # The other tables are still worth their time.
                traceback.print_exc()
                failed.append(name)
                run.pool.close()
            minutes, so_far = ((time.monotonic() - start) / 60 for start in (began, first_began))
            print(
                f"\n{name} took {minutes:.1f} minutes, of {table.minutes:g} expected. "
                f"The run has taken {so_far:.1f}.",
                flush=True,
            )
    finally:
        run.pool.close()
    if failed:
        print(f"These tables failed, and are left as they are: {' '.join(failed)}", file=sys.stderr)
    for row in run.wrong_replies:
        print(f"A reply differed from plain decoding's in: {row}", file=sys.stderr)
    return int(bool(failed or run.wrong_replies))


if __name__ == "__main__":
    # The engines are stopped between their turns, so they would outlive a command that just ends.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
