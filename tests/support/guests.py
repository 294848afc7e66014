"""Engines under another package's platform."""

import pytest

from tests.support import other_platform
from tests.support.checkpoints import tiny
from tests.support.engines import Engine

TARGET = "small-vocabulary"
GRAPHS = {"decode_cudagraph_capture_request_sizes": [1, 2]}


def guest(spec, target=None, **options):
    options = {"env": other_platform.ENVIRONMENT, "compilation_config": GRAPHS} | options
    options.setdefault("async_scheduling", True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(other_platform.FOLDER)  # a spawned process takes its parent's path
        return Engine(
            target or tiny(TARGET), spec, shared_env=other_platform.ENVIRONMENT, **options
        )
