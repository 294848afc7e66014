"""Engines on vLLM's own worker, under the platform that stands for CUDA."""

from tests.support import cuda_stand_in
from tests.support.checkpoints import tiny
from tests.support.engines import Engine

TARGET = "small-vocabulary"
GRAPHS = {"decode_cudagraph_capture_request_sizes": [1, 2]}


def guest(spec, target=None, **options):
    options = {"env": cuda_stand_in.ENVIRONMENT, "compilation_config": GRAPHS} | options
    options.setdefault("async_scheduling", True)
    options.setdefault("block_size", 128)  # as on our own device, for the tests that both share
    return Engine(target or tiny(TARGET), spec, shared_env=cuda_stand_in.ENVIRONMENT, **options)
