"""Carries a request from a prefill worker, through the store, to a decode worker."""

import asyncio
import logging
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing
from typing import NamedTuple

from baton.errors import unavailable
from baton.router.admission import Admission
from baton.router.config import RouterConfig
from baton.router.leases import Leases
from baton.router.link import WorkerLink, WorkerLostError
from baton.router.order import Order, Trace, Tracer
from baton.router.policy import Disaggregate, Load, Role, choose_prefiller
from baton_protos.v1.inference_pb2 import ClusterStatus, Route
from baton_protos.v1.snapshot_pb2 import Sampler
from baton_protos.v1.worker_pb2 import Job, Progress
from baton_store.access import StoreAccess
from baton_store.errors import StoreError, StoreFullError

log = logging.getLogger(__name__)

# If a request's worker is lost, another goes on from its tokens. Only once: the request may be what kills them.
MAX_ATTEMPTS = 2

_LOADING_POLL_SECONDS = 0.1
_POLL_SECONDS = 0.5


class WorkerAddress(NamedTuple):
    id: str
    role: Role
    address: str


class Router:
    """Lives in one event loop, from construction until `aclose`."""

    def __init__(
        self,
        workers: Sequence[WorkerAddress],
        store: StoreAccess,
        config: RouterConfig,
        tracer: Tracer = lambda order: Trace(),
    ) -> None:
        self.max_context = 0  # That every worker holds; 0 until they have all loaded.
        self.ready = False
        self.on_readiness: list[Callable[[], Awaitable[None]]] = []
        self._mode, self._key, self._tracer = config.disaggregate, store.key, tracer
        self._links = {worker.id: WorkerLink(*worker, self._key) for worker in workers}
        self._loads = [link.load for link in self._links.values()]  # Shared with the queue, so changed in place.
        self._admission = Admission(self._loads, config.max_queue)
        self._leases = Leases(store)
        self._watching = asyncio.create_task(self._watch())

    async def aclose(self) -> None:
        self._watching.cancel()
        await asyncio.gather(*(link.close("the server is shutting down") for link in self._links.values()))
        self._leases.close()

    async def set_workers(self, workers: Sequence[WorkerAddress]) -> None:
        """Follows the cluster as machines join and leave."""
        links = {worker.id: self._links.get(worker.id) or WorkerLink(*worker, self._key) for worker in workers}
        gone, self._links = [link for id, link in self._links.items() if id not in links], links
        self._loads[:] = [link.load for link in links.values()]
        await asyncio.gather(*(link.close("it has left the cluster") for link in gone))

    async def status(self) -> ClusterStatus:
        store, _ = await asyncio.gather(self._leases.status(), self._refresh())
        return ClusterStatus(
            ready=self.ready,
            max_context=self.max_context,
            queued_requests=self._admission.queued,
            workers=[link.description.status for link in self._links.values()],
            store=store,
        )

    async def run(self, order: Order, route: Route) -> AsyncGenerator[Progress, None]:
        """The request's tokens, up to a report that ends in STOP or LENGTH. Fills in `route` on the way."""
        prompt, sampler = order.prompt, order.sampler
        tokens = list(prompt)
        for attempt in range(1, MAX_ATTEMPTS + 1):
            try:
                async with aclosing(self._attempt(tokens, len(prompt), sampler, route)) as reports:
                    async for progress in reports:
                        yield progress
                return
            except WorkerLostError as error:
                if attempt == MAX_ATTEMPTS or not self._can_serve():
                    raise
                log.warning("a request goes on elsewhere from its %d tokens: %s", len(tokens), error)

    async def _attempt(
        self, tokens: list[int], prompt_length: int, sampler: Sampler, route: Route
    ) -> AsyncGenerator[Progress, None]:
        """Extends `tokens`. Its jobs have an id of their own, so nothing from an earlier attempt is heard."""
        key = uuid.uuid4().hex

        def job(import_key: str = "", export_key: str = "") -> Job:
            keys = {"import_key": import_key, "export_key": export_key}
            return Job(id=key, tokens=tokens, prompt_length=prompt_length, sampler=sampler, **keys)

        async with self._admission.decoder() as decoder:
            try:
                prefiller = await self._arrange_hand_off(key, len(tokens), sampler, decoder)
                if len(tokens) == prompt_length:
                    route.prefill_worker = (prefiller or decoder).id
                if prefiller:
                    async with aclosing(self._visit(prefiller, job(export_key=key))) as reports:
                        async for progress in reports:
                            if progress.token_ids:
                                tokens += progress.token_ids
                                yield progress
                    if progress.end != Progress.EXPORTED:
                        return
                    if progress.error:
                        log.warning("request %s: %s will read the prompt again: %s", key, decoder.id, progress.error)
                        prefiller = None
                        self._leases.release(key)

                route.decode_workers.append(decoder.id)
                async with aclosing(self._visit(decoder, job(import_key=key if prefiller else ""))) as reports:
                    async for progress in reports:
                        if progress.HasField("imported"):
                            self._leases.release(key)
                            for state, size in progress.imported.bytes_by_state.items():
                                route.handoff_bytes_by_kind[state] += size
                                route.handoff_bytes += size
                        if progress.token_ids:
                            tokens += progress.token_ids
                            yield progress
            finally:
                self._leases.release(key)

    async def _arrange_hand_off(self, key: str, length: int, sampler: Sampler, decoder: Load) -> Load | None:
        """A prefill worker, with room in the store for all of its snapshot; or None if `decoder` reads the prompt."""
        always = self._mode is Disaggregate.ALWAYS
        if prefiller := choose_prefiller(self._loads, decoder, self._mode):
            sizes = self._links[prefiller.id].description
            size = sizes.snapshot_fixed_bytes + length * sizes.snapshot_bytes_per_token + sampler.ByteSize()
            prefiller.unread_tokens += length  # Already, or a burst of requests would all choose this worker.
            try:
                await self._leases.take(key, size, wait=always)
                return prefiller
            except StoreError as error:
                if always and not isinstance(error, StoreFullError):
                    raise unavailable(f"the state store does not answer: {error}") from None
                log.warning("request %s: %s reads its own prompt: %s", key, decoder.id, error)
            finally:
                prefiller.unread_tokens -= length
        elif always:
            raise unavailable("no prefill worker is ready, and the server runs with --disaggregate always")
        return None

    async def _visit(self, worker: Load, job: Job) -> AsyncGenerator[Progress, None]:
        """Runs a job, and counts its prompt in the worker's load until the first report."""
        if worker.id not in self._links:
            raise WorkerLostError(worker.id, "it has left the cluster")
        unread = 0 if job.import_key else len(job.tokens)
        worker.unread_tokens += unread
        try:
            async with aclosing(self._links[worker.id].run(job)) as reports:
                async for progress in reports:
                    worker.unread_tokens, unread = worker.unread_tokens - unread, 0
                    yield progress
        finally:
            worker.unread_tokens -= unread

    async def _watch(self) -> None:
        while True:
            await self._refresh()
            await asyncio.sleep(_POLL_SECONDS if self.max_context else _LOADING_POLL_SECONDS)

    async def _refresh(self) -> None:
        await asyncio.gather(*(link.refresh() for link in self._links.values()))
        if not self.max_context and all(load.ready for load in self._loads):
            self.max_context = min(link.description.status.max_context for link in self._links.values())
        self._admission.dispatch()

        if (ready := self._can_serve()) != self.ready:
            self.ready = ready
            for listener in self.on_readiness:
                await listener()

    def _can_serve(self) -> bool:
        roles = {load.role for load in self._loads if load.ready}
        can_prefill = Role.PREFILL in roles or self._mode is Disaggregate.AUTO
        return bool(self.max_context and can_prefill and roles - {Role.PREFILL})
