"""`python -m benchmarks`: its page, its intervals, and its rule for adding rounds."""

import re

import numpy as np
import pytest

from benchmarks import __main__ as command
from benchmarks import page, work
from benchmarks.ratios import MARK, Sample, ratio
from benchmarks.rounds import Progress
from benchmarks.run import Effort, Run, load_of, over_first
from benchmarks.tables import TABLES, Table
from vllm_ascend_spec.tools.bench.records import Timing


def test_the_page_has_exactly_the_commands_tables():
    assert sorted(page.names(command.PAGE.read_text())) == sorted(TABLES)


def test_the_page_has_no_ratio_or_share_outside_its_tables():
    prose = page.prose(command.PAGE.read_text()).replace("95% interval", "")
    assert not re.findall(r"(?<![\w.])\d+\.\d\d(?![\w.])|\d+%|[\d.]+ tokens/s", prose)


def test_no_question_is_in_two_lists():
    lists = [each for name, each in vars(work).items() if name[0] != "_" and type(each) is list]
    questions = [question for each in lists for question in each]
    assert len(set(questions)) == len(questions) > 300


@pytest.fixture
def small_page(tmp_path, monkeypatch):
    def fails(run):
        yield {"Work": "half"}
        raise RuntimeError("an engine died")

    tables = {
        "broken": Table(fails, 1),
        "good": Table(lambda run: iter([{"Work": r"a\1", "Ratio": 2}]), 1),
        "peer": Table(lambda run: iter([{"Work": "b"}]), 1, needs_llama_cpp=True),
    }
    monkeypatch.setattr(command, "TABLES", tables)
    monkeypatch.setattr(command, "_machine", lambda: "this machine")
    path = tmp_path / "page.md"
    path.write_text(
        "".join(f"Prose.\n<!-- table: {name} -->\nold\n<!-- end of table -->\n" for name in tables)
    )
    return path


def test_only_the_tables_that_were_measured_whole_are_written(small_page, capsys):
    before = small_page.read_text()
    assert command.main(["--page", str(small_page)]) == 1
    table = "| Work | Ratio |\n|---|---|\n| a\\1 | 2 |\n\nMeasured on: this machine."
    assert small_page.read_text() == before.replace("good -->\nold", f"good -->\n\n{table}\n")
    printed = capsys.readouterr()
    assert "peer is left as it is" in printed.out
    assert "failed, and are left as they are: broken" in printed.err


def test_a_quick_run_prints_and_writes_nothing(small_page, capsys):
    before = small_page.read_text()
    assert command.main(["--page", str(small_page), "--quick", "--only", "good"]) == 0
    assert small_page.read_text() == before
    assert "| Work | Ratio |" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--target", "135M"], "Add --quick"),
        (["--rows", "edit"], "Add --quick"),
        (["--patience", "nan"], "a positive number"),
        (["--llama-cpp", "no", "such", "files"], "no is not a file"),
        (["--page", __file__], "has no line"),
    ],
)
def test_bad_options_are_refused_before_anything_is_measured(arguments, message, capsys):
    with pytest.raises(SystemExit):
        command.main(arguments)
    assert message in capsys.readouterr().err


def test_the_interval_holds_the_true_ratio_about_as_often_as_it_says():
    random = np.random.default_rng(0)
    held = []
    for _ in range(400):
        sizes = random.uniform(20, 100, 8)
        drift = random.lognormal(0, 0.3, 8)
        own, plain = (
            list(map(Sample, sizes, sizes * drift * random.lognormal(0, 0.15, 8) / speed))
            for speed in (2, 1)
        )
        found = ratio(own, plain)
        held.append(found.value / (1 + found.margin) <= 2 <= found.value * (1 + found.margin))
    assert 0.92 <= np.mean(held) <= 0.98


def test_a_loss_in_one_long_sample_counts_in_full():
    plain = [Sample(1, 1)] * 9 + [Sample(1, 91)]
    found = ratio([Sample(1, 1)] * 9 + [Sample(1, 191)], plain)
    assert found.value == pytest.approx(0.5)
    assert MARK in str(found)


def test_slices_pair_the_same_work_and_lose_no_time():
    shares = [0, 0, *np.arange(1, 17) / 16]  # The first turn is a prefill, and outputs nothing.
    plain = Progress(shares, [0, *range(8, 25)])
    slower = Progress(shares, [0, *range(16, 33)])
    cuts = plain.cuts()
    base, own = (each.slices(cuts, Timing(each.seconds[-1], 16)) for each in (plain, slower))
    assert [each.seconds for each in base] == pytest.approx([9, 3, 3, 3, 3, 3])
    assert [each.seconds for each in own] == pytest.approx([17, 3, 3, 3, 3, 3])
    assert sum(each.tokens for each in own) == 16


class Scripted:
    """An engine that reports given times, one a round."""

    def __init__(self, seconds):
        self.seconds = iter(seconds)

    def begin(self, load, length):
        pass

    def turn(self):
        return 1.0

    def finish(self):
        return Timing(next(self.seconds), 10)


def rounds_taken(seconds, allowed=1000):
    engines = {"plain": Scripted([1] * 30), "own": Scripted(seconds)}
    loads = [load_of([[token]]) for token in range(30)]
    return len(Run().compare("row", engines, loads, Effort(allowed), over_first))


def test_rounds_follow_the_width_of_the_interval_and_not_the_ratio():
    noisy = np.array([0.85, 1.15] * 15)
    assert rounds_taken([1] * 30) == Effort(0).fewest_rounds
    assert Effort(0).fewest_rounds < rounds_taken(noisy) < 30
    assert rounds_taken(noisy / 3) == rounds_taken(noisy) == rounds_taken(noisy * 3)
    assert rounds_taken(noisy, allowed=0) == Effort(0).fewest_rounds


def test_an_engine_is_never_given_a_prompt_twice():
    engines = {"plain": Scripted([1, 1]), "own": Scripted([1, 1])}
    with pytest.raises(ValueError, match="has had this prompt"):
        Run().compare("row", engines, [load_of([[5]])] * 2, Effort(1000), over_first)


def test_a_reply_that_differs_on_any_engine_is_reported():
    run = Run()
    assert run.same_replies("a", [[1], [2]], [[1], [2]]) == {"Same replies": "2 of 2"}
    assert run.same_replies("b", [[1], [2]], [[1], [2]], [[1], [3]]) == {"Same replies": "1 of 2"}
    assert run.wrong_replies == ["b"]
