"""No sampling feature needs more memory than start-up reserved, and parts change no result."""

import json
import subprocess
import sys

import pytest
import torch

from tests.support import tiny_heads
from tests.support.checkpoints import tiny
from tests.support.engines import Engine
from tests.support.forking import user_environment
from vllm_ascend_spec.ascend.ops import workspace


@pytest.mark.slow
@pytest.mark.parametrize("k", [7, 15])
def test_at_qwen3_8bs_sizes_every_feature_fits_the_reserve(k):
    command = [sys.executable, "-m", "tests.support.sampling_memory", str(k)]
    env = user_environment(ASCEND_SPEC_CONTRACTS="0", VLLM_LOGGING_LEVEL="ERROR")
    found = json.loads(subprocess.check_output(command, env=env))
    # The reserve must not lean on the torch body's own peak: the fused kernel has none.
    assert 0 <= found["reserved"] - found["logits"] - workspace.BYTES < 2**23
    assert found["logits"] < max(found["needed"].values()) <= found["reserved"], found


@pytest.mark.slow
def test_ten_times_the_size_costs_no_more_than_its_work():
    command = [sys.executable, "-m", "tests.support.memory_growth"]
    env = user_environment(ASCEND_SPEC_CONTRACTS="0", VLLM_LOGGING_LEVEL="ERROR")
    found = json.loads(subprocess.check_output(command, env=env))
    print(found)
    for name, (usual, tenfold) in found.items():
        # More words add a little to a row, and more neighbours nothing to another's request.
        assert 0 < tenfold <= usual * (10.1 if name.startswith("requests") else 1.1), name


def take_one_request_at_a_time(llm):
    workspace.LOGITS_AT_ONCE = 1


@pytest.mark.slow
def test_working_in_parts_changes_no_token_and_no_logprob():
    seeded = {"temperature": 1, "max_tokens": 10, "ignore_eos": True}
    params = [
        seeded | {"seed": 1, "presence_penalty": 1.5, "logprobs": 3},
        seeded | {"seed": 2, "top_p": 0.8, "prompt_logprobs": 2},
        seeded | {"seed": 3, "logit_bias": {5: 6}, "repetition_penalty": 1.3},
        seeded | {"seed": 4, "logprobs": 1},
        {"temperature": 0, "max_tokens": 10, "structured_outputs": {"regex": "[a-f]{30}"}},
        seeded | {"seed": 5, "frequency_penalty": 1, "logprobs": 2},
    ]

    def outcomes(llm):
        from vllm import SamplingParams
        from vllm.sampling_params import StructuredOutputsParams

        torch.set_num_threads(1)  # several would sum a lone row in another order

        def made(structured_outputs=None, **own):
            grammar = structured_outputs and StructuredOutputsParams(**structured_outputs)
            return SamplingParams(**own, structured_outputs=grammar)

        outputs = llm.generate(["One two three"] * len(params), [made(**own) for own in params])
        return [(o.outputs[0].token_ids, o.outputs[0].logprobs, o.prompt_logprobs) for o in outputs]

    spec = tiny_heads.spec("draft_model") | {"model": tiny("granite")}
    with Engine(tiny("granite"), spec, enable_prefix_caching=False) as engine:
        whole = engine.run(outcomes)
        engine.run(take_one_request_at_a_time)
        assert engine.run(outcomes) == whole
    assert len({tuple(tokens) for tokens, _, _ in whole}) == len(params)
