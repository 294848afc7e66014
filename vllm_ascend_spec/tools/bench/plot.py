"""Draws the benchmark's results."""

import math
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont, fontManager, get_font
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from vllm_ascend_spec.tools.bench import noise
from vllm_ascend_spec.tools.bench.report import Report
from vllm_ascend_spec.tools.bench.tables import spread_text
from vllm_ascend_spec.tools.bench.text import duration, printable

# matplotlib's own font has no Chinese. These fill in where they are installed.
_MORE_FONTS = ("Noto Sans CJK SC", "Noto Sans CJK JP", "Source Han Sans SC", "WenQuanYi Zen Hei")
_MOST_KINDS = 16
_MARKERS = "osD^v"  # They tell apart the names whose colours repeat.
_STRONGEST_COLOUR_AT = 3  # times faster, or slower, than plain decoding
Wrap = Callable[[str, int], str]  # makes users' text fit a label of that many characters a line
Styles = dict[str, dict[str, Any]]  # each name's colour and marker, as matplotlib's keywords


def draw(report: Report, path: Path) -> None:
    """Saves the speed-ups, overall and by kind, and the acceptance rates by draft position."""
    installed = {font.name for font in fontManager.ttflist}
    families = ["DejaVu Sans", *(name for name in _MORE_FONTS if name in installed)]
    glyphs = {code for name in families for code in get_font(findfont(name)).get_charmap()}

    def wrap(text: str, width: int) -> str:
        # A character that no font has is shown as its escape. Empty boxes would all look alike.
        drawable = "".join(c if ord(c) in glyphs else ascii(c)[1:-1] for c in printable(text))
        return textwrap.fill(drawable, width, max_lines=5, placeholder="...")

    # Names and labels may hold dollar signs and backslashes.
    with rc_context({"text.parse_math": False, "text.usetex": False, "font.family": families}):
        _figure(report, wrap).savefig(path, dpi=120, bbox_inches="tight")


def _figure(report: Report, wrap: Wrap) -> Figure:
    names = dict.fromkeys(result.name for result in report.results)
    styles: Styles = {
        name: {"color": f"C{index}", "marker": _MARKERS[index // 10 % len(_MARKERS)]}
        for index, name in enumerate(names)
    }
    titles = [wrap(result.title, 44) for result in report.results]
    row_height = max(0.42, 0.18 * max(title.count("\n") + 1 for title in titles))
    heights = [1 + row_height * len(titles), max(2.4, row_height * 0.6 * (len(names) + 1))]
    columns = min(len(report.plain.kinds), _MOST_KINDS)
    widths = [4.5, max(1.25 * columns, 3.4)]
    figure = Figure(figsize=(sum(widths) + 3.5, sum(heights) + 1), layout="constrained")
    panels: dict[str, Axes] = figure.subplot_mosaic(
        [["speed", "kinds" if columns > 1 else "speed"], ["acceptance", "legend"]],
        width_ratios=widths,
        height_ratios=heights,
    )
    _draw_speed(panels["speed"], report, titles, styles)
    if columns > 1:
        _draw_kinds(panels["kinds"], report, wrap)
    _draw_acceptance(panels["acceptance"], report, styles)
    handles = [Line2D([], [], label=wrap(name, 36), **style) for name, style in styles.items()]
    handles.append(Line2D([], [], label="plain decoding", color="grey", linestyle="--"))
    panels["legend"].legend(handles=handles, loc="upper left", frameon=False)
    panels["legend"].axis("off")
    model = Path(report.model).name if Path(report.model).is_absolute() else report.model
    note = "" if report.best else "\nNothing beat plain decoding overall by more than the noise"
    figure.suptitle(f"{wrap(f'{model} on {report.device}', 100)}\n{report.load}{note}")
    return figure


def _draw_speed(axes: Axes, report: Report, titles: list[str], styles: Styles) -> None:
    for row, result in enumerate(report.results):
        mean = result.speedup
        high = result.speedup_high or mean
        error = [[mean - result.speedup_low], [high - mean]] if result.speedup_high else None
        chosen = bool(report.best) and result is report.best[0]
        colour = styles[result.name]["color"]
        # The bar lies under its text, so that the spread never runs through the words.
        axes.barh(row + 0.2, mean, height=0.4, xerr=error, color=colour, alpha=0.8, capsize=3)
        mark = ("  \u2605 winner" if report.winner else "  \u2605 recommended") if chosen else ""
        words = f" {mean:.2f}, done in {duration(result.seconds_to_finish)}{mark}"
        axes.annotate(words, (0, row - 0.2), va="center", size=9, weight="bold" if chosen else None)
    axes.axvline(1, color="grey", linewidth=1, linestyle="--")
    axes.set_yticks(range(len(titles)), titles)
    axes.set(xlabel="times plain decoding, with the spread", ylim=(len(titles) - 0.5, -0.5))
    axes.set_xlim(0, 1.4 * max(1, *(result.speedup for result in report.results)))
    axes.set_title(f"All prompts. Plain takes {duration(report.plain.seconds_to_finish)}", size=10)


def _draw_kinds(axes: Axes, report: Report, wrap: Wrap) -> None:
    """Draws a grid with a row for each set-up and a column for each kind."""
    kinds = report.plain.kinds[:_MOST_KINDS]
    for column, each in enumerate(kinds):
        for row, result in enumerate(report.results):
            if not (own := result.on(each.kind)):
                continue
            is_clear = own.spread.beats(noise.PLAIN) or noise.PLAIN.beats(own.spread)
            strength = math.log(max(own.speedup, 0.01), _STRONGEST_COLOUR_AT)
            shade = 0.5 + math.copysign(0.1 + 0.17 * min(abs(strength), 1), strength)
            colour = colormaps["RdBu"](shade) if is_clear else "whitesmoke"
            axes.barh(row, 0.96, height=0.94, left=column - 0.48, color=colour)
            axes.text(column, row - 0.14, f"{own.speedup:.2f}", ha="center", va="center")
            axes.text(column, row + 0.26, spread_text(own), ha="center", va="center", size=7)
    labels = [f"{wrap(each.kind, 15)}\n{each.share_of_time:.0%}" for each in kinds]
    axes.set_xticks(range(len(kinds)), labels, size=9)
    axes.set(xlim=(-0.5, len(kinds) - 0.5), ylim=(len(report.results) - 0.5, -0.5), yticks=[])
    some = f"{len(kinds)} of the kinds" if len(kinds) < len(report.plain.kinds) else "kind"
    axes.set_xlabel(f"{some}, and share of plain's time")
    axes.set_title("By kind. Blue is a clear gain,\nand red a clear loss", size=10)
    axes.spines[:].set_visible(False)


def _draw_acceptance(axes: Axes, report: Report, styles: Styles) -> None:
    for name, style in styles.items():
        rates = max((r.acceptance_by_position for r in report.results if r.name == name), key=len)
        axes.plot(range(1, len(rates) + 1), rates, **style)
    axes.set(xlabel="position of the draft", ylabel="share accepted", ylim=(0, 1.02))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
