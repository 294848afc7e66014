"""Draws the benchmark's results."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from vllm_ascend_spec.tools.bench.verdict import Verdict


@rc_context({"text.parse_math": False})  # a model's name may hold dollar signs
def draw(found: Verdict, path: Path) -> None:
    figure = Figure(figsize=(10, 2.4 + 0.25 * len(found.results)), layout="constrained")
    speed, acceptance = figure.subplots(1, 2, width_ratios=(3, 2))
    colours = {name: f"C{i}" for i, name in enumerate({r.name: 0 for r in found.results})}
    for place, result in enumerate(found.results):
        mean, high = result.speedup, result.speedup_high or result.speedup
        error = [[mean - result.speedup_low], [high - mean]] if result.speedup_high else None
        chosen = bool(found.best) and result is found.best[0]
        colour = colours[result.name]
        speed.barh(place, mean, xerr=error, color=colour, alpha=1 if chosen else 0.45, capsize=3)
        mark = ("  \u2605 winner" if found.winner else "  \u2605 recommended") if chosen else ""
        speed.annotate(f" {mean:.2f}{mark}", (0, place), va="center")
    speed.axvline(1, color="grey", linewidth=1)
    speed.set_yticks(range(len(found.results)), [result.title for result in found.results])
    speed.set(xlabel="times plain decoding, with the spread", ylim=(len(found.results) - 0.5, -0.5))
    speed.set_xlim(0, 1.4 * max(1, *(result.speedup for result in found.results)))
    for name, colour in colours.items():
        rates = max((r.acceptance_by_position for r in found.results if r.name == name), key=len)
        acceptance.plot(range(1, len(rates) + 1), rates, "o-", color=colour)
    acceptance.set(xlabel="position of the draft", ylabel="share accepted", ylim=(0, 1.02))
    acceptance.xaxis.set_major_locator(MaxNLocator(integer=True))
    model = Path(found.model).name if Path(found.model).is_absolute() else found.model
    note = "" if found.best else "\nNothing beat plain decoding by more than the noise"
    figure.suptitle(f"{model} on {found.device}\n{found.load}{note}")
    figure.savefig(path, dpi=120)
