"""Checks the version of Ascend's driver. A container has its host's, whatever its CANN is."""

import re
from contextlib import suppress
from pathlib import Path

# torch-npu's own query gives an empty string on older drivers.
VERSION_FILE = Path("/usr/local/Ascend/driver/version.info")
FOR_UPDATES = "25.0.RC1"  # CANN's runtime manual asks for it, to update a task of a graph.
ADVISED = "25.5.1"  # vllm-ascend asks for it where a capture runs out of queues.
UPGRADE = f"Upgrade the host's Ascend driver to {ADVISED} or later"


def installed_version() -> str | None:
    with suppress(OSError):
        if found := re.search(r"(?m)^Version=(\d+\.\d+\S*)", VERSION_FILE.read_text("latin-1")):
            return found[1]
    return None


def _order(version: str) -> tuple[int, ...]:
    """A release candidate, such as 25.0.rc1, comes before every numbered patch of its release."""
    major, minor, patch = [*version.split("."), ""][:3]
    return int(major), int(minor), int(patch) if patch.isdecimal() else -1


def is_older_than(version: str | None, wanted: str) -> bool:
    return version is not None and _order(version) < _order(wanted)


def warning_for_graphs() -> str | None:
    """Raises ValueError if the driver cannot run our graphs, and warns if it may run out."""
    version = installed_version()
    if is_older_than(version, FOR_UPDATES):
        raise ValueError(
            f"The Ascend driver is {version}, but updating a graph needs {FOR_UPDATES}. "
            f"{UPGRADE}, or pass --enforce-eager."
        )
    if is_older_than(version, ADVISED):
        return f"The Ascend driver is {version}, on which graphs may run out of streams. {UPGRADE}."
    return None
