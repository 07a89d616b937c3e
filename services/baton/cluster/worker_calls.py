"""Asks workers how they are, and asks them to drain, over their own gRPC ports."""

import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

import grpc
from google.protobuf.empty_pb2 import Empty

from baton_protos.transport import INTERNAL_OPTIONS, credentials
from baton_protos.v1.inference_pb2 import WorkerStatus
from baton_protos.v1.worker_pb2 import WorkerDescription
from baton_protos.v1.worker_pb2_grpc import WorkerStub
from baton_workers.errors import SetupError

_ANSWER_SECONDS = 3
_POLL_SECONDS = 0.2
_WRONG_KEY = "it wants another --cluster-key"


class WorkerPort:
    def __init__(self, address: str, key: str | None) -> None:
        self.address = address
        self._channel = grpc.insecure_channel(address, INTERNAL_OPTIONS)
        self._stub, self._credentials = WorkerStub(self._channel), credentials(key)

    def ask_how_it_is(self) -> "grpc.Future[WorkerDescription]":
        return self._stub.Describe.future(Empty(), timeout=_ANSWER_SECONDS, metadata=self._credentials)

    def ask_to_drain(self) -> None:
        """Whether it heard shows in its state."""
        with suppress(grpc.RpcError):
            self._stub.Drain(Empty(), timeout=_ANSWER_SECONDS, metadata=self._credentials)

    def close(self) -> None:
        self._channel.close()


@contextmanager
def opened(addresses: Iterable[str], key: str | None) -> Iterator[list[WorkerPort]]:
    with ExitStack() as stack:
        yield [stack.enter_context(closing(WorkerPort(address, key))) for address in addresses]


def describe(ports: Iterable[WorkerPort]) -> list[WorkerDescription | None]:
    """All at once. None for a worker that did not answer in time; "failed" for one that cannot be reached."""
    return list(map(_outcome, [port.ask_how_it_is() for port in ports]))


def _outcome(call: "grpc.Future[WorkerDescription]") -> WorkerDescription | None:
    try:
        return call.result()
    except grpc.RpcError as error:
        if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
            return None
        detail = _WRONG_KEY if error.code() is grpc.StatusCode.UNAUTHENTICATED else "its port does not answer"
        return WorkerDescription(status=WorkerStatus(state="failed", detail=detail))


def drain_all(addresses: Iterable[str], key: str | None, seconds: float) -> list[str]:
    """Returns once none of them has a request, or the time is up. Gives the addresses of those that still have."""
    deadline = time.monotonic() + seconds
    with opened(addresses, key) as busy:
        while busy and time.monotonic() < deadline:
            for port in busy:
                port.ask_to_drain()
            time.sleep(_POLL_SECONDS)
            for port, found in list(zip(busy, describe(busy), strict=True)):
                if found and found.status.detail == _WRONG_KEY:
                    raise SetupError(f"the worker at {port.address} refused to drain: {_WRONG_KEY}")
                if found and found.status.state in ("drained", "failed"):
                    busy.remove(port)
        return [port.address for port in busy]
