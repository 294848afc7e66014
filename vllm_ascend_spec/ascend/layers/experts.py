"""A mixture of experts, in shapes that no routing changes: so it fits a graph, and needs no wait.

vLLM's runner adds the shared experts, and sums over the ranks.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.fused_moe.runner import moe_runner

from vllm_ascend_spec.ascend.ops.operators.choose_experts import choose_experts
from vllm_ascend_spec.ascend.ops.operators.grouped_matmul import grouped_matmul, pack_experts
from vllm_ascend_spec.ascend.ops.operators.mix_experts import mix_experts
from vllm_ascend_spec.ascend.ops.operators.sort_by_expert import sort_by_expert
from vllm_ascend_spec.ascend.ops.operators.swiglu import swiglu


class ExpertsRunner(moe_runner.MoERunner):
    def _select_forward(self) -> Callable[..., Any]:
        # Inside vLLM's custom operators, the host's graphs and its audit would see nothing.
        alone = self._shared_experts is None
        return moe_runner._moe_forward if alone else moe_runner._moe_forward_shared


class Routing:
    """For a method of vLLM's `RoutedExperts`, whatever the format of its weights."""

    is_monolithic = True  # vLLM's own routers call CUDA

    def compute(self, layer: Any, rows: Tensor, ends: Tensor) -> Tensor:
        """Each expert's output for its rows."""
        raise NotImplementedError

    def apply_monolithic(
        self, layer: Any, x: Tensor, router_logits: Tensor, input_ids: Tensor | None = None
    ) -> Tensor:
        weights, ids = _choose(layer, router_logits.float())
        rows, places, ends = sort_by_expert(x, ids, layer.global_num_experts, *_held(layer))
        return mix_experts(self.compute(layer, rows, ends), places, weights)


class Experts(Routing, UnquantizedFusedMoEMethod):
    def process_weights_after_loading(self, layer: Any) -> None:
        self._gates_and_ups = layer.w13_weight.shape[1]
        for weight in (layer.w13_weight, layer.w2_weight):
            weight.data = pack_experts(weight.data)

    def compute(self, layer: Any, rows: Tensor, ends: Tensor) -> Tensor:
        inner = swiglu(grouped_matmul(rows, layer.w13_weight, ends, self._gates_and_ups))
        return grouped_matmul(inner, layer.w2_weight, ends, rows.shape[1])


def _choose(layer: Any, logits: Tensor) -> tuple[Tensor, Tensor]:
    sigmoid = layer.scoring_func == "sigmoid"
    groups = (layer.num_expert_group or 1, layer.topk_group or 1)
    weights, ids = choose_experts(
        logits, layer.e_score_correction_bias, layer.top_k, *groups, sigmoid
    )
    # The operator scales sigmoids to a sum of one, and a softmax never, whatever the model wants.
    if layer.renormalize and not sigmoid:
        weights = weights / weights.sum(dim=1, keepdim=True)
    elif sigmoid and not layer.renormalize:
        weights = logits.gather(1, ids.long()).sigmoid()
    scale = layer.routed_scaling_factor  # 1 where the runner scales the output
    return weights if scale == 1 else weights * scale, ids


def _held(layer: Any) -> tuple[int, int]:
    """This rank's first expert, and the next rank's. The first ranks take the odd ones."""
    parallel = layer.moe_config.moe_parallel_config
    share, odd = divmod(layer.global_num_experts, parallel.ep_size)
    first = parallel.ep_rank * share + min(parallel.ep_rank, odd)
    return first, first + layer.local_num_experts
