"""Draws the benchmark's results."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from vllm_ascend_spec.tools.bench.report import Report


@rc_context({"text.parse_math": False})  # a model's name may hold dollar signs
def draw(report: Report, path: Path) -> None:
    """Saves two panels: each set-up's speed-up, and the acceptance rate by draft position."""
    figure = Figure(figsize=(10, 2.4 + 0.25 * len(report.results)), layout="constrained")
    speed, acceptance = figure.subplots(1, 2, width_ratios=(3, 2))
    colours = {name: f"C{i}" for i, name in enumerate({r.name: 0 for r in report.results})}
    for row, result in enumerate(report.results):
        mean = result.speedup
        high = result.speedup_high or mean
        error = [[mean - result.speedup_low], [high - mean]] if result.speedup_high else None
        chosen = bool(report.best) and result is report.best[0]
        colour = colours[result.name]
        speed.barh(row, mean, xerr=error, color=colour, alpha=1 if chosen else 0.45, capsize=3)
        mark = ("  \u2605 winner" if report.winner else "  \u2605 recommended") if chosen else ""
        speed.annotate(f" {mean:.2f}{mark}", (0, row), va="center")
    speed.axvline(1, color="grey", linewidth=1)
    speed.set_yticks(range(len(report.results)), [result.title for result in report.results])
    speed.set(
        xlabel="times plain decoding, with the spread", ylim=(len(report.results) - 0.5, -0.5)
    )
    speed.set_xlim(0, 1.4 * max(1, *(result.speedup for result in report.results)))
    for name, colour in colours.items():
        rates = max((r.acceptance_by_position for r in report.results if r.name == name), key=len)
        acceptance.plot(range(1, len(rates) + 1), rates, "o-", color=colour)
    acceptance.set(xlabel="position of the draft", ylabel="share accepted", ylim=(0, 1.02))
    acceptance.xaxis.set_major_locator(MaxNLocator(integer=True))
    model = Path(report.model).name if Path(report.model).is_absolute() else report.model
    note = "" if report.best else "\nNothing beat plain decoding by more than the noise"
    figure.suptitle(f"{model} on {report.device}\n{report.load}{note}")
    figure.savefig(path, dpi=120)
