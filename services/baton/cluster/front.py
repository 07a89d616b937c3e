"""The gateway, router and public ports, on an event loop in a thread of their own."""

import asyncio
import errno
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import aclosing, contextmanager
from typing import NamedTuple

from baton.cluster.config import ClusterConfig
from baton.gateway.core import Gateway
from baton.gateway.grpc_api import serving_grpc
from baton.gateway.http_api import serving_http
from baton.gateway.served_model import ServedModel
from baton.router.router import Router, WorkerAddress
from baton.telemetry import Telemetry
from baton_protos.transport import join_address
from baton_store.access import StoreAccess
from baton_workers.errors import SetupError

_ROSTER_SECONDS = 0.5

Roster = Callable[[], Sequence[WorkerAddress]]
"""The workers that the cluster was last known to have. It runs on the event loop, so it must not wait."""


class Front(NamedTuple):
    """For other threads."""

    router: Router  # Only to read its attributes.
    finish: Callable[[float], None]  # Fails readiness, and gives the open streams this many seconds to end.


def listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address[:2], family=family)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise SetupError(f"port {port} on {host} is taken; choose another with {flag}") from None
        raise SetupError(f"cannot listen on {join_address(host, port)} for {flag}: {error}") from None


@contextmanager
def running_front(
    config: ClusterConfig,
    model: ServedModel,
    roster: Roster,
    store: StoreAccess,
    http: socket.socket,
    started: Callable[[Front], None] = lambda front: None,
) -> Iterator[int]:
    """Gives the gRPC port."""
    port: Future[int] = Future()
    stop: Future[None] = Future()

    async def serve() -> None:
        loop, telemetry = asyncio.get_running_loop(), Telemetry()

        def finish(seconds: float) -> None:
            asyncio.run_coroutine_threadsafe(gateway.finish(seconds), loop).result()

        async with aclosing(Router(roster(), store, config.router, telemetry.trace)) as router:
            gateway = Gateway(model, router, config.gateway)
            async with (
                telemetry.watching(router.status, gateway.outcomes),
                serving_grpc(gateway, config.host, config.port) as taken,
                serving_http(gateway, http, telemetry.text),
            ):
                started(Front(router, finish))
                port.set_result(taken)
                stopping = asyncio.wrap_future(stop)
                while not (await asyncio.wait([stopping], timeout=_ROSTER_SECONDS))[0]:
                    await router.set_workers(roster())

    def run() -> None:
        try:
            asyncio.run(serve())
        except Exception as error:
            if port.done():
                raise
            port.set_exception(error)

    thread = threading.Thread(target=run, name="gateway", daemon=True)
    thread.start()
    try:
        yield port.result()
    finally:
        stop.set_result(None)
        thread.join()
