"""What vLLM 0.36 has added, for a guest of vLLM's own engine."""

import pytest
import torch

from tests.support import checkpoints, inside, references, tiny_heads
from tests.support.checkpoints import tiny
from tests.support.drafting import count_reference_drafts
from tests.support.guests import TARGET, guest
from tests.support.methods import K
from tests.support.prompts import TINY_PROMPTS
from tests.support.releases import since_0_36
from vllm_ascend_spec.upstream.releases import SELF_DRAFTING_METHODS

pytestmark = [pytest.mark.xdist_group("guests"), pytest.mark.slow, since_0_36]


def test_a_guest_stands_aside_on_a_prefill_node_that_verifies_no_drafts(tmp_path):
    spec = tiny_heads.spec("eagle3") | {"adaptive_length": True}
    spec["prefill_skip_draft_verification"] = True
    transfer = {"kv_connector": "ExampleConnector", "kv_role": "kv_producer"}
    transfer["kv_connector_extra_config"] = {"shared_storage_path": str(tmp_path)}
    with guest(spec, kv_transfer_config=transfer) as engine:
        scheduler = engine.run(lambda llm: type(inside.scheduler(llm)).__module__)
        run = engine.generate(TINY_PROMPTS[:1], max_tokens=4, ignore_eos=True)
    assert scheduler.startswith("vllm.") and run.drafted == 0
    assert run.tokens == references.greedy(tiny(TARGET), TINY_PROMPTS[:1], 4)


def what_a_guest_does_under(llm, method):
    from vllm import EngineArgs

    from vllm_ascend_spec.guest import copies
    from vllm_ascend_spec.speculation.config import spec_config

    config = EngineArgs(
        tiny(TARGET),
        speculative_config={"method": method, "num_speculative_tokens": 3},
        hf_overrides={"single_forward": {"block_size": 8}},
    ).create_engine_config()
    return spec_config(config).describe_length(), copies.obstacle(config)


def test_a_target_that_drafts_for_itself_keeps_its_length_and_its_own_drafts():
    """Its speculator needs a GPU, so only the configuration is resolved."""
    with guest(None, enforce_eager=True) as engine:
        for method in SELF_DRAFTING_METHODS:
            length, obstacle = engine.run(what_a_guest_does_under, method)
            assert "the target drafts for itself" in length and obstacle


@pytest.mark.parametrize("whose", ["vllm", "vllm_ascend_spec"])
def test_either_drafter_draws_at_the_scaled_temperature(whose):
    """A model accepts all of its own draws at its own temperature, and few of its likeliest."""
    spec = tiny_heads.spec("draft_model") | {"draft_sample_method": "probabilistic"}
    if whose != "vllm":
        spec["model"] = checkpoints.with_padded_vocabulary(tiny(TARGET), TARGET)

    def acceptance(scale):
        with guest(spec | {"draft_temperature_scale": scale}, max_num_seqs=2) as engine:
            module = engine.run(lambda llm: type(inside.runner(llm).speculator).__module__)
            assert module.startswith(f"{whose}.")
            run = engine.generate(TINY_PROMPTS[:1], temperature=2, max_tokens=21, ignore_eos=True)
        return run.accepted / run.drafted

    assert acceptance(1.0) > 0.9 and acceptance(0.01) < 0.5


def spoil_the_mtp_layer(llm):
    runner = inside.runner(llm)
    shared = set(runner.model.parameters())
    with torch.inference_mode():
        for parameter in set(runner.get_draft_model().parameters()) - shared:
            parameter.normal_()


def test_reloading_the_weights_restores_an_mtp_layer():
    target, spec = tiny_heads.target("mtp"), tiny_heads.spec("mtp")
    greedy = {"max_tokens": 10, "ignore_eos": True}
    with guest(spec, target, enable_prefix_caching=False) as engine:
        engine.run(spoil_the_mtp_layer)
        spoilt = engine.generate(TINY_PROMPTS[:1], **greedy)
        engine.run(lambda llm: llm.collective_rpc("reload_weights"))
        restored = engine.generate(TINY_PROMPTS[:1], **greedy)
    assert spoilt.tokens == restored.tokens and spoilt.drafts != restored.drafts
    assert count_reference_drafts(spec, target, restored) >= 4 * K
