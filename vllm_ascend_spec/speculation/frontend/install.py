"""Installs what acts on requests, in the process that takes them."""

from vllm import envs
from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError

from vllm_ascend_spec import upstream
from vllm_ascend_spec.ascend import runtime
from vllm_ascend_spec.ascend.attention.recurrent import kind as recurrent
from vllm_ascend_spec.ascend.settings import failures
from vllm_ascend_spec.guest import hazards
from vllm_ascend_spec.logs import is_vllm_command, logger
from vllm_ascend_spec.speculation.frontend import predictions, requests
from vllm_ascend_spec.speculation.frontend.metrics import SpeculationMetrics


def install(config: VllmConfig, serves: bool) -> None:
    """`serves` is false for `vllm.LLM`, which need not import the server."""
    if runtime.is_active() or hazards.has_known_worker(config):
        upstream.check_sampling_params(requests.check)
    if runtime.is_active():
        upstream.check_streamed_input(recurrent.refuse_streamed_input)
        upstream.check_media(recurrent.refuse_media)
        upstream.check_sleep(_refuse_sleep)
    elif envs.VLLM_USE_RUST_FRONTEND and is_vllm_command():
        logger.warning_once(
            "vLLM's Rust front end runs no plugin, so requests are not held to the limits of "
            "docs/requests.md, and there are no ascend_spec metrics and no steering. Unset "
            "VLLM_USE_RUST_FRONTEND to have them."
        )
    upstream.end_open_requests_at_shutdown()
    if serves:
        upstream.exit_with_the_engine()
    predictions.install(serves)


def _refuse_sleep() -> None:
    raise VLLMValidationError(
        "vllm-ascend-spec cannot release the device's memory. Sleep at level 0, which only pauses "
        "the engine, or leave the device to vllm-ascend (docs/guest.md)."
    )


class FrontEndLogger(SpeculationMetrics):
    """vLLM builds a logger plugin in every process that serves, also in one that was handed its
    configuration ready made, as under Ray Serve. No other hook runs there."""

    def __init__(self, vllm_config: VllmConfig, engine_index: int = 0) -> None:
        super().__init__(vllm_config, engine_index)
        if not upstream.vllm_version_problem():
            install(vllm_config, serves=True)

    def log_engine_initialized(self) -> None:
        failures.stop_noting()
