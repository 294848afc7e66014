"""A mixture of experts whose tensor shapes do not depend on the routing.

It can therefore be captured in a graph, and the host never waits for it. vLLM's `MoERunner` adds
the shared experts, and sums over the ranks.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner import moe_runner

from vllm_ascend_spec.ascend.layers.packing import claim_for_packing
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


class Choices(NamedTuple):
    """The arguments of `sort_by_expert` after the tokens."""

    ids: Tensor  # [tokens, top_k]
    experts: int  # on all ranks
    first: int  # This rank holds the experts from `first` up to `end`.
    end: int


class Routing:
    """Routes tokens to their experts, and mixes the experts' outputs.

    It is a mixin for a quantization method of vLLM's `RoutedExperts`. The method supplies `compute`
    for its format of weights.
    """

    is_monolithic = True  # the method does the routing too, since vLLM's own routers call CUDA

    def compute(self, layer: RoutedExperts, x: Tensor, choices: Choices) -> tuple[Tensor, Tensor]:
        """Sorts the tokens by expert, and returns the experts' outputs and the choices' places."""
        raise NotImplementedError

    def apply_monolithic(
        self,
        layer: RoutedExperts,
        x: Tensor,
        router_logits: Tensor,
        input_ids: Tensor | None = None,
    ) -> Tensor:
        weights, ids = _route(layer, router_logits.float())
        choices = Choices(ids, layer.global_num_experts, *_local_expert_range(layer))
        outputs, places = self.compute(layer, x, choices)
        if layer.local_num_experts < layer.global_num_experts:
            # Another rank's expert has the place -1, which the operator would read.
            weights = weights.masked_fill(places.view_as(weights) < 0, 0)
            places = places.clamp(min=0)
        return mix_experts(outputs, places, weights)


class Experts(Routing, UnquantizedFusedMoEMethod):
    """The method for experts that are not quantized."""

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        if not claim_for_packing(layer.w13_weight):
            return
        self._gate_up_size = layer.w13_weight.shape[1]
        for weight in (layer.w13_weight, layer.w2_weight):
            weight.data = pack_experts(weight.data)

    def compute(self, layer: RoutedExperts, x: Tensor, choices: Choices) -> tuple[Tensor, Tensor]:
        rows, places, counts = sort_by_expert(x, *choices)
        inner = swiglu(grouped_matmul(rows, layer.w13_weight, counts, self._gate_up_size))
        return grouped_matmul(inner, layer.w2_weight, counts, x.shape[1]), places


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
