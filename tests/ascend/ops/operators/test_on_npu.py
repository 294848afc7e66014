"""Each operator's torch_npu call, against torch-npu's own schemas and shape functions."""

from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tests.support import inside, latent, quantized, references, vendor_operators
from tests.support.checkpoints import tiny
from tests.support.engines import Engine
from tests.support.prompts import CYCLE, EIGHT
from tests.support.vendor_engine import checkpoints as robust
from vllm_ascend_spec.ascend import runtime
from vllm_ascend_spec.ascend.ops.operators.table import OPERATORS
from vllm_ascend_spec.tools.check.operators import outcome, relative_error

pytestmark = pytest.mark.skipif(bool(find_spec("torch_npu")), reason="`check` does this on an NPU")
CASES = [
    (name, case) for name, each in OPERATORS.items() if each.page for case in each.sample_inputs
]
FOR_EXPERTS = {"npu_moe_gating_top_k", "npu_moe_init_routing_v2", "npu_grouped_matmul"}
FOR_EXPERTS |= {"npu_moe_token_unpermute"}
FOR_DYNAMIC_EXPERTS = {"npu_grouped_matmul_swiglu_quant_v2"}
FOR_W8A8 = {"npu_dynamic_quant", "npu_quantize", "npu_quant_matmul", *FOR_DYNAMIC_EXPERTS}
FOR_SPARSE = {"npu_lightning_indexer", "npu_sparse_flash_attention"}
FOR_INT8_CACHES = {"npu_quant_lightning_indexer", "npu_kv_quant_sparse_flash_attention"}
FOR_LATENTS = {"npu_scatter_nd_update_", "npu_transpose_batchmatmul", *FOR_SPARSE, *FOR_INT8_CACHES}


class VendorCalls(TorchDispatchMode):
    names = ()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names += (func.overloadpacket.__name__,) * (func.namespace == "npu")
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(("name", "case"), CASES)
def test_an_operator_calls_its_page_and_gets_its_formulas_shapes(name, case, monkeypatch):
    vendor_operators.define()
    operator = OPERATORS[name]
    monkeypatch.setattr(operator, "calls_torch_npu", True)
    call = operator.sample_inputs[case](torch.bfloat16)
    packed = call | {name: pack(call[name]) for name, pack in operator.packs.items()}
    shapes_only = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), packed)
    with VendorCalls() as calls:
        got = outcome(operator, operator.on_npu, shapes_only)
    wanted = outcome(operator, operator.formula, call)
    assert calls.names == (operator.page,)
    assert [(t.shape, t.dtype) for t in got] == [(t.shape, t.dtype) for t in wanted]


@pytest.mark.parametrize(
    ("name", "case"),
    [each for each in CASES if OPERATORS[each[0]].page in vendor_operators.KERNELS],
)
def test_its_arguments_mean_its_formula_as_the_vendor_reads_them(name, case, monkeypatch):
    vendor_operators.define()
    torch.manual_seed(0)
    operator = OPERATORS[name]
    monkeypatch.setattr(operator, "body", operator.on_npu)
    monkeypatch.setattr(operator, "calls_torch_npu", True)
    assert (
        relative_error(operator, operator.sample_inputs[case](torch.bfloat16), torch.device("cpu"))
        < 0.02
    )


def workspaces_graphs_and_attention_calls(llm):
    runner = inside.runner(llm)
    managers = (
        runner.cudagraph_manager,
        getattr(runner.speculator, "decode_cudagraph_manager", None),
    )
    graphs = [g for manager in filter(None, managers) for g in manager.graphs.values() if g._calls]
    asked = sum("workspace" in str(task.run) for g in graphs for task in g.captured.tasks)
    return asked, len(graphs), sum(len(g._calls) for g in graphs)


def vendor_calls(llm):
    return set(vendor_operators.calls)


