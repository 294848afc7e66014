"""Loads vLLM and its platform as a server would, or says what this machine lacks for that."""

import logging
import os
from importlib import import_module
from importlib.metadata import entry_points

from vllm_ascend_spec import detection, environment, upstream
from vllm_ascend_spec.tools import mode

_ASCEND_NEEDS = (
    "`explain` needs no NPU, but vllm-ascend imports torch-npu, which loads CANN's libraries. Run "
    "it in the job's image, or install both here and source CANN's set_env.sh. With no driver, "
    "also add the toolkit's devlib folder to LD_LIBRARY_PATH (docs/explain.md)."
)
_OTHERS_NEED = "Run `explain` where `vllm serve` can be imported, such as in the job's image."


def load() -> None:
    """Raises a ValueError unless vLLM, its platform and this package all load."""
    if problem := upstream.vllm_version_problem():
        raise ValueError(problem)
    environment.check()
    if environment.device() == "npu" and not detection.npu_is_present():
        # The job asks for an NPU as our own device. A rehearsal makes an NPU's choices.
        os.environ |= {"ASCEND_SPEC_DEVICE": "host", "ASCEND_SPEC_REHEARSAL": "1"}
    try:
        _import_platform()
        _keep_vllm_ascend_at_our_log_level()
    except ValueError:  # A refusal of one of our variables has its own remedy.
        raise
    except Exception as error:  # torch wraps a vendor's ImportError in a RuntimeError.
        raise ValueError(cannot_import(error)) from None
    try:
        mode.describe()
    except ValueError as error:
        raise ValueError(f"{error}, so this package would do nothing. Change that.") from None


def _import_platform() -> None:
    from vllm import envs
    from vllm.plugins import load_general_plugins

    import_module("vllm.platforms").current_platform  # noqa: B018
    # vLLM goes on without a platform that fails to load, so the answer would be for another mode.
    for plugin in entry_points(group="vllm.platform_plugins"):
        if envs.VLLM_PLUGINS is None or plugin.name in envs.VLLM_PLUGINS:
            plugin.load()
    load_general_plugins()


def _keep_vllm_ascend_at_our_log_level() -> None:
    """vllm-ascend resets the level of its logger and handlers to INFO, but it leaves a filter."""
    from vllm import envs

    level = logging.getLevelNamesMapping()[envs.VLLM_LOGGING_LEVEL]
    handler = logging.StreamHandler()
    handler.addFilter(lambda record: record.levelno >= level)
    theirs = logging.getLogger("vllm_ascend")
    theirs.handlers, theirs.propagate = [handler], False


def cannot_import(error: BaseException) -> str:
    """Returns the cause and the remedy of a failure to import vLLM or its platform."""
    while error.__cause__ is not None:
        error = error.__cause__
    installed = {
        each.module.partition(".")[0] for each in entry_points(group="vllm.platform_plugins")
    }
    remedy = _ASCEND_NEEDS if "vllm_ascend" in installed else _OTHERS_NEED
    return f"vLLM or its platform cannot be imported: {type(error).__name__}: {error}\n{remedy}"
