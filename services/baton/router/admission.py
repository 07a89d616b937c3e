"""The bounded queue in front of the workers."""

import asyncio
from collections.abc import Callable, Sequence

import grpc

from baton.errors import BatonError, unavailable
from baton.router.policy import Choice, Demand, Load, Policy


class Place:
    """A request's share of its workers' loads, until it is closed."""

    def __init__(self, choice: Choice, demand: Demand, freed: Callable[[], None]) -> None:
        self.decoder, self.prefiller, self.from_store, self._unread = choice
        self._freed: Callable[[], None] | None = freed
        self.decoder.requests += 1
        self.decoder.free_tokens -= demand.length  # Until the worker next says.
        self.reader.unread_tokens += self._unread

    @property
    def reader(self) -> Load:
        return self.prefiller or self.decoder

    def read_on_decoder(self) -> None:
        self.reader.unread_tokens -= self._unread
        self.prefiller = None
        self.reader.unread_tokens += self._unread

    def finish_reading(self) -> None:
        self.reader.unread_tokens -= self._unread
        self._unread = 0

    def close(self) -> None:
        if freed := self._freed:
            self._freed = None
            self.finish_reading()
            self.decoder.requests -= 1
            freed()


class Admission:
    """First come, first served. A request waits here, not on a worker, so it goes to whichever has room first."""

    def __init__(self, loads: Sequence[Load], max_queue: int, policy: Policy) -> None:
        self._loads, self._max_queue, self._policy = loads, max_queue, policy
        self._new: dict[asyncio.Future[Place], Callable[[], Demand]] = {}  # In order.
        self._under_way: dict[asyncio.Future[Place], Callable[[], Demand]] = {}

    @property
    def queued(self) -> int:
        return len(self._new) + len(self._under_way)

    @property
    def is_full(self) -> bool:
        return len(self._new) >= max(self._max_queue, 1)

    async def place(self, demand: Callable[[], Demand], *, under_way: bool) -> Place:
        """`demand` is asked when the turn comes. A request that is under way goes first, and is never refused."""
        turn: asyncio.Future[Place] = asyncio.get_running_loop().create_future()
        line = self._under_way if under_way else self._new
        line[turn] = demand
        try:
            self.dispatch()
            if not turn.done() and not under_way and len(line) > self._max_queue:
                message = f"every worker is full, and so is the queue of {self._max_queue} requests; try again later"
                raise BatonError(grpc.StatusCode.RESOURCE_EXHAUSTED, message)
            return await turn
        except asyncio.CancelledError:
            if turn.done() and not turn.cancelled() and not turn.exception():  # Between being placed and waking up.
                turn.result().close()
            raise
        finally:
            line.pop(turn, None)

    def dispatch(self) -> None:
        """Call when a place or a worker has come or gone."""
        for line in (self._under_way, self._new):
            served = []
            for turn, ask in line.items():
                if not turn.cancelled():
                    demand = ask()
                    if choice := self._policy(self._loads, demand):
                        turn.set_result(Place(choice, demand, self.dispatch))
                    elif any(load.can_decode(demand) for load in self._loads):
                        break  # They are full.
                    elif line is self._new:
                        turn.set_exception(unavailable("no decode worker is ready"))
                    else:
                        continue
                served.append(turn)
            for turn in served:
                del line[turn]
