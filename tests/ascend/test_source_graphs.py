"""Any source of draft tokens gets a graph, which only the steps that it serves replay."""

import pytest
import torch

from tests.support import inside, steps, tiny_heads
from tests.support.checkpoints import tiny
from tests.support.engines import Engine
from vllm_ascend_spec.speculation.lookup.source import Candidates, DraftSource
from vllm_ascend_spec.speculation.tuner.sources import LONGEST_MATCH, Source

pytestmark = pytest.mark.slow
K = 4
SEVENS = {"temperature": 0, "max_tokens": 11, "ignore_eos": True, "logit_bias": {7: 100}}


class Sevens(DraftSource):
    """Drafts sevens for the whole batch, and relies on being left out while it does not serve."""

    label = Source.CORPUS
    is_on = False

    def serves(self, batch):
        return self.is_on

    def candidates(self, step):
        ones = torch.ones_like(step.num_sampled)[:, None].long()
        return Candidates((7 * ones).repeat(1, K), LONGEST_MATCH * ones)


def add_the_source():
    from vllm_ascend_spec.speculation.lookup.mixer import DraftMixer

    def init(self, *args, original=DraftMixer.__init__, **kwargs):
        original(self, *args, **kwargs)
        self.sources.insert(0, Sevens())

    DraftMixer.__init__ = init


def accepted_and_graphs(llm, is_on, own):
    inside.runner(llm).mixer.sources[0].is_on = is_on
    run = inside.generate(llm, [[3, 4, 5]] * 3, [SEVENS | own] * 3)
    names = steps.begin(llm, 3, steps.GREEDY | own)
    counts = steps.counts_of(llm, 3)
    steps.end(llm, names)
    assert not any(step.waits for step in counts)
    assert max(step.launches.total() for step in counts) <= 20
    return run.accepted, {step.launches["graph"] for step in counts}


def test_a_source_drafts_from_its_own_graph_and_leaves_nothing_behind():
    predicted = {"extra_args": {"prediction": list(range(100, 140))}}
    spec = tiny_heads.spec("eagle") | {"num_speculative_tokens": K}
    with Engine(tiny("small-vocabulary"), spec, before_start=add_the_source) as engine:
        assert engine.run(accepted_and_graphs, True, {}) == (3 * 8, {5})
        assert engine.run(accepted_and_graphs, True, predicted) == (3 * 8, {6})
        # The predictions' graph mixes the earlier source's buffer too.
        assert engine.run(accepted_and_graphs, False, predicted) == (0, {5})
        assert engine.run(accepted_and_graphs, False, {}) == (0, {4})
