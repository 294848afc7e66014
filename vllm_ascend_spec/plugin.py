"""vLLM's entry points into this package. The back end is chosen here, once for each process."""

from functools import cache

from vllm_ascend_spec import detection, environment, upstream


def register_platform() -> str | None:
    """Claims the machine for our own back end, unless another platform claims it."""
    if upstream.vllm_version_problem():
        return None
    try:
        name = detection.device_name()
        interpreted = name == "host" and environment.kernels() in ("triton", "reference")
    except ValueError:
        return None  # vLLM swallows errors here, so register_speculation raises the same ones
    if name is None:
        return None
    if interpreted:
        environment.ask_for_triton_interpreter()
    upstream.complete_triton_ascend()
    return "vllm_ascend_spec.ascend.platform.AscendPlatform"


def register_speculation() -> None:
    """Installs the speculation layer, on our own device or as a guest of another platform."""
    from vllm_ascend_spec.failures import without_traceback
    from vllm_ascend_spec.logs import logger

    if problem := upstream.vllm_version_problem():
        if not detection.rival_platforms():
            raise SystemExit(problem)
        logger.warning("%s Until then it stands aside.", problem)
        return
    with without_traceback():
        environment.check()
        detection.device_name()
    environment.allow_steering_if_asked()
    _install()


@cache
def _install() -> None:
    from vllm_ascend_spec.speculation import new_weights
    from vllm_ascend_spec.speculation.backend import use_backend
    from vllm_ascend_spec.speculation.settings import resolve
    from vllm_ascend_spec.speculation.startup.timing import time_steps

    if detection.device_name() is None:
        from vllm_ascend_spec.guest.backend import GuestBackend

        use_backend(GuestBackend())
    else:
        from vllm_ascend_spec.ascend.backend import AscendBackend

        use_backend(AscendBackend())
    resolve.install()
    upstream.after_the_workers_warm_up(time_steps)
    upstream.after_collective_rpc(new_weights.after_call)