@pytest.mark.parametrize(
    ("model", "spec"),
    [
        ("qwen3-moe", {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 3}),
        ("mistral", {"method": "draft_model"}),
    ],
)
def test_a_bfloat16_engine_runs_through_the_vendors_schemas(model, spec):
    folder, prompts = tiny(model), [CYCLE * 4, EIGHT[0]]
    spec = spec | {"num_speculative_tokens": 3, "adaptive_length": False}
    spec |= {"model": folder} if spec["method"] == "draft_model" else {}
    start = vendor_operators.serve_through_the_schemas
    with Engine(folder, spec, dtype="bfloat16", before_start=start) as engine:
        run = engine.generate(prompts, max_tokens=20, ignore_eos=True)
        looping = engine.generate(prompts[:1], max_tokens=12, logit_bias={5: 100})  # in graphs
        unused = set(vendor_operators.KERNELS) - engine.run(vendor_calls) - {"npu_top_k_top_p"}
        assert unused == FOR_W8A8 | FOR_LATENTS | (FOR_EXPERTS if model == "mistral" else set())
        asked, graphs, calls = engine.run(workspaces_graphs_and_attention_calls)
        assert 0 < asked <= 2 * graphs and 2 * asked <= calls  # A drafter's steps have two shapes.
    assert looping.tokens == [[5] * 12] and run.accepted + looping.accepted > 5
    for output, reply in zip(run.outputs, run.tokens, strict=True):
        rows = references.log_probabilities(folder, output.prompt_token_ids + reply)[-21:-1]
        assert (rows.amax(dim=1) - rows[range(20), reply]).max() < 0.15  # 16-bit rounding


@pytest.mark.parametrize(
    ("dtype", "layout"),
    [
        ("bfloat16", "ascend-static"),
        pytest.param("float16", "ascend-static", marks=pytest.mark.slow),
        pytest.param("float16", "compressed-dynamic", marks=pytest.mark.slow),
    ],
)
def test_a_w8a8_engine_runs_through_the_vendors_schemas(dtype, layout):
    source, start = tiny("glm-4-moe"), vendor_operators.serve_through_the_schemas
    folder = quantized.quantized(
        source, layout, **{"for_float16": True} if dtype == "float16" else {}
    )
    with Engine(folder, dtype=dtype, before_start=start, max_num_seqs=1) as engine:
        run = engine.generate([[9, 8, 7]], max_tokens=20, ignore_eos=True)
        unused = FOR_W8A8 - engine.run(vendor_calls)
    assert unused == (FOR_DYNAMIC_EXPERTS if "static" in layout else {"npu_quantize"})
    (reply,) = run.tokens
    (rows,) = quantized.fake_log_probabilities(source, layout, [[9, 8, 7, *reply]])
    # 16-bit rounding, which now and then wakes another expert.
    assert (rows[2:-1].amax(dim=1) - rows[range(2, 22), reply]).sort().values[-3] < 0.15


@pytest.mark.parametrize(
    ("family", "options", "unused"),
    [
        ("deepseek", {}, FOR_SPARSE | FOR_INT8_CACHES),
        pytest.param("glm5", {}, FOR_INT8_CACHES, marks=pytest.mark.slow),
        ("glm5", latent.INT8_CACHES, FOR_SPARSE),
    ],
)
def test_latent_attention_in_bfloat16_runs_through_the_vendors_schemas(family, options, unused):
    folder, start = robust.target(family), vendor_operators.serve_through_the_schemas
    spec, prompts = robust.spec(family) | {"adaptive_length": False}, [list(range(100, 170)), [9]]
    options = options | {"dtype": "bfloat16", "before_start": start, "max_num_seqs": 2}
    with Engine(folder, spec, **options) as engine:
        run = engine.generate(prompts, max_tokens=20, ignore_eos=True)
        assert FOR_LATENTS - engine.run(vendor_calls) == unused
    assert run.tokens == references.greedy(folder, prompts, 20) and 0 < run.accepted < run.drafted


def test_on_an_npu_an_operator_runs_its_formula_for_a_reference_on_the_cpu(monkeypatch):
    monkeypatch.setattr(runtime.current(), "name", "npu")
    operator = replace(OPERATORS["swiglu"], on_npu=lambda x: "torch_npu", contracts=())
    x = torch.randn(2, 8)
    assert torch.equal(operator(x), operator.formula(x)) and operator(x.to("meta")) == "torch_npu"
