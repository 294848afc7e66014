"""Times our W8A8 against llama.cpp in Q8_0, one request at a time."""

from collections.abc import Iterator
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks import edits, llama_cpp, work
from benchmarks.page import Row
from benchmarks.run import Effort, Run, one_by_one, over_first

_OURS, _THEIRS = "vllm-ascend-spec", "llama.cpp"
_CASES = [  # the title, our method, the prompts, the sampling, the effort
    ("Chat, plain", "plain", work.CHATS, work.CHAT_REPLY, Effort(45)),
    ("Chat, 135M drafter", "drafter", work.MORE_CHATS, work.CHAT_REPLY, Effort(120)),
    ("Edit, lookup", "lookup", edits.TEXTS, work.EDIT_REPLY, Effort(150)),
]
# These are the fastest of the settings that were tried for llama.cpp.
LLAMA_CPP_FLAGS = {
    "plain": "",
    "drafter": "--spec-type draft-simple --spec-draft-n-max 7 --spec-draft-p-min 0.6",
    "lookup": "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 15",
}


def beside_llama_cpp(run: Run) -> Iterator[Row]:
    assert run.llama_cpp
    server, target, drafter = run.llama_cpp
    for title, method, questions, sampling, effort in _CASES:
        if not run.wants(title):
            continue
        flags = LLAMA_CPP_FLAGS[method].split() + ["-md", str(drafter)] * (method == "drafter")
        (ours,) = run.pool.get(f"W8A8 {method}").values()
        first, *loads = one_by_one(questions, **sampling)
        with llama_cpp.start(server, target, *flags) as theirs:
            engines = {_THEIRS: theirs, _OURS: ours}
            run.lead_in(engines, first)
            rounds = run.compare(title, engines, loads, effort, over_first)
        if method == "plain":
            same: Row = {"Same replies": "-"}
        else:
            plain = run.plain_replies(rounds.loads, "W8A8 plain")
            same = run.same_replies(f"W8A8, {title}", plain, rounds.replies(_OURS))
        yield {
            "Work": title,
            "Rounds": len(rounds),
            **{f"{name}, tokens/s": f"{rounds.speed(name):.1f}" for name in (_OURS, _THEIRS)},
            "Ours, times llama.cpp": rounds.ratio(_OURS, _THEIRS),
            **same,
        }


def draw(rows: list[Row], path: Path) -> None:
    figure = Figure(figsize=(9, 1.6), layout="constrained")
    panels = figure.subplots(1, len(rows), sharex=True, sharey=True, squeeze=False)[0]
    for axes, row in zip(panels, rows, strict=True):
        speeds = [float(str(row[f"{name}, tokens/s"])) for name in (_OURS, _THEIRS)]
        bars = axes.barh([f"{_OURS}, W8A8", f"{_THEIRS}, Q8_0"], speeds, color=["C0", "silver"])
        axes.bar_label(bars, fmt=" %.1f")
        axes.set(title=row["Work"], xlabel="tokens a second")
        axes.margins(x=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(path, dpi=110)
