"""`bench` reports by kind of prompt, names its set-ups distinctly, and says when it will end."""

import json
import os
import pty
import random
import shlex
import sys
from collections import Counter

import pytest

from vllm_ascend_spec.tools.bench import kinds, plot, tables
from vllm_ascend_spec.tools.bench.comparison import Comparison, SetUp, _EngineGroup
from vllm_ascend_spec.tools.bench.forecast import Work
from vllm_ascend_spec.tools.bench.names import distinct_names
from vllm_ascend_spec.tools.bench.progress import Progress
from vllm_ascend_spec.tools.bench.prompts import Prompt, read_files
from vllm_ascend_spec.tools.bench.records import RequestTiming, Timing
from vllm_ascend_spec.tools.bench.report import build_report


def written(path, *records):
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join(json.dumps({"prompt": "a"} | record) for record in records))
    return path


def kinds_in(*paths, field=None):
    return [kinds.known_kind(prompt) for prompt in read_files(list(paths), field)]


def test_a_label_comes_before_the_files_name_and_that_before_the_rule(tmp_path):
    cases = [
        ({"Category": " qa ", "prediction": "b"}, "qa"),
        ({"metadata": {"task": "edit"}}, "edit"),
        ({"category": 7, "body": {"temperature": 0}}, "7"),
        ({"kind": "", "tags": ["a", "b"]}, "a, b"),
        ({"prediction": "b", "tools": [{}]}, "prediction"),
        ({"vllm_xargs": {"prediction": "b"}}, "prediction"),
        ({"request": {"tools": [{}]}}, "tools"),
        ({"tools": [{}], "tool_choice": "none"}, ""),
        ({"response_format": {"type": "json_object"}}, "schema"),
        ({"extra_body": {"structured_outputs": {"regex": "a"}}}, "schema"),
        ({"response_format": {"type": "text"}, "task": {"no": "label"}}, ""),
    ]
    path = written(tmp_path / "log.jsonl", *(record for record, _ in cases))
    assert kinds_in(path) == [kind for _, kind in cases]
    assert kinds_in(path, written(tmp_path / "b.jsonl", {}))[3:] == ["a, b", *["log"] * 7, "b"]
    twins = [written(tmp_path / day / "log.jsonl", {}) for day in ("monday", "friday")]
    assert kinds_in(*twins) == list(map(str, twins))


def test_any_key_can_label_and_one_that_no_record_has_is_refused(tmp_path):
    path = written(tmp_path / "a.jsonl", {"category": "x", "app": {"Route": "/fix"}}, {})
    assert kinds_in(path, field="app.route") == ["/fix", ""]
    with pytest.raises(ValueError, match=r"No record has a label under 'rout'\. Check --kind-f"):
        kinds_in(path, field="rout")


def test_an_agents_conversation_is_read_as_it_was_sent(tmp_path):
    call = {"role": "assistant", "tool_calls": [{"id": "1"}]}
    turns = [{"role": "user", "content": "a"}, call, {"role": "tool", "content": "b"}]
    begun = [*turns, {"role": "assistant", "content": "It is"}]
    records = [{"messages": begun}, {"messages": begun, "continue_final_message": True}]
    found = read_files([written(tmp_path / "a.jsonl", *({"body": each} for each in records))])
    assert [prompt.messages for prompt in found] == [turns, begun]


def test_a_reply_is_a_copy_only_if_most_of_it_is_in_runs_of_the_prompt():
    prompt = list(range(20))
    assert kinds.kind_of_reply(prompt, [90, 91, *range(8), 92, *range(9, 14)]) == "copy"
    assert kinds.kind_of_reply(prompt, [*range(8), *range(50, 58)]) == "chat"
    assert kinds.kind_of_reply(prompt, prompt[::-1]) == kinds.kind_of_reply(prompt, []) == "chat"


def test_the_limit_keeps_each_kinds_share_and_mixes_them():
    # Every fourth record is an edit, which a fixed stride would take always or never.
    prompts = [Prompt([], label="chat" if number % 4 else "edit") for number in range(64)]
    labels = [prompt.label for prompt in kinds.pick_evenly(prompts, 8)]
    assert Counter(labels[:4]) == Counter(labels[4:]) == {"chat": 3, "edit": 1}
    prompts.append(Prompt([], label="rare"))
    missing, enough = kinds.left_out(prompts, kinds.pick_evenly(prompts, 8))
    assert (
        missing == ["rare"] and not kinds.left_out(prompts, kinds.pick_evenly(prompts, enough))[0]
    )


def report_on(labels, *speedups, noise=0.0, seed=0):
    """Returns the report on set-ups with these true speed-ups, one for each label's prompt."""
    draw = random.Random(seed)

    def timing(gains):
        requests = [
            RequestTiming(
                index, [1], draw.lognormvariate(0, noise) / gain, 13, 12, round(12 / gain)
            )
            for index, gain in enumerate(gains)
        ]
        whole = Timing(requests=requests).of_prompts(range(len(labels)))
        whole.replies = [[1]] * len(labels)
        return whole

    set_ups = [
        SetUp(
            f"m{number}",
            None,
            {"method": f"m{number}"},
            [(timing(gains), timing([1] * len(labels))) for _ in range(4)],
        )
        for number, gains in enumerate(speedups)
    ]
    prompts = [Prompt([], label=label) for label in labels]
    comparison = Comparison("model", [], prompts, {"temperature": 0, "max_tokens": 13}, 1, 4)
    comparison._groups = [_EngineGroup(None, set_ups)]
    return build_report(comparison)


