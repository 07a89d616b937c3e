"""A rank other than the first. It has no scheduler and no store, and serves one leader for life."""

import json
import logging
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import grpc
from google.protobuf.empty_pb2 import Empty

from baton_protos.transport import internal_server
from baton_protos.v1 import rank_pb2_grpc
from baton_protos.v1.rank_pb2 import RankOffer, RankOrder, RankRows
from baton_store.snapshot.schema import StateSpec
from baton_workers.backends.self_check import load_checked
from baton_workers.config import EngineConfig, Peers
from baton_workers.engine.plan import Outcome, Place, Runner
from baton_workers.errors import SetupError, describe_failure
from baton_workers.ranks.wire import decode_plan, decode_rows

log = logging.getLogger(__name__)

_THREADS = 32


class Follower(rank_pb2_grpc.RankServicer):
    def __init__(self, config: EngineConfig, number: int, key: str | None, host: str = "127.0.0.1") -> None:
        self.is_loaded = False
        self._config = replace(config, peers=Peers(number, host, self._exchange))
        self._led = threading.Lock()
        self._outbox: queue.SimpleQueue[RankOffer | str] = queue.SimpleQueue()  # A string is why it has ended.
        self._progress = threading.Condition()
        self._finished_steps = 0
        self._server, self.address = internal_server(host, _THREADS, key)
        rank_pb2_grpc.add_RankServicer_to_server(self, self._server)
        self._server.start()

    def close(self) -> None:
        self._server.stop(grace=None).wait()

    def Follow(self, request_iterator: Iterator[RankOrder], context: grpc.ServicerContext) -> Iterator[RankOffer]:
        if not self._led.acquire(blocking=False):
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "this rank has a leader already")
        self._orders = request_iterator
        threading.Thread(target=self._attempt, args=[self._follow], name="step loop", daemon=True).start()
        while isinstance(item := self._outbox.get(), RankOffer):
            yield item
        context.abort(grpc.StatusCode.ABORTED, item)

    def Read(self, request: RankRows, context: grpc.ServicerContext) -> RankRows:
        return RankRows(data=self._runner.read(*self._await_rows(request, context)).tobytes())

    def Write(self, request: RankRows, context: grpc.ServicerContext) -> Empty:
        spec, place, span = self._await_rows(request, context)
        self._runner.write(spec, place, span, decode_rows(spec, span, request.data))
        return Empty()

    def _exchange(self, value: Any) -> list[Any]:
        self._outbox.put(RankOffer(json=json.dumps(value)))
        return json.loads(next(self._orders).offers_json)

    def _follow(self) -> None:
        self._runner: Runner = load_checked(self._config, lambda activity, share: None)[0]
        self.is_loaded = True
        self._exchange("loaded")
        with ThreadPoolExecutor(1, "step ends") as ends:  # So that the next step is queued while this one runs.
            for order in self._orders:
                ends.submit(self._attempt, self._finish, self._runner.submit(decode_plan(order.plan)))
        self._outbox.put("its leader has gone")

    def _finish(self, wait: Callable[[], Outcome]) -> None:
        wait()
        with self._progress:
            self._finished_steps += 1
            self._progress.notify_all()

    def _attempt(self, work: Callable[..., None], *arguments: object) -> None:
        try:
            work(*arguments)
        except (grpc.RpcError, StopIteration):
            self._outbox.put("its leader has gone")
        except Exception as error:
            if not isinstance(error, SetupError):
                log.exception("this rank failed")
            self._outbox.put(describe_failure(error))

    def _await_rows(self, request: RankRows, context: grpc.ServicerContext) -> tuple[StateSpec, Place, range]:
        with self._progress:
            while not self._progress.wait_for(lambda: self._finished_steps >= request.after_steps, timeout=1):
                if not context.is_active():
                    context.abort(grpc.StatusCode.CANCELLED, "its leader has gone")
        spec = next(spec for spec in self._runner.schema if spec.name == request.state)
        return spec, Place(request.slot, request.pages), range(request.start, request.stop)
