"""Decides how many graphs a device may hold."""

from vllm.config import VllmConfig

from vllm_ascend_spec import environment
from vllm_ascend_spec.ascend import limits
from vllm_ascend_spec.speculation.scheduler.agreement import ranks_share_experts

_found_to_fit = limits.MAX_GRAPHS  # on this process's device


def max_graphs(config: VllmConfig) -> int:
    """Returns the budget, which is smaller the more process groups a graph communicates in."""
    groups = (config.parallel_config.tensor_parallel_size > 1) + ranks_share_experts(config)
    streams = limits.STREAMS_FOR_GRAPHS - groups * limits.STREAMS_OF_A_GROUP
    by_streams = streams // (1 + groups * limits.GRAPH_STREAMS_FOR_A_GROUP)
    return min(by_streams, _found_to_fit, environment.max_graphs() or limits.MAX_GRAPHS)


def lower_to(graphs: int) -> None:
    """Lowers the budget in this process, after a capture has run out of streams or memory."""
    global _found_to_fit
    _found_to_fit = graphs
