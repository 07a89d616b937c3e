"""A gateway's dealings with the store. It renews its leases, so those of one that dies expire."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from baton_protos.v1.inference_pb2 import StoreStatus
from baton_store.access import StoreAccess
from baton_store.client import Found, Prefix, StoreClient
from baton_store.errors import StoreError, StoreFullError
from baton_store.limits import MAX_ANCHORS
from baton_workers.engine.prefixes import Chain, PrefixIndex

LEASE_SECONDS = 30
_RETRY_SECONDS = 1  # For room that another gateway frees.
_FINDERS = 4


class Leases:
    def __init__(self, store: StoreAccess) -> None:
        self._store = StoreClient(store)
        # One thread keeps the calls in order: a cancelled request's release cannot overtake its reservation.
        self._thread = ThreadPoolExecutor(1, "leases")
        self._finders = ThreadPoolExecutor(_FINDERS, "finder")
        self._held: dict[str, int] = {}  # Bytes, by key.
        self._line = asyncio.Lock()
        self._released = asyncio.Event()
        self._renewing = asyncio.create_task(self._renew())

    async def take(self, key: str, size: int, *, wait: bool) -> None:
        """Raises StoreFullError if there is no room; with `wait`, only if there never can be. Always call `release`."""
        async with self._line:  # First come, first served, so that small snapshots cannot starve a large one.
            while True:
                self._held[key] = size
                self._released.clear()
                try:
                    return await asyncio.wrap_future(self._thread.submit(self._store.reserve, key, size, LEASE_SECONDS))
                except StoreFullError:
                    del self._held[key]
                    if not wait or not (status := await self.status()):
                        raise
                    if size > min(shard.budget_bytes for shard in status.shards if not shard.error):
                        raise
                with suppress(TimeoutError):
                    async with asyncio.timeout(_RETRY_SECONDS):
                        await self._released.wait()

    def release(self, key: str) -> None:
        if self._held.pop(key, None) is not None:
            self._thread.submit(self._store.release, key)  # If this fails, the lease expires.
            self._released.set()

    async def find(self, chain: Chain) -> Found | None:
        """The longest prefix in the store's cache."""
        anchors = chain.links()[-MAX_ANCHORS:]
        index = PrefixIndex[Found]()
        with suppress(StoreError):
            for found in await asyncio.wrap_future(self._finders.submit(self._store.find, anchors)):
                index.add(Prefix(found.anchor, found.name, found.tokens), found)
        return index.longest(chain)

    def drop(self, key: str) -> None:
        """Removes an entry from the store's cache. If this fails, it is evicted in time."""
        with suppress(RuntimeError):  # Closed.
            self._finders.submit(self._store.drop, key)

    async def status(self) -> StoreStatus | None:
        with suppress(StoreError):
            return await asyncio.to_thread(self._store.status, 2)
        return None

    def close(self) -> None:
        self._renewing.cancel()
        self._held.clear()
        for threads in (self._thread, self._finders):
            threads.shutdown(wait=False, cancel_futures=True)
        self._store.close()

    async def _renew(self) -> None:
        while True:
            await asyncio.sleep(LEASE_SECONDS / 3)
            for key, size in self._held.items():
                self._thread.submit(self._store.reserve, key, size, LEASE_SECONDS)
