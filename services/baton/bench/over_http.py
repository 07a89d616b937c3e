"""Any server that speaks OpenAI's protocol."""

import json
import ssl
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from baton.bench.events import EventReader, error_message
from baton.bench.server import Answer, Description, Failure, Question, printable
from baton_workers.errors import SetupError

_REFUSALS = (400, 404, 405, 422, 501)
_ERROR_BYTES = 1 << 16
_IDLE_SECONDS = 2  # Under uvicorn's 5, so that no request is sent on a connection that the server is closing.


class HttpServer:
    protocol = "http"

    def __init__(self, url: str, model: str | None, api_key: str | None, tls_ca: Path | None) -> None:
        self.address, self.plain, self._model = base_url(url), False, model
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise SetupError("the API key must be printable ASCII")
        try:
            trust = ssl.create_default_context(cafile=tls_ca) if tls_ca else True
        except OSError as error:
            raise SetupError(f"cannot read the certificates in {tls_ca}: {error.strerror}") from None
        self._session = aiohttp.ClientSession(
            # A limit would hold arrivals back.
            connector=aiohttp.TCPConnector(limit=0, ssl=trust, keepalive_timeout=_IDLE_SECONDS),
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=aiohttp.ClientTimeout(),
        )

    async def describe(self) -> Description:
        try:
            contexts = await self._contexts()
        except Failure as failure:
            if failure.refused and self._model:  # Not every server lists its models.
                return Description(self._model, None)
            raise
        self._model = self._model or next(iter(contexts), None)
        if not self._model:
            raise SetupError(f"{self.address} lists no model; give --model")
        if contexts and self._model not in contexts:
            raise SetupError(printable(f"{self.address} has no model {self._model}; it has {', '.join(contexts)}"))
        context = contexts.get(self._model)
        return Description(self._model, context if isinstance(context, int) else None)

    async def try_out(self, question: Question) -> Answer:
        self.plain = False
        try:
            return await self.ask(question)
        except Failure as failure:
            if not failure.refused:
                raise
        self.plain = True
        return await self.ask(question)

    async def ask(self, question: Question) -> Answer:
        is_chat = isinstance(question.prompt[0], dict)
        body = {
            "model": self._model,
            "messages" if is_chat else "prompt": question.prompt,
            "max_tokens": question.output_tokens,
            "temperature": question.temperature,
            "seed": question.seed,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if not self.plain:
            body["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
            body |= {"ignore_eos": True, "return_token_ids": True, "cache_salt": question.cache_salt or None}
        reader = EventReader()
        async with self._calling("POST", "chat/completions" if is_chat else "completions", body) as response:
            async for data in response.content.iter_any():
                reader.feed(data, time.perf_counter())
        return reader.finish(time.perf_counter())

    async def aclose(self) -> None:
        await self._session.close()

    async def _contexts(self) -> dict[str, object]:
        async with self._calling("GET", "models") as response:
            try:
                return {
                    str(card["id"]): card.get("max_model_len") for card in json.loads(await response.read())["data"]
                }
            except (ValueError, TypeError, LookupError):
                raise Failure("BAD_REPLY", f"{self.address}/models is not a list of models", refused=True) from None

    @asynccontextmanager
    async def _calling(self, method: str, route: str, body: Any = None) -> AsyncIterator[aiohttp.ClientResponse]:
        url = f"{self.address}/{route}"
        try:
            async with self._session.request(method, url, json=body, allow_redirects=False) as response:
                if response.status != 200:
                    message = (await response.content.read(_ERROR_BYTES)).decode(errors="replace")
                    with suppress(ValueError, RecursionError):
                        message = error_message(json.loads(message))
                    message = f"{url}: {message or response.reason}"
                    raise Failure(f"HTTP {response.status}", message, response.status in _REFUSALS)
                yield response
        except (aiohttp.ClientError, OSError) as error:
            raise Failure("CONNECTION", f"the server at {self.address} is unavailable: {error}") from None


def base_url(url: str) -> str:
    """What OpenAI's clients call by that name. A bare host stands for its /v1."""
    try:
        parts = urlsplit(url)
        is_whole = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_whole = False
    if not is_whole or parts.query or parts.fragment:
        raise SetupError("--url must look like http://HOST:PORT or https://HOST/v1")
    if "@" in parts.netloc:
        raise SetupError("--url may not hold a user or password, since reports repeat it; give --api-key")
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/') or '/v1'}"
