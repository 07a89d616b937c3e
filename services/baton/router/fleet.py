"""What the requests of one gateway share: its workers, its queue and its way to the store."""

import asyncio
from collections.abc import Callable, Sequence

from blake3 import blake3

from baton.router.admission import Admission
from baton.router.config import RouterConfig
from baton.router.leases import Leases
from baton.router.link import WorkerAddress, WorkerLink
from baton.router.policy import Load, Policy, Role
from baton.router.reuse import Sightings
from baton_store.access import StoreAccess


class Fleet:
    def __init__(self, store: StoreAccess, config: RouterConfig, policy: Policy, changed: Callable[[], None]) -> None:
        self.config = config
        self.links: dict[str, WorkerLink] = {}
        self.loads: list[Load] = []  # Shared with the queue, so changed in place.
        self.admission = Admission(self.loads, config.max_queue, policy)
        self.leases = Leases(store)
        self.sightings = Sightings()
        self._key, self._changed = store.key, changed

    def follow(self, workers: Sequence[WorkerAddress]) -> list[WorkerLink]:
        """Returns the links that must now be closed."""
        known, timeout = {link.worker: link for link in self.links.values()}, self.config.worker_timeout
        links = [known.get(worker) or WorkerLink(worker, self._key, timeout, self._changed) for worker in workers]
        self.links = {link.worker.id: link for link in links}
        self.loads[:] = [link.load for link in links]
        return [link for link in known.values() if link not in links]

    def has_ready(self, *roles: Role) -> bool:
        return any(load.ready and load.role in roles for load in self.loads)

    def root(self, salt: str) -> bytes:
        """Of the names of prefixes. Other weights, another drafter or another salt give other names."""
        described = (link.description for link in self.links.values())
        kinds = {(each.fingerprint, each.snapshot_bytes_per_token) for each in described if each.fingerprint}
        model = b"".join(fingerprint + size.to_bytes(8, "little") for fingerprint, size in sorted(kinds))
        return blake3(salt.encode(errors="surrogatepass"), key=blake3(model).digest()).digest()

    async def aclose(self) -> None:
        await asyncio.gather(*(link.close("the server is shutting down") for link in self.follow([])))
        self.leases.close()
