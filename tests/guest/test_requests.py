"""A guest refuses an invalid cap on the draft length, as our own device does."""

import json

import pytest

from tests.support import cuda_stand_in, tiny_heads
from tests.support.checkpoints import tiny
from tests.support.engines import EngineError
from tests.support.guests import TARGET, guest
from tests.support.servers import serving

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("guests' requests")]
CHAT = [{"role": "user", "content": "a"}]
ROUTES = {
    "/v1/completions": {"prompt": "a", "max_tokens": 2},
    "/v1/chat/completions": {"messages": CHAT, "max_tokens": 2},
    "/v1/responses": {"input": "a", "max_output_tokens": 2},
    "/v1/messages": {"messages": CHAT, "max_tokens": 2, "model": "m"},
}


def test_an_invalid_cap_gets_a_400_on_every_route_even_on_a_worker_that_we_do_not_know():
    flags = ["--enforce-eager", "--speculative-config", json.dumps(tiny_heads.spec("ngram"))]
    flags.append(f"--worker-cls={cuda_stand_in.UNKNOWN_WORKER}")
    with serving(tiny(TARGET), *flags, **cuda_stand_in.ENVIRONMENT) as server:

        def ask(route, cap, **fields):
            xargs = {"vllm_xargs": {"num_speculative_tokens": cap}}
            return server.post(route, ROUTES[route] | xargs | fields)

        for route in ROUTES:
            for cap, stream in (("many", False), (-1, True), (1.5, False)):
                answer = ask(route, cap, stream=stream)
                assert answer.status_code == 400 and "whole number" in answer.text, route
            assert ask(route, 1).ok, route


@pytest.mark.parametrize("speculates", [True, False])
def test_from_python_an_invalid_cap_is_refused_only_if_the_engine_speculates(speculates):
    params = {"max_tokens": 2, "extra_args": {"num_speculative_tokens": "many"}}
    with guest(tiny_heads.spec("ngram") if speculates else None, enforce_eager=True) as engine:
        if speculates:
            with pytest.raises(EngineError, match="whole number"):
                engine.generate([[3]], **params)
        else:
            assert engine.generate([[3]], **params).tokens
