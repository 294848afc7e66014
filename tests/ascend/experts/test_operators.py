"""What a layer of experts launches on an NPU, and the memory that it takes."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support import inside, quantized, vendor_operators
from tests.support.checkpoints import tiny
from tests.support.engines import Engine
from vllm_ascend_spec.ascend.ops import workspace

SORT, PRODUCT = "npu_moe_init_routing_v2", "npu_grouped_matmul"
FUSED, COMBINE = "npu_grouped_matmul_swiglu_quant_v2", "npu_moe_token_unpermute"


class Launches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.largest_float32 = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.names.append(func.overloadpacket.__name__)
            floats = (t.numel() for t in tree_leaves(result) if t.dtype == torch.float32)
            self.largest_float32 = max([self.largest_float32, *floats])
        return result


@torch.inference_mode()
def run_experts(llm, tokens):
    """Returns the operators from the sorting on, and the largest float32 result over the input."""
    workspace.LOGITS_AT_ONCE = 2**14
    modules = inside.runner(llm).model.modules()
    layer = next(each for each in modules if hasattr(each, "w13_weight"))
    x = torch.randn(tokens, llm.llm_engine.model_config.get_hidden_size()).bfloat16()
    logits = torch.randn(tokens, layer.global_num_experts)
    with Launches() as launches:
        layer.quant_method.apply_monolithic(layer, x, logits)
    return launches.names[launches.names.index(SORT) :], launches.largest_float32 / x.numel()


@pytest.mark.parametrize(
    ("layout", "operators"),
    [
        (None, [SORT, PRODUCT, "npu_swiglu", PRODUCT, COMBINE]),
        ("ascend-dynamic", [SORT, FUSED, PRODUCT, COMBINE]),
        ("ascend-static", None),
    ],
)
def test_the_combine_is_one_operator_and_no_float32_is_as_large_as_the_tokens(layout, operators):
    target = quantized.quantized(tiny("glm-4-moe"), layout) if layout else tiny("glm-4-moe")
    options = {"dtype": "bfloat16", "before_start": vendor_operators.serve_through_the_schemas}
    with Engine(target, enforce_eager=True, **options) as engine:
        names, largest = engine.run(run_experts, 2000)
    assert names == (operators or [*names[:-2], PRODUCT, COMBINE])
    assert largest < 0.25  # What is left has a value for each token and expert.
