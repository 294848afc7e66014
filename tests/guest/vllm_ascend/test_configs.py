"""What the real vllm-ascend wheel makes of many settings, with us and without us.

Its platform, patches, speculators, graph managers and scheduler run. No forward pass does.
"""

import json
import subprocess
import sys

import pytest

from tests.guest.vllm_ascend import cases
from tests.support import releases, vendor_engine
from tests.support.forking import user_environment
from vllm_ascend_spec.speculation.scheduler.lengths import draft_lengths

THEIRS = [name for name in cases.ALL if name not in cases.OURS]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    releases.skip_unless_vllm_ascend_runs()
    folder = tmp_path_factory.mktemp("beside")
    cases.write_checkpoints(folder)
    (folder / "cases.json").write_text(json.dumps(cases.ALL))

    def run(alone):
        env = user_environment(**vendor_engine.environment(alone), HOME=str(folder))
        del env["TORCH_COMPILE_DISABLE"]  # which would change the graphs that a config asks for
        command = [sys.executable, "-m", "tests.support.beside_vllm_ascend", "cases.json", "out"]
        subprocess.run(command, cwd=folder, env=env, check=True)
        return json.loads((folder / "out").read_text())

    return run(alone=True), run(alone=False)


@pytest.fixture
def alone(outcomes):
    return outcomes[0]


@pytest.fixture
def with_us(outcomes):
    return outcomes[1]


def test_it_serves_every_case_with_the_same_speculator_length_and_context(alone, with_us):
    for name in THEIRS:
        for outcome in (alone[name], with_us[name]):
            assert "refused" not in outcome, f"{name}: {outcome['refused']}"
        assert not alone[name]["log"]
        for fact in ("speculator", "asks_for", "length", "context"):
            assert with_us[name].get(fact) == alone[name].get(fact), name


def test_the_cases_reach_every_speculator_in_its_table(with_us):
    assert {outcome.get("speculator") for outcome in map(with_us.get, THEIRS)} >= set(
        with_us["table"]["classes"]
    )


def test_we_import_none_of_the_runner_before_its_worker_patches_it(alone, with_us):
    assert with_us["imports"] == alone["imports"]


def test_a_guest_imports_nothing_of_our_own_devices_back_end(with_us):
    imported = with_us["our modules"]
    assert "vllm_ascend_spec.guest.real_drafts" in imported  # which only a worker imports
    assert [name for name in imported if name.startswith("vllm_ascend_spec.ascend")] == []


def test_our_scheduler_is_in_place_or_one_line_says_why_not(alone, with_us):
    for name in cases.TUNED:
        assert with_us[name]["scheduler"].endswith("SpeculationScheduler"), name
        assert with_us[name]["length_control"] == "TUNED", name
        assert "guest of vllm-ascend" in with_us[name]["log"] and "up to" in with_us[name]["log"]
    for name, (_, reason) in cases.FIXED.items():
        assert with_us[name]["scheduler"].endswith("SpeculationScheduler"), name
        assert with_us[name]["length_control"] == "COUNTED", name
        assert "exactly" in with_us[name]["log"] and reason in with_us[name]["log"]
    for name, (_, reason) in cases.ASIDE.items():
        assert with_us[name] | {"log": "", "keeps_replies": True} == alone[name]
        assert "standing aside" in with_us[name]["log"] and reason in with_us[name]["log"]
    later = {name: lines for name in THEIRS if (lines := with_us[name]["log"].splitlines()[1:])}
    (line,) = later.pop("lossy")
    assert "cap on drafts is ignored" in line
    assert later.keys() == {"the user's scheduler"}  # which stands aside with `suffix`
    assert all("keeps no earlier replies" in line for (line,) in later.values())


def test_its_suffix_decoding_keeps_no_reply_where_salts_cannot_hold(alone, with_us):
    assert with_us["suffix"]["keeps_replies"] and alone["the user's scheduler"]["keeps_replies"]
    assert not with_us["the user's scheduler"]["keeps_replies"]


@pytest.mark.parametrize("name", cases.STACKED)
def test_our_scheduler_stacks_on_each_of_its_own(alone, with_us, name):
    theirs, ours = alone[name], with_us[name]
    assert ours["scheduler"] == theirs["scheduler"] == theirs["scheduler_bases"][0]
    assert ours["scheduler_bases"][2:] == theirs["scheduler_bases"]
    assert ours["length_control"] == "TUNED" and ours["keeps_replies"]
    assert theirs["steps"] == [[3, 3]] * 39 and len({tuple(step) for step in ours["steps"]}) > 1
    assert all(len(set(step)) == 1 for step in ours["steps"] + ours["joined_steps"])
    assert all(sorted(step)[:2] in ([0, 0], [0, 1]) for step in ours["capped_steps"])


