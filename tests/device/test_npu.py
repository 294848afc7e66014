"""device/npu.py against torch-npu's own schemas, shape functions and sources."""

import ast
import re
from importlib.util import find_spec

import pytest
import torch

from tests.support import inside, references, vendor, vendor_operators
from tests.support.checkpoints import tiny
from tests.support.engines import Engine
from tests.support.prompts import CYCLE, EIGHT
from vllm_ascend_spec.device.contracts import CONTRACTS, checked
from vllm_ascend_spec.device.npu import RUNTIME_NAMES, NpuOperators
from vllm_ascend_spec.selfcheck.operators import TRIALS, Trial, compare

pytestmark = pytest.mark.skipif(bool(find_spec("torch_npu")), reason="`check` does this on an NPU")


@pytest.mark.parametrize("name", TRIALS)
def test_an_operator_gives_its_formula_through_the_vendors_schema(name):
    vendor_operators.define()
    torch.manual_seed(0)
    setting = Trial(checked(NpuOperators()), torch.device("cpu"), torch.bfloat16)
    assert compare(TRIALS[name], setting) < 0.02


def test_each_contract_cites_the_operator_that_is_called():
    assert {page for page, _ in CONTRACTS.values()} == set(vendor_operators.KERNELS)


def test_the_runtime_names_exist_in_torch_npu():
    def source(name):
        return (vendor.torch_npu_folder() / name).read_text("utf-8")

    (public,) = (
        ast.literal_eval(node.value)
        for node in ast.parse(source("npu/__init__.py")).body
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__"
    )
    used = {"NPUGraph", "graph", "device_count", "set_device", "get_device_properties"}
    used |= {"is_initialized"}
    assert {*RUNTIME_NAMES.values(), *used} <= set(public)
    for name in ("graph_dispatch_records", "update_stream", "cpu_update_input"):
        assert re.search(rf"\b{name}\b", source("npu/graphs.py"))


def vendor_calls(llm):
    return set(vendor_operators.calls)


@pytest.mark.parametrize(
    ("model", "spec"),
    [
        ("qwen3", {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 3}),
        ("mistral", {"method": "draft_model"}),
    ],
)
def test_a_bfloat16_engine_runs_through_npu_py(model, spec):
    folder, prompts = tiny(model), [CYCLE * 4, EIGHT[0]]
    spec = spec | {"num_speculative_tokens": 3, "adaptive_length": False}
    spec |= {"model": folder} if spec["method"] == "draft_model" else {}
    start = vendor_operators.serve_through_npu_py
    with Engine(folder, spec, dtype="bfloat16", before_start=start) as engine:
        run = engine.generate(prompts, max_tokens=20, ignore_eos=True)
        looping = engine.generate(prompts[:1], max_tokens=12, logit_bias={5: 100})  # in graphs
        assert engine.run(vendor_calls) >= set(vendor_operators.KERNELS) - {"npu_top_k_top_p"}
        assert engine.run(lambda llm: bool(inside.runner(llm).cudagraph_manager.graphs))
    assert looping.tokens == [[5] * 12] and run.accepted + looping.accepted > 5
    for output, reply in zip(run.outputs, run.tokens, strict=True):
        rows = references.log_probabilities(folder, output.prompt_token_ids + reply)[-21:-1]
        assert (rows.amax(dim=1) - rows[range(20), reply]).max() < 0.15  # 16-bit rounding
