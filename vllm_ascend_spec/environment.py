"""The environment variables of this package."""

import difflib
import os
from importlib.metadata import entry_points

PREFIX = "ASCEND_SPEC_"
# The first choice is the default.
CHOICES = {
    "ASCEND_SPEC_DEVICE": ("auto", "npu", "host", "off"),
    "ASCEND_SPEC_KERNELS": ("auto", "torch", "triton", "reference"),
    "ASCEND_SPEC_REHEARSAL": ("0", "1"),
    "ASCEND_SPEC_CONTRACTS": ("auto", "0", "1"),
    "ASCEND_SPEC_STEERING": ("0", "1"),
    "ASCEND_SPEC_STARTUP_TIMING": ("auto", "0", "1"),
}
FORMS = "ASCEND_SPEC_FORMS"
MAX_GRAPHS = "ASCEND_SPEC_MAX_GRAPHS"
NAMES = (*CHOICES, FORMS, MAX_GRAPHS)
STEERING_PLUGIN = "ascend_spec_steering"
STEERING_ROUTE = "/v1/speculation"  # vLLM's --api-key guards what is under /v1.
_BUILD_VARIABLE = "ASCEND_SPEC_CXXFLAGS"
_QUOTE_PAIRS = ('""', "''", "\u201c\u201d", "\u2018\u2019")


def tidy(text: str) -> str:
    """Drops what typing and pasting leave around a value: a BOM, spaces, enclosing quotes."""
    text = text.strip().removeprefix("\ufeff").strip()
    if len(text) >= 2 and text[0] + text[-1] in _QUOTE_PAIRS:
        return tidy(text[1:-1])
    return text


def read(name: str) -> str | None:
    """Returns a variable's tidied value, or None if it is unset or empty."""
    return tidy(os.environ.get(name, "")) or None


def _choice(name: str) -> str:
    choices = CHOICES[name]
    value = (read(name) or choices[0]).lower()
    if value not in choices:
        raise ValueError(f"{name} is {value!r}. Set it to one of: {', '.join(choices)}.")
    return value


def device() -> str:
    return _choice("ASCEND_SPEC_DEVICE")


def kernels() -> str:
    return _choice("ASCEND_SPEC_KERNELS")


def rehearsal() -> bool:
    return _choice("ASCEND_SPEC_REHEARSAL") == "1"


def contracts() -> bool:
    """Tells whether the operators' contracts are checked. By default, they are in a rehearsal."""
    return {"auto": rehearsal(), "0": False, "1": True}[_choice("ASCEND_SPEC_CONTRACTS")]


def startup_timing() -> bool | None:
    """Tells whether start-up times forms and steps. With None, steps follow vLLM's warm-up."""
    return {"auto": None, "0": False, "1": True}[_choice("ASCEND_SPEC_STARTUP_TIMING")]


def max_graphs() -> int | None:
    if (value := read(MAX_GRAPHS)) is None:
        return None
    if not (value.isdecimal() and int(value)):
        raise ValueError(
            f"{MAX_GRAPHS} is {value!r}. Set it to a whole number above 0, or for no graphs pass "
            "--enforce-eager."
        )
    return int(value)


def steering() -> bool:
    """Tells whether the steering route is on, by our variable or by its name in VLLM_PLUGINS."""
    named = STEERING_PLUGIN in os.environ.get("VLLM_PLUGINS", "").split(",")
    return named or _choice("ASCEND_SPEC_STEERING") == "1"


def allow_steering_if_asked() -> None:
    """Adds the steering plugin to VLLM_PLUGINS, if steering is on.

    vLLM adds a route only from a plugin that this variable names. Once it is set, vLLM loads no
    plugin of any kind that it leaves out, so those that would have loaded are listed too.
    """
    if not steering():
        return
    if (named := os.environ.get("VLLM_PLUGINS")) is None:
        installed = entry_points()
        groups = {group for group in installed.groups if group.startswith("vllm.")}
        groups.discard("vllm.endpoint_plugins")
        named = ",".join(sorted({each.name for g in groups for each in installed.select(group=g)}))
    os.environ["VLLM_PLUGINS"] = ",".join(dict.fromkeys([*named.split(","), STEERING_PLUGIN]))


def check() -> None:
    """Refuses an invalid value, and any unknown variable that has our prefix."""
    max_graphs()
    for name in os.environ:
        if name in CHOICES:
            _choice(name)
        elif name.startswith(PREFIX) and name not in (*NAMES, _BUILD_VARIABLE):
            (nearest,) = difflib.get_close_matches(name, NAMES, n=1, cutoff=0)
            raise ValueError(f"{name} is not a setting. Did you mean {nearest}?")


def ask_for_triton_interpreter() -> None:
    """Has Triton interpret its kernels on the CPU. This must run before Triton is imported."""
    os.environ.setdefault("TRITON_INTERPRET", "1")
    # vLLM turns Triton off when it finds no driver, unless this variable is empty.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def triton_interprets() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"
