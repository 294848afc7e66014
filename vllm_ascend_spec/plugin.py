"""Speculative decoding for vLLM on Ascend NPUs. vLLM calls the two entry points below."""

from vllm_ascend_spec import detection, environment, upstream


def register_platform() -> str | None:
    """Claims the machine for the device layer, unless another platform does."""
    if upstream.vllm_version_problem():
        return None
    try:
        name = detection.device_name()
        interpreted = name == "host" and environment.kernels() in ("triton", "reference")
    except ValueError:
        return None  # vLLM swallows errors here; register_speculation raises the same ones
    if name is None:
        return None
    if interpreted:
        environment.ask_for_triton_interpreter()
    upstream.complete_triton_ascend()
    return "vllm_ascend_spec.ascend.platform.AscendPlatform"


def register_speculation() -> None:
    """Installs the settings and the scheduler, on our devices or as a guest."""
    from vllm_ascend_spec.logs import logger, refusing_plainly

    if problem := upstream.vllm_version_problem():
        if not detection.rival_platforms():
            raise SystemExit(problem)
        logger.warning("%s Until then it stands aside.", problem)
        return
    with refusing_plainly():
        environment.check()
        detection.device_name()
    environment.allow_steering_if_asked()

    from vllm_ascend_spec.speculation.settings import install

    install()
