"""Draws the benchmark's results."""

from itertools import groupby
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from vllm_ascend_spec.cli.measure import Result


def draw(results: list[Result], model: str, path: Path) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    speed, acceptance = figure.subplots(1, 2)
    speed.axhline(1, color="grey", linewidth=1, label="plain decoding")
    for (method, _), group in groupby(
        results, lambda r: (r.method, r.speculative_config.get("model"))
    ):
        *fixed, tuned = group
        (line,) = speed.plot(
            [r.length for r in fixed], [r.speedup for r in fixed], "o-", label=method
        )
        speed.axhline(tuned.speedup, color=line.get_color(), linestyle="--", linewidth=1)
        rates = fixed[-1].acceptance_by_position
        acceptance.plot(range(1, len(rates) + 1), rates, "o-", color=line.get_color())
    speed.set(xlabel="draft length (dashed: self-tuning)", ylabel="speed-up", ylim=(0, None))
    acceptance.set(xlabel="position of the draft", ylabel="share accepted", ylim=(0, 1.02))
    for axes in (speed, acceptance):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    speed.legend(loc="lower right", frameon=False)
    figure.suptitle(Path(model).name)
    figure.savefig(path, dpi=120)
