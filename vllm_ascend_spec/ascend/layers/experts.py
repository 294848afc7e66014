"""A mixture of experts whose tensor shapes do not depend on the routing.

It can therefore be captured in a graph, and the host never waits for it. vLLM's `MoERunner` adds
the shared experts, and sums over the ranks.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner import moe_runner

from vllm_ascend_spec.ascend.ops.operators.choose_experts import choose_experts
from vllm_ascend_spec.ascend.ops.operators.grouped_matmul import grouped_matmul, pack_experts
from vllm_ascend_spec.ascend.ops.operators.mix_experts import mix_experts
from vllm_ascend_spec.ascend.ops.operators.sort_by_expert import sort_by_expert
from vllm_ascend_spec.ascend.ops.operators.swiglu import swiglu


class ExpertsRunner(moe_runner.MoERunner):
    """Calls vLLM's MoE forward functions directly, and not through their torch custom operators.

    The CPU back end's graphs and its audit cannot see inside a custom operator.
    """

    def _select_forward(self) -> Callable[..., Any]:
        if self._shared_experts is None:
            return moe_runner._moe_forward
        return moe_runner._moe_forward_shared


class Routing:
    """Routes tokens to their experts, and mixes the experts' outputs.

    It is a mixin for a quantization method of vLLM's `RoutedExperts`. The method supplies `compute`
    for its format of weights.
    """

    is_monolithic = True  # the method does the routing too, since vLLM's own routers call CUDA
    takes_counts = False  # `compute` is given each expert's number of rows, in place of their end

    def compute(self, layer: RoutedExperts, rows: Tensor, ends: Tensor) -> Tensor:
        """Returns each expert's output for its rows, as [rows, hidden].

        `rows` is [rows, hidden], sorted by expert. `ends` is [local experts], and says where each
        expert's rows end.
        """
        raise NotImplementedError

    def apply_monolithic(
        self,
        layer: RoutedExperts,
        x: Tensor,
        router_logits: Tensor,
        input_ids: Tensor | None = None,
    ) -> Tensor:
        weights, ids = _route(layer, router_logits.float())
        first, end = _local_expert_range(layer)
        rows, places, ends = sort_by_expert(
            x, ids, layer.global_num_experts, first, end, self.takes_counts
        )
        return mix_experts(self.compute(layer, rows, ends), places, weights)


class Experts(Routing, UnquantizedFusedMoEMethod):
    """The method for experts that are not quantized."""

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        self._gate_up_size = layer.w13_weight.shape[1]
        for weight in (layer.w13_weight, layer.w2_weight):
            weight.data = pack_experts(weight.data)

    def compute(self, layer: RoutedExperts, rows: Tensor, ends: Tensor) -> Tensor:
        inner = swiglu(grouped_matmul(rows, layer.w13_weight, ends, self._gate_up_size))
        return grouped_matmul(inner, layer.w2_weight, ends, rows.shape[1])


def _route(layer: RoutedExperts, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the weights and the ids of each token's experts, both [tokens, top_k]."""
    sigmoid = layer.scoring_func == "sigmoid"
    groups = (layer.num_expert_group or 1, layer.topk_group or 1)
    weights, ids = choose_experts(
        logits, layer.e_score_correction_bias, layer.top_k, *groups, sigmoid
    )
    # The operator always renormalizes sigmoid scores and never softmax scores, so a model that
    # wants the opposite is corrected here.
    if layer.renormalize and not sigmoid:
        weights = weights / weights.sum(dim=1, keepdim=True)
    elif sigmoid and not layer.renormalize:
        weights = logits.gather(1, ids.long()).sigmoid()
    scale = layer.routed_scaling_factor  # 1 where the runner scales the output
    return weights if scale == 1 else weights * scale, ids


def _local_expert_range(layer: RoutedExperts) -> tuple[int, int]:
    """Returns this rank's first expert, and the next rank's.

    If the experts do not divide evenly, the first ranks take one more each.
    """
    parallel = layer.moe_config.moe_parallel_config
    share, remainder = divmod(layer.global_num_experts, parallel.ep_size)
    first = parallel.ep_rank * share + min(parallel.ep_rank, remainder)
    return first, first + layer.local_num_experts
