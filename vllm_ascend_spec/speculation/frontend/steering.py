"""A route that reads and sets the ceiling of a live server, as a vLLM endpoint plugin."""

from argparse import Namespace
from typing import TYPE_CHECKING, Any

from fastapi import FastAPI, HTTPException, Request
from pydantic import BaseModel, ConfigDict, StrictInt
from vllm import envs

from vllm_ascend_spec.environment import STEERING_PLUGIN, STEERING_ROUTE
from vllm_ascend_spec.logs import logger
from vllm_ascend_spec.speculation.catalog import method_of
from vllm_ascend_spec.speculation.config import LengthControl, length_control
from vllm_ascend_spec.speculation.frontend.metrics import publish_ceiling

if TYPE_CHECKING:
    from starlette.datastructures import State
    from vllm.engine.protocol import EngineClient

_CANNOT_CHANGE = "This server's draft length cannot change. Its start-up says why."


class Ceiling(BaseModel):
    model_config = ConfigDict(extra="forbid")
    ceiling: StrictInt | None  # Null restores the ceiling that the server started with.


async def _steer(request: Request, wanted: Ceiling | None) -> dict[str, Any]:
    """Sets the ceiling of every engine, unless `wanted` is None, and returns their state."""
    client = request.app.state.engine_client
    config = client.vllm_config
    if config.speculative_config is None:
        raise HTTPException(409, "Speculation is off. Start the server with --speculative-config.")
    if length_control(config) in (None, LengthControl.COUNTED):
        raise HTTPException(409, _CANNOT_CHANGE)
    max_k = config.num_speculative_tokens
    ceiling = None  # With None, the engines only report theirs.
    if wanted is not None:
        ceiling = max_k if wanted.ceiling is None else wanted.ceiling
        if not 0 <= ceiling <= max_k:
            raise HTTPException(
                400, f"The ceiling is {ceiling}. Give 0 to {max_k}, which the server started with."
            )
    engines = await client.engine_core.call_utility_all_async("steer_speculation", ceiling)
    for index, engine_ceiling in engines:
        publish_ceiling(config, index, engine_ceiling)
    if any(ceiling not in (None, engine_ceiling) for _, engine_ceiling in engines):
        raise HTTPException(409, _CANNOT_CHANGE)
    return {
        "method": method_of(config.speculative_config),
        "ceiling": max(engine_ceiling for _, engine_ceiling in engines),
        "max_draft_length": max_k,
        "engines": {str(index): engine_ceiling for index, engine_ceiling in engines},
    }


class Steering:
    """The endpoint plugin, which adds GET and PUT on the steering route."""

    name = STEERING_PLUGIN
    required_tasks = ("generate",)

    def attach_router(self, app: FastAPI) -> None:
        @app.get(STEERING_ROUTE)
        async def read_ceiling(request: Request) -> dict[str, Any]:
            return await _steer(request, None)

        @app.put(STEERING_ROUTE)
        async def set_ceiling(wanted: Ceiling, request: Request) -> dict[str, Any]:
            return await _steer(request, wanted)

    async def init_state(
        self, engine_client: "EngineClient", state: "State", args: Namespace
    ) -> None:
        if not args.api_key and not envs.VLLM_API_KEY:
            logger.warning("Any client can use %s. Guard it with --api-key.", STEERING_ROUTE)
