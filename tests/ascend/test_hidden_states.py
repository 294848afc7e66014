"""`extract_hidden_states` saves the states that transformers computes, or refuses to start."""

import pytest
import torch
from vllm.config import KVTransferConfig

from tests.support import published, recurrent, references
from tests.support.checkpoints import tiny
from tests.support.engines import Engine
from tests.support.hidden_states import CONNECTOR, LAYERS, METHOD, connector, files_of, spec
from tests.support.rotated import rotated
from tests.support.settings import NGRAM, assert_refused

SHORT, LONG = [7, 8, 9], [n * 7 % 500 + 3 for n in range(300)]


def expected_states(folder, tokens):
    """Returns [tokens, layers, hidden]. transformers' own last state is the final norm's output."""
    model, last = references.model(folder), []
    hook = model.model.norm.register_forward_pre_hook(lambda _, args: last.append(args[0]))
    with hook, torch.no_grad():
        states = model(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    states = [*states[:-1], *last]
    return torch.stack([states[layer][0] for layer in LAYERS], dim=1)


def saved(engine, folder, prompts, **params):
    """Returns the run, once each request's file has been compared with transformers' states."""
    run = engine.generate(prompts, **params)
    for prompt, file in zip(prompts, files_of(engine, run), strict=True):
        tokens = file["token_ids"].tolist()
        assert tokens[: len(prompt)] == prompt
        expected = expected_states(folder, tokens)
        torch.testing.assert_close(file["hidden_states"], expected, atol=1e-3, rtol=1e-3)
    return run


@pytest.mark.parametrize(
    ("target", "options"),
    [
        pytest.param(lambda: tiny("qwen3"), {}, id="dense"),
        *(
            pytest.param(target, options, id=name, marks=pytest.mark.slow)
            for name, target, options in [
                ("whole start", lambda: tiny("llama"), {"whole_start": True}),
                ("short cuts", lambda: tiny("llama"), {"short_cuts": True}),
                ("sliding window", lambda: tiny("mistral"), {}),
                ("some sliding layers", lambda: tiny("qwen2"), {}),
                ("experts", lambda: tiny("qwen3-moe"), {}),
                ("latent", lambda: published.target("deepseek-v3"), {}),
                ("two ranks", lambda: tiny("llama"), {"tensor_parallel_size": 2}),
            ]
        ),
    ],
)
def test_the_saved_states_are_those_of_transformers(target, options, tmp_path):
    folder = target()
    options = options | {"kv_transfer_config": connector(tmp_path), "max_num_batched_tokens": 112}
    with Engine(folder, spec(), **options) as engine:
        saved(engine, folder, [SHORT, LONG], max_tokens=1)  # The long one takes three chunks.

        run = saved(engine, folder, [LONG[:270] + SHORT], max_tokens=1)
        assert run.outputs[0].num_cached_tokens == 256

        with_reply = {"kv_transfer_params": {"include_output_tokens": True}}
        run = saved(engine, folder, [SHORT], max_tokens=8, ignore_eos=True, extra_args=with_reply)
        assert run.tokens == references.greedy(folder, [SHORT], 8)
        assert not run.drafted


@pytest.mark.parametrize(
    ("settings", "options", "words"),
    [
        (spec(), {"kv_transfer_config": None}, "saves nothing without its KV connector"),
        (None, {}, "has nothing to save"),
        (NGRAM, {}, "has nothing to save"),
        ({"method": METHOD}, {}, "rising list of layers from 0 to 2"),
        *((spec(layers), {}, "rising list") for layers in ([], [2, 1], [1, 1], [1, 3], [-1], "1")),
        (spec(num_speculative_tokens=3), {}, "Give 1."),
        (spec(with_lookup=True), {}, "with_lookup would have no effect"),
        (spec(), {"pipeline_parallel_size": 2}, "cannot run in a pipeline"),
        (spec(), {"model": lambda: tiny("qwen3-moe"), "data_parallel_size": 2}, "share experts"),
        (spec(), {"model": lambda: rotated(tiny("llama"))}, "would save rotated states"),
        (spec(), {"model": lambda: recurrent.tiny(recurrent.NEXT)}, "has recurrent layers"),
    ],
)
def test_what_would_save_wrong_states_or_none_is_refused(ask, settings, options, words):
    options = {"kv_transfer_config": KVTransferConfig(**CONNECTOR)} | options
    model = options.pop("model", lambda: tiny("llama"))()
    assert_refused(ask(settings, model=model, **options), words)


def test_it_is_not_offered_as_a_way_to_go_faster(ask):
    outcome, message = ask({"method": "extract_hidden_state", "num_speculative_tokens": 1})
    assert outcome == "refused"
    assert METHOD not in message
