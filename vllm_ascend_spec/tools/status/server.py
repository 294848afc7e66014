"""Asks a running server, which may be slow, endless, guarded, or not vLLM at all."""

import asyncio
import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import aiohttp

from vllm_ascend_spec.environment import STEERING_ROUTE

DEADLINE_SECONDS = 10
LARGEST_ANSWER = 32 * 2**20
_ADVICE = {
    401: "It wants an API key. Give the right one in VLLM_API_KEY, or with --api-key.",
    403: "It refuses this client. Check the API key, in VLLM_API_KEY or --api-key.",
    404: "Name the server's root.",
    429: "It is overloaded. Try again soon.",
    502: "A proxy cannot reach it. Is the server up?",
    503: "It is starting, overloaded or stopping. Try again soon.",
    504: "A proxy waited for it in vain. Is the server up?",
}
_NO_ROUTE = "It cannot be steered. Start it with ASCEND_SPEC_STEERING=1."


@dataclass(frozen=True)
class Server:
    url: str
    api_key: str | None

    def metrics(self) -> str:
        text = self._ask("GET", "/metrics")
        if "vllm:" not in text:
            raise ValueError(f"{self._root}/metrics gave no vLLM metrics. Name the server's root.")
        return text

    def set_ceiling(self, ceiling: int | None) -> dict[str, Any]:
        text = self._ask("PUT", STEERING_ROUTE, {"ceiling": ceiling})
        with suppress(ValueError, TypeError):
            if "engines" in (answer := dict(json.loads(text))):
                return answer
        raise ValueError(f"{self._root} did not answer as vLLM would. Name the server's root.")

    @property
    def _root(self) -> str:
        url = self.url.strip().rstrip("/").removesuffix("/metrics").removesuffix("/v1")
        return url if "://" in url else f"http://{url}"

    def _ask(self, method: str, route: str, body: Any = None) -> str:
        address = self._root + route
        try:
            status, text = asyncio.run(self._exchange(method, address, body))
        except TimeoutError:
            raise ValueError(
                f"{address} did not finish its answer in {DEADLINE_SECONDS} s. Is it overloaded?"
            ) from None
        except aiohttp.ClientError as error:
            raise ValueError(
                f"{address} does not answer ({type(error).__name__}). Is the server up there?"
            ) from None
        if status == 200:
            return text
        advice = _NO_ROUTE if (route, status) == (STEERING_ROUTE, 404) else _ADVICE.get(status)
        with suppress(ValueError, LookupError, TypeError):
            advice = advice or repr(json.loads(text)["error"]["message"])
        raise ValueError(f"{address} gave HTTP {status}. {advice or 'See its log.'}")

    async def _exchange(self, method: str, address: str, body: Any) -> tuple[int, str]:
        headers = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        deadline, data = aiohttp.ClientTimeout(total=DEADLINE_SECONDS), bytearray()
        async with (
            aiohttp.ClientSession(headers=headers, timeout=deadline, trust_env=True) as session,
            session.request(method, address, json=body) as response,
        ):
            async for chunk in response.content.iter_any():
                data += chunk
                if len(data) > LARGEST_ANSWER:
                    raise ValueError(f"{address} sends over 32 MiB. Is it a vLLM server?")
            return response.status, data.decode(errors="replace")
