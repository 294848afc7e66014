"""Prints a report as tables, and says what to serve with."""

import json
import shlex
from collections.abc import Iterable

from rich.console import Console
from rich.table import Table
from rich.text import Text

from vllm_ascend_spec.tools.bench import noise
from vllm_ascend_spec.tools.bench.comparison import PLAIN
from vllm_ascend_spec.tools.bench.report import KindResult, Report, Result
from vllm_ascend_spec.tools.bench.text import duration, printable

_USEFUL_SPEEDUP = 1.1  # more rounds are advised if an interval reaches above this
_WIDTH = 170


def spread_text(result: Result | KindResult) -> str:
    if result.speedup_high is None:
        return "unknown"
    return f"{result.speedup_low:.2f} to {result.speedup_high:.2f}"


def _length(result: Result) -> str:
    return {None: "auto", 0: ""}.get(result.length, str(result.length))


def _print_table(headings: list[str], rows: Iterable[list[str]]) -> None:
    table = Table(box=None)
    for heading in headings:
        table.add_column(heading, overflow="fold")  # A name that was cut might equal another.
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console(width=_WIDTH).print(table)


def _print_set_ups(report: Report) -> None:
    headings = ["Method", "Length", "Speed-up", "Spread", "Time to\nfinish", "Tokens/s"]
    headings += ["First\ntoken, ms", "Between\ntokens, ms", "Tokens\na step", "Matched"]
    headings += ["Accepted by\nposition, %"]
    rows = (
        [
            result.name,
            _length(result),
            f"{result.speedup:.2f}",
            "" if result is report.plain else spread_text(result),
            duration(result.seconds_to_finish),
            str(result.tokens_a_second),
            str(result.first_token_ms),
            str(result.between_tokens_ms or ""),
            f"{result.tokens_a_step:.2f}",
            "" if result is report.plain else f"{result.outputs_matched}/{report.prompts}",
            " ".join(f"{100 * rate:.0f}" for rate in result.acceptance_by_position),
        ]
        for result in (report.plain, *report.results)
    )
    _print_table(headings, rows)


def _print_kinds(report: Report) -> None:
    headings = ["Kind", "Prompts", "Method", "Length", "Speed-up", "Spread", "Tokens\na step"]
    headings += ["Share of\nthe time"]
    rows = (
        [
            *([own.kind, str(own.prompts)] if result is report.plain else ["", ""]),
            result.name,
            _length(result),
            f"{own.speedup:.2f}",
            "" if result is report.plain else spread_text(own),
            f"{own.tokens_a_step:.2f}",
            f"{own.share_of_time:.0%}",
        ]
        for each in report.plain.kinds
        for result in (report.plain, *report.results)
        if (own := result.on(each.kind))
    )
    _print_table(headings, rows)


def show(report: Report) -> None:
    """Prints the tables and the conclusion. The last line is the flag to serve with, if any."""
    print(printable(f"{report.model} on {report.device}: {report.load}"), end="\n\n")
    _print_set_ups(report)
    if len(report.plain.kinds) > 1:
        print()
        _print_kinds(report)
    elif report.plain.kinds:
        print(f'\nAll the prompts are of the kind "{printable(report.plain.kinds[0].kind)}".')
    if any(result.outputs_matched < report.prompts for result in report.results):
        print(
            "\nSome replies differ from plain decoding's. Unseeded ones do, and in 16 bits "
            "rounding can flip a near tie."
        )
    if report.draft_vocabulary:
        print(f"\nA list of likely tokens made drafting faster. It is in {report.draft_vocabulary}")
    elif any(result.method != PLAIN and not result.speculative_config for result in report.results):
        print("\nA list of likely tokens gained no more than the noise, and was not kept.")
    if report.kinds_disagree:
        print("", *map(printable, disagreement(report)), sep="\n")
    print(f"\n{printable(conclusion(report))}")
    if report.best:
        print(f"--speculative-config {shlex.quote(json.dumps(report.best[0].speculative_config))}")


def disagreement(report: Report) -> list[str]:
    """Returns lines that say what the advice means for each kind, and what would suit it better."""
    advised = report.best[0] if report.best else None
    lines = [f"The kinds disagree. With {advised.title}:" if advised else "The kinds disagree:"]
    for each in report.plain.kinds:
        sentences = []
        if advised and (own := advised.on(each.kind)):
            verdict = f"is within the noise ({spread_text(own)})"
            if own.spread.beats(noise.PLAIN):
                verdict = "is faster"
            elif noise.PLAIN.beats(own.spread):
                verdict = "is slower than with plain decoding"
            sentences.append(f"{verdict}, at {own.speedup:.2f} times.")
        better = report.better_on(each.kind)
        if better and better is not report.plain and (own := better.on(each.kind)):
            start = "It" if sentences else "alone"
            sentences.append(f"{start} would get {own.speedup:.2f} times from {better.title}.")
        said = " ".join(sentences) or "shows no clear gain from any set-up."
        lines.append(f'  "{each.kind}" ({each.share_of_time:.0%} of plain\'s time) {said}')
    return lines


def conclusion(report: Report) -> str:
    if not report.best:
        advice = "Serve without speculation."
        if report.kinds_disagree:
            advice = "Speculate only for the kinds that gain."
        if any(result.spread.high > _USEFUL_SPEEDUP for result in report.results):
            advice = "More --rounds, or a quieter machine, may tell."
        return f"No set-up beat plain decoding on the whole load by more than the noise. {advice}"
    choice = report.best[0]
    if report.winner:
        return f"Fastest: {choice.title}, {choice.speedup:.2f} times plain decoding. Serve with:"
    return (
        f"No clear winner: the fastest set-ups are within the noise of each other. Of those, "
        f"{choice.title} beats plain decoding, by {choice.speedup:.2f} times. Serve with:"
    )
