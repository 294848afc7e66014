"""Speculative decoding for vLLM on Ascend NPUs. vLLM calls the two entry points below."""

from importlib.metadata import version

from vllm_ascend_spec import environment

VLLM_VERSION = "0.35.0"


def vllm_version_problem() -> str | None:
    found = version("vllm")
    if found.partition("+")[0] == VLLM_VERSION:
        return None
    return (
        f"vllm-ascend-spec needs vLLM {VLLM_VERSION} and found {found}: "
        f"install vllm=={VLLM_VERSION}, or uninstall vllm-ascend-spec."
    )


def register_platform() -> str | None:
    """Claims the machine for the device layer, unless another platform does."""
    from vllm_ascend_spec import upstream
    from vllm_ascend_spec.device import detect

    if vllm_version_problem():
        return None
    try:
        name = detect.device_name()
        interpreted = name == "host" and environment.kernels() in ("triton", "reference")
    except ValueError:
        return None  # vLLM swallows errors here; register_speculation raises the same ones
    if name is None:
        return None
    if interpreted:
        environment.ask_for_triton_interpreter()
    upstream.complete_triton_ascend()
    return "vllm_ascend_spec.engine.platform.AscendPlatform"


def register_speculation() -> None:
    """Installs the settings and the scheduler, on our devices or as a guest."""
    from vllm_ascend_spec.device import detect

    if problem := vllm_version_problem():
        if not detect.rival_platforms():
            raise SystemExit(problem)
        from vllm_ascend_spec.logs import logger

        logger.warning("%s Until then it stands aside.", problem)
        return
    environment.check()
    detect.device_name()

    from vllm_ascend_spec.settings import install

    install()
