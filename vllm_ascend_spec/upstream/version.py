"""The one release of vLLM that this package is written against."""

from importlib.metadata import version

VLLM_VERSION = "0.35.0"


def vllm_version_problem() -> str | None:
    """Returns an error message if another release of vLLM is installed, or else None."""
    found = version("vllm")
    if found.partition("+")[0] == VLLM_VERSION:
        return None
    return (
        f"vllm-ascend-spec needs vLLM {VLLM_VERSION} and found {found}: "
        f"install vllm=={VLLM_VERSION}, or uninstall vllm-ascend-spec."
    )
