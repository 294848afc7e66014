"""Recognises known stacks (sets of package versions), and pairs of versions that cannot work."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

Versions = Mapping[str, str]  # package name -> version, for the installed packages only
PACKAGES = ("vllm", "vllm-ascend", "torch", "torch-npu", "triton-ascend", "transformers")

# The first entry that matches names the stack. None means that the package must be absent.
_KNOWN_STACKS: dict[str, dict[str, str | None]] = {
    "vllm-ascend 0.35's": {"torch": "2.13", "torch-npu": "2.13", "triton-ascend": "3.6"},
    "torch-npu 2.13, without Triton": {"torch": "2.13", "torch-npu": "2.13", "triton-ascend": None},
    "torch-npu 2.14, without Triton": {"torch": "2.14", "torch-npu": "2.14", "triton-ascend": None},
    "vllm-ascend 0.35's torch, without Ascend's packages": {"torch": "2.13", "torch-npu": None},
    "vLLM's own": {"torch": "2.14", "torch-npu": None},
}


def installed() -> dict[str, str]:
    found = {}
    for package in PACKAGES:
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found


def release(text: str | None) -> str | None:
    """Returns the major and minor version, such as "2.13" for "2.13.0+cpu"."""
    return text and ".".join(text.split(".")[:2])


def numbers(text: str) -> tuple[int, ...]:
    """Returns the major and minor version as numbers, for comparisons."""
    return tuple(int(part) for part in text.split(".")[:2] if part.isdecimal())


def describe(versions: Versions) -> str:
    """Returns the name of the stack, followed by its versions."""
    matching = (
        name
        for name, releases in _KNOWN_STACKS.items()
        if all(release(versions.get(package)) == wanted for package, wanted in releases.items())
    )
    listed = ", ".join(f"{package} {found}" for package, found in versions.items())
    return f"{next(matching, 'not one that we know')}: {listed}"


def conflicts(versions: Versions) -> Iterator[tuple[str, str, str]]:
    """Yields (pairing, reason, remedy) for each pair of versions that cannot work together.

    `versions` may also have an entry for "CANN".
    """

    def pair(first: str, second: str) -> str:
        return f"{first} {versions[first]} with {second} {versions[second]}"

    for follower, leader in (("torch-npu", "torch"), ("vllm-ascend", "vllm")):
        built_for, present = release(versions.get(follower)), release(versions.get(leader))
        if built_for and present and built_for != present:
            why = f"{follower} {built_for} is built for {leader} {built_for}"
            remedy = f"Install {follower} {present}, or {leader} {built_for}."
            yield pair(follower, leader), why, remedy
    if release(versions.get("vllm-ascend")) == "0.35" and release(versions.get("torch")) == "2.14":
        why = "its compiled operators are built for torch 2.13"
        yield pair("vllm-ascend", "torch"), why, "Install torch 2.13.0's CPU build again."
    if versions.get("triton-ascend", "").startswith("3.2.0"):
        remedy = (
            "Use the Triton-Ascend 3.6 of vllm-ascend's image. On our own device, uninstalling it "
            "will do: plain torch operators then serve."
        )
        if numbers(versions.get("torch", "")) >= (2, 14):
            why = "it builds each launcher as C++17, and this torch's headers demand C++20"
            yield pair("triton-ascend", "torch"), why, remedy
        if numbers(versions.get("CANN", "")) >= (9, 1):
            yield pair("triton-ascend", "CANN"), "it names an enum that CANN 9.1 renamed", remedy
