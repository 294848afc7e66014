"""An adapter is applied whole, or refused by name. The engine serves on after a refusal."""

from itertools import count

import pytest
import torch

from tests.support import adapters, published, references
from tests.support.checkpoints import tiny
from tests.support.engines import Engine, EngineError

MODEL = "deepseek-v3"
LAYER = "model.layers.1"
_ids = count(1)


@pytest.fixture(scope="module")
def engine():
    with Engine(published.target(MODEL), enforce_eager=True, **adapters.OPTIONS) as engine:
        yield engine


def _add(engine, folder, factors):
    request = adapters.request(adapters.write(folder, factors, rank=4, alpha=4), next(_ids))
    engine.run(lambda llm: llm.llm_engine.add_lora(request))


@pytest.mark.parametrize(
    ("name", "words"),
    [
        (f"{LAYER}.mlp.experts.0.down_proj", "experts or their router"),
        (f"{LAYER}.mlp.experts", "experts or their router"),
        (f"{LAYER}.mlp.shared_experts.up_proj", "experts or their router"),
        (f"{LAYER}.mlp.gate", "experts or their router"),
        (f"{LAYER}.self_attn.kv_b_proj", "latent attention absorbs"),
        ("model.layers.77.self_attn.o_proj", "the model has no such layer"),
        (f"decoder.{LAYER}.self_attn.o_proj", "the model has no such layer"),
    ],
)
def test_a_layer_that_takes_no_adapter(engine, tmp_path, name, words):
    with pytest.raises(EngineError, match=words) as refused:
        _add(engine, tmp_path, {name: (torch.ones(4, 128), torch.ones(128, 4))})
    assert name in str(refused.value)


def test_an_adapter_of_the_lm_head(tmp_path):
    with (
        Engine(tiny("small-vocabulary"), enforce_eager=True, **adapters.OPTIONS) as engine,
        pytest.raises(EngineError, match="the embedding or the LM head"),
    ):
        _add(engine, tmp_path, {"lm_head": (torch.ones(4, 128), torch.ones(512, 4))})


def test_a_nan_would_reach_the_base_models_replies(engine, tmp_path):
    factors = torch.ones(4, 128), torch.full((128, 4), torch.nan)
    with pytest.raises(EngineError, match="not finite"):
        _add(engine, tmp_path, {f"{LAYER}.self_attn.q_a_proj": factors})
    run = engine.generate([[9, 8, 7]], max_tokens=6, ignore_eos=True)
    assert run.tokens == references.greedy(published.target(MODEL), [[9, 8, 7]], 6)


def test_an_adapter_that_overflows_spoils_only_its_own_replies(tmp_path):
    model, prompt = tiny("small-vocabulary"), [9, 8, 7]
    factors = {f"{LAYER}.self_attn.q_proj": (torch.full((4, 128), 3e38), torch.ones(128, 4))}
    huge = adapters.request(adapters.write(tmp_path, factors, rank=4, alpha=4), 1)
    params = {"temperature": 0, "max_tokens": 6, "ignore_eos": True}
    with Engine(model, enforce_eager=True, **adapters.OPTIONS) as engine:
        run = engine.run(adapters.generate, [prompt] * 2, params, [huge, None])
    assert run.tokens[1:] == references.greedy(model, [prompt], 6) != run.tokens[:1]
