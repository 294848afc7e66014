"""`bench` measures the load that was asked for, and does not mistake noise for a gain."""

import json
import os
import random
import re
import shlex
import shutil
import signal
import subprocess
from functools import partial
from pathlib import Path

import pytest

from tests.support import counting, references
from tests.support.checkpoints import smol, tiny
from tests.support.engines import WITHOUT_REHEARSAL
from tests.support.forking import user_environment
from tests.support.servers import BIN
from vllm_ascend_spec.tools.bench import plot, report, tables, turns
from vllm_ascend_spec.tools.bench.command import _save_vocabulary
from vllm_ascend_spec.tools.bench.comparison import Comparison, SetUp, _EngineGroup
from vllm_ascend_spec.tools.bench.prompts import Prompt, read_prompts
from vllm_ascend_spec.tools.bench.records import Timing

SMALL = ["--max-model-len=256", "--dtype=float32", "--num-gpu-blocks-override=40"]
# A worker whose device runs out of memory when a second engine starts beside the first.
WORKER_WITH_ROOM_FOR_ONE = """
import filelock
from vllm_ascend_spec.ascend.worker import AscendWorker

class Worker(AscendWorker):
    def init_device(self):
        self.room = filelock.FileLock("device.lock")
        try:
            self.room.acquire(blocking=False)
        except filelock.Timeout:
            raise RuntimeError("out of memory") from None
        super().init_device()
"""


