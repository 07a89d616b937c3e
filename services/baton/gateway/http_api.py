"""The HTTP port: OpenAI's routes, health and metrics."""

import asyncio
import json
import logging
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import grpc
from aiohttp import web
from aiohttp.typedefs import Handler

from baton.errors import BatonError, invalid
from baton.gateway.call import Call
from baton.gateway.core import Gateway, Responses
from baton.gateway.limits import MAX_REQUEST_BYTES, quoted
from baton.gateway.openai_api import requests
from baton.gateway.openai_api.fields import Fields
from baton.gateway.openai_api.logprobs import TokenNames
from baton.gateway.openai_api.replies import ChatReply, CompletionReply, Reply, error_json, error_reply, event
from baton.gateway.responses import Answers

Metrics = Callable[[], Awaitable[str]]
"""Gives Prometheus's text format."""

_Parsed = TypeVar("_Parsed")
_Translate = Callable[[Fields, Sequence[str]], _Parsed]
_Serve = Callable[[web.Request, Call, web.StreamResponse], Awaitable[None]]

_BODY_SECONDS = 120
_FLUSH_SECONDS = 1
_INLINE_BYTES = 8 << 10  # Less is translated sooner than a thread can be woken.
_INLINE_SCORES = 32
_SCORE_BYTES = 512  # Roughly, in JSON, with its alternatives.
_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}

# aiohttp logs the lines of a malformed request, and one of those may hold a key.
_UNHEARD = logging.Logger("baton.http", logging.CRITICAL + 1)


