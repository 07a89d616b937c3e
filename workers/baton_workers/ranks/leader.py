"""The first rank. To the engine, it and its followers are one runner, whose state has the wire layout."""

import json
import queue
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import grpc
import numpy as np

from baton_protos.transport import INTERNAL_OPTIONS, credentials
from baton_protos.v1.rank_pb2 import RankOrder, RankRows
from baton_protos.v1.rank_pb2_grpc import RankStub
from baton_store.snapshot.schema import StateSpec
from baton_workers.backends.base import Progress
from baton_workers.backends.self_check import Verdict, load_checked
from baton_workers.config import EngineConfig, Peers
from baton_workers.engine.plan import Outcome, Place, Plan, Runner
from baton_workers.errors import SetupError
from baton_workers.models.state_shares import StateShares
from baton_workers.ranks.wire import decode_rows, encode_plan

# Longer than a gateway's patience, since giving up a rank means loading the model again.
_SILENCE_SECONDS = 10
_OPTIONS = (
    *INTERNAL_OPTIONS,
    ("grpc.keepalive_time_ms", 1000),
    ("grpc.keepalive_timeout_ms", _SILENCE_SECONDS * 1000),
    ("grpc.http2.ping_timeout_ms", _SILENCE_SECONDS * 1000),
    ("grpc.http2.max_pings_without_data", 0),
)


class _Link:
    def __init__(self, number: int, address: str, key: str | None, on_loss: Callable[[str], None]) -> None:
        self._number, self._on_loss, self._closed = number, on_loss, False
        self._channel = grpc.insecure_channel(address, _OPTIONS)
        self.stub = RankStub(self._channel)
        self.orders: queue.SimpleQueue[RankOrder | None] = queue.SimpleQueue()
        self._offers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=self._listen, args=[key], name=f"rank {number}", daemon=True).start()

    def offer(self) -> Any:
        if isinstance(value := self._offers.get(), SetupError):
            raise value
        return value

    def close(self) -> None:
        self._closed = True
        self.orders.put(None)
        self._channel.close()

    def _listen(self, key: str | None) -> None:
        cause = "it has ended"
        try:
            for offer in self.stub.Follow(iter(self.orders.get, None), metadata=credentials(key)):
                self._offers.put(json.loads(offer.json))
        except grpc.RpcError as error:
            cause = "it does not answer" if error.code() is grpc.StatusCode.UNAVAILABLE else error.details() or cause
        self._offers.put(loss := SetupError(f"rank {self._number} failed: {cause}"))
        if not self._closed:
            self._on_loss(str(loss))


class Followers:
    """`on_loss` is told when one fails. The leader's own thread may then be stuck in a collective for good."""

    def __init__(self, addresses: Sequence[str], key: str | None, on_loss: Callable[[str], None]) -> None:
        self.links = [_Link(number, address, key, on_loss) for number, address in enumerate(addresses, 1)]
        self.credentials = credentials(key)

    def load(self, config: EngineConfig, host: str, progress: Progress) -> tuple[Runner, Verdict]:
        own, verdict = load_checked(replace(config, peers=Peers(0, host, self._exchange)), progress)
        self._exchange("loaded")
        return LeadingRunner(own, StateShares(config.open()[0], config.tensor_parallel, config.dtype), self), verdict

    def send(self, order: RankOrder) -> None:
        for link in self.links:
            link.orders.put(order)

    def close(self) -> None:
        for link in self.links:
            link.close()

    def _exchange(self, value: Any) -> list[Any]:
        offers = [value, *(link.offer() for link in self.links)]
        self.send(RankOrder(offers_json=json.dumps(offers)))
        return offers


class LeadingRunner:
    def __init__(self, own: Runner, shares: StateShares, followers: Followers) -> None:
        self._own, self._shares, self._followers = own, shares, followers
        self._finished_steps = 0
        self.schema, self.device_name = shares.schema, f"{1 + len(followers.links)} × {own.device_name}"
        self.capacity, self.fingerprint, self.vocab_size = own.capacity, own.fingerprint, own.vocab_size
        self.speculation, self.mixed_weights, self.folder = own.speculation, own.mixed_weights, own.folder
        self.has_kernels, self.shares_pages, self.asynchronous = own.has_kernels, own.shares_pages, own.asynchronous

    def submit(self, plan: Plan) -> Callable[[], Outcome]:
        self._followers.send(RankOrder(plan=encode_plan(plan)))
        wait_for_own = self._own.submit(plan)

        def wait() -> Outcome:
            outcome = wait_for_own()
            self._finished_steps += 1
            return outcome

        return wait

    def read(self, spec: StateSpec, place: Place, span: range) -> np.ndarray:
        share, request, followers = self._shares.own(spec), self._rows(spec, place, span), self._followers
        calls = {
            number: followers.links[number - 1].stub.Read.future(request, metadata=followers.credentials)
            for number in self._shares.holders(spec)[1:]
        }
        parts = {0: self._own.read(share, place, span)}
        parts |= {number: decode_rows(share, span, call.result().data) for number, call in calls.items()}
        return self._shares.join(spec, parts)

    def write(self, spec: StateSpec, place: Place, span: range, rows: np.ndarray) -> None:
        (own, *others), followers = self._shares.split(spec, rows), self._followers
        calls = [
            link.stub.Write.future(self._rows(spec, place, span, part.tobytes()), metadata=followers.credentials)
            for link, part in zip(followers.links, others, strict=True)
        ]
        self._own.write(self._shares.own(spec), place, span, own)
        for call in calls:
            call.result()

    def read_drafts(self, slot: int) -> list[int]:
        return self._own.read_drafts(slot)

    def _rows(self, spec: StateSpec, place: Place, span: range, data: bytes = b"") -> RankRows:
        at = {"slot": place.slot, "pages": place.pages, "start": span.start, "stop": span.stop}
        return RankRows(state=spec.name, after_steps=self._finished_steps, data=data, **at)  # type: ignore[arg-type]
