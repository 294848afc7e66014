"""Installs our hooks in the process that receives requests."""

from vllm.config import VllmConfig

from vllm_ascend_spec import failures, upstream
from vllm_ascend_spec.speculation.backend import current_backend
from vllm_ascend_spec.speculation.frontend import predictions
from vllm_ascend_spec.speculation.frontend.metrics import SpeculationMetrics


def install_front_end(config: VllmConfig, serves: bool) -> None:
    """Installs the checks of requests, the handling of shutdown, and predicted outputs.

    `serves` is false for `vllm.LLM`, which need not import the HTTP server.
    """
    current_backend().install_front_end(config)
    upstream.end_open_requests_at_shutdown()
    if serves:
        upstream.exit_with_the_engine()
    predictions.install(config, serves)


class FrontEndLogger(SpeculationMetrics):
    """Our stat logger plugin, which publishes the metrics and also installs the front end.

    vLLM builds it in every process that serves, even one that was handed a resolved configuration,
    as under Ray Serve. No other hook runs there.
    """

    def __init__(self, vllm_config: VllmConfig, engine_index: int = 0) -> None:
        super().__init__(vllm_config, engine_index)
        if not upstream.vllm_version_problem():
            install_front_end(vllm_config, serves=True)

    def log_engine_initialized(self) -> None:
        failures.stop_recording()
