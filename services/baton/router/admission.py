"""The bounded queue in front of the decode workers."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

import grpc

from baton.errors import BatonError, unavailable
from baton.router.policy import Load, Role, choose_decoder


class Admission:
    """First come, first served. A request waits here, not on a worker, so it goes to whichever has room first."""

    def __init__(self, loads: Sequence[Load], max_queue: int) -> None:
        self._loads = loads
        self._max_queue = max_queue
        self._waiting: dict[asyncio.Future[Load], None] = {}  # An ordered set.

    @property
    def queued(self) -> int:
        return len(self._waiting)

    @asynccontextmanager
    async def decoder(self) -> AsyncIterator[Load]:
        """Holds a place on a decode worker."""
        turn: asyncio.Future[Load] = asyncio.get_running_loop().create_future()
        self._waiting[turn] = None
        try:
            self.dispatch()
            if not turn.done() and self.queued > self._max_queue:
                message = f"every worker is full, and so is the queue of {self._max_queue} requests; try again later"
                raise BatonError(grpc.StatusCode.RESOURCE_EXHAUSTED, message)
            yield await turn
        finally:
            self._waiting.pop(turn, None)
            # Also if the request was cancelled between being given a place and waking up.
            if turn.done() and not turn.cancelled() and not turn.exception():
                turn.result().requests -= 1
                self.dispatch()

    def dispatch(self) -> None:
        """Call when a place or a worker has come or gone."""
        any_decoder = any(load.ready and load.role is not Role.PREFILL for load in self._loads)
        while self._waiting and ((load := choose_decoder(self._loads)) or not any_decoder):
            turn = next(iter(self._waiting))
            del self._waiting[turn]
            if turn.cancelled():
                continue
            if load:
                load.requests += 1
                turn.set_result(load)
            else:
                turn.set_exception(unavailable("no decode worker is ready"))
