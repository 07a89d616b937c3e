"""The HTTP port."""

import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from aiohttp import web

from baton.gateway.core import Gateway

Metrics = Callable[[], Awaitable[str]]
"""Gives Prometheus's text format."""


@asynccontextmanager
async def serving_http(
    gateway: Gateway, listener: socket.socket, metrics: Metrics | None = None
) -> AsyncIterator[None]:
    async def health(request: web.Request) -> web.Response:
        ready = gateway.router.ready
        return web.json_response({"ready": ready}, status=200 if ready else 503)

    async def show_metrics(request: web.Request) -> web.Response:
        text = await metrics() if metrics else ""
        return web.Response(text=text, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})

    application = web.Application()
    application.add_routes([web.get("/health", health), web.get("/metrics", show_metrics)])
    runner = web.AppRunner(application, access_log=None)
    await runner.setup()
    await web.SockSite(runner, listener).start()
    try:
        yield
    finally:
        await runner.cleanup()