class _Routes:
    def __init__(self, gateway: Gateway, metrics: Metrics | None) -> None:
        self._gateway, self._metrics = gateway, metrics
        self._names, self._started = TokenNames(gateway.model.vocabulary), int(time.time())

    def application(self) -> web.Application:
        calls: dict[str, _Serve] = {
            "/v1/chat/completions": partial(self._generate, requests.chat_completion, ChatReply),
            "/v1/completions": partial(self._generate, requests.completion, CompletionReply),
            "/tokenize": self._tokenize,
            "/detokenize": self._detokenize,
        }
        application = web.Application(middlewares=[self._guard], client_max_size=MAX_REQUEST_BYTES)
        application.add_routes(
            [
                web.get("/health", self._health),
                web.get("/metrics", self._show_metrics),
                web.get("/v1/models", self._models),
                web.get("/v1/models/{name:.+}", self._model),
                *(web.post(path, partial(self._serving, path, serve)) for path, serve in calls.items()),
            ]
        )
        return application

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        refusal = self._gateway.keys.refusal(request.headers.get("Authorization", ""))
        if refusal and request.path != "/health":
            self._gateway.outcomes["http", refusal.code.name] += 1
            return _refused(refusal, {"WWW-Authenticate": "Bearer"})
        try:
            return await handler(request)
        except BatonError as error:
            return _refused(error, {})
        except web.HTTPException as error:
            message = f"{error.reason}: {request.method} {quoted(request.path)}"
            allowed = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else {}
            return web.json_response(error_json(message, "invalid_request_error"), status=error.status, headers=allowed)
        except Exception as error:
            Call("http", request.method).log_bug(error)
            return _refused(BatonError(grpc.StatusCode.INTERNAL, "the gateway failed; its log has the cause"), {})

    async def _health(self, request: web.Request) -> web.Response:
        ready = self._gateway.ready
        return web.json_response({"ready": ready}, status=200 if ready else 503)

    async def _show_metrics(self, request: web.Request) -> web.Response:
        text = await self._metrics() if self._metrics else ""
        return web.Response(text=text, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})

    async def _models(self, request: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [self._card(name) for name in self._gateway.names]})

    async def _model(self, request: web.Request) -> web.Response:
        return web.json_response(self._card(requests.served_name(request.match_info["name"], self._gateway.names)))

    def _card(self, name: str) -> dict[str, Any]:
        context = self._gateway.router.max_context or None
        return {"id": name, "object": "model", "created": self._started, "owned_by": "baton", "max_model_len": context}

    async def _serving(self, path: str, serve: _Serve, request: web.Request) -> web.StreamResponse:
        call = Call("http", path, request.headers.get("traceparent", ""))
        out = web.StreamResponse(headers={"x-request-id": call.id})
        try:
            with self._gateway.serving(call):
                try:
                    await serve(request, call, out)
                except ConnectionError:
                    raise BatonError(grpc.StatusCode.CANCELLED, "the client has gone") from None
        except BatonError as error:
            if not out.prepared:
                return _refused(error, {"x-request-id": call.id})
            with suppress(ConnectionError):  # With no [DONE], so that no client takes it for a success.
                await out.write_eof(event(error_reply(error)[1]))
        return out

    async def _generate(
        self,
        translate: _Translate[requests.Asked],
        shape: type[ChatReply | CompletionReply],
        request: web.Request,
        call: Call,
        out: web.StreamResponse,
    ) -> None:
        asked = await self._read(request, translate)
        reply, answers = shape(asked, call, self._names), Answers()
        async with aclosing(self._gateway.generate(asked.request, call)) as responses:
            if asked.stream:
                return await self._stream(request, out, responses, reply)
            async for response in responses:
                answers.add(response)
        wholes = answers.finish()
        size = _SCORE_BYTES * sum(len(whole.logprobs) + len(whole.prompt_logprobs) for whole in wholes)
        await _send(request, out, await self._work(size, partial(reply.whole, wholes)))

    async def _stream(self, request: web.Request, out: web.StreamResponse, responses: Responses, reply: Reply) -> None:
        async for response in responses:
            if not out.prepared:  # Only now, so that a request that fails before its first token gets a true status.
                out.headers.update(_STREAM_HEADERS)
                await out.prepare(request)
            if (scores := len(response.logprobs) + len(response.prompt_logprobs)) > _INLINE_SCORES:
                await out.write(await self._work(_SCORE_BYTES * scores, partial(reply.chunks, response)))
            elif chunks := reply.chunks(response):
                await out.write(chunks)
        await out.write_eof(reply.ending())

    async def _tokenize(self, request: web.Request, call: Call, out: web.StreamResponse) -> None:
        tokens = await self._gateway.tokenize(await self._read(request, requests.tokenization))
        value = {"count": len(tokens), "max_model_len": self._gateway.router.max_context, "tokens": tokens}
        await _send(request, out, json.dumps(value).encode())

    async def _detokenize(self, request: web.Request, call: Call, out: web.StreamResponse) -> None:
        text = await self._gateway.detokenize(await self._read(request, requests.detokenization))
        await _send(request, out, json.dumps({"prompt": text}).encode())

    async def _read(self, request: web.Request, translate: _Translate[_Parsed]) -> _Parsed:
        too_large = BatonError(grpc.StatusCode.OUT_OF_RANGE, f"the body is over {MAX_REQUEST_BYTES >> 20} MiB")
        if (request.content_length or 0) > MAX_REQUEST_BYTES:
            raise too_large
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                body = await request.read()
        except web.HTTPRequestEntityTooLarge:
            raise too_large from None
        except web.RequestPayloadError:
            raise invalid("the body does not match its Content-Encoding or Transfer-Encoding") from None
        except TimeoutError:
            raise BatonError(grpc.StatusCode.DEADLINE_EXCEEDED, f"the body took over {_BODY_SECONDS} s") from None
        try:
            return await self._work(len(body), lambda: translate(requests.read_body(body), self._gateway.names))
        except RecursionError:
            raise invalid("the body is nested too deeply") from None

    async def _work(self, size_bytes: int, work: Callable[[], _Parsed]) -> _Parsed:
        return work() if size_bytes < _INLINE_BYTES else await self._gateway.off_loop(size_bytes, work)


async def _send(request: web.Request, out: web.StreamResponse, body: bytes) -> None:
    out.content_type, out.content_length = "application/json", len(body)
    await out.prepare(request)
    await out.write_eof(body)


def _refused(error: BatonError, headers: dict[str, str]) -> web.Response:
    status, body = error_reply(error)
    return web.json_response(body, status=status, headers=headers)


@asynccontextmanager
async def serving_http(
    gateway: Gateway, listener: socket.socket, metrics: Metrics | None = None
) -> AsyncIterator[None]:
    runner = web.AppRunner(
        _Routes(gateway, metrics).application(),
        access_log=None,
        logger=_UNHEARD,
        handler_cancellation=True,  # A client that disconnects cancels its request, even one that is still queued.
        shutdown_timeout=_FLUSH_SECONDS,
    )
    await runner.setup()
    await web.SockSite(runner, listener, ssl_context=gateway.config.tls_context(), backlog=4096).start()
    try:
        yield
    finally:
        await runner.cleanup()
