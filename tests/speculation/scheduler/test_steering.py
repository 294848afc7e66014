"""What steering needs of an engine. tests/serving has the route."""

import os

from tests.support import cuda_stand_in, inside, tiny_heads
from tests.support.checkpoints import tiny
from tests.support.engines import Engine
from vllm_ascend_spec import environment


def test_a_fixed_length_that_is_steered_stays_in_graphs():
    def at_ceiling(llm, ceiling):
        llm.llm_engine.engine_core.engine_core.steer_speculation(ceiling)
        run, shapes = inside.generate_noting_graphs(llm, [[7, 8]], {"temperature": 0})
        return run.tokens, shapes, run.accepted == run.drafted

    options = {"before_start": lambda: os.environ.update(ASCEND_SPEC_STEERING="1")}
    spec = tiny_heads.spec("draft_model")
    with Engine(tiny("small-vocabulary"), spec, max_num_seqs=1, **options) as engine:
        replies, shapes, all_accepted = zip(
            *(engine.run(at_ceiling, n) for n in (0, 2, 4)), strict=True
        )
    assert shapes == ({(1, 1)}, {(1, 3)}, {(1, 5)}) and all(all_accepted)
    assert replies[0] == replies[1] == replies[2]


def test_turning_steering_on_turns_no_other_plugin_off_or_on(monkeypatch):
    monkeypatch.syspath_prepend(cuda_stand_in.FOLDER)
    monkeypatch.setattr(os, "environ", {"ASCEND_SPEC_STEERING": "1"})
    environment.allow_steering_if_asked()
    assert {"cuda_stand_in", "ascend_spec", "ascend_spec_steering"} <= {
        *os.environ["VLLM_PLUGINS"].split(",")
    }
    os.environ["VLLM_PLUGINS"] = "ascend_spec"
    environment.allow_steering_if_asked()
    assert os.environ["VLLM_PLUGINS"] == "ascend_spec,ascend_spec_steering"
