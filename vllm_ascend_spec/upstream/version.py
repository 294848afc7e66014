"""The releases of vLLM that this package is written against."""

from importlib.metadata import version

# releases.py has what differs between them.
VLLM_VERSIONS = ("0.35.0", "0.36.0")


def vllm_version() -> str:
    """Returns the installed release, without the name of its build, such as "+empty"."""
    return version("vllm").partition("+")[0]


def vllm_version_problem() -> str | None:
    """Returns an error message if another release of vLLM is installed, or else None."""
    if vllm_version() in VLLM_VERSIONS:
        return None
    return (
        f"vllm-ascend-spec needs vLLM {' or '.join(VLLM_VERSIONS)} and found {version('vllm')}: "
        "install one of those, or uninstall vllm-ascend-spec."
    )
