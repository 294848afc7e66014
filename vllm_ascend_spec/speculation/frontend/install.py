"""Installs what acts on requests, in the process that takes them."""

from vllm.config import VllmConfig

from vllm_ascend_spec import failures, upstream
from vllm_ascend_spec.speculation.backend import current_backend
from vllm_ascend_spec.speculation.frontend import predictions
from vllm_ascend_spec.speculation.frontend.metrics import SpeculationMetrics


def install_front_end(config: VllmConfig, serves: bool) -> None:
    """`serves` is false for `vllm.LLM`, which need not import the server."""
    current_backend().install_front_end(config)
    upstream.end_open_requests_at_shutdown()
    if serves:
        upstream.exit_with_the_engine()
    predictions.install(config, serves)


class FrontEndLogger(SpeculationMetrics):
    """vLLM builds a logger plugin in every process that serves, also in one that was handed its
    configuration ready made, as under Ray Serve. No other hook runs there."""

    def __init__(self, vllm_config: VllmConfig, engine_index: int = 0) -> None:
        super().__init__(vllm_config, engine_index)
        if not upstream.vllm_version_problem():
            install_front_end(vllm_config, serves=True)

    def log_engine_initialized(self) -> None:
        failures.stop_noting()