def test_a_gain_on_edits_is_not_lost_among_chats():
    found = report_on(["edit", "chat", "chat", "chat"], [4, 0.8, 0.8, 0.8])
    as_json = json.loads(json.dumps(found.as_json()))
    (result,) = as_json["results"]
    figures = ("kind", "prompts", "speedup", "tokens_a_step", "share_of_time")
    chat, edit = ([each[name] for name in figures] for each in result["kinds"])
    assert chat == ["chat", 3, 0.8, 0.8, 0.938] and edit == ["edit", 1, 4, 4, 0.062]
    assert (result["speedup"], result["seconds_to_finish"], as_json["recommended"]) == (1, 4, None)
    assert as_json["kinds_disagree"]
    assert as_json["recommended_by_kind"] == {"chat": None, "edit": {"method": "m0"}}
    assert "alone would get 4.00 times from m0" in tables.disagreement(found)[-1]


def test_the_recommendation_says_which_kind_loses_and_what_would_suit_it():
    found = report_on(["edit", "edit", "edit", "chat"], [6, 6, 6, 0.8], [1.5] * 4)
    _, edit, chat = tables.disagreement(found)
    assert found.best[0].name == "m0" and edit.endswith("is faster, at 6.00 times.")
    assert "is slower than with plain decoding, at 0.80 times. It would get 1.50 times" in chat
    assert found.results[0].seconds_to_finish == 1.75
    assert not report_on(["edit", "chat"], [2, 2], [1.5, 1.5]).kinds_disagree


@pytest.mark.parametrize("gain", [1, 2])
def test_noise_is_seldom_taken_for_kinds_that_disagree(gain):
    runs = [report_on("abcdef", [gain] * 6, [gain] * 6, noise=0.1, seed=n) for n in range(60)]
    assert sum(found.kinds_disagree for found in runs) <= 3


def test_labels_stay_text(capsys, tmp_path, recwarn):
    labels = ["$\\bad{$", "[/red]:smile:", "\x1b[2J\nnext", "\ud800\U0010fffd"]
    found = report_on(labels, [4, 2, 2, 2])
    tables.show(found)
    printed = capsys.readouterr().out
    shown = ["$\\bad{$", "[/red]:smile:", "\\x1b[2J\\nnext", "\\ud800"]
    assert all(printed.count(label) == 2 for label in shown) and "\x1b" not in printed
    assert shlex.split(printed.splitlines()[-1]) == ["--speculative-config", '{"method": "m0"}']
    assert list(json.loads(json.dumps(found.as_json()))["recommended_by_kind"]) == labels
    plot.draw(found, tmp_path / "plot.svg")
    drawn = (tmp_path / "plot.svg").read_text()
    assert all(words in drawn for words in (*shown, 'id="legend_1"', "4.00"))
    assert not [each for each in recwarn if "Glyph" in str(each.message)]


def test_set_ups_of_one_method_are_named_by_what_differs():
    def set_up(length, ceiling=7, method="ngram", **spec):
        return SetUp(method, length, spec | {"num_speculative_tokens": length or ceiling})

    names = {
        "ngram, prompt_lookup_min=2": set_up(4, prompt_lookup_min=2, prompt_lookup_max=5),
        "ngram, prompt_lookup_min=3": set_up(None, prompt_lookup_min=3, prompt_lookup_max=5),
        "suffix, up to 7": set_up(None, method="suffix"),
        "suffix, up to 15": set_up(None, 15, method="suffix"),
        "suffix": set_up(2, method="suffix", adaptive_length=False),
        "suffix #2": set_up(2, method="suffix"),
        "eagle3: a/best": set_up(None, method="eagle3", model="/runs/a/best"),
        "eagle3: b/best": set_up(None, method="eagle3", model="/runs/b/best"),
        "eagle3: b/best + lookup": set_up(
            None, method="eagle3", model="/runs/b/best", with_lookup=True
        ),
    }
    assert distinct_names(list(names.values())) == list(names)


def test_the_time_left_starts_from_a_guess_and_follows_the_pace():
    now = 0
    work = Work(clock=lambda: now)
    work.left = 10
    assert work.seconds_left() is None
    work.guess(30)
    assert work.seconds_left() == pytest.approx(300)
    with work.doing(4) as report:
        now = 20
        report(0.5)
        assert work.seconds_left() == pytest.approx(8 * 10, rel=0.1)
        before = work.seconds_left()
        now = 25
        assert work.seconds_left() == pytest.approx(before - 5)
        now = 40
    assert work.seconds_left() == pytest.approx(6 * 10, rel=0.05)


def test_a_log_gets_plain_lines_and_a_terminal_a_line_that_is_redrawn(capsys, monkeypatch):
    def show():
        with Progress(lambda: 4000) as progress:
            progress("[red]ngram", 0.25)

    monkeypatch.setenv("TERM", "xterm")
    show()
    (line,) = capsys.readouterr().err.splitlines()
    assert line.isprintable() and "25%" in line and "about 1 h 06 min left" in line
    assert line.endswith(": [red]ngram")
    screen, device = pty.openpty()
    with open(device, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal)
        show()
    drawn = b""
    while b"\x1b[?25h" not in drawn:  # The cursor comes back at the end.
        drawn += os.read(screen, 4096)
    os.close(screen)
    assert drawn.count(b"about 1 h 06 min left") > 1 and b"\x1b[2K" in drawn
