"""Drafters that differ from their target, or come in another layout."""

import re
from enum import StrEnum
from pathlib import Path

import pytest

from tests.support import checkpoints, inside, methods, references
from tests.support.checkpoints import smol, tiny, with_padded_vocabulary
from tests.support.engines import Engine
from tests.support.prompts import EIGHT, TINY_PROMPTS
from vllm_ascend_spec.proposers import Proposer, register_proposer

FIXED = {"num_speculative_tokens": 3, "adaptive_length": False}
GREEDY = {"temperature": 0, "max_tokens": 17, "ignore_eos": True}


@pytest.mark.parametrize("order", [1, -1], ids=["larger-drafter", "larger-target"])
def test_vocabularies_may_differ_by_padding(order):
    target, drafter = (tiny("llama"), with_padded_vocabulary(tiny("llama"), "llama"))[::order]
    spec = FIXED | {"model": drafter, "draft_sample_method": "probabilistic"}
    with Engine(target, spec, enforce_eager=True) as engine:
        run = engine.generate(TINY_PROMPTS, **GREEDY)
        assert engine.generate(TINY_PROMPTS, temperature=1, max_tokens=20).accepted > 10
        if order == -1:  # the target may pick a token that the drafter has no row for
            assert engine.generate(["Hi"], logit_bias={600: 100}).tokens == [[600] * 16]
    assert run.tokens == references.greedy(target, TINY_PROMPTS, 17) and run.accepted == run.drafted


@pytest.mark.slow
def test_a_short_context_stops_the_drafts_of_the_long_request_alone(tmp_path):
    config, weights = checkpoints.read(tiny("other-llama"))
    checkpoints.write(tmp_path, config | {"max_position_embeddings": 64}, weights)
    prompts = [[3, 4, 5, 6] * 43, [9], [7] * 55]
    with Engine(tiny("other-llama"), FIXED | {"model": str(tmp_path)}) as engine:
        run, counts = engine.run(
            inside.count_reports, lambda llm: inside.generate(llm, prompts, [GREEDY] * 3)
        )
    assert run.tokens == references.greedy(tiny("other-llama"), prompts, 17)
    assert not run.drafts[0] and run.drafts[1] and 56 <= max(run.drafts[2]) <= 64
    assert run.accepted == run.drafted >= 15 and counts["drafter_context"] > 16


def test_eagle3_in_the_speculators_layout(tmp_path):
    config, weights = checkpoints.read(methods.spec("eagle3")["model"])
    declared = {"proposal_methods": [{"speculative_tokens": 4}], "verifier": {"name_or_path": "x"}}
    layout = {
        "architectures": ["Eagle3Speculator"],
        "speculators_model_type": "eagle3",
        "speculators_config": declared,
        "draft_vocab_size": config.pop("draft_vocab_size"),
        "norm_before_residual": False,
        "transformer_layer_config": config,
    }
    renamed = {name.replace("midlayer.", "layers.0."): w for name, w in weights.items()}
    checkpoints.write(tmp_path, layout, renamed)
    spec = FIXED | {"model": str(tmp_path), "num_speculative_tokens": 4}
    with Engine(smol("135M"), spec, enforce_eager=True, short_cuts=True) as engine:
        run = engine.generate(EIGHT[:4], **GREEDY)  # so small a head may miss all of one reply
    text = run.outputs[0].prompt_token_ids + run.tokens[0]
    for length in sorted(run.drafts[0])[:4]:
        assert run.drafts[0][length] == references.drafts(methods.spec("eagle3"), text, length)
    assert run.accepted


def test_another_package_adds_the_method_in_the_docs(tmp_path):
    page = (Path(__file__).parents[3] / "docs/adding-a-method.md").read_text()
    code = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    group, entry = re.search(r'entry-points\."(.*)"\]\n(.*)', page).groups()
    assert len(code.splitlines()) < 40
    (tmp_path / "repeat.py").write_text(code)
    (metadata := tmp_path / "repeat-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: repeat\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(f"[{group}]\n" + entry.replace('"', ""))

    def install():
        import sys

        sys.path.append(str(tmp_path))

    spec = FIXED | {"method": "repeat"}
    with Engine(tiny("llama"), spec, before_start=install) as engine:
        run = engine.generate(["Hi"], logit_bias={5: 100}, max_tokens=13)
    assert run.tokens == [[5] * 13] and run.accepted == run.drafted == 9


class Wild(Proposer):
    """Drafts the last token again, but its third draft is no token."""

    name = StrEnum("Name", "wild").wild

    def dummy_run(self, step):
        pass

    def generate_token_ids(self, step):
        drafts = step.last_sampled[step.input_batch.idx_mapping].repeat(1, 4)
        drafts[:, 2].fill_(10**12 if len(drafts) == 1 else -7)
        return drafts


@pytest.mark.parametrize("short_cuts", [False, True])
def test_a_draft_outside_the_vocabulary_is_dropped_and_counted_with_no_wait(short_cuts):
    def register():
        register_proposer(Wild)

    def work(llm):
        looping = GREEDY | {"logit_bias": {5: 100}, "max_tokens": 13}
        runs = [inside.generate(llm, [[7]] * count, [looping] * count) for count in (1, 2)]
        return runs, [step.waits for step in inside.runner(llm).step_counts]

    spec = FIXED | {"method": "wild", "num_speculative_tokens": 4}
    options = {"before_start": register, "short_cuts": short_cuts}
    with Engine(tiny("small-vocabulary"), spec, **options) as engine:
        ((one, two), waits), counts = engine.run(inside.count_reports, work)
    assert one.tokens + two.tokens == [[5] * 13] * 3 and one.accepted == one.drafted == 8
    # Each of three requests verifies in four steps, and drops two tokens in each. Asynchronous
    # scheduling runs one more step before it learns that a request has ended.
    assert counts["dropped"] == 3 * (4 if short_cuts else 5) * 2
    assert not counts["unusable"] and not any(waits)
