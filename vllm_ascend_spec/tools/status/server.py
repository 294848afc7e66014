"""The HTTP client of `status`. The server may be slow, need an API key, or not be vLLM at all."""

import asyncio
import http.client
import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import aiohttp

from vllm_ascend_spec.environment import STEERING_ROUTE

DEADLINE_SECONDS = 10
LARGEST_ANSWER = 32 * 2**20  # bytes
# Remedies for the HTTP statuses whose standard phrase does not suggest one.
_ADVICE = {
    401: "It wants an API key. Give the right one in VLLM_API_KEY, or with --api-key.",
    404: "Name the server's root.",
    503: "It is starting, overloaded or stopping. Try again soon.",
}
_NO_ROUTE = "It cannot be steered. Start it with ASCEND_SPEC_STEERING=1."


@dataclass(frozen=True)
class Server:
    """A running vLLM server. A request that fails raises ValueError, with the cause."""

    url: str
    api_key: str | None

    def metrics(self) -> str:
        """Returns the text of /metrics."""
        text = self._request("GET", "/metrics")
        if "vllm:" not in text:
            raise ValueError(f"{self._root}/metrics gave no vLLM metrics. Name the server's root.")
        return text

    def set_ceiling(self, ceiling: int | None) -> dict[str, Any]:
        """Limits the draft length, or lifts the limit if None. Returns the server's answer."""
        text = self._request("PUT", STEERING_ROUTE, {"ceiling": ceiling})
        with suppress(ValueError, TypeError):
            if "engines" in (answer := dict(json.loads(text))):
                return answer
        raise ValueError(f"{self._root} did not answer as vLLM would. Name the server's root.")

    @property
    def _root(self) -> str:
        """The server's root URL, also if the user gave that of /v1 or /metrics."""
        url = self.url.strip().rstrip("/").removesuffix("/metrics").removesuffix("/v1")
        return url if "://" in url else f"http://{url}"

    def _request(self, method: str, route: str, body: Any = None) -> str:
        """Returns the body of a successful response."""
        address = self._root + route
        try:
            status, text = asyncio.run(self._fetch(method, address, body))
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
        with suppress(ValueError, LookupError, TypeError):  # the body may not be vLLM's error
            advice = advice or repr(json.loads(text)["error"]["message"])
        phrase = http.client.responses.get(status, "unknown status")
        raise ValueError(f"{address} gave HTTP {status} ({phrase}). {advice or 'See its log.'}")

    async def _fetch(self, method: str, address: str, body: Any) -> tuple[int, str]:
        """Returns the HTTP status and the body, within limits on the total time and size."""

        headers = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        deadline = aiohttp.ClientTimeout(total=DEADLINE_SECONDS)
        data = bytearray()
        async with (
            aiohttp.ClientSession(headers=headers, timeout=deadline, trust_env=True) as session,
            session.request(method, address, json=body) as response,
        ):
            async for chunk in response.content.iter_any():
                data += chunk
                if len(data) > LARGEST_ANSWER:
                    raise ValueError(f"{address} sends over 32 MiB. Is it a vLLM server?")
            return response.status, data.decode(errors="replace")
