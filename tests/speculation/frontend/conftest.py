"""One guarded, steerable server in rehearsal, for the tests of this folder."""

import json
from contextlib import contextmanager

import pytest

from tests.support.checkpoints import tiny
from tests.support.servers import KEY, serving


@contextmanager
def _server():
    spec = json.dumps({"method": "suffix", "num_speculative_tokens": 7})
    flags = ["--speculative-config", spec, f"--api-key={KEY}", "--num-gpu-blocks-override=80"]
    flags += ["--per-request-spec-decode-metrics=summary"]
    flags += ["-cc.decode_cudagraph_capture_request_sizes=[1,4]"]
    variables = {"ASCEND_SPEC_STEERING": "1", "VLLM_SERVER_DEV_MODE": "1"}
    with serving(tiny("small-vocabulary"), *flags, **variables) as server:
        server.start_up = server.log
        yield server


@pytest.fixture
def server(shared):
    return shared("server", _server)
