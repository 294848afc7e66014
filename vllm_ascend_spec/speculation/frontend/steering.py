"""A route that reads and sets the ceiling of a live server, as a vLLM endpoint plugin."""

from argparse import Namespace
from typing import Any

from fastapi import FastAPI, HTTPException, Request
from pydantic import BaseModel, ConfigDict, StrictInt
from vllm import envs

from vllm_ascend_spec.environment import STEERING_PLUGIN, STEERING_ROUTE
from vllm_ascend_spec.logs import logger
from vllm_ascend_spec.speculation.catalog import method_of
from vllm_ascend_spec.speculation.config import LengthControl, length_control
from vllm_ascend_spec.speculation.frontend.metrics import publish_ceiling


class Ceiling(BaseModel):
    model_config = ConfigDict(extra="forbid")
    ceiling: StrictInt | None  # null restores the one that the server started with


async def _steer(request: Request, wanted: Ceiling | None) -> dict[str, Any]:
    client = request.app.state.engine_client
    config, ceiling = client.vllm_config, None
    if config.speculative_config is None:
        raise HTTPException(409, "Speculation is off. Start the server with --speculative-config.")
    if length_control(config) in (None, LengthControl.COUNTED):
        raise HTTPException(409, "This server's draft length cannot change. Its start-up says why.")
    most = config.num_speculative_tokens
    if wanted is not None:
        ceiling = most if wanted.ceiling is None else wanted.ceiling
        if not 0 <= ceiling <= most:
            raise HTTPException(
                400, f"The ceiling is {ceiling}. Give 0 to {most}, which the server started with."
            )
    engines = await client.engine_core.call_utility_all_async("steer_speculation", ceiling)
    for index, own in engines:
        publish_ceiling(config, index, own)
    return {
        "method": method_of(config.speculative_config),
        "ceiling": max(own for _, own in engines),
        "max_draft_length": most,
        "engines": {str(index): own for index, own in engines},
    }


class Steering:
    name = STEERING_PLUGIN
    required_tasks = ("generate",)

    def attach_router(self, app: FastAPI) -> None:
        @app.get(STEERING_ROUTE)
        async def read_ceiling(request: Request) -> dict[str, Any]:
            return await _steer(request, None)

        @app.put(STEERING_ROUTE)
        async def set_ceiling(wanted: Ceiling, request: Request) -> dict[str, Any]:
            return await _steer(request, wanted)

    async def init_state(self, engine_client: Any, state: Any, args: Namespace) -> None:
        if not args.api_key and not envs.VLLM_API_KEY:
            logger.warning("Any client can use %s. Guard it with --api-key.", STEERING_ROUTE)
