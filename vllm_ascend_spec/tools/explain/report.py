"""Prints an explanation for a person."""

from collections.abc import Iterable

from rich.console import Console
from rich.table import Table
from rich.text import Text

from vllm_ascend_spec.tools.explain import Explanation, Graphs

_LONGEST_LIST = 8  # of batch sizes


def _plain(words: object) -> str:
    """Shows a control character as its escape, since a config's text could drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(words))


def _print_table(headings: list[str], rows: Iterable[Iterable[object]]) -> None:
    table = Table(box=None, pad_edge=False, show_header=any(headings))
    for heading in headings[:-1]:
        table.add_column(heading, no_wrap=True)
    table.add_column(headings[-1], overflow="fold")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else Text(_plain(cell)) for cell in row))
    print()
    Console().print(table)


def _print_list(heading: str, items: list[str]) -> None:
    if items:
        print(f"\n{heading}:")
    for item in items:  # Lines are left unwrapped, so that a path or a flag can be copied.
        print("  - " + _plain(item).replace("\n", "\n    "))


def _facts(found: Explanation) -> Iterable[tuple[str, object]]:
    device = {"npu": "an NPU", "host": "the CPU back end"}.get(found.platform)
    yield "Model", found.model
    is_guest = found.mode == "guest"
    yield "Mode", f"guest of {found.platform}" if is_guest else f"our own device, {device}"
    if found.method:
        yield "Method", found.method + (f", with {found.drafter}" if found.drafter else "")
        length = str(found.method_draft_length)
        if found.max_draft_length != found.method_draft_length:
            length += f" from the drafter, and {found.max_draft_length} from a lookup or prediction"
        yield "Longest draft", length


def _sizes(sizes: list[int]) -> str:
    shown = (
        sizes if len(sizes) <= _LONGEST_LIST else [*sizes[: _LONGEST_LIST - 2], "...", sizes[-1]]
    )
    return ", ".join(map(str, shown))


def _print_graphs(graphs: list[Graphs], platform: str | None) -> None:
    """Prints the graphs for each length, with a column for those of `platform` if there is one."""
    if not graphs:
        print("\nNo decode step runs in a whole graph, and this package adds none.")
        return
    counts = [
        [len(each.platform_batch_sizes), len(each.batch_sizes)]
        if platform
        else [len(each.batch_sizes)]
        for each in graphs
    ]
    rows = [
        [each.draft_length, *count, _sizes(each.batch_sizes)]
        for each, count in zip(graphs, counts, strict=True)
    ]
    totals = ["all", *map(sum, zip(*counts, strict=True)), ""]
    columns = [f"Graphs of {platform}", "With this package"] if platform else ["Graphs"]
    _print_table(["Draft length", *columns, "Batch sizes"], [*rows, totals])


def show(found: Explanation) -> None:
    print(_plain(found.verdict))
    _print_table(["", ""], _facts(found))
    if found.features:
        states = {True: Text("on", "green"), False: Text("off", "yellow")}
        rows = [
            (name.replace("_", " "), states[feature.on], feature.reason)
            for name, feature in found.features.items()
        ]
        _print_table(["Feature", "State", "Why"], rows)
        _print_graphs(found.graphs, found.platform if found.mode == "guest" else None)
    _print_list("Refused", found.refusals)
    _print_list("Warnings", found.warnings)
    _print_list("Not checked", found.not_checked)
