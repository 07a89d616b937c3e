"""The HTTP port."""

import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from baton.gateway.core import Gateway


@asynccontextmanager
async def serving_http(gateway: Gateway, listener: socket.socket) -> AsyncIterator[None]:
    async def health(request: web.Request) -> web.Response:
        ready = gateway.router.ready
        return web.json_response({"ready": ready}, status=200 if ready else 503)

    application = web.Application()
    application.add_routes([web.get("/health", health)])
    runner = web.AppRunner(application, access_log=None)
    await runner.setup()
    await web.SockSite(runner, listener).start()
    try:
        yield
    finally:
        await runner.cleanup()