def most_requests(shapes, rows):
    return max((requests for requests, own in shapes if own == rows), default=0)


def test_every_length_has_graphs_as_far_as_the_ceiling_has(alone, with_us):
    for name in cases.TUNED:
        graphs, before = with_us[name]["graphs"], alone[name]["graphs"]
        ceiling, target = with_us[name]["length"], graphs["target"]
        assert most_requests(before["target"], 1) == 0 < most_requests(target, 1)
        first_pass = graphs.get("prefill_cudagraph_manager") or graphs.get("cudagraph_manager")
        for shapes in filter(None, (target, first_pass)):
            widest = max(rows for _, rows in shapes)
            for length in draft_lengths(ceiling):
                rows = widest - ceiling + length
                assert most_requests(shapes, rows) >= most_requests(shapes, widest) > 0, name
        if first_pass and "Standalone" not in with_us[name]["speculator"]:
            assert first_pass == target  # it reads the target's padded metadata
        assert {n * rows for n, rows in target} <= set(with_us[name]["token_counts"])


def test_its_own_graphs_stay_and_ours_are_few(alone, with_us):
    for name in cases.TUNED:
        assert max(with_us[name]["token_counts"]) == max(alone[name]["token_counts"])
        for manager, before in alone[name]["graphs"].items():
            own_rows, now = {rows for _, rows in before}, with_us[name]["graphs"][manager]
            assert name == "a schedule" or [s for s in now if s[1] in own_rows] == before
            added = [rows for _, rows in now if rows not in own_rows]
            assert all(added.count(rows) <= 15 for rows in added), name
    scheduled = with_us["a schedule"]["graphs"]["target"]
    assert all(shape in scheduled for shape in alone["a schedule"]["graphs"]["target"])
    assert [most_requests(scheduled, rows) for rows in range(1, 7)] == [48, 48, 48, 8, 8, 8]


def test_a_fixed_length_changes_no_graph_and_no_step(alone, with_us):
    for name in cases.FIXED:
        for fact in ("graphs", "token_counts", "steps", "capped_steps"):
            assert with_us[name].get(fact) == alone[name].get(fact), name
    assert with_us["lossy"]["capped_steps"] == [[3, 3, 3]] * 39


@pytest.mark.parametrize("name", ["ngram", "eagle", "mtp, eager drafter", "balance"])
def test_on_its_scheduler_the_length_changes_evenly_and_caps_hold(alone, with_us, name):
    assert any("BalanceScheduler" in base for base in with_us[name]["scheduler_bases"])
    assert alone[name]["steps"] == [[3, 3]] * 39
    steps = with_us[name]["steps"]
    assert all(first == second for first, second in steps) and len({s[0] for s in steps}) > 1
    assert all(one <= 1 and none == 0 for _, one, none in with_us[name]["capped_steps"])


@pytest.mark.parametrize("name", ["ngram", "eagle", "mtp, eager drafter"])
def test_a_request_with_one_token_left_is_padded_to_the_batchs_length(alone, with_us, name):
    assert all(set(step) == {3} for step in alone[name]["joined_steps"])
    steps = with_us[name]["joined_steps"]
    assert all(len(set(step)) == 1 for step in steps) and len({s[0] for s in steps[1::3]}) > 1


def test_what_we_add(alone, with_us):
    assert all("refused" in alone[name] for name in ("fixed length", "mlp"))
    fixed = with_us["fixed length"]
    assert fixed["steps"] == [[3, 3]] * 39 and fixed["capped_steps"] == [[3, 1, 0]] * 39
    assert fixed["graphs"] == alone["mtp"]["graphs"]
    assert with_us["mlp"]["speculator"].endswith("MlpProposer")
    assert with_us["variables"]["length"] == 4 and "length" not in alone["variables"]


def test_a_variable_that_we_cannot_use_is_named_and_the_server_starts(alone, with_us):
    for name, words in (("a stray variable", "nothing reads it"), ("a length alone", "is off")):
        assert words in with_us[name]["log"] and with_us[name] | {"log": ""} == alone[name]