def bench(tmp_path, model, *flags, **variables):
    """Starts `vllm-ascend-spec bench` by default on three prompts, and returns its process."""
    (tmp_path / "prompts.txt").write_text("One\r\nTwo\r\nThree\r\n", "utf-16")
    if not any(flag.startswith("--prompts") for flag in map(str, flags)):
        flags = ("--prompts=prompts.txt", *flags)
    command = [BIN / "vllm-ascend-spec", "bench", model, *SMALL, *flags]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    env = user_environment(**WITHOUT_REHEARSAL | variables)
    # Ctrl-C must work as in a terminal, though a background job inherits an ignored SIGINT.
    pipes |= {
        "start_new_session": True,
        "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    }
    return subprocess.Popen(command, cwd=tmp_path, env=env, **pipes)


def finished(process):
    out, log = process.communicate()
    assert process.returncode == 0, log
    return json.loads(out)


@pytest.mark.slow
def test_eight_stay_open_on_three_prompts_and_ctrl_c_prints_what_is_finished(tmp_path):
    model = tiny("small-vocabulary")
    flags = ["--methods", "--drafter", model, "--lengths=1,3", "--concurrency=8", "--rounds=999"]
    flags += ["--max-tokens=25", "--ignore-eos", "--temperature=0.8", "--top-p=0.9", "--json"]
    flags += ["--extras=draft_vocabulary"]  # the run is interrupted before this set-up starts
    process = bench(tmp_path, model, *flags, OPTION_SPECULATIVE_CONFIG='{"method": "suffix"}')
    assert any(
        "round 3 of 999" in line and "%" in line and " left" in line for line in process.stderr
    )
    os.killpg(process.pid, signal.SIGINT)  # as a terminal does
    out, log = process.communicate()
    assert process.returncode == 130 and "Traceback" not in log, log
    found = json.loads(out)
    one, three, tuned = found["results"]
    assert [r["length"] for r in found["results"]] == [1, 3, None] and one["rounds"] >= 2
    assert found["plain"]["tokens_a_step"] == 1 < one["tokens_a_step"] <= 2
    assert len(one["acceptance_by_position"]) == 1 and len(three["acceptance_by_position"]) == 3
    for result in (found["plain"], one, three, tuned):
        assert result["concurrency"] == 8 and result["outputs_matched"] == 3
        assert result["first_token_ms"] > 0 and result["between_tokens_ms"] > 0
        assert sum(kind["share_of_time"] for kind in result["kinds"]) == pytest.approx(1, abs=0.01)
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_rehearsal_on_two_ranks_measures_each_length(tmp_path):
    model = tiny("small-vocabulary")
    given = json.dumps({"model": model, "num_speculative_tokens": 2, "adaptive_length": False})
    flags = ["--speculative-config", given, "--drafter", model, "--lengths=1,3", "--max-tokens=13"]
    flags += ["-tp", "2", "--rounds=2", "--ignore-eos", "--json", "--extras"]
    flags += ["-cc.decode_cudagraph_capture_request_sizes=[1]", "--max-num-seqs=2"]
    found = finished(bench(tmp_path, model, *flags, ASCEND_SPEC_REHEARSAL="1"))
    one, three, tuned, as_given = found["results"]
    assert [r["tokens_a_step"] for r in (one, three, as_given)] == [2, 4, 3]
    assert three["acceptance_by_position"] == [1, 1, 1] and tuned["outputs_matched"] == 3
    assert found["device"] == "2 x host"


@pytest.mark.slow
def test_engines_that_do_not_fit_together_alternate(tmp_path):
    (tmp_path / "small_device.py").write_text(WORKER_WITH_ROOM_FOR_ONE)
    flags = ["--methods=ngram", "--lengths=2", "--rounds=1", "--max-tokens=8", "--json"]
    flags += ["--worker-cls=small_device.Worker"]
    process = bench(tmp_path, tiny("small-vocabulary"), *flags, PYTHONPATH=str(tmp_path))
    out, log = process.communicate()
    assert process.returncode == 0 and "They will alternate" in log, log
    assert [result["rounds"] for result in json.loads(out)["results"]] == [1, 1]


@pytest.mark.slow
def test_a_flag_that_nobody_knows_is_refused_before_any_engine_starts(tmp_path):
    process = bench(tmp_path, counting.target(), "--dtpye=float32")
    log = process.communicate()[1]
    assert process.returncode == 2 and "--dtpye" in log and "starting" not in log


@pytest.mark.slow
@pytest.mark.parametrize("room", ["for two", "for one"])
def test_a_drafter_is_also_tried_with_lookup_and_with_a_list(tmp_path, room):
    model, words = tiny("small-vocabulary"), ["One", "Two", "long " * 300, "Four", "Five", "Six"]
    (tmp_path / "six.txt").write_text("\n".join(words))
    (tmp_path / "small_device.py").write_text(WORKER_WITH_ROOM_FOR_ONE)
    flags = ["--methods", "--drafter", model, "--lengths=3", "--prompts=six.txt", "--limit=2"]
    flags += ["--rounds=1", "--max-tokens=40", "--ignore-eos", "--json"]
    flags += ["--worker-cls=small_device.Worker"] * (room == "for one")
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    process = bench(tmp_path, model, *flags, PYTHONPATH=path, VLLM_LOGGING_LEVEL="INFO")
    out, log = process.communicate()
    assert process.returncode == 0 and ("They will alternate" in log) == (room == "for one"), log
    assert len(re.findall(r"The drafter scores \d+ listed tokens", log)) == 1
    found = json.loads(out)
    fixed, tuned, with_lookup, listed = found["results"]
    assert with_lookup["name"] == tuned["name"] + " + lookup" and listed["name"].endswith("+ list")
    assert with_lookup["speculative_config"] == tuned["speculative_config"] | {"with_lookup": True}
    assert (fixed["length"], with_lookup["length"], listed["length"]) == (3, None, None)
    assert {result["outputs_matched"] for result in found["results"]} == {2}
    # One round is no evidence.
    assert found["draft_vocabulary"] is listed["speculative_config"] is None
    assert not list(tmp_path.glob("*.json"))


@pytest.mark.slow
def test_a_prompts_prediction_drafts_for_it(tmp_path):
    question = "Tell me about owls."
    text = references.tokenizer().apply_chat_template(
        [{"role": "user", "content": question}], tokenize=False, add_generation_prompt=True
    )
    (reply,) = references.greedy(smol("135M"), [text], 33)
    record = {"prompt": question, "prediction": references.tokenizer().decode(reply)}
    spec = {"method": "ngram", "num_speculative_tokens": 3, "adaptive_length": False}
    flags = ["--speculative-config", json.dumps(spec), "--prompts=one.jsonl", "--max-tokens=33"]
    (tmp_path / "one.jsonl").write_text(json.dumps(record))
    found = finished(bench(tmp_path, smol("135M"), *flags, "--rounds=1", "--json"))
    assert found["results"][0]["tokens_a_step"] > 3 and "1 predicted" in found["load"]


def simulated_report(*speedups, noise=0.0, seed=0, lengths=None, keep=None):
    """Returns the report on four noisy rounds of set-ups with these true speed-ups.

    If `keep` is given, the last set-up is the first with a draft vocabulary, which `keep` saves.
    """
    draw = random.Random(seed)
    set_ups = []

    def timing(speed):
        return Timing(
            draw.lognormvariate(0, noise) / speed, 9, [[1]], [0.1], accepted=[1], verified=[2]
        )

    for speedup, length in zip(speedups, lengths or [4] * len(speedups), strict=True):
        rounds = [(timing(speedup), timing(1)) for _ in range(4)]
        set_ups.append(SetUp("ngram", length, {"speedup": speedup, "model": "it's $\\x$"}, rounds))
    comparison = Comparison(
        model="$\\bad{$",
        flags=[],
        prompts=[Prompt([])],
        sampling={"temperature": 0, "max_tokens": 9},
        concurrency=1,
        rounds=4,
        on_progress=print,
        device="chip",
    )
    comparison._groups = [_EngineGroup(None, set_ups)]
    if keep is None:
        return report.build_report(comparison)
    set_ups[-1].without_vocabulary = set_ups[0]
    set_ups[-1].spec["draft_vocabulary"] = "made.json"
    return report.build_report(comparison, keep)


@pytest.mark.parametrize("noise", [0.01, 0.05, 0.3])
def test_noise_is_seldom_taken_for_a_gain_or_for_a_winner(noise):
    useless = [simulated_report(*[1] * 8, noise=noise, seed=seed) for seed in range(100)]
    assert sum(bool(found.best) for found in useless) <= 5
    equals = [simulated_report(2, 2, noise=noise, seed=seed) for seed in range(100)]
    assert sum(bool(found.winner) for found in equals) <= 2


def test_a_clear_gain_ends_with_the_flag_to_paste_and_is_marked_in_the_plot(capsys, tmp_path):
    found = simulated_report(1.2, 1.7, 0.8, noise=0.01)
    tables.show(found)
    *_, conclusion, last = capsys.readouterr().out.splitlines()
    flag, value = shlex.split(last)
    assert conclusion.startswith("Fastest") and flag == "--speculative-config"
    assert json.loads(value) == {"speedup": 1.7, "model": "it's $\\x$"}
    plot.draw(found, tmp_path / "plot.svg")
    drawn = (tmp_path / "plot.svg").read_text()
    assert all(words in drawn for words in ("$\\bad{$ on chip", "1 at once", "winner"))


def test_among_equals_the_self_tuning_length_is_recommended_and_a_loss_never_is():
    found = simulated_report(1.52, 1.5, lengths=[4, None])
    assert found.winner is None and found.best[0].length is None
    assert "No clear winner" in tables.conclusion(found)
    assert "Serve without speculation" in tables.conclusion(simulated_report(0.8, 1.02))


@pytest.mark.parametrize(
    ("without", "listed", "is_kept"),
    [(1.5, 1.6, True), (1.5, 1.52, False), (1.5, 1.3, False), (0.7, 0.9, False)],
)
def test_a_list_is_written_and_offered_only_if_it_was_faster(
    without, listed, is_kept, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    Path("made.json").write_text("the list")
    found = simulated_report(without, listed, keep=lambda made: _save_vocabulary(made, Path()))
    written = list(map(str, tmp_path.glob("draft-vocabulary-*.json")))
    offered = (found.as_json()["recommended"] or {}).get("draft_vocabulary")
    assert [Path(each).read_text() for each in written] == ["the list"] * is_kept
    assert offered == found.draft_vocabulary == (written[0] if is_kept else None)
    assert bool(found.results[1].speculative_config) == is_kept
    tables.show(found)
    assert ("was not kept" in capsys.readouterr().out) != is_kept


def test_noise_is_seldom_taken_for_a_lists_gain():
    runs = [simulated_report(2, 2, noise=0.05, seed=seed, keep=str) for seed in range(100)]
    assert sum(bool(found.draft_vocabulary) for found in runs) <= 5


TOOL = {"name": "lookup", "parameters": {"type": "object", "properties": {}}}
TOOL["parameters"] |= {"additionalProperties": False}
TEMPLATE = "{{ tools[0].function.name if tools }} {{ messages[0].content }}"
TEMPLATE += "{{ '!' if enable_thinking }}{{ mark }}"
YES = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": "yes"}}}
RECORDS = [
    {"prompt": "a", "max_tokens": "3", "category": "short", "id": 1, "n": 4},
    {"prompt": "a", "max_completion_tokens": 5, "max_tokens": None},
    {"prompt": "a", "response_format": YES},
    {
        "messages": [{"role": "user", "content": "a"}],
        "tools": [{"type": "function", "function": TOOL}],
        "tool_choice": {"type": "function", "function": {"name": "lookup"}},
    },
    {"prompt": "a", "reasoning_effort": "high"},
]


def test_a_records_own_fields_are_sent_and_the_others_are_named(tmp_path, monkeypatch):
    shutil.copytree(tiny("small-vocabulary"), model := tmp_path / "model")
    (model / "chat_template.jinja").write_text(TEMPLATE)
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, RECORDS)))
    for name, value in WITHOUT_REHEARSAL.items():
        monkeypatch.setenv(name, value)
    said = []
    flags = [
        *SMALL,
        '--structured-outputs-config={"disable_any_whitespace": true, "backend": "xgrammar"}',
        '--default-chat-template-kwargs={"mark": "?"}',
    ]
    sampling = {"temperature": 0, "max_tokens": 12}
    comparison = Comparison(
        str(model),
        flags,
        read_prompts(path),
        sampling,
        concurrency=1,
        rounds=1,
        on_progress=lambda line, _: said.append(line),
    )
    comparison.add({"method": "plain"}, [])
    with comparison._started(comparison._groups[0], shares_device=False) as engine:
        ((timing,),) = turns.one_round([(engine, [None])], comparison._load)
        with pytest.raises(ValueError, match=r"would refuse this request\. max_tokens"):
            engine.encode(RECORDS[3]["messages"], {"max_tokens": "many"})
    decode = partial(references.tokenizer().decode, skip_special_tokens=True)
    assert [len(timing.replies[index]) for index in (0, 1, 4)] == [3, 5, 12]
    assert [decode(reply) for reply in timing.replies[2:4]] == ['"yes"', "{}"]
    assert [decode(prompt) for prompt in comparison._load.prompts[3:]] == ["lookup a?", " a!?"]
    assert "These keys of the records are not sent: 'id', 'n'" in said
    assert any("Add your server's --enable-auto-tool-choice" in line for line in said)
    assert [request.tokens for request in timing.requests] == list(map(len, timing.replies))
    assert sum(request.seconds for request in timing.requests) == pytest.approx(timing.seconds)
    comparison.set_ups[0].rounds.append((timing, timing))
    assert comparison.prompt_kinds() == ["short", "chat", "schema", "tools", "chat"]


@pytest.mark.slow
def test_a_forced_call_is_written_in_the_format_of_the_servers_tool_parser(tmp_path, monkeypatch):
    shutil.copytree(tiny("small-vocabulary"), model := tmp_path / "model")
    (model / "chat_template.jinja").write_text(TEMPLATE)
    bad_schema = {"prompt": "a", "structured_outputs": {"regex": "("}}
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, [RECORDS[3], bad_schema])))
    for name, value in WITHOUT_REHEARSAL.items():
        monkeypatch.setenv(name, value)
    flags = [*SMALL, "--enable-auto-tool-choice", "--tool-call-parser=hermes"]
    call, bad = read_prompts(path)
    comparison = Comparison(str(model), flags, [call], {"temperature": 0, "max_tokens": 40}, 1, 1)
    comparison.add({"method": "plain"}, [])
    with comparison._started(comparison._groups[0], shares_device=False) as engine:
        ((timing,),) = turns.one_round([(engine, [None])], comparison._load)
        comparison.prompts = [bad]
        with pytest.raises(ValueError, match=r"line 2, cannot be run\. A server would refuse"):
            comparison._build_load(engine)
    assert references.tokenizer().decode(timing.replies[0]).startswith("<tool_call>")
