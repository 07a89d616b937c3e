"""A gateway's router: it follows the cluster's workers, and sends each request on its journey through them."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence

import grpc

from baton.errors import BatonError
from baton.router.config import RouterConfig
from baton.router.fleet import Fleet
from baton.router.journey import Journey
from baton.router.link import WorkerAddress
from baton.router.order import Order, Trace, Tracer
from baton.router.policy import Disaggregate, Policy, Role, choose
from baton_protos.v1.inference_pb2 import ClusterStatus, Route
from baton_protos.v1.worker_pb2 import Progress
from baton_store.access import StoreAccess

__all__ = ["Router", "WorkerAddress"]


class Router:
    """Lives in one event loop, from construction until `aclose`."""

    def __init__(
        self,
        workers: Sequence[WorkerAddress],
        store: StoreAccess,
        config: RouterConfig,
        tracer: Tracer = lambda order: Trace(),
        policy: Policy = choose,
    ) -> None:
        self.max_context = 0  # That each of the first workers holds; 0 until they have all loaded.
        self.ready = False
        self.on_readiness: list[Callable[[], Awaitable[None]]] = []
        self._tracer = tracer
        self._readiness_changed = asyncio.Event()
        self._fleet = Fleet(store, config, policy, self._take_stock)
        self._fleet.follow(workers)
        self._announcing = asyncio.create_task(self._announce())

    @property
    def queued(self) -> int:
        return self._fleet.admission.queued

    async def aclose(self) -> None:
        self._announcing.cancel()
        await self._fleet.aclose()

    async def set_workers(self, workers: Sequence[WorkerAddress]) -> None:
        """Follows the cluster as workers join, leave and restart."""
        await asyncio.gather(*(link.close("it has left the cluster") for link in self._fleet.follow(workers)))

    async def status(self) -> ClusterStatus:
        fleet = self._fleet
        store, *_ = await asyncio.gather(fleet.leases.status(), *(link.refresh() for link in fleet.links.values()))
        return ClusterStatus(
            ready=self.ready,
            max_context=self.max_context,
            queued_requests=self.queued,
            workers=[link.description.status for link in fleet.links.values()],
            store=store,
        )

    async def drain(self, worker_id: str) -> None:
        """Returns once the worker's requests have moved or ended. It takes no more."""
        if not (link := self._fleet.links.get(worker_id)):
            known = ", ".join(self._fleet.links) or "none"
            raise BatonError(
                grpc.StatusCode.NOT_FOUND, f"there is no worker {worker_id[:64]!r}; the workers are {known}"
            )
        await link.drain()

    async def run(self, order: Order, route: Route) -> AsyncGenerator[Progress, None]:
        """The request's tokens, up to a report that ends in STOP or LENGTH. Fills in `route` on the way."""
        trace, status = self._tracer(order), grpc.StatusCode.CANCELLED
        journey = Journey(self._fleet, order, route, trace)

        def report_failure(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                journey.mailbox.fail(error)

        travelling = asyncio.create_task(journey.travel())
        travelling.add_done_callback(report_failure)
        try:
            while status is not grpc.StatusCode.OK:
                if (progress := await journey.mailbox.take()).end != Progress.RUNNING:
                    status = grpc.StatusCode.OK
                yield progress
        except Exception as error:
            status = error.code if isinstance(error, BatonError) else grpc.StatusCode.INTERNAL
            raise
        finally:
            travelling.cancel()
            trace.end(status.name)

    def _take_stock(self) -> None:
        fleet = self._fleet
        if not self.max_context and all(link.description.status.state != "loading" for link in fleet.links.values()):
            self.max_context = min((load.max_context for load in fleet.loads if load.ready), default=0)
        fleet.admission.dispatch()

        can_prefill = fleet.has_ready(Role.PREFILL) or fleet.config.disaggregate is Disaggregate.AUTO
        ready = bool(self.max_context) and can_prefill and fleet.has_ready(Role.DECODE, Role.COLOCATED)
        if ready != self.ready:
            self.ready = ready
            self._readiness_changed.set()

    async def _announce(self) -> None:
        while True:
            await self._readiness_changed.wait()
            self._readiness_changed.clear()
            for listener in self.on_readiness:
                await listener()
