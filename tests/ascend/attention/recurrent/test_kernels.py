"""A recurrent layer's Triton kernels give what their torch bodies do, in far fewer launches."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import inside, recurrent, tiny_heads
from tests.support.engines import Engine
from vllm_ascend_spec.ascend.attention.recurrent import delta_rule, gating, sample_inputs
from vllm_ascend_spec.ascend.attention.recurrent.sizes import StateSizes
from vllm_ascend_spec.ascend.ops import choice
from vllm_ascend_spec.ascend.ops.choice import Kernels
from vllm_ascend_spec.ascend.trials import kernels
from vllm_ascend_spec.ascend.trials.model_sizes import ModelSizes

CPU = torch.device("cpu")
KERNELS = [delta_rule.BY_ROW, delta_rule.IN_CHUNKS, gating.CONVOLUTION, gating.OUTPUT_GATE]


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.title)
@settings(max_examples=6)
@given(
    st.sampled_from([(1, 1), (1, 3), (2, 2), (3, 6)]),
    st.sampled_from([32, 64, 128]),
    st.sampled_from([32, 96, 128]),
    st.sampled_from([0, 1, 5]),
    st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
)
def test_a_kernel_matches_its_torch_body(kernel, heads, key_size, value_size, max_k, dtype):
    recurrent_sizes = StateSizes(*heads, key_size, value_size, 4, max_k)
    sizes = ModelSizes(dtype, 0, 0, max_k + 1, 0, recurrent=recurrent_sizes)
    kernels.model_trials(sizes)[kernel.title](CPU)


@pytest.mark.parametrize("prompt_len", [5, 64, 65, 66, 129, 400])
@pytest.mark.parametrize("same_keys", [False, True])
def test_chunks_give_what_rows_do_at_any_length(monkeypatch, prompt_len, same_keys):
    sizes, results = replace(sample_inputs.SMALL, key_size=32, value_size=32), []
    for each in (Kernels.TRITON, Kernels.CPP):
        monkeypatch.setattr(choice, "current", lambda each=each: each)
        rows, recent, states, batch = sample_inputs.delta_rule_inputs(CPU, sizes, prompt_len)
        if same_keys:  # With almost no decay and full strength, a power series would overflow.
            rows[:, 32:64], rows[:, -4:] = rows[0, 32:64].clone(), torch.tensor([0, -1e-3, 1, 1])
        results.append((delta_rule.delta_rule(rows, recent, states, batch), states[1:]))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def test_a_convolution_of_another_size_takes_its_torch_body(monkeypatch):
    def prepared():
        sizes = replace(sample_inputs.SMALL, taps=3)
        return gating.prepare_rows(*sample_inputs.convolution_inputs(CPU, sizes, torch.float32))

    wanted = prepared()
    monkeypatch.setattr(choice, "current", lambda: Kernels.TRITON)
    assert torch.equal(prepared(), wanted)


def operators_of_the_last_layer(llm):
    """Counts a decode step's launches in a layer that finds the step's shared indices ready."""
    *_, layer = (each for each in inside.runner(llm).model.modules() if hasattr(each, "memory"))
    forward, counts = layer.forward, []

    def counted(*args, **kwargs):
        step = inside.runner(llm).step_counts[-1]
        before = step.launches.total()
        output = forward(*args, **kwargs)
        counts.append(step.launches.total() - before)
        return output

    layer.forward = counted
    found = []
    for without in ((), (gating.CONVOLUTION.title, gating.OUTPUT_GATE.title)):
        for title in without:
            choice.give_up_kernel(title)
        inside.generate(llm, [[7, 8, 9] * 3], [{"max_tokens": 6, "logit_bias": {5: 100}}])
        found.append(counts[-1])
    return found


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "fused", "unfused"), [(recurrent.DENSE, 8, 45), (recurrent.NEXT, 15, 52)]
)
def test_a_layers_decode_step_has_a_third_of_the_operators(architecture, fused, unfused):
    options = {"env": {"ASCEND_SPEC_KERNELS": "triton"}, "enforce_eager": True, "max_num_seqs": 1}
    options |= {"dtype": "bfloat16", "max_num_batched_tokens": 32}
    with Engine(recurrent.tiny(architecture), tiny_heads.spec("ngram"), **options) as engine:
        assert engine.run(operators_of_the_last_layer) == [fused, unfused]
    assert 3 * fused <= unfused
