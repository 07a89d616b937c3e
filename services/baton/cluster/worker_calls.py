"""Asks workers how they are, and asks them to drain, over their own gRPC ports."""

import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress

import grpc
from google.protobuf.empty_pb2 import Empty

from baton_protos.transport import INTERNAL_OPTIONS, credentials
from baton_protos.v1.inference_pb2 import WorkerStatus
from baton_protos.v1.worker_pb2 import WorkerDescription
from baton_protos.v1.worker_pb2_grpc import WorkerStub
from baton_workers.errors import SetupError

_ANSWER_SECONDS = 3
_POLL_SECONDS = 0.2


def describe(addresses: Sequence[str], key: str | None) -> list[WorkerDescription | None]:
    """All at once. None for a worker that did not answer in time; "failed" for one that cannot be reached."""
    with ExitStack() as stack:
        stubs = [WorkerStub(stack.enter_context(grpc.insecure_channel(at, INTERNAL_OPTIONS))) for at in addresses]
        calls = [stub.Describe.future(Empty(), timeout=_ANSWER_SECONDS, metadata=credentials(key)) for stub in stubs]
        return [_outcome(call) for call in calls]


def _outcome(call: "grpc.Future[WorkerDescription]") -> WorkerDescription | None:
    try:
        return call.result()
    except grpc.RpcError as error:
        if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
            return None
        if error.code() is grpc.StatusCode.UNAUTHENTICATED:
            return WorkerDescription(status=WorkerStatus(state="failed", detail=_WRONG_KEY))
        return WorkerDescription(status=WorkerStatus(state="failed", detail="its port does not answer"))


_WRONG_KEY = "it wants another --cluster-key"


def ask_to_drain(address: str, key: str | None) -> None:
    """Whether it heard shows in its state."""
    with grpc.insecure_channel(address, INTERNAL_OPTIONS) as channel, suppress(grpc.RpcError):
        WorkerStub(channel).Drain(Empty(), timeout=_ANSWER_SECONDS, metadata=credentials(key))


def drain_all(addresses: Sequence[str], key: str | None, seconds: float) -> list[str]:
    """Returns once none of them has a request, or the time is up. Gives the addresses of those that still have."""
    deadline, busy = time.monotonic() + seconds, list(addresses)
    while busy:
        for address, found in zip(list(busy), describe(busy, key), strict=True):
            if found and found.status.detail == _WRONG_KEY:
                raise SetupError(f"the worker at {address} refused to drain: {_WRONG_KEY}")
            if found and found.status.state in ("drained", "failed"):
                busy.remove(address)
            elif found and found.status.state != "draining":
                ask_to_drain(address, key)
                if found.status.state == "loading":
                    busy.remove(address)
        if not busy or time.monotonic() >= deadline:
            break
        time.sleep(_POLL_SECONDS)
    return busy
